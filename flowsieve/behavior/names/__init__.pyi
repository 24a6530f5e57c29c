from .suffixes import find_registered_domain as find_registered_domain
from .suffixes import load_suffix_list as load_suffix_list
