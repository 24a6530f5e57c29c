"""Adding a batch of attacks to their incidents, with the same result as adding them one at a time."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from flowsieve.incidents.aggregator_state import AggregatorState
from flowsieve.incidents.alert_columns import AlertColumns, create_row_selector
from flowsieve.incidents.alert_summary import AlertLocation, IncidentKey
from flowsieve.incidents.alert_totals import compute_totals, group_rows
from flowsieve.incidents.incident_expiry import advance_watermark, format_watermark_key
from flowsieve.incidents.incident_index import IncidentIndex
from flowsieve.incidents.incident_state import IncidentState

ArrivalLocator = Callable[[int], AlertLocation]
"""Returns the location of the alert with an arrival index. The alerts are from one partition, in offset order."""

_MIN_GROUPED_ROWS = 64
_MIN_ROWS_PER_KEY = 3
"""With fewer rows, grouping them by key costs more than it saves."""


class AttackBatch:
    """The attacks `alerts`, while they are added to `state` and its `index` at the wall-clock time `now`.

    Each row is first assigned to an incident, whose window then includes it. The totals follow once for each incident.

    Args:
        locate: None unless the alerts are from Kafka.
    """

    def __init__(
        self,
        state: AggregatorState,
        index: IncidentIndex,
        alerts: AlertColumns,
        now: float,
        locate: ArrivalLocator | None,
    ) -> None:
        self._state = state
        self._index = index
        self._alerts = alerts
        self._now = now
        self._locate = locate
        self._uncounted_rows: dict[str, list[int]] = {}
        """By incident id, the rows that its window includes, but not yet its totals."""
        self._watermark_rows: dict[str, list[int]] = defaultdict(list)

    def add_to_incidents(self) -> list[IncidentKey]:
        """Add the alerts, of which there must be one, and return the key of each one's incident. Call it once."""
        alerts = self._alerts
        codes, unique_keys = alerts.factorize_keys()
        keys = list(create_row_selector(codes)(unique_keys))
        if alerts.row_count >= max(_MIN_GROUPED_ROWS, _MIN_ROWS_PER_KEY * len(unique_keys)):
            self._assign_rows(self._assign_groups(codes, unique_keys), keys)
        else:
            self._assign_rows(range(alerts.row_count), keys)
        self._count_rows()
        for watermark_key, rows in self._watermark_rows.items():
            timestamps = alerts.timestamps if len(rows) == alerts.row_count else alerts.timestamps[sorted(rows)]
            advance_watermark(self._state, watermark_key, timestamps, self._now)
        self._state.added_alert_count += alerts.row_count
        return keys

    def _assign_groups(self, codes: list[int], unique_keys: list[IncidentKey]) -> list[int]:
        """Assign the rows of each key that only continues its latest incident, and return the others in order.

        The assigned rows open and merge no incident, so they cannot affect the others.
        """
        unassigned_rows = []
        groups = group_rows(codes, self._alerts.timestamps)
        for key, (rows, first_time, last_time) in zip(unique_keys, groups, strict=True):
            if incident := self._index.extend_latest_incident(key, first_time, last_time):
                self._start_counting(incident, rows)
            else:
                unassigned_rows += rows
        return sorted(unassigned_rows)

    def _assign_rows(self, rows: Sequence[int], keys: list[IncidentKey]) -> None:
        """Assign `rows` in order. `keys` has each row's key, which is replaced if its incident has another."""
        if not rows:
            return
        timestamps = self._alerts.timestamps.tolist()
        arrival_indexes = self._alerts.arrival_indexes.tolist()
        extend_latest_incident = self._index.extend_latest_incident
        uncounted_rows = self._uncounted_rows
        for row in rows:
            timestamp = timestamps[row]
            incident = extend_latest_incident(keys[row], timestamp, timestamp)
            if incident is None:
                incident = self._index.assign_incident(keys[row], timestamp, arrival_indexes[row], self._count_rows)
                keys[row] = incident.key
            if incident.id in uncounted_rows:
                uncounted_rows[incident.id].append(row)
            else:
                self._start_counting(incident, [row])

    def _start_counting(self, incident: IncidentState, rows: list[int]) -> None:
        """Record the first uncounted `rows` of `incident`. Its later rows have higher offsets, and need no location."""
        if self._locate:
            location = self._locate(self._alerts.arrival_indexes.item(rows[0]))
            self._index.record_location(incident, self._alerts.timestamps.item(rows[0]), location)
        self._uncounted_rows[incident.id] = rows

    def _count_rows(self) -> None:
        """Add the uncounted rows to the totals of their incidents."""
        if not self._uncounted_rows:
            return
        all_totals = compute_totals(self._alerts, list(self._uncounted_rows.values()))
        for incident_id, totals in zip(self._uncounted_rows, all_totals, strict=True):
            incident = self._state.incidents[incident_id]
            incident.add_alerts(self._alerts, totals, self._now)
            self._watermark_rows[format_watermark_key(incident.key)] += totals.rows
        self._uncounted_rows.clear()
