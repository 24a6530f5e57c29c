"""A simulated day in an office, in which a few compromised hosts show every behavior that flowsieve detects."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
