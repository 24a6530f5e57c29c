from .upgrade import CURRENT_REVISION as CURRENT_REVISION
from .upgrade import upgrade_schema as upgrade_schema
