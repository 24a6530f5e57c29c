"""Detection of patterns across flows, without labels or training: windows by host, and a module per detector."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
