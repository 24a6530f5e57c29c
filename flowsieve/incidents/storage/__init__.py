"""Writing incidents, a sample of their alerts, and judgments to `flowsieve.store`, from a background thread."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
