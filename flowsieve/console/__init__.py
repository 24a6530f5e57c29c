"""The web console: the pages and the JSON API over a store. It needs the `console` extra."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
