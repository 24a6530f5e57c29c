"""`flowsieve analyze`: the stages of the detector and the incident service in one process, without Kafka."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
