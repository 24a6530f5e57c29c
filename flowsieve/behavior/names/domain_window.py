"""Each source's lookups: by registered domain for the tunnel detector, and by listed domain for indicators."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from typing import Self

import msgspec
import numpy as np
import polars as pl

from flowsieve.behavior.addresses import NO_ADDRESS
from flowsieve.behavior.indicators import IndicatorList
from flowsieve.behavior.names.lookup_table import LookupTable, TableState
from flowsieve.behavior.names.lookups import build_lookup_rows, hash_lookups, hash_texts
from flowsieve.behavior.names.payloads import extract_payload
from flowsieve.behavior.names.suffixes import find_registered_domain
from flowsieve.behavior.state.duplicates import DuplicateFilter
from flowsieve.common import MAX_DOMAIN_LENGTH, factorize_column, take_rows

_MIN_SUBDOMAIN_LENGTH = 8
"""A shorter subdomain carries too little data to matter, and ignoring it keeps most ordinary names out of the state."""
_UNDELEGATED_SUFFIXES = (".home.arpa", ".local", ".localdomain", ".localhost", ".lan", ".home", ".corp", ".internal")
"""Private names. A query for a made-up name under these is no route to an attacker's server."""
_REVERSED_ADDRESS_PATTERN = re.compile(r"(?:\d{1,3}\.){4}|(?:[\da-f]\.){32}")
"""The start of a reverse lookup, or of a query to a DNS block list."""
_TUNNEL_SAMPLE_SIZE = 1024
_LISTED_SAMPLE_SIZE = 8
_LISTED_ROWS_DIVISOR = 4
_DUPLICATE_KEYS_PER_ROW = 4
_MAX_STEP_ROWS = 1 << 16


class _WindowState(msgspec.Struct, array_like=True):
    max_rows: int
    subdomains: TableState
    listed: TableState
    duplicates: list[bytes]


class DomainWindow:
    """The lookups of one sensor. Below the size limit, their order does not matter.

    Args:
        max_rows: The size limit of `subdomains`; `listed` may add a quarter. A row is a sampled name or a counter.

    Attributes:
        subdomains: The names that could carry data, by source and registered domain.
        listed: The names that matched an indicator when they were added, by source and listed domain.
    """

    def __init__(self, max_rows: int) -> None:
        self._load_state(_WindowState(max_rows, TableState(), TableState(), [b"", b""]))

    def __len__(self) -> int:
        return len(self.subdomains) + len(self.listed)

    @property
    def next_expiry_time(self) -> float:
        """The earliest horizon at which `expire` may remove anything."""
        return min(self.subdomains.next_expiry_time, self.listed.next_expiry_time)

    def set_size_limit(self, max_rows: int) -> None:
        """Replace the constructor's `max_rows`, from the next addition on."""
        self.subdomains.max_rows = max_rows
        self.listed.max_rows = max_rows // _LISTED_ROWS_DIVISOR

    def add_lookups(self, records: pl.DataFrame, indicators: IndicatorList | None) -> None:
        """Add the `records` that are not repeats of recent ones.

        Args:
            records: The columns `time` (seconds since the epoch), `src_ip`, `dst_ip`, `protocol`, `name` and
                `query_type`, with the meaning that they have in `flows.NAME_SCHEMA`.
            indicators: The lists to match the names against.
        """
        for step_records in records.iter_slices(_MAX_STEP_ROWS):
            name_codes, names = factorize_column(step_records["name"])
            self._add_to_table(self.subdomains, step_records, name_codes, names, list(map(_find_tunnel_domain, names)))
            if indicators and (matches := indicators.match_names(pl.Series(names, dtype=pl.String))):
                listed_domains = [matches[name].domain if name in matches else None for name in names]
                self._add_to_table(self.listed, step_records, name_codes, names, listed_domains)

    def expire(self, horizon_seconds: float) -> None:
        """Forget the hours that ended by the time `horizon_seconds`, in seconds since the epoch."""
        self.subdomains.expire(horizon_seconds)
        self.listed.expire(horizon_seconds)

    def encode(self) -> bytes:
        tables = self.subdomains.export_state(), self.listed.export_state()
        return msgspec.msgpack.encode(_WindowState(self.subdomains.max_rows, *tables, self._duplicates.encode()))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Return the window that `encode` gave `data` for."""
        state = msgspec.msgpack.decode(data, type=_WindowState)
        window = cls(state.max_rows)
        window._load_state(state)
        return window

    def _load_state(self, state: _WindowState) -> None:
        self.subdomains = LookupTable(state.max_rows, _TUNNEL_SAMPLE_SIZE, state.subdomains)
        self.listed = LookupTable(state.max_rows // _LISTED_ROWS_DIVISOR, _LISTED_SAMPLE_SIZE, state.listed)
        self._duplicates = DuplicateFilter(state.duplicates)

    def _add_to_table(
        self,
        table: LookupTable,
        records: pl.DataFrame,
        name_codes: np.ndarray,
        names: Sequence[str],
        domains: Sequence[str | None],
    ) -> None:
        """Add each of `records` whose name, `names[name_codes[row]]`, has a domain at the same index of `domains`."""
        is_selected = np.fromiter(map(bool, domains), bool, len(domains))
        if not is_selected.any():
            return
        rows = np.flatnonzero(is_selected[name_codes])
        name_indices = (np.cumsum(is_selected) - 1)[name_codes[rows]]
        selected_names = list(compress(names, domains))
        domain_codes, unique_domains = factorize_column(pl.Series(list(filter(None, domains)), dtype=pl.String))
        name_hashes = hash_texts(selected_names)
        domain_hashes = hash_texts(unique_domains)
        lengths = np.array(list(map(len, selected_names))) - np.array(list(map(len, unique_domains)))[domain_codes]

        lookups = build_lookup_rows(take_rows(records, rows))
        lookups["name_hash"] = name_hashes[name_indices]
        lookups["domain_hash"] = domain_hashes[domain_codes][name_indices]
        lookups["subdomain_length"] = np.minimum(lengths, MAX_DOMAIN_LENGTH)[name_indices]
        lookups = lookups.compress(np.isfinite(lookups["time"]) & (lookups["src"] != NO_ADDRESS))
        keys = hash_lookups(lookups) + np.uint64(table is self.listed)  # one record can belong in both tables
        lookups = lookups.take(self._duplicates.select_new(keys, _DUPLICATE_KEYS_PER_ROW * self.subdomains.max_rows))
        text_by_hash = dict(
            zip(name_hashes.tolist() + domain_hashes.tolist(), selected_names + unique_domains, strict=True)
        )
        table.add_lookups(lookups, text_by_hash)


@lru_cache(maxsize=1 << 14)
def _find_tunnel_domain(name: str | None) -> str | None:
    """Return the registered domain of `name`, or None if its subdomain cannot be a tunnel's."""
    if not name or name.endswith(_UNDELEGATED_SUFFIXES) or not (domain := find_registered_domain(name)):
        return None
    subdomain = name[: -len(domain) - 1]
    if len(subdomain) < _MIN_SUBDOMAIN_LENGTH:
        return None
    if _REVERSED_ADDRESS_PATTERN.match(name) and not extract_payload(subdomain).text:
        return None
    return domain
