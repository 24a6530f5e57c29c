"""Validating a redirect target that a request supplies."""

import re

_LOCAL_PATH = re.compile(r"/(?![/\\])[^\\\x00-\x20\x7f]{0,4096}")
"""A browser reads `//host` and `/\\host` as another site, and first removes tabs and newlines."""


def get_local_path(text: object, default: str = "/") -> str:
    """Return `text` if it is a path on this site, with or without a query; otherwise return `default`."""
    return text if isinstance(text, str) and _LOCAL_PATH.fullmatch(text) else default
