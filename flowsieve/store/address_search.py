"""Selecting the incidents that list an address in a range.

`incident_addresses` is the index for that. If a range matches a large part of it, a scan of the column
`incidents.address_text` is many times faster than a lookup of each match. That column has each address as a tag and
hexadecimal digits, so a CIDR range is a few prefixes.
"""

from collections.abc import Iterable
from itertools import groupby

from sqlalchemy import ColumnElement, Connection, or_, select

from flowsieve.alerts import INVALID_ADDRESS, parse_address, parse_network
from flowsieve.store import schema
from flowsieve.store.keys import encode_address_range

MAX_INDEXED_MATCHES = 10_000
_IPV4_TAG = "."
_IPV6_TAG = ":"
_IPV4_START, _IPV4_STOP = parse_network("0.0.0.0/0")


def encode_address_text(addresses: Iterable[str]) -> str:
    """Return the value of `incidents.address_text`, which is part of the stored format."""
    numbers = set(map(parse_address, addresses)) - {INVALID_ADDRESS}
    return "".join(map(_encode_number, sorted(numbers)))


def match_address_range(connection: Connection, host: str) -> ColumnElement[bool]:
    """Return the condition that a row of `incidents` lists `host`: an address, a CIDR range or other text."""
    addresses, incidents = schema.incident_addresses.c, schema.incidents.c
    matches = select(addresses.incident_id).where(addresses.address_key.between(*encode_address_range(host)))
    prefixes = _list_prefixes(host)
    if prefixes and connection.scalar(matches.offset(MAX_INDEXED_MATCHES).limit(1)) is not None:
        return or_(*_match_prefixes(connection, prefixes))
    return incidents.id.in_(matches)


def _match_prefixes(connection: Connection, prefixes: list[str]) -> list[ColumnElement[bool]]:
    """Return conditions of which one holds if a row has any of `prefixes`. SQLite tests several in one pattern."""
    column = schema.incidents.c.address_text
    if connection.dialect.name != "sqlite":
        return [column.like(f"%{prefix}%") for prefix in prefixes]
    return [
        column.bool_op("GLOB")(f"*{stem}[{''.join(prefix[-1] for prefix in group)}]*")
        for stem, group in groupby(prefixes, key=lambda prefix: prefix[:-1])
    ]


def _list_prefixes(host: str) -> list[str]:
    """Return the prefixes of the encoded addresses in the range `host`, or none if `host` is other text."""
    try:
        start, stop = parse_network(host)
    except ValueError:
        return []
    if _IPV4_START <= start < _IPV4_STOP:
        return _list_range_prefixes(_encode_number(start), _encode_number(stop - 1))
    prefixes = _list_range_prefixes(_encode_ipv6(start), _encode_ipv6(stop - 1))
    return [_IPV4_TAG, *prefixes] if start < _IPV4_START < stop else prefixes


def _list_range_prefixes(first: str, last: str) -> list[str]:
    """Return the prefixes of the CIDR range from the encoded address `first` to `last`."""
    if first == last:
        return [first]
    index = next(index for index in range(len(first)) if first[index] != last[index])
    prefix, digits = first[:index], range(int(first[index], 16), int(last[index], 16) + 1)
    return [prefix] if len(digits) == 16 else [f"{prefix}{digit:x}" for digit in digits]


def _encode_number(number: int) -> str:
    return f"{_IPV4_TAG}{number - _IPV4_START:08x}" if _IPV4_START <= number < _IPV4_STOP else _encode_ipv6(number)


def _encode_ipv6(number: int) -> str:
    return f"{_IPV6_TAG}{number:032x}"
