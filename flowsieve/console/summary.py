"""The summary of a period, for the report and the API."""

import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from flowsieve.records import (
    MICROSECONDS_PER_SECOND,
    REPORTED_STATES,
    SECONDS_PER_DAY,
    SEVERITIES,
    TRIAGE_STATES,
    HostRisk,
)
from flowsieve.store import (
    IncidentQuery,
    Store,
    StoredIncident,
    count_incident_facets,
    count_incidents_over_time,
    list_incidents,
    rank_hosts_in_period,
)

_TOP_HOST_COUNT = 10
_TOP_INCIDENT_COUNT = 20
_MAX_STEP_COUNT = 100
_STEP_CHOICES_SECONDS = (60, 300, 900, 3600, 3 * 3600, 6 * 3600, SECONDS_PER_DAY, 7 * SECONDS_PER_DAY)


@dataclass(frozen=True, kw_only=True)
class PeriodSummary:
    """The incidents that overlap the period from `since` up to `until`, in microseconds since 1970.

    The counts include every triage state. `top_hosts` and `top_incidents` omit false positives and silenced incidents.

    Attributes:
        by_severity: Every severity, highest first. `by_state` has every state.
        by_category: The categories that occur, most frequent first. Likewise `by_sensor`.
        timeline: For the start of each interval of `step_seconds`, in order and without gaps, the incidents that were
            last seen in it by severity. One that continued after the period counts in the last interval.
    """

    since: int
    until: int
    incident_count: int
    by_severity: dict[str, int]
    by_state: dict[str, int]
    by_category: dict[str, int]
    by_sensor: dict[str, int]
    step_seconds: int
    timeline: dict[int, Counter[str]]
    top_hosts: list[HostRisk]
    top_incidents: list[StoredIncident]


def summarize_period(store: Store, since: int, until: int) -> PeriodSummary:
    query = IncidentQuery(since=since, until=until)
    step_seconds = select_step_seconds((until - since) / MICROSECONDS_PER_SECOND)
    with ThreadPoolExecutor(1) as executor:  # over a long period, the ranking takes as long as the counts together
        top_hosts = executor.submit(rank_hosts_in_period, store, since, until, _TOP_HOST_COUNT)
        facets = count_incident_facets(store, query)
        timeline = build_timeline(store, since, until, step_seconds)
    return PeriodSummary(
        since=since,
        until=until,
        incident_count=facets["state"].total(),
        by_severity={severity: facets["severity"][severity] for severity in reversed(SEVERITIES)},
        by_state={state: facets["state"][state] for state in TRIAGE_STATES},
        by_category=dict(facets["category"].most_common()),
        by_sensor=dict(facets["sensor"].most_common()),
        step_seconds=step_seconds,
        timeline=timeline,
        top_hosts=top_hosts.result(),
        top_incidents=list_incidents(store, replace(query, states=REPORTED_STATES, limit=_TOP_INCIDENT_COUNT)),
    )


def select_step_seconds(period_seconds: float) -> int:
    """Return the shortest round interval that divides the period into at most `_MAX_STEP_COUNT` steps."""
    min_step, longest_choice = period_seconds / _MAX_STEP_COUNT, _STEP_CHOICES_SECONDS[-1]
    fallback_step = longest_choice * math.ceil(min_step / longest_choice)
    return next((step for step in _STEP_CHOICES_SECONDS if step >= min_step), fallback_step)


def build_timeline(store: Store, since: int, until: int, step_seconds: int) -> dict[int, Counter[str]]:
    """Return `PeriodSummary.timeline`."""
    step = step_seconds * MICROSECONDS_PER_SECOND
    start_times = range(since - since % step, max(until, since + 1), step)
    timeline: dict[int, Counter[str]] = {start_time: Counter() for start_time in start_times}
    query = IncidentQuery(since=since, until=until)
    for start_time, counts in count_incidents_over_time(store, query, step_seconds).items():
        timeline[min(start_time, start_times[-1])].update(counts)
    return timeline
