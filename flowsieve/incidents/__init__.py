"""The incident service: aggregating alerts into incidents, from files or Kafka, and writing them to sinks."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
