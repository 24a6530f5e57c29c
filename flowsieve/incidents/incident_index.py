"""The incidents of one aggregator by key and time: finding, opening and merging session windows, up to a limit.

Times are in microseconds since 1970.
"""

from bisect import bisect_right
from collections.abc import Callable
from operator import attrgetter

from flowsieve.incidents.aggregator_state import AggregationLimits, AggregatorState
from flowsieve.incidents.alert_histogram import AlertHistogram
from flowsieve.incidents.alert_summary import AlertLocation, AlertSummary, IncidentKey
from flowsieve.incidents.caches import Memo
from flowsieve.incidents.incident_state import IncidentState, compute_incident_id

_PERSISTENT_SOURCE_ALERTS = 10
"""Alerts after which a source leaves the overflow incident, so that a flood of spoofed addresses cannot hide it."""
_MAX_EXTRA_INCIDENTS = 1000
"""Incidents without a source that may exceed the limit, before all further alerts share one catch-all key."""
_OVERFLOW_KEYS = Memo(IncidentKey._make)
_get_start_time = attrgetter("start_time")


class IncidentIndex:
    """Indexes `state.incidents`, which only its methods add to and remove from.

    The parameters are those of `IncidentAggregator`.

    Attributes:
        incidents_by_key: Each list is sorted by start time. Read-only for callers.
    """

    def __init__(
        self, limits: AggregationLimits, state: AggregatorState, shard_index: int, has_timelines: bool
    ) -> None:
        self._max_incidents = limits.max_incidents
        self._gap = limits.gap_microseconds
        self._state = state
        self._shard_index = shard_index
        self._has_timelines = has_timelines
        self.incidents_by_key: dict[IncidentKey, list[IncidentState]] = {}
        for incident in sorted(state.incidents.values(), key=_get_start_time):
            self.incidents_by_key.setdefault(incident.key, []).append(incident)
            if has_timelines and not incident.histogram:
                incident.histogram = AlertHistogram()

    def extend_latest_incident(self, key: IncidentKey, first_time: int, last_time: int) -> IncidentState | None:
        """Extend the latest incident of `key` over alerts from `first_time` to `last_time`, and return it.

        Return None unless each of those alerts belongs to that incident, whatever their order.
        """
        incidents = self.incidents_by_key.get(key)
        if incidents is None:
            return None
        incident = incidents[-1]
        if first_time < incident.start_time or last_time > incident.end_time + self._gap:
            return None
        if last_time > incident.end_time:
            incident.end_time = last_time
        return incident

    def assign_incident(
        self, key: IncidentKey, timestamp: int, arrival_index: int, before_merge: Callable[[], None]
    ) -> IncidentState:
        """Extend the incident within one gap of an alert over it, and return that. At the limit its key differs.

        If there is no such incident, one is opened. If there are two, they are merged after a call of `before_merge`.
        """
        incidents = self.incidents_by_key.get(key)
        if incidents is None:
            index = 0
        else:
            index = bisect_right(incidents, timestamp + self._gap, key=_get_start_time)
            if index and incidents[index - 1].end_time >= timestamp - self._gap:
                incident = incidents[index - 1]
                if index > 1 and incidents[index - 2].end_time >= timestamp - self._gap:
                    before_merge()
                    incident = self._merge_incidents(incidents[index - 2], incident)
                incident.start_time = min(incident.start_time, timestamp)
                incident.end_time = max(incident.end_time, timestamp)
                return incident
        if overflow_key := self._select_overflow_key(key):
            return self.extend_latest_incident(overflow_key, timestamp, timestamp) or self.assign_incident(
                overflow_key, timestamp, arrival_index, before_merge
            )
        return self._open_incident(key, timestamp, arrival_index, index)

    def find_incident(self, key: IncidentKey, timestamp: int, arrival_index: int) -> IncidentState | None:
        """Return the incident whose totals include an attack with these fields, or None if it has retired."""
        incidents = self.incidents_by_key.get(key, ())
        index = bisect_right(incidents, timestamp, key=_get_start_time)
        if index == 0:
            return None
        incident = incidents[index - 1]
        return incident if timestamp <= incident.end_time and arrival_index >= incident.first_arrival_index else None

    def find_alert_incident(self, alert: AlertSummary) -> IncidentState | None:
        """Return the incident whose totals include `alert`, or None if there is none or it has retired."""
        return self.find_incident(alert.key, alert.timestamp, alert.arrival_index) if alert.is_attack else None

    def retire_incident(self, incident: IncidentState) -> None:
        """Move `incident` to `state.retired_incidents`."""
        self._remove_incident(incident)
        self._state.retired_incidents.append(incident)

    def record_location(self, incident: IncidentState, timestamp: int, location: AlertLocation) -> None:
        """Record the `location` of an alert of `incident` whose event time is `timestamp`.

        Until its first report, an incident takes its id from the alert that was produced first. After partitions are
        added to `alerts`, a backlog has a source's alerts in two of them, read in any order.
        """
        if not incident.start_offsets and not incident.change_count:
            incident.opening_timestamp = location.timestamp
        elif (
            location.timestamp < incident.opening_timestamp
            and location.partition not in incident.start_offsets
            and not incident.last_report
        ):
            incident.opening_timestamp = location.timestamp
            new_id = compute_incident_id(incident.key, timestamp, self._gap, self._shard_index)
            if new_id not in self._state.incidents:
                self._state.incidents[new_id] = self._state.incidents.pop(incident.id)
                incident.id = new_id
        incident.add_start_offset(location.partition, location.offset)

    def _select_overflow_key(self, key: IncidentKey) -> IncidentKey | None:
        """Return the key for an alert that would open an incident with `key`, or None if the limit permits that."""
        excess_count = len(self._state.incidents) - self._max_incidents
        if excess_count >= 0 and key.source:
            alert_count = (self._state.overflow_counts.get(key.source) or 0) + 1
            self._state.overflow_counts.put(key.source, alert_count)
            if alert_count < _PERSISTENT_SOURCE_ALERTS or excess_count >= self._max_incidents:
                return _OVERFLOW_KEYS[key.sensor, None, key.category, key.replay, True]
        if excess_count >= self._max_incidents + _MAX_EXTRA_INCIDENTS:  # only unbounded sensors or categories reach it
            catch_all_key = IncidentKey("other", None, "other", key.replay, is_overflow=True)
            if key != catch_all_key:
                return catch_all_key
        return None

    def _open_incident(self, key: IncidentKey, timestamp: int, arrival_index: int, index: int) -> IncidentState:
        """Insert an empty incident, whose first alert has these fields, at `index` among those of `key`."""
        incident_id = compute_incident_id(key, timestamp, self._gap, self._shard_index)
        incident = self._state.incidents[incident_id] = IncidentState(
            incident_id, key, arrival_index, timestamp, timestamp
        )
        if self._has_timelines:
            incident.histogram = AlertHistogram()
        self.incidents_by_key.setdefault(key, []).insert(index, incident)
        return incident

    def _merge_incidents(self, earlier_incident: IncidentState, later_incident: IncidentState) -> IncidentState:
        earlier_incident.merge_incident(later_incident)
        self._remove_incident(later_incident)
        self._state.retired_incidents.append(later_incident.create_merge_tombstone(earlier_incident.id))
        return earlier_incident

    def _remove_incident(self, incident: IncidentState) -> None:
        del self._state.incidents[incident.id]
        incidents = self.incidents_by_key[incident.key]
        del incidents[bisect_right(incidents, incident.start_time, key=_get_start_time) - 1]
        if not incidents:
            del self.incidents_by_key[incident.key]
