"""Column expressions, which are compiled once to a program that one kernel call evaluates for a whole batch.

The rules of conversion are written against `Number`, `Text` and `Category` as they would be against arrays. `Program`
turns the result into instructions over registers, each of which holds a float64 for every record.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
