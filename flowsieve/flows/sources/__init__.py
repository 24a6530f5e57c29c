"""Readers that turn files, pipes, packet captures, data frames and Kafka messages into batches of flows.

Each one parses its input with `flows.parsers` and converts the records with `flows.mapping`. The `follow` sub-package
reads logs as they grow.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
