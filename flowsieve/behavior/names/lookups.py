"""Name records as fixed-size rows. Their codes and hashes are stored in checkpoints, and must not change."""

from collections.abc import Iterable
from enum import IntEnum
from hashlib import blake2b

import numpy as np
import polars as pl

from flowsieve.behavior.addresses import ADDRESS_DTYPE, combine_keys, hash_addresses, pack_addresses
from flowsieve.common import factorize_column

LOOKUP_DTYPE = np.dtype(
    [
        ("time", "<f8"),
        ("src", ADDRESS_DTYPE),
        ("dst", ADDRESS_DTYPE),
        ("name_hash", "<u8"),
        ("domain_hash", "<u8"),
        ("subdomain_length", "u1"),
        ("kind", "u1"),
    ],
    align=True,
)


class LookupKind(IntEnum):
    """How a name was used. The values from UNKNOWN on are the types of DNS queries."""

    TLS = 0
    HTTP = 1
    RESPONSE = 2
    """A DNS response that is logged apart from its query."""
    UNKNOWN = 3
    A = 4
    AAAA = 5
    HTTPS = 6
    PTR = 7
    NS = 8
    SOA = 9
    DS = 10
    SRV = 11
    MX = 12
    CNAME = 13
    TXT = 14
    NULL = 15
    KEY = 16
    PRIVATE = 17
    """A type from the range for private use, 65280 to 65534."""


_KIND_BY_QUERY_TYPE = {kind.name: kind for kind in LookupKind if kind >= LookupKind.UNKNOWN}
_PRIVATE_QUERY_TYPES = range(65280, 65535)


def hash_texts(texts: Iterable[str]) -> np.ndarray:
    """Return a 64-bit hash of each of `texts` that is the same in every process and version."""
    digests = [blake2b(text.encode(), digest_size=8).digest() for text in texts]
    return np.frombuffer(b"".join(digests), ">u8").astype(np.uint64)


def match_visits(kinds: np.ndarray) -> np.ndarray:
    """Return a mask of the `kinds` that are connections to the name."""
    return kinds <= LookupKind.HTTP


def match_queries(kinds: np.ndarray) -> np.ndarray:
    """Return a mask of the `kinds` that are DNS queries."""
    return kinds >= LookupKind.UNKNOWN


def match_data_types(kinds: np.ndarray) -> np.ndarray:
    """Return a mask of the `kinds` that are queries for a record that can hold more data than an address."""
    return kinds >= LookupKind.SRV


def build_lookup_rows(records: pl.DataFrame) -> np.ndarray:
    """Return a LOOKUP_DTYPE row for each of `records`, without the fields that depend on the name."""
    lookups = np.zeros(records.height, LOOKUP_DTYPE)
    lookups["time"] = records["time"].to_numpy()
    lookups["src"] = pack_addresses(records["src_ip"])
    lookups["dst"] = pack_addresses(records["dst_ip"])
    type_codes, query_types = factorize_column(records["query_type"])
    lookups["kind"] = np.array(list(map(_classify_query_type, query_types)), np.uint8)[type_codes]
    protocol_codes, protocols = factorize_column(records["protocol"])
    for code, protocol in enumerate(protocols):
        if protocol != "dns":
            lookups["kind"][protocol_codes == code] = LookupKind.TLS if protocol == "tls" else LookupKind.HTTP
    return lookups


def hash_lookups(lookups: np.ndarray) -> np.ndarray:
    """Return a key for each of `lookups` that only a repeat of its record shares."""
    keys = combine_keys(hash_addresses(lookups["src"]), hash_addresses(lookups["dst"]))
    for values in (lookups["name_hash"], lookups["domain_hash"], lookups["kind"], lookups["time"].view("<u8")):
        keys = combine_keys(keys, values)
    return keys


def _classify_query_type(query_type: str | None) -> LookupKind:
    if query_type is None:
        return LookupKind.RESPONSE
    number = query_type.upper().removeprefix("QUERY-").removeprefix("TYPE")  # an unnamed type, as sensors write it
    if number.isdecimal() and len(number) == 5 and int(number) in _PRIVATE_QUERY_TYPES:
        return LookupKind.PRIVATE
    return _KIND_BY_QUERY_TYPE.get(query_type.upper(), LookupKind.UNKNOWN)
