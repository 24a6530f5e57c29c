"""Aggregating a stream of findings into incidents, in bounded memory.

The findings of one key share an incident while they follow each other within the *session gap*, which is at least a
day. The incident closes much sooner, when its findings have been silent for their idle timeout, and reopens under the
same id if they resume within the session gap.

`now` is always the wall-clock time in seconds since 1970. Event times are in microseconds.
"""

import hashlib
from operator import attrgetter

import msgspec
from msgspec import Struct, field

from flowsieve.incidents.aggregator_state import AggregationLimits
from flowsieve.incidents.caches import GenerationalCache
from flowsieve.incidents.findings.keys import FindingKey, build_finding_key, build_possible_keys
from flowsieve.incidents.findings.occurrences import (
    MAX_BACKGROUND_LEVEL,
    compute_max_silence,
    get_finding_level,
    normalize_finding,
)
from flowsieve.incidents.findings.state import FindingIncidentState
from flowsieve.records import MICROSECONDS_PER_SECOND, Finding

MAX_HELD_FINDINGS = 32
"""The findings of one incident that are held in full. Weaker ones are only counted."""

MIN_SESSION_GAP = 24 * 3600
"""Seconds. With a day, an incident's id depends only on the date of its first finding, and not on the arrival order."""
_MIN_HELD_FINDINGS = 3
"""The limit that replaces MAX_HELD_FINDINGS while the aggregator holds over two findings for each allowed incident."""
_MAX_OMITTED_FINDINGS = 100_000
_MAX_INCIDENTS_PER_KEY = 16
"""A finding is compared with every incident of its key, so the oldest retires above this count."""
_MAX_EXTRA_INCIDENTS = 1000
"""Shared incidents that may exceed the limit, before all further findings share one sensor name."""
_REVISION_CACHE_SIZE = 20_000


class FindingAggregatorState(Struct):
    """The aggregator's data. The field names are part of the checkpoint format."""

    incidents: dict[str, FindingIncidentState] = field(default_factory=dict)
    retired_incidents: list[FindingIncidentState] = field(default_factory=list)
    """Incidents that can no longer change, until the caller pops them."""
    next_revisions: GenerationalCache[int] = field(default_factory=lambda: GenerationalCache(_REVISION_CACHE_SIZE))
    """For each recent finding, withdrawn ones included, the lowest revision that is not a duplicate."""


