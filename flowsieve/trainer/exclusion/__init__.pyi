from .filtering import ExclusionFilter as ExclusionFilter
from .rules import load_exclusion_rules as load_exclusion_rules
