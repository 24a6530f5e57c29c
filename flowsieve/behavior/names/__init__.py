"""State built from name records: the names of addresses, and each source's lookups by domain."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
