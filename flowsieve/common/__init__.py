"""Infrastructure that every package may use: errors, JIT compilation, metrics, hot reload and atomic writes."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
