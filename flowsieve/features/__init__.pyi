from .activity import ConnectionState as ConnectionState
from .portable import get_portable_kinds as get_portable_kinds
from .selection import select_activity as select_activity
from .selection import select_columns as select_columns
from .selection import select_portable_features as select_portable_features
