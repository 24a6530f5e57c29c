"""Summarizing, replaying and discarding the records in the dead-letter topic."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
