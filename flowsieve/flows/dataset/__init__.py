"""Reads complete data sets for training, and infers which of their columns can be features."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
