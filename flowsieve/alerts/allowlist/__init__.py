"""The allow-list: parsing its file, indexing its entries, and matching alerts and findings with hot reload."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
