"""The store of incidents, alert samples, triage and feedback, and lookups in past records."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
