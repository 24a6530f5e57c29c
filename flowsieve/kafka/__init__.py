"""Kafka clients, topics and message formats. The subpackages add the consumer loop, state and repartitioning."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
