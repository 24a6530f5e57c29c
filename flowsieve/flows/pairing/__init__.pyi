from .conversations import build_pairing_columns as build_pairing_columns
from .conversations import get_conversation_keys as get_conversation_keys
from .paired_records import PairedRecordBatch as PairedRecordBatch
from .paired_records import find_unpaired_records as find_unpaired_records
from .pairer import PAIRING_REPAIR as PAIRING_REPAIR
from .pairer import PAIRING_TIMEOUT_SECONDS as PAIRING_TIMEOUT_SECONDS
from .pairer import PAIRING_WINDOW_RECORDS as PAIRING_WINDOW_RECORDS
from .pairer import FlowPairer as FlowPairer
