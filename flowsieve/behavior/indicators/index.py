"""The entries of one indicator file, in sorted columns that a binary search can match."""

import csv
import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from flowsieve.behavior.indicators.feeds import parse_feed
from flowsieve.behavior.indicators.screening import match_broad_networks, match_public_suffixes, read_addresses
from flowsieve.common import InputError, format_count, take_rows

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 256 << 20
MAX_LINES = 2_000_000

_MIN_SHARED_HOST_URLS = 5
_MAX_QUOTED_LENGTH = 60


class Indicator(NamedTuple):
    """An entry that matched.

    Attributes:
        list_name: The name of its file.
        entry: The address, range, domain or URL, as the file has it.
        note: The file's comment on it, such as the name of the malware; or empty.
        domain: The listed domain or the URL's host, in the form that traffic has; empty for an address or range.
        is_shared_host: The file lists many URLs on this host and not the host itself, as with a file-sharing site.
        is_range: It covers more than one address.
    """

    list_name: str
    entry: str
    note: str
    domain: str = ""
    is_shared_host: bool = False
    is_range: bool = False


class _RangeIndex:
    """Finds a range that contains an address, among `networks` that may overlap."""

    def __init__(self, networks: pl.DataFrame) -> None:
        first_addresses = read_addresses(networks["first_address"])
        last_addresses = read_addresses(networks["last_address"])
        end_ranks = np.unique(last_addresses, return_inverse=True)[1]
        rows = np.lexsort((end_ranks, first_addresses))
        is_repeat = np.zeros(len(rows), bool)
        is_repeat[1:] = (first_addresses[rows[1:]] == first_addresses[rows[:-1]]) & (np.diff(end_ranks[rows]) == 0)
        rows = rows[~is_repeat]
        self.entries = take_rows(networks.select("text", "note"), rows)
        self._first_addresses = first_addresses[rows]
        self._last_addresses = last_addresses[rows]
        end_ranks = end_ranks[rows]
        is_farthest = end_ranks == np.maximum.accumulate(end_ranks)
        self._farthest_rows = np.maximum.accumulate(np.where(is_farthest, np.arange(len(end_ranks)), 0))
        """For each row, the one up to it that has the highest last address."""

    def find_addresses(self, addresses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the `addresses` that are in a range, and that range's row for each."""
        preceding_rows = np.searchsorted(self._first_addresses, addresses, "right") - 1
        indices = np.flatnonzero(preceding_rows >= 0)
        rows = self._farthest_rows[preceding_rows[indices]]
        is_match = addresses[indices] <= self._last_addresses[rows]
        return indices[is_match], rows[is_match]


class IndicatorIndex:
    """The `networks` and `domains`, which are rows of `parse_feed`, of the file called `list_name`."""

    def __init__(self, list_name: str, networks: pl.DataFrame, domains: pl.DataFrame) -> None:
        self._list_name = list_name
        networks_by_is_range = {True: networks.filter(pl.col("host_bits") > 0), False: networks.filter(host_bits=0)}
        self._range_indexes = {is_range: _RangeIndex(rows) for is_range, rows in networks_by_is_range.items()}
        domain = pl.col("domain")
        is_repeat = (pl.col("text") == pl.col("text").shift()).fill_null(False)
        domains = (
            domains.select("domain", "has_path", "is_url", "text", "note")
            .sort("domain", "has_path", "is_url", "text", maintain_order=True)
            .filter(~is_repeat)
        )
        has_many_entries = (domain == domain.shift(1 - _MIN_SHARED_HOST_URLS)).fill_null(False)
        self._domains = (
            domains.with_columns(is_shared_host=has_many_entries & pl.col("has_path"))
            .filter(domain.ne_missing(domain.shift()))
            .rechunk()
        )

    def __len__(self) -> int:
        return self._domains.height + sum(index.entries.height for index in self._range_indexes.values())

    def match_addresses(self, addresses: np.ndarray) -> dict[int, Indicator]:
        """Return the entry for each listed address, by its index. A single address takes precedence over a range."""
        matches: dict[int, Indicator] = {}
        for is_range, index in self._range_indexes.items():
            indices, rows = index.find_addresses(addresses)
            if len(indices):
                entries = take_rows(index.entries, rows).rows()
                indicators = [Indicator(self._list_name, text, note, is_range=is_range) for text, note in entries]
                matches.update(zip(indices.tolist(), indicators, strict=True))
        return matches

    def match_names(self, names: pl.Series) -> dict[str, Indicator]:
        """Return the longest listed suffix of each of `names` that has one. A URL covers its host and no subdomain."""
        matches: dict[str, Indicator] = {}
        listed_domains = self._domains["domain"]
        candidates = pl.DataFrame({"name": names, "suffix": names})
        while candidates.height and len(listed_domains):
            rows = listed_domains.search_sorted(candidates["suffix"]).clip(upper_bound=len(listed_domains) - 1)
            candidates = candidates.with_columns(
                is_match=(listed_domains[rows] == candidates["suffix"])
                & (~self._domains["is_url"][rows] | (candidates["name"] == candidates["suffix"]))
            )
            if (is_match := candidates["is_match"]).any():
                entries = self._domains[rows.filter(is_match)].select("text", "note", "domain", "is_shared_host").rows()
                indicators = [Indicator(self._list_name, *entry) for entry in entries]
                matches.update(zip(candidates["name"].filter(is_match), indicators, strict=True))
            parent = pl.col("suffix").str.splitn(".", 2).struct[1]
            candidates = candidates.filter(~is_match).select("name", suffix=parent).drop_nulls()
        return matches


def load_index(path: Path) -> IndicatorIndex:
    """Return the index of the indicator file at `path`, and log the lines that it skips; or raise InputError."""
    try:
        entries = parse_feed(_read_text(path))
        invalid_entries = entries.filter(kind="invalid")
        if invalid_entries.height > entries.height / 2:
            raise ValueError(f"it has {_describe_entries(invalid_entries, 'line')} without an address, domain or URL")
    except OSError as error:
        raise InputError(f"Cannot read the indicator list {path}: {error.strerror}") from None
    except (ValueError, csv.Error) as error:
        raise InputError(f"The indicator list {path} cannot be used: {error}") from None

    networks = entries.filter(kind="network")
    domains = entries.filter(kind="domain")
    is_broad = match_broad_networks(networks)
    is_suffix = match_public_suffixes(domains)
    if invalid_entries.height:
        log.warning(
            "%s: skipped %s without an address, domain or URL", path, _describe_entries(invalid_entries, "line")
        )
    if (broad_entries := pl.concat([networks.filter(is_broad), domains.filter(is_suffix)])).height:
        log.warning("%s: skipped %s that would match ordinary traffic", path, _describe_entries(broad_entries, "value"))
    index = IndicatorIndex(path.name, networks.filter(~is_broad), domains.filter(~is_suffix))
    if not len(index):
        log.warning("%s lists no address or domain to match", path)
    return index


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES or max(content.count(b"\n"), content.count(b"\r")) > MAX_LINES:
        raise ValueError(f"the file is over {MAX_FILE_BYTES >> 20} MB or {MAX_LINES:,} lines; split it")
    if b"\0" in content:
        raise ValueError("the file is not UTF-8 text; extract it if it is an archive, or else save it as UTF-8")
    return content.decode("utf-8-sig", errors="replace")


def _describe_entries(entries: pl.DataFrame, noun: str) -> str:
    line_number, text = entries.sort("line").select("line", "text").row(0)
    return f"{format_count(entries.height, noun)} (line {line_number}: {text[:_MAX_QUOTED_LENGTH]!r})"
