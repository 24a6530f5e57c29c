from .base import Outlets as Outlets
from .block_files import Block as Block
from .block_list import BlockList as BlockList
from .block_list import BlockRules as BlockRules
from .block_list import get_incident_id as get_incident_id
from .webhook_client import Webhook as Webhook
