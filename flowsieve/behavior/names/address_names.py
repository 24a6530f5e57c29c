"""The domain names under which each address was recently seen."""

import heapq
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Self

import msgspec
import polars as pl

from flowsieve.alerts import pack_address
from flowsieve.behavior.addresses import format_address
from flowsieve.behavior.names.suffixes import find_registered_domain

MAX_NAMES_PER_ADDRESS = 5

_RETAINED_SHARE = 0.8
"""Eviction frees a fifth of the capacity, so that its cost is spread over many insertions."""

_NameTimes = dict[str, float]
"""The latest time of each name, in seconds since the epoch."""


class AddressNames:
    """The latest names of each address. Below the size limit, the order of the records does not matter.

    Args:
        max_addresses: Beyond this number, the addresses with the oldest records are evicted.
    """

    def __init__(self, max_addresses: int) -> None:
        self._max_addresses = max_addresses
        self._names_by_address: dict[str, _NameTimes] = {}
        self._changed_addresses: set[str] = set()
        self._resolved_addresses: set[str] = set()

    def __len__(self) -> int:
        return len(self._names_by_address)

    def set_size_limit(self, max_addresses: int) -> None:
        """Replace the constructor's `max_addresses`, from the next addition on."""
        self._max_addresses = max_addresses

    def add_records(self, records: pl.DataFrame) -> None:
        """Add `records`, which have the columns `time` (seconds since the epoch), `address` and `name`.

        The optional column `is_resolved` marks the records that come from a DNS answer.
        """
        if "is_resolved" in records.columns:
            resolved_addresses = set(
                map(_normalize_address, records["address"].filter(records["is_resolved"]).unique())
            )
            self._changed_addresses |= resolved_addresses - self._resolved_addresses
            self._resolved_addresses |= resolved_addresses
        latest_records = records.group_by("address", "name").agg(pl.col("time").max()).drop_nulls()
        previous_names: dict[str, set[str]] = {}
        for address, name, time in latest_records.iter_rows():
            address = _normalize_address(address)
            name_times = self._names_by_address.setdefault(address, {})
            if name in name_times:
                name_times[name] = max(time, name_times[name])
                continue
            if address not in previous_names:
                previous_names[address] = set(name_times)
            name_times[name] = time
        for address, names in previous_names.items():
            if self._trim_names(address).keys() != names:
                self._changed_addresses.add(address)
        if len(self) > self._max_addresses:
            self._evict_addresses()

    def get_names(self, address: str) -> tuple[str, ...]:
        """Return up to MAX_NAMES_PER_ADDRESS names of `address`, with one of each registered domain first."""
        return tuple(_interleave_domains(sorted(self._names_by_address.get(_normalize_address(address), ()))))

    def is_resolved(self, address: str) -> bool:
        """Return whether DNS has named `address`. A client can put any name in a TLS or HTTP request."""
        return _normalize_address(address) in self._resolved_addresses

    def pop_changed_addresses(self) -> set[str]:
        """Return the addresses that have gained a name since the last call."""
        changed_addresses = self._changed_addresses
        self._changed_addresses = set()
        return changed_addresses

    def expire(self, horizon_seconds: float) -> None:
        """Forget the names that were last seen before the time `horizon_seconds`, in seconds since the epoch."""
        self._replace_entries(
            (address, {name: time for name, time in name_times.items() if time >= horizon_seconds})
            for address, name_times in self._names_by_address.items()
        )

    def encode(self) -> bytes:
        state = self._max_addresses, self._names_by_address, self._changed_addresses, self._resolved_addresses
        return msgspec.msgpack.encode(state, order="deterministic")

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Return the object that `encode` gave `data` for."""
        max_addresses, names_by_address, changed_addresses, resolved_addresses = msgspec.msgpack.decode(
            data, type=tuple[int, dict[str, _NameTimes], set[str], set[str]]
        )
        address_names = cls(max_addresses)
        address_names._names_by_address = names_by_address
        address_names._changed_addresses = changed_addresses
        address_names._resolved_addresses = resolved_addresses
        return address_names

    def _trim_names(self, address: str) -> _NameTimes:
        """Keep the latest name of each registered domain before any second one, and return the remaining names."""
        name_times = self._names_by_address[address]
        if len(name_times) > MAX_NAMES_PER_ADDRESS:
            latest_names = sorted(name_times, key=lambda name: (-name_times[name], name))
            retained_names = _interleave_domains(latest_names)[:MAX_NAMES_PER_ADDRESS]
            self._names_by_address[address] = {name: name_times[name] for name in retained_names}
        return self._names_by_address[address]

    def _evict_addresses(self) -> None:
        retained_count = max(1, int(_RETAINED_SHARE * self._max_addresses))
        entries = self._names_by_address.items()
        self._replace_entries(heapq.nlargest(retained_count, entries, lambda entry: (max(entry[1].values()), entry[0])))

    def _replace_entries(self, entries: Iterable[tuple[str, _NameTimes]]) -> None:
        self._names_by_address = {address: name_times for address, name_times in entries if name_times}
        self._changed_addresses &= self._names_by_address.keys()
        self._resolved_addresses &= self._names_by_address.keys()


def _normalize_address(address: str) -> str:
    """Return the canonical text of `address`, since sensors abbreviate IPv6 in different ways."""
    return format_address(pack_address(address)) if ":" in address else address


def _interleave_domains(names: list[str]) -> list[str]:
    """Return the first of `names` in each registered domain, then the second ones, and so on."""
    name_counts: Counter[str] = Counter()
    ranks = {}
    for name in names:
        domain = _find_domain(name)
        ranks[name] = name_counts[domain]
        name_counts[domain] += 1
    return sorted(names, key=ranks.__getitem__)


@lru_cache(maxsize=1 << 14)
def _find_domain(name: str) -> str:
    return find_registered_domain(name) or name
