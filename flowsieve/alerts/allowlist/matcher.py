"""Matching alerts and findings against an allow-list file that is reloaded when it changes."""

import logging
import time
from collections.abc import Collection, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flowsieve.alerts.addresses import NetworkSet
from flowsieve.alerts.allowlist.categories import CategoryChecker
from flowsieve.alerts.allowlist.entries import Entry, read_entries
from flowsieve.alerts.allowlist.index import AllowListIndex, ColumnGetter
from flowsieve.common import Clock, InputError, Monitor, Reloader, get_file_version, is_file_settled
from flowsieve.records import AlertView, Finding

log = logging.getLogger(__name__)


class _IndexedEntries(NamedTuple):
    entries: list[Entry]
    search_index: AllowListIndex


class AllowList:
    """The last valid version of the allow-list at `path`.

    Args:
        path: The CSV file.
        monitor: Receives the gauges `allow_list_entries` and `allow_list_broken`.
        poll_interval: Minimum seconds between checks for a change.
        settle_time: Seconds for which the file must be unchanged before a reload, so that no partial write is read.
        clock: Measures `poll_interval`.

    Raises:
        InputError: The file is unreadable or invalid, and there is no earlier version to use.
    """

    def __init__(
        self,
        path: Path,
        monitor: Monitor | None = None,
        *,
        poll_interval: float = 0.5,
        settle_time: float = 0.3,
        clock: Clock = time.monotonic,
    ) -> None:
        self._path = path
        self._categories: CategoryChecker | None = None
        self._reloader = Reloader(
            lambda: _load_allowlist(path, self._categories),
            partial(get_file_version, path),
            poll_interval,
            is_settled=partial(is_file_settled, path, settle_time),
            clock=clock,
        )
        if monitor:
            entries_gauge = monitor.create_gauge("allow_list_entries", "Allow-list entries that have not expired.")
            entries_gauge.set_function(lambda: len(self._get_active_entries()))
            broken_gauge = monitor.create_gauge(
                "allow_list_broken", "1 while the file is unusable and the last good list applies."
            )
            broken_gauge.set_function(lambda: self._reloader.error is not None)

    def set_attack_classes(self, attack_classes: Collection[str]) -> None:
        """Check the categories of later versions, against the behavior categories and the model's `attack_classes`."""
        self._categories = CategoryChecker(attack_classes)

    def check_categories(self, attack_classes: Collection[str]) -> None:
        """Like `set_attack_classes`, but also check the current version; raise InputError for a misspelled category."""
        checker = self._categories = CategoryChecker(attack_classes)
        if not all(checker.is_known(entry.category) for entry in self._reloader.current.entries if entry.category):
            read_entries(self._path, checker)  # entries have no line numbers

    def reload_if_changed(self) -> None:
        """Reload the file if it changed, and log the result. This is cheap enough to call for every batch."""
        if not self._reloader.poll_for_update():
            return
        entry_count = len(self._reloader.current.entries)
        if error := self._reloader.error:
            log.warning("%s. Keeping the last good list, of %d entries.", error, entry_count)
        else:
            log.info("Reloaded the allow-list %s: %d entries", self._path, entry_count)

    def match_records(self, get_values: ColumnGetter, record_count: int) -> np.ndarray:
        """Return a mask of the records that an entry matches. See `AllowListIndex.match_records`."""
        self.reload_if_changed()
        return self._reloader.current.search_index.match_records(get_values, record_count, time.time())

    def match_alerts(self, alerts: Sequence[AlertView]) -> list[bool]:
        """Return whether each of the decoded `alerts` is allowed.

        A withdrawal never matches, because the alert that it withdraws may predate the entry.
        """

        def get_values(field_name: str, indices: np.ndarray) -> list[object]:
            return [getattr(alerts[index], field_name, None) for index in indices.tolist()]

        is_matched = self.match_records(get_values, len(alerts))
        return [
            is_match and alert.verdict == "attack" for alert, is_match in zip(alerts, is_matched.tolist(), strict=True)
        ]

    def match_findings(self, findings: Sequence[Finding]) -> list[bool]:
        """Return whether each of `findings` is allowed. A withdrawal never matches.

        An entry's condition fails if the finding lacks that field, as a scan of many hosts lacks `dst_ip`. Domain
        entries allow a finding only if they cover all of its `names` between them, since an address can be shared.
        """
        names = [finding.names or (None,) for finding in findings]
        finding_indices = np.repeat(np.arange(len(findings)), list(map(len, names)))
        domains = list(chain.from_iterable(names))

        def get_values(field_name: str, indices: np.ndarray) -> list[object]:
            if field_name == "domain":
                return [domains[index] for index in indices.tolist()]
            return [getattr(findings[index], field_name) for index in finding_indices[indices].tolist()]

        is_allowed = np.array([not finding.withdrawn for finding in findings], bool)
        is_allowed[finding_indices[~self.match_records(get_values, len(finding_indices))]] = False
        return is_allowed.tolist()

    def get_source_networks(self) -> NetworkSet:
        """Return the sources of all unexpired entries, regardless of those entries' other conditions."""
        self.reload_if_changed()
        return NetworkSet(entry.source for entry in self._get_active_entries() if entry.source)

    def _get_active_entries(self) -> list[Entry]:
        now = time.time()
        return [entry for entry in self._reloader.current.entries if entry.expires > now]


def _load_allowlist(path: Path, categories: CategoryChecker | None) -> _IndexedEntries:
    entries = read_entries(path, categories)
    try:
        return _IndexedEntries(entries, AllowListIndex(entries))
    except ValueError as error:
        raise InputError(f"The allow-list {path} cannot be used: {error}") from None