class FindingAggregator:
    """Maintains the incidents from the findings of one shard, or of one key in a file.

    Args:
        limits: The minimum idle timeout, and the incident limit.
        state: A restored state to continue from. It is modified in place.
        shard_index: Distinguishes the ids of different shards' overflow incidents.
    """

    def __init__(
        self, limits: AggregationLimits, state: FindingAggregatorState | None = None, shard_index: int = 0
    ) -> None:
        self.state = state or FindingAggregatorState()
        self._limits = limits
        self._shard_index = shard_index
        self._session_gap_seconds = max(limits.gap, MIN_SESSION_GAP)
        self._session_gap = round(self._session_gap_seconds * MICROSECONDS_PER_SECOND)
        self._incidents_by_key: dict[FindingKey, list[FindingIncidentState]] = {}
        """Each list is in the order of opening."""
        self._held_count = 0
        self._omitted_count = 0
        for incident in self.state.incidents.values():
            self._incidents_by_key.setdefault(incident.key, []).append(incident)
            self._update_totals(incident, 1)

    def add_finding(self, finding: Finding, now: float) -> bool:
        """Add, replace or withdraw `finding`. Return False, and change nothing, unless it is the latest revision."""
        finding = normalize_finding(finding)
        cache_key = f"{finding.replay:d}{finding.id}/{finding.sensor}"
        related_incidents = [
            incident for key in build_possible_keys(finding) for incident in self._incidents_by_key.get(key, ())
        ]
        held_revisions = [held for incident in related_incidents for held in incident.findings if held.id == finding.id]
        next_revisions = [held.revision + 1 for held in held_revisions]
        if finding.revision < max(self.state.next_revisions.get(cache_key) or 0, 0, *next_revisions):
            return False
        self.state.next_revisions.put(cache_key, finding.revision + 1)
        previous_incident = None
        for incident in related_incidents:
            self._update_totals(incident, -1)
            if incident.remove_occurrence(finding):
                incident.change_count += 1
                previous_incident = incident
            self._update_totals(incident, 1)
        if not finding.withdrawn:
            is_activity = all(
                finding.last_seen > held.last_seen or get_finding_level(finding) > get_finding_level(held)
                for held in held_revisions
            )
            self._add_to_incident(self._select_for_revision(finding, previous_incident), finding, now, is_activity)
        return True

    def add_unique_finding(self, finding: Finding, now: float) -> None:
        """Add `finding`, which is already normalized and replaces no other."""
        self._add_to_incident(self._select_incident(build_finding_key(finding), finding), finding, now, True)

    def update_incidents(self, now: float) -> None:
        """Close the incidents that are empty, idle or superseded, and retire the old ones."""
        closed_incidents = []
        for incidents in self._incidents_by_key.values():
            # An incident in the future has a wrong timestamp, and must not close the others.
            latest_end_time = max(
                (
                    item.end_time
                    for item in incidents
                    if item.findings and item.end_time <= now * MICROSECONDS_PER_SECOND
                ),
                default=0,
            )
            for incident in incidents:
                is_idle = now - incident.activity_time > incident.idle_timeout
                incident.is_closed |= is_idle or not incident.findings or incident.end_time < latest_end_time
                if incident.is_closed:
                    closed_incidents.append(incident)
        surplus_count = len(self.state.incidents) - self._limits.max_incidents // 2
        for index, incident in enumerate(sorted(closed_incidents, key=attrgetter("activity_time"))):
            if index >= surplus_count and now - incident.activity_time < 2 * self._session_gap_seconds:
                break
            self._retire_incident(incident)

    def pop_retired_incidents(self) -> list[FindingIncidentState]:
        """Remove and return the incidents that can no longer change."""
        retired_incidents = self.state.retired_incidents
        self.state.retired_incidents = []
        return retired_incidents

    def _add_to_incident(self, incident: FindingIncidentState, finding: Finding, now: float, is_activity: bool) -> None:
        """Add `finding` to `incident`, which reopens if `is_activity`."""
        if is_activity or not incident.activity_time:
            incident.is_closed = False
            incident.activity_time = now
        max_silence = min(compute_max_silence(finding), self._session_gap_seconds)
        incident.idle_timeout = max(incident.idle_timeout, self._limits.gap, max_silence)
        incident.change_count += 1
        is_full = self._held_count >= 2 * self._limits.max_incidents
        can_count_omitted = self._omitted_count < _MAX_OMITTED_FINDINGS
        self._update_totals(incident, -1)
        incident.add_finding(finding)
        if len(incident.findings) > (_MIN_HELD_FINDINGS if is_full else MAX_HELD_FINDINGS):
            incident.omit_weakest_finding(keep_count=can_count_omitted)
        self._update_totals(incident, 1)

    def _select_for_revision(self, finding: Finding, previous: FindingIncidentState | None) -> FindingIncidentState:
        """Return the incident for `finding`, preferring the one that had its `previous` revision."""
        key = build_finding_key(finding)
        if previous and previous.key == key and previous.is_joinable(finding, self._session_gap):
            return previous
        return self._select_incident(key, finding)

    def _select_incident(self, key: FindingKey, finding: Finding) -> FindingIncidentState:
        """Return the newest incident of `key` that `finding` can join. Otherwise open one, or use a shared one."""
        incidents = self._incidents_by_key.get(key, [])
        for incident in reversed(incidents):
            if incident.is_joinable(finding, self._session_gap):
                return incident
        max_incidents = self._limits.max_incidents
        excess_count = len(self.state.incidents) - max_incidents
        if key.grouping == "host" and excess_count >= 0:
            if get_finding_level(finding) <= MAX_BACKGROUND_LEVEL or excess_count >= max_incidents:
                return self._select_incident(key._replace(host=None, grouping="overflow"), finding)
        elif excess_count >= max_incidents + _MAX_EXTRA_INCIDENTS and key.sensor != "other":
            return self._select_incident(key._replace(sensor="other"), finding)
        return self._open_incident(key, finding)

    def _open_incident(self, key: FindingKey, finding: Finding) -> FindingIncidentState:
        incidents = self._incidents_by_key.setdefault(key, [])
        # A finding that continues from an earlier incident must not give its successor the same start and id.
        earlier_end_times = [item.end_time for item in incidents if item.end_time <= finding.last_seen]
        start_time = max([finding.first_seen, *earlier_end_times])
        interval_index = start_time // self._session_gap
        while (incident_id := self._compute_incident_id(key, interval_index)) in self.state.incidents:
            interval_index += 1
        end_time = int(finding.last_seen)
        incident = FindingIncidentState(incident_id, key, int(start_time), end_time, opening_time=end_time)
        self.state.incidents[incident_id] = incident
        incidents.append(incident)
        if len(incidents) > _MAX_INCIDENTS_PER_KEY:
            self._retire_incident(incidents[0])
        return incident

    def _compute_incident_id(self, key: FindingKey, interval_index: int) -> str:
        """Return an id that no incident from alerts has, even if its category is spelled the same."""
        shard_index = self._shard_index if key.grouping == "overflow" else 0
        identity = msgspec.json.encode(("findings", key, self._session_gap, interval_index, shard_index))
        return f"inc-{hashlib.blake2b(identity, digest_size=8).hexdigest()}"

    def _retire_incident(self, incident: FindingIncidentState) -> None:
        incident.is_closed = True
        del self.state.incidents[incident.id]
        incidents = self._incidents_by_key[incident.key]
        incidents.remove(incident)
        if not incidents:
            del self._incidents_by_key[incident.key]
        self._update_totals(incident, -1)
        self.state.retired_incidents.append(incident)

    def _update_totals(self, incident: FindingIncidentState, sign: int) -> None:
        self._held_count += sign * len(incident.findings)
        self._omitted_count += sign * len(incident.omitted_findings)
