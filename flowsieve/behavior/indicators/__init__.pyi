from .index import Indicator as Indicator
from .matcher import IndicatorList as IndicatorList
