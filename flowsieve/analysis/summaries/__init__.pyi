from .batch import BatchSummaries as BatchSummaries
from .connection import LlmConnection as LlmConnection
from .connection import LlmSettings as LlmSettings
from .live import LiveSummaries as LiveSummaries
