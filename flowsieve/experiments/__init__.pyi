from .autodp import reproduce_autodp as reproduce_autodp
from .automl import reproduce_automl as reproduce_automl
from .flows_to_words import FlowsToWordsSettings as FlowsToWordsSettings
from .flows_to_words import reproduce_flows_to_words as reproduce_flows_to_words
from .issa import reproduce_issa as reproduce_issa
