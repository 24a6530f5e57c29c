"""Offline training: fits a model to labelled flows, and writes its bundle and report."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
