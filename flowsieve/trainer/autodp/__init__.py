"""`--method autodp`: an LLM selects a resampling family and nominates features; the host plans, validates and decides.

Implements Nguyen et al., "AutoDP-LLM" (arXiv:2610.05369). Section, equation and figure numbers refer to that paper.
Its three stages are analysis (section III-C1), transformation and resampling (III-C2), and feature reduction (III-C3).
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
