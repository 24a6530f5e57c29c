"""The replay service: sends flow files and growing logs to Kafka."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
