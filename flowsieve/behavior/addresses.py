"""Addresses in columns, and the 64-bit keys that tables and shards use.

An address is 16 big-endian bytes, with IPv4 mapped into IPv6. Keys are stored in checkpoints and decide the shard, so
their hash functions must not change.
"""

from collections.abc import Sequence
from functools import lru_cache
from socket import AF_INET, AF_INET6, inet_ntop

import numpy as np
import polars as pl

from flowsieve.alerts import NetworkSet, pack_address
from flowsieve.common import factorize_column
from flowsieve.flows.parsers import factorize_substrings

ADDRESS_DTYPE = np.dtype("S16")
NO_ADDRESS = b""
"""Stands for a missing or invalid address. numpy drops trailing zero bytes, so it equals `::`."""
NON_UNICAST_NETWORKS = NetworkSet.parse(["0.0.0.0 224.0.0.0/4 255.255.255.255 ff00::/8"], "")

_IPV4_PREFIX = bytes(10) + b"\xff\xff"
_IPV4_SUBNET_BYTES = 15
_IPV6_SUBNET_BYTES = 8


def pack_addresses(column: pl.Series) -> np.ndarray:
    """Return the addresses in the text `column`, with NO_ADDRESS for a null or invalid one."""
    codes, texts = factorize_column(column)
    return pack_address_texts(texts)[codes]


def pack_address_spans(text: bytes, spans: np.ndarray) -> np.ndarray:
    """Return the address at each `(start, end)` row of `spans` in `text`, like `pack_addresses`."""
    codes, unique_spans = factorize_substrings(text, spans)
    return pack_address_texts([text[start:end].decode() for start, end in unique_spans.tolist()])[codes]


def pack_address_texts(texts: Sequence[str | None]) -> np.ndarray:
    """Return the addresses in `texts`, like `pack_addresses`."""
    return np.array(list(map(_pack_address_text, texts)), ADDRESS_DTYPE)


@lru_cache(maxsize=1 << 15)
def _pack_address_text(text: str | None) -> bytes:
    packed_address = pack_address(text) if text else NO_ADDRESS
    return _IPV4_PREFIX + packed_address if len(packed_address) == 4 else packed_address


def format_address(address: bytes) -> str:
    """Return the canonical text of one element of an address column."""
    address = address.ljust(ADDRESS_DTYPE.itemsize, b"\0")
    if address.startswith(_IPV4_PREFIX):
        return inet_ntop(AF_INET, address.removeprefix(_IPV4_PREFIX))
    return inet_ntop(AF_INET6, address)


def is_ipv4(addresses: np.ndarray) -> np.ndarray:
    """Return a mask of the IPv4 `addresses`."""
    return addresses.astype(f"S{len(_IPV4_PREFIX)}") == _IPV4_PREFIX


def get_subnets(addresses: np.ndarray) -> np.ndarray:
    """Return the /24 of each IPv4 address, and the /64 of each IPv6 address, as byte strings."""
    ipv4_subnets = addresses.astype(f"S{_IPV4_SUBNET_BYTES}")
    return np.where(is_ipv4(addresses), ipv4_subnets, addresses.astype(f"S{_IPV6_SUBNET_BYTES}"))


def combine_keys(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return a key for each pair of a key and an integer value, with the finalizer of SplitMix64."""
    mixed = keys * np.uint64(0x9E3779B97F4A7C15) + values.astype(np.uint64)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ mixed >> np.uint64(31)


def hash_addresses(addresses: np.ndarray) -> np.ndarray:
    """Return the key of each of `addresses`."""
    words = np.ascontiguousarray(addresses).view("<u8")
    return combine_keys(words[0::2], words[1::2])


def compute_shards(address_keys: np.ndarray, shard_count: int) -> np.ndarray:
    """Return the index of the shard that owns each address."""
    return (address_keys >> np.uint64(32)).astype(np.uint32) % np.uint32(shard_count)
