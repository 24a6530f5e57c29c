"""Aggregating the findings of files, which are sorted in the temporary database of `incidents.file_aggregation`."""

import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

from flowsieve.incidents.aggregator_state import AggregationLimits
from flowsieve.incidents.findings.aggregator import FindingAggregator
from flowsieve.incidents.findings.keys import build_finding_key
from flowsieve.incidents.findings.occurrences import is_same_occurrence, normalize_finding
from flowsieve.incidents.findings.state import FindingIncidentState
from flowsieve.incidents.sort_encoding import pack_value, unpack_finding
from flowsieve.kafka.repartition import Watermark
from flowsieve.records import MICROSECONDS_PER_SECOND, Finding

if TYPE_CHECKING:
    from flowsieve.alerts.allowlist import AllowList

_MAX_COMPARED_OCCURRENCES = 16
"""A revision can replace only this many of the latest occurrences of its finding, which keeps the work linear."""
_CREATE_TABLES = """
    CREATE TABLE finding_revisions (sensor, replay, id, revision, is_withdrawn, is_allowed, finding);
    CREATE TABLE findings (sensor, replay, key, last_seen, id, finding);
"""
_SELECT_REVISIONS = """
    SELECT sensor, replay, id, is_allowed, finding FROM finding_revisions
    ORDER BY sensor, replay, id, revision, is_withdrawn
"""
_SELECT_FINDINGS = "SELECT key, finding FROM findings WHERE sensor = ? AND replay = ? ORDER BY key, last_seen, id"
_SELECT_END_TIMES = "SELECT last_seen FROM findings WHERE sensor = ? AND replay = ? ORDER BY last_seen"


class _Revision(NamedTuple):
    finding: Finding
    is_allowed: bool


class FindingSorter:
    """Collects revisions in any order in `database`, and then yields their incidents.

    Attributes:
        finding_count: The number of current findings, after `aggregate_findings`.
        suppressed_count: The number of further ones that `allowlist` matched.
    """

    def __init__(self, database: sqlite3.Connection, allowlist: "AllowList | None") -> None:
        self._database = database
        self._allowlist = allowlist
        self.finding_count = 0
        self.suppressed_count = 0
        database.executescript(_CREATE_TABLES)

    def add_findings(self, findings: Sequence[Finding]) -> None:
        matches = self._allowlist.match_findings(findings) if self._allowlist else [False] * len(findings)
        rows = (
            (item.sensor, item.replay, item.id, item.revision, item.withdrawn, is_allowed, pack_value(item))
            for item, is_allowed in zip(map(normalize_finding, findings), matches, strict=True)
        )
        self._database.executemany("INSERT INTO finding_revisions VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def aggregate_findings(self, limits: AggregationLimits) -> Iterator[FindingIncidentState]:
        """Yield each incident in its final state. It is closed if it was idle when its sensor's last finding ended."""
        self._database.executemany("INSERT INTO findings VALUES (?, ?, ?, ?, ?, ?)", self._build_current_rows())
        self._database.execute("CREATE INDEX findings_by_key ON findings (sensor, replay, key, last_seen, id)")
        now = time.time()
        for stream in self._database.execute("SELECT DISTINCT sensor, replay FROM findings"):
            watermark = Watermark()
            for (end_time,) in self._database.execute(_SELECT_END_TIMES, stream):
                watermark.advance([end_time], now)
            for _, rows in groupby(self._database.execute(_SELECT_FINDINGS, stream), itemgetter(0)):
                for incident in _aggregate_key((unpack_finding(encoded) for _, encoded in rows), limits, now):
                    idle_seconds = (watermark.time - incident.end_time) / MICROSECONDS_PER_SECOND
                    incident.is_closed |= idle_seconds > incident.idle_timeout
                    yield incident

    def _build_current_rows(self) -> Iterator[tuple[str, bool, bytes, int, str, bytes]]:
        """Yield a row of `findings` for each current finding that is not allowed, and count both kinds."""
        for _, rows in groupby(self._database.execute(_SELECT_REVISIONS), itemgetter(0, 1, 2)):
            revisions = (_Revision(unpack_finding(encoded), is_allowed) for *_, is_allowed, encoded in rows)
            for finding, is_allowed in _select_current_revisions(revisions):
                if is_allowed:
                    self.suppressed_count += 1
                    continue
                self.finding_count += 1
                key = pack_value(build_finding_key(finding))
                yield finding.sensor, finding.replay, key, int(finding.last_seen), finding.id, pack_value(finding)


def _select_current_revisions(revisions: Iterable[_Revision]) -> Iterator[_Revision]:
    """Yield the last of each occurrence, unless it is withdrawn. `revisions` has one id, in ascending order."""
    current_revisions: list[_Revision] = []
    for revision in revisions:
        finding = revision.finding
        current_revisions = [
            held
            for held in current_revisions
            if held.finding.revision < finding.revision and not is_same_occurrence(held.finding, finding)
        ]
        if not finding.withdrawn:
            current_revisions.append(revision)
        if len(current_revisions) > _MAX_COMPARED_OCCURRENCES:
            yield current_revisions.pop(0)
    yield from current_revisions


def _aggregate_key(
    findings: Iterable[Finding], limits: AggregationLimits, now: float
) -> Sequence[FindingIncidentState]:
    """Return the incidents of `findings`, which have one key and are in the order in which they ended."""
    aggregator = FindingAggregator(AggregationLimits(limits.gap))
    for finding in findings:
        aggregator.add_unique_finding(finding, now)
    aggregator.update_incidents(now)
    return [*aggregator.pop_retired_incidents(), *aggregator.state.incidents.values()]
