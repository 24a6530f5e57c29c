"""Interpreting the text of a search box."""

import re

from flowsieve.alerts import parse_network

_DEFANGED_DOT = re.compile(r"\[\.\]|\(\.\)")
_CIDR_FORM = re.compile(r"(?:[0-9]+(?:\.[0-9]+){3}|[0-9A-Fa-f]*:[0-9A-Fa-f:.]*)/[0-9]+")


def clean_search_text(text: str) -> str:
    """Return `text` without surrounding space, and with the dots of a defanged name such as `example[.]com`."""
    return _DEFANGED_DOT.sub(".", text).strip()


def is_host_search(text: str) -> bool:
    """Return whether `text` is an address, or has the form of a CIDR range even if it is not a valid one.

    As a host, 10.0.0.2 does not match 10.0.0.20, which it would as text.
    """
    try:
        parse_network(text)
    except ValueError:
        return bool(_CIDR_FORM.fullmatch(text))
    return True
