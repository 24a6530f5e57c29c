from .api import ThresholdResult as ThresholdResult
from .api import reset_threshold as reset_threshold
