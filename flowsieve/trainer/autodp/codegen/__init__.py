"""`--codegen`: the LLM implements stages 2 and 3 in Python, which is validated and repaired (section III-C4)."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
