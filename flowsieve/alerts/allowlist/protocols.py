"""The protocols that an allow-list entry can name, under every source's spelling."""

import tomllib
from functools import cache
from pathlib import Path

from flowsieve.flows.mapping import normalize_label, normalize_protocol

_TABLE_PATH = Path(__file__).with_name("protocols.toml")
_IP_PROTOCOLS = range(256)
_ETHER_TYPES = range(0x0600, 0x10000)
"""Argus gives the EtherType of a flow that is not IP."""


def identify_protocol(text: str) -> str:
    """Return a key that is the same for the number and all names of the protocol `text`."""
    name = normalize_label(normalize_protocol(text))
    return _load_keys_by_name().get(name, name)


def is_known_protocol(text: str) -> bool:
    """Return whether some source can give the protocol `text`, a name or a number."""
    name = normalize_protocol(text)
    if name.isdecimal():
        return len(name) <= len(str(_ETHER_TYPES[-1])) and (int(name) in _IP_PROTOCOLS or int(name) in _ETHER_TYPES)
    return normalize_label(name) in _load_keys_by_name()


@cache
def _load_keys_by_name() -> dict[str, str]:
    table = tomllib.loads(_TABLE_PATH.read_text())
    keys_by_name = {normalize_label(name): normalize_label(name) for name in table["other"].split()}
    for item in table["ip"].split():
        number, _, names = item.partition(":")
        keys_by_name |= dict.fromkeys(map(normalize_label, names.split(",")), number)
    return keys_by_name
