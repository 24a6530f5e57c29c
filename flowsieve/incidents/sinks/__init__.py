"""The destinations of incidents. To add one, subclass `Sink`, and create it in `cli/incidents.py`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
