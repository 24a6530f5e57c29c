"""Turning captured frames into flows. Every frame is counted in a flow, or reported with the cause."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
