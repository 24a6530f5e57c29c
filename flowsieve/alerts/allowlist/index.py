"""An inverted index that matches a table of alerts against many entries, at a cost that barely grows with their number.

The entries' boundaries divide each of six fields into numbered buckets, so an entry is a range of buckets in each
field. The entry is posted under the buckets of its most selective field. An alert is then compared only with the
entries that are posted under its own buckets.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowsieve.alerts.address_bytes import IPV4_BYTES, IPV6_BYTES, write_address
from flowsieve.alerts.addresses import INVALID_ADDRESS, IPV4_MAPPED_PREFIX, Interval, parse_address
from flowsieve.alerts.allowlist.entries import Entry
from flowsieve.alerts.allowlist.protocols import identify_protocol
from flowsieve.common import STRIDE_BYTES, iterate_domain_suffixes, jit_compile
from flowsieve.flows.mapping import normalize_label

ColumnGetter = Callable[[str, np.ndarray], Sequence[Any]]
"""Returns the values of the named field in the records with the given indices, with None where it is absent."""

_MAX_POSTINGS = 20_000_000
_IPV4_ADDRESS_COUNT = 1 << 32


class _FieldIndex:
    """The buckets and postings of one integer field.

    Bucket 0 holds the alerts that lack a value, which only the entries that do not constrain the field can match.

    Args:
        column_name: The alert field.
        intervals: For each entry, the values that it accepts, or None for all.

    Attributes:
        boundaries: The sorted starts and stops of `intervals`. Bucket `n + 1` starts at `boundaries[n]`.
        start_buckets, stop_buckets: For each entry, the half-open range of the buckets that it accepts.
        duplicate_counts: For each entry, the number of entries with the same interval. Fewer is more selective.
        postings: Entry indices, sorted by bucket.
        posting_offsets: The postings of bucket `n` are `postings[posting_offsets[n] : posting_offsets[n + 1]]`.
        has_postings: For each bucket, whether there are any.
    """

    def __init__(self, column_name: str, intervals: Sequence[Interval | None]) -> None:
        self.column_name = column_name
        self.boundaries = sorted({boundary for interval in intervals if interval for boundary in interval})
        self._int64_boundaries = np.array([self._narrow_boundary(boundary) for boundary in self.boundaries], np.int64)
        bucket_by_start = {boundary: index + 1 for index, boundary in enumerate(self.boundaries)}
        all_buckets = (0, len(self.boundaries) + 1)
        bucket_ranges = [
            (bucket_by_start[interval[0]], bucket_by_start[interval[1]]) if interval else all_buckets
            for interval in intervals
        ]
        self.start_buckets, self.stop_buckets = np.array(bucket_ranges, np.int32).reshape(-1, 2).T.copy()
        interval_counts = Counter(intervals)
        self.duplicate_counts = np.array([interval_counts[interval] if interval else np.inf for interval in intervals])

    def count_postings(self, entry_indices: np.ndarray) -> int:
        """Return the number of postings that `build_postings(entry_indices)` would create."""
        return int((self.stop_buckets - self.start_buckets)[entry_indices].sum())

    def build_postings(self, entry_indices: np.ndarray) -> None:
        """Post each of `entry_indices` under every bucket that it accepts."""
        range_indices, buckets = _expand_ranges(self.start_buckets[entry_indices], self.stop_buckets[entry_indices])
        order = np.argsort(buckets, kind="stable")
        self.postings = entry_indices[range_indices[order]]
        self.posting_offsets = np.searchsorted(buckets[order], np.arange(len(self.boundaries) + 2))
        self.has_postings = np.diff(self.posting_offsets) > 0

    def find_buckets(self, values: Sequence[Any]) -> np.ndarray:
        """Return the bucket of each of `values`."""
        return self._int64_boundaries.searchsorted([-1 if value is None else value for value in values], "right")

    def _narrow_boundary(self, boundary: int) -> int:
        """Return `boundary` in the int64 domain that `find_buckets` searches."""
        return boundary


class _AddressIndex(_FieldIndex):
    """IPv4 addresses are searched as an int64 array, and all others one by one as 128-bit integers."""

    def find_buckets(self, values: Sequence[Any]) -> np.ndarray:
        addresses = values if all(values) else [address or "" for address in values]
        encoded_addresses = np.frombuffer("\0".join([*addresses, " " * STRIDE_BYTES]).encode(), np.uint8)
        ipv4_values = _parse_ipv4_addresses(encoded_addresses, len(addresses))
        buckets = self._int64_boundaries.searchsorted(ipv4_values, "right")
        if other_rows := (ipv4_values == INVALID_ADDRESS).nonzero()[0].tolist():
            other_addresses = list(map(addresses.__getitem__, other_rows))
            bucket_by_address = {
                address: bisect_right(self.boundaries, parse_address(address)) for address in set(other_addresses)
            }
            buckets[other_rows] = list(map(bucket_by_address.__getitem__, other_addresses))
        return buckets

    def _narrow_boundary(self, boundary: int) -> int:
        return min(max(boundary - IPV4_MAPPED_PREFIX, -1), _IPV4_ADDRESS_COUNT)


class _NameIndex(_FieldIndex):
    """A field with one bucket for each of the entries' `names`. `normalize` gives an alert's value the same form."""

    def __init__(self, column_name: str, names: Sequence[str | None], normalize: Callable[[str], str]) -> None:
        self._codes = {name: code for code, name in enumerate(set(names) - {None})}
        self._normalize = normalize
        intervals = [None if name is None else (self._codes[name], self._codes[name] + 1) for name in names]
        super().__init__(column_name, intervals)

    def find_buckets(self, values: Sequence[Any]) -> np.ndarray:
        bucket_by_name = {name: self._codes.get(self._normalize(name), -1) + 1 if name else 0 for name in set(values)}
        return np.fromiter(map(bucket_by_name.__getitem__, values), np.int64, len(values))


class _DomainIndex(_FieldIndex):
    """A field with one bucket for each of the entries' `domains`. A name falls in that of its longest listed suffix.

    The buckets are in order of reversed labels, so a domain and its listed subdomains form one interval.
    """

    def __init__(self, column_name: str, domains: Sequence[str | None]) -> None:
        sorted_domains = sorted(set(filter(None, domains)), key=lambda domain: domain.split(".")[::-1])
        self._codes = {domain: code for code, domain in enumerate(sorted_domains)}
        stop_codes = {
            suffix: code + 1
            for domain, code in self._codes.items()
            for suffix in iterate_domain_suffixes(domain)
            if suffix in self._codes
        }
        super().__init__(
            column_name, [(self._codes[domain], stop_codes[domain]) if domain else None for domain in domains]
        )

    def find_buckets(self, values: Sequence[Any]) -> np.ndarray:
        return np.fromiter(map(self._find_bucket, values), np.int64, len(values))

    def _find_bucket(self, name: str | None) -> int:
        suffixes = iterate_domain_suffixes((name or "").lower().removesuffix("."))
        return next((self._codes[suffix] + 1 for suffix in suffixes if suffix in self._codes), 0)


class AllowListIndex:
    """An index of `entries`. The constructor raises ValueError if they overlap too much to be indexed."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        entries = list(dict.fromkeys(entries))
        fields = [
            _AddressIndex("src_ip", [entry.source for entry in entries]),
            _AddressIndex("dst_ip", [entry.destination for entry in entries]),
            _DomainIndex("domain", [entry.domain for entry in entries]),
            _FieldIndex("dst_port", [entry.port for entry in entries]),
            _NameIndex("proto", [entry.protocol for entry in entries], identify_protocol),
            _NameIndex("category", [entry.category for entry in entries], normalize_label),
        ]
        self._expiry_times = np.array([entry.expires for entry in entries], np.float64)
        self._fields = [field for field in fields if field.boundaries]
        self._bucket_ranges = np.empty((len(entries), len(self._fields), 2), np.int32)
        for index, field in enumerate(self._fields):
            self._bucket_ranges[:, index] = np.column_stack([field.start_buckets, field.stop_buckets])
        most_selective_fields = np.argmin([field.duplicate_counts for field in fields], axis=0)
        assignments = [(field, np.flatnonzero(most_selective_fields == index)) for index, field in enumerate(fields)]
        posting_count = sum(field.count_postings(entry_indices) for field, entry_indices in assignments)
        if posting_count > _MAX_POSTINGS:
            raise ValueError(
                f"the index needs {posting_count:,} postings, above the limit of {_MAX_POSTINGS:,}; "
                "merge overlapping address or port ranges"
            )
        for field, entry_indices in assignments:
            field.build_postings(entry_indices)

    def match_records(self, get_values: ColumnGetter, record_count: int, now: float) -> np.ndarray:
        """Return a mask of the records that an unexpired entry matches.

        Args:
            get_values: Returns the records' values of src_ip, dst_ip, domain, dst_port, proto or category.
            record_count: The number of records.
            now: The current time, in seconds since the epoch.
        """
        # Looking up values dominates the cost, so a field without postings is read only for the records that need it.
        buckets = np.zeros((len(self._fields), record_count), np.int64)
        is_candidate = np.zeros(record_count, bool)
        for field_buckets, field in zip(buckets, self._fields, strict=True):
            if len(field.postings):
                field_buckets[:] = field.find_buckets(get_values(field.column_name, np.arange(record_count)))
                is_candidate |= field.has_postings[field_buckets]
        (candidates,) = is_candidate.nonzero()
        for field_buckets, field in zip(buckets, self._fields, strict=True):
            if len(candidates) and not len(field.postings):
                field_buckets[candidates] = field.find_buckets(get_values(field.column_name, candidates))
        is_matched = np.zeros(record_count, bool)
        for index, field in enumerate(self._fields):
            postings = field.postings, field.posting_offsets
            _match_postings(buckets, index, *postings, self._bucket_ranges, self._expiry_times, now, is_matched)
        return is_matched


