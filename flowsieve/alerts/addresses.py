"""IP addresses as 128-bit integers, and networks as intervals of them. IPv4 is mapped into IPv6, as ::ffff:a.b.c.d."""

import ipaddress
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from socket import AF_INET, AF_INET6, inet_pton
from typing import Self

import numpy as np

from flowsieve.common import InputError

Interval = tuple[int, int]
"""A half-open range of integers: `(start, stop)`."""

IPV4_MAPPED_PREFIX = 0xFFFF << 32
INVALID_ADDRESS = -1
PRIVATE_NETWORKS = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "169.254.0.0/16", "fc00::/7", "fe80::/10")
"""The default of `--home`."""


def pack_address(address: str) -> bytes:
    """Return the 4 or 16 bytes of `address` in network order, or no bytes if `address` is invalid."""
    try:
        return inet_pton(AF_INET6 if ":" in address else AF_INET, address)
    except (OSError, ValueError):
        return b""


def parse_address(address: str) -> int:
    """Return `address` as an integer, or INVALID_ADDRESS, which is negative and so in no network."""
    packed_address = pack_address(address)
    if not packed_address:
        return INVALID_ADDRESS
    return int.from_bytes(packed_address) | (IPV4_MAPPED_PREFIX if len(packed_address) == 4 else 0)


def normalize_address(text: str) -> str | None:
    """Return the canonical form of the IP address `text`, or None for any other text."""
    if not (packed_address := pack_address(text)):
        return None
    address = ipaddress.ip_address(packed_address)
    return str(getattr(address, "ipv4_mapped", None) or address)


def parse_network(text: str) -> Interval:
    """Return the interval of the address or CIDR range `text`.

    Raises:
        ValueError: `text` is invalid or, like 10.0.0.1/8, could mean either the host or the network.
    """
    network = ipaddress.ip_network(text)
    start = int(network.network_address) | (IPV4_MAPPED_PREFIX if network.version == 4 else 0)
    return start, start + network.num_addresses


def parse_networks(cidr_lists: Iterable[str], option_name: str) -> dict[str, Interval]:
    """Return the interval of each network in `cidr_lists`, by its text, or raise InputError.

    Args:
        cidr_lists: Strings of addresses or CIDR ranges, separated by commas or spaces.
        option_name: The command-line option that the error message names.
    """
    try:
        return {cidr: parse_network(cidr) for text in cidr_lists for cidr in text.replace(",", " ").split()}
    except ValueError as error:
        raise InputError(f"{option_name} takes addresses or CIDR ranges, such as 10.0.0.0/8: {error}") from None


class NetworkSet:
    """The union of address `intervals`. A membership test takes logarithmic time."""

    def __init__(self, intervals: Iterable[Interval]) -> None:
        self._boundaries: list[int] = []
        """The start and stop of each merged interval, in ascending order."""
        for start, stop in sorted(intervals):
            if self._boundaries and start <= self._boundaries[-1]:
                self._boundaries[-1] = max(stop, self._boundaries[-1])
            else:
                self._boundaries += start, stop

    @classmethod
    def parse(cls, cidr_lists: Iterable[str], option_name: str) -> Self:
        """Return the set of the networks that `parse_networks` finds with these arguments."""
        return cls(parse_networks(cidr_lists, option_name).values())

    def __contains__(self, address: str) -> bool:
        return bisect_right(self._boundaries, parse_address(address)) % 2 == 1

    def match_addresses(self, addresses: np.ndarray) -> np.ndarray:
        """Return whether each of `addresses`, which are 16 big-endian bytes of type `S16`, is in the set."""
        return np.searchsorted(self._packed_boundaries, addresses, side="right") % 2 == 1

    @cached_property
    def _packed_boundaries(self) -> np.ndarray:
        return np.array([boundary.to_bytes(16) for boundary in self._boundaries if boundary < 1 << 128], "S16")


def parse_home_networks(cidr_lists: Sequence[str] | None) -> NetworkSet:
    """Return the networks in the `--home` values `cidr_lists`, or PRIVATE_NETWORKS if there are none."""
    return NetworkSet.parse(cidr_lists or PRIVATE_NETWORKS, "--home")
