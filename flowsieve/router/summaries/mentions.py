"""Finding the addresses, networks and domain names in a text."""

import ipaddress
import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from flowsieve.alerts import INVALID_ADDRESS, Interval, parse_address, parse_network
from flowsieve.common import parse_domain

MentionKind = Literal["address", "network", "name"]

_IPV4 = r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}"
_IPV4_END = r"(?![0-9]|\.[0-9])"
_TOP_LEVEL_LABEL = r"[a-zA-Z][a-zA-Z0-9-]*[a-zA-Z0-9]|[^\W\x00-\x7f]{2,63}"
_MENTION = re.compile(
    rf"""
    (?<![\w-])(?<![\w-]\.)(?P<name>(?:[\w-]++\.)+(?:{_TOP_LEVEL_LABEL}))
    | (?<![0-9A-Za-z])(?P<ipv6>(?:[0-9A-Fa-f]{{0,4}}:){{2,8}}(?:{_IPV4}|[0-9A-Fa-f]{{1,4}})?(?:/[0-9]{{1,3}})?)
      (?![0-9A-Za-z])
    | (?<![0-9])(?<![0-9]\.)(?:
        (?P<range>{_IPV4}(?:\s?[-\u2013]\s?{_IPV4}|-[0-9]{{1,3}})){_IPV4_END}
        | (?P<ipv4>{_IPV4}(?:/{_IPV4}|/[0-9]{{1,2}})?){_IPV4_END}
        | (?P<wildcard>[0-9]{{1,3}}(?:\.[0-9]{{1,3}}){{0,2}}(?:\.[*xX]){{1,3}})(?![A-Za-z])
    )
    """,
    re.VERBOSE,
)
_NON_ADDRESS = re.compile(r":+|:?(?:\w+:){1,2}\w+(?:/\d+)?")
"""What has too few groups for an IPv6 address or a MAC address, such as a time of day."""
NO_ADDRESSES = (0, 0)


class Mention(NamedTuple):
    """An address, a network or a domain name at `text[start:end]`."""

    kind: MentionKind
    start: int
    end: int
    value: Interval | str
    """The addresses, which are NO_ADDRESSES if they are mistyped, or the name in lower case and Punycode."""


def find_mentions(text: str) -> Iterator[Mention]:
    """Yield the mentions in `text`, in order.

    A network is a CIDR range, a range such as `10.0.0.1-10.0.0.9` or `10.0.0.1-9`, or a pattern such as `10.0.0.*`.
    """
    for match in _MENTION.finditer(text):
        matched_text = match[0]
        if match.lastgroup == "name":
            yield Mention("name", *match.span(), parse_domain(matched_text) or matched_text.lower())
            continue
        if match.lastgroup == "ipv6" and not matched_text.endswith("::"):
            matched_text = matched_text.removesuffix(":")  # punctuation, as in "fd00::1: our scanner"
        if not _NON_ADDRESS.fullmatch(matched_text):
            start, stop = _parse_interval(matched_text, match.lastgroup)
            kind: MentionKind = "network" if stop - start > 1 else "address"
            yield Mention(kind, match.start(), match.start() + len(matched_text), (start, stop))


def replace_mentions(text: str, get_replacement: Callable[[Mention], str]) -> str:
    """Return `text` with the result of `get_replacement` in place of each mention."""
    parts: list[str] = []
    offset = 0
    for mention in find_mentions(text):
        parts += text[offset : mention.start], get_replacement(mention)
        offset = mention.end
    return "".join([*parts, text[offset:]])


def _parse_interval(text: str, syntax: str | None) -> Interval:
    if syntax == "range":
        first, last = map(str.strip, re.split("[-\u2013]", text))
        if "." not in last:
            last = f"{first.rpartition('.')[0]}.{last}"
        return _parse_range(first, last)
    if syntax == "wildcard":
        octets = [octet for octet in text.split(".") if octet.isdigit()]
        text = f"{'.'.join([*octets, '0', '0', '0'][:4])}/{8 * len(octets)}"
    try:
        return parse_network(str(ipaddress.ip_network(text)))
    except ValueError:  # an interface such as 10.0.0.1/24 names that host, and not its neighbors
        address = text.partition("/")[0]
        return _parse_range(address, address)


def _parse_range(first_address: str, last_address: str) -> Interval:
    first, last = parse_address(first_address), parse_address(last_address)
    return (first, last + 1) if INVALID_ADDRESS < first <= last else NO_ADDRESSES
