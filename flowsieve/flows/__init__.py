"""Reads flow records from files, messages and data frames into one table, which `schema` defines.

From the bottom up: `schema`; `mapping` (formats, and conversion to the table); `parsers` (bytes to raw records);
`pairing` (one-way records to flows); `sources` (files, messages, frames and captures); `dataset` (training tables).
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
