"""The whole path in one process: train, replay through Kafka, detect, ask for second opinions."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
