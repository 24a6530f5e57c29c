from .indicators import IndicatorList as IndicatorList
