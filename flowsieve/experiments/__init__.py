"""Reproductions of the papers' experiments, run by `flowsieve reproduce`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
