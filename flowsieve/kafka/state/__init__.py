"""Per-partition state that survives crashes and rebalances, and the storages for its checkpoints."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
