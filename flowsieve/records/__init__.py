"""The typed definitions of the records that flowsieve writes: alerts, borderline messages, judgments and incidents."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
