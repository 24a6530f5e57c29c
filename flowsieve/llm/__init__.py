"""Constrained generation: one interface over local and HTTP backends, and a request queue in front of it."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
