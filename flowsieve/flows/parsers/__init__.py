"""Parsers that turn JSON lines, delimited text, Zeek logs and frames into raw records for `flows.mapping`.

`TextParser` detects a stream's format and delegates to `json_lines` or `delimited`. Those locate records and cells with
the compiled scanners (see `scan`), and `cells` decodes only the columns that the mapping requests.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