@jit_compile
def _match_postings(
    buckets: np.ndarray,
    posted_field: int,
    postings: np.ndarray,
    posting_offsets: np.ndarray,
    bucket_ranges: np.ndarray,
    expiry_times: np.ndarray,
    now: float,
    is_matched: np.ndarray,
) -> None:
    """Set `is_matched` for each record that is matched by an entry that is posted under its bucket in `posted_field`.

    `buckets` is indexed by field and record, and `bucket_ranges` by entry and field.
    """
    for record in range(len(is_matched)):
        bucket = buckets[posted_field, record]
        for posting in range(posting_offsets[bucket], posting_offsets[bucket + 1]):
            if is_matched[record]:
                break
            entry = postings[posting]
            is_match = expiry_times[entry] > now
            for field in range(len(buckets)):
                is_match &= bucket_ranges[entry, field, 0] <= buckets[field, record] < bucket_ranges[entry, field, 1]
            is_matched[record] = is_match


def _expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `(range_indices, values)`, with an element for each integer in each half-open range."""
    lengths = stops - starts
    range_indices = np.repeat(np.arange(len(lengths)), lengths)
    output_offsets = np.cumsum(lengths) - lengths
    return range_indices, np.arange(len(range_indices)) + (starts - output_offsets)[range_indices]


@jit_compile
def _parse_ipv4_addresses(encoded_addresses: np.ndarray, address_count: int) -> np.ndarray:
    """Return the 32-bit value of each NUL-terminated string, or INVALID_ADDRESS if it is not an IPv4 address."""
    values = np.full(address_count, INVALID_ADDRESS, np.int64)
    if np.count_nonzero(encoded_addresses) + address_count != len(encoded_addresses):
        return values  # a string contains a NUL, so the rows would be misaligned
    address = np.zeros(IPV6_BYTES, np.uint8)
    row = start = 0
    for offset, byte in enumerate(encoded_addresses):
        if byte == 0:
            if write_address(address, 0, encoded_addresses, start, offset) == IPV4_BYTES:
                values[row] = 0
                for index in range(IPV4_BYTES):
                    values[row] = values[row] << 8 | address[index]
            row += 1
            start = offset + 1
    return values
