"""Pairs one-way records. NetFlow exports a record for each direction; other sensors report one flow for both.

`pairer` buffers the records, as the rows of `summaries`. `duplicates` drops those that repeat a flow, `matching` finds
each one's other direction, and `directions` merges the two. `conversations` prepares messages for pairing on Kafka.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
