"""Closing and retiring the incidents from alerts, by the wall clock and by each sensor's watermark.

`now` is always the wall-clock time in seconds since 1970. Event times are in microseconds.
"""

from itertools import pairwise
from operator import attrgetter

import numpy as np

from flowsieve.alerts import MILLION
from flowsieve.incidents.aggregator_state import AggregationLimits, AggregatorState
from flowsieve.incidents.alert_summary import IncidentKey
from flowsieve.incidents.incident_index import IncidentIndex
from flowsieve.incidents.incident_state import IncidentState
from flowsieve.kafka.repartition import Watermark
from flowsieve.store import NO_TIMESTAMP

_CLOSED_RETENTION = 24 * 3600
"""Seconds for which a closed incident still accepts a late alert or a withdrawal."""
_MIN_CHECKED_TIMESTAMPS = 64
"""Fewer timestamps are observed faster than they are checked for their order."""


def format_watermark_key(key: IncidentKey) -> str:
    """Return the key in `AggregatorState.watermarks`: 1 for replayed or 0 for live traffic, then the sensor."""
    return ("1" if key.replay else "0") + key.sensor


def advance_watermark(state: AggregatorState, watermark_key: str, timestamps: np.ndarray, now: float) -> None:
    """Pass `timestamps`, in the order of their arrival, to the watermark of `watermark_key`."""
    if (
        len(timestamps) >= _MIN_CHECKED_TIMESTAMPS
        and timestamps[-1] <= now * MILLION
        and (timestamps[:-1] <= timestamps[1:]).all()
    ):
        timestamps = timestamps[-2:]  # a watermark is the time that two successive events have reached
    state.watermarks.setdefault(watermark_key, Watermark()).advance(timestamps.tolist(), now)


def expire_incidents(state: AggregatorState, index: IncidentIndex, limits: AggregationLimits, now: float) -> None:
    """Close the incidents in `state` that have ended, and retire those that have expired or whose space is needed."""
    _close_superseded_incidents(state, index, now)
    gap_seconds = limits.gap
    closing_times = {key: watermark.time - limits.gap_microseconds for key, watermark in state.watermarks.items()}
    latest_closing_time = max(closing_times.values(), default=0)
    closed_incidents = [
        incident
        for incident in state.incidents.values()
        if incident.is_closed
        or not incident.alert_count
        or now - incident.update_time > gap_seconds
        or (
            NO_TIMESTAMP < incident.end_time < latest_closing_time
            and incident.end_time < closing_times.get(format_watermark_key(incident.key), 0)
        )
    ]
    for incident in closed_incidents:
        incident.is_closed = True
    _retire_incidents(index, closed_incidents, len(state.incidents) - limits.max_incidents // 2, now)
    _drop_unused_watermarks(state, index)


def _close_superseded_incidents(state: AggregatorState, index: IncidentIndex, now: float) -> None:
    """Close each incident that has a successor with the same key, unless the successor starts in the future."""
    if len(index.incidents_by_key) == len(state.incidents):
        return
    for incidents in index.incidents_by_key.values():
        if len(incidents) > 1:
            for incident, successor in pairwise(incidents):
                incident.is_closed |= incident.end_time != NO_TIMESTAMP and successor.start_time <= now * MILLION


def _retire_incidents(
    index: IncidentIndex, closed_incidents: list[IncidentState], surplus_count: int, now: float
) -> None:
    """Retire the expired `closed_incidents`, and further ones, oldest first, until `surplus_count` are retired."""
    for retired_count, incident in enumerate(sorted(closed_incidents, key=attrgetter("update_time"))):
        if retired_count >= surplus_count and now - incident.update_time < _CLOSED_RETENTION:
            break
        index.retire_incident(incident)


def _drop_unused_watermarks(state: AggregatorState, index: IncidentIndex) -> None:
    if len(state.watermarks) > len(state.incidents):
        used_keys = set(map(format_watermark_key, index.incidents_by_key))
        state.watermarks = {key: watermark for key, watermark in state.watermarks.items() if key in used_keys}
