"""`analyze --llm`: adding an LLM's summaries to incidents that have already been reported."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
