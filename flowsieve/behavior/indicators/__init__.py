"""Indicator lists: reading threat feeds from local files, and matching addresses and names with hot reload."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
