"""Caching recent alerts, so that a later revision can subtract them from their incidents."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter

from flowsieve.incidents.aggregator_state import AggregatorState, AlertCache
from flowsieve.incidents.alert_summary import AlertSummary, IncidentKey
from flowsieve.incidents.incident_index import IncidentIndex
from flowsieve.incidents.incident_state import IncidentState, extend_span

_get_timestamp = attrgetter("timestamp")


class WithdrawalTracker:
    """Maintains the alert caches of `state`, and the spans of the incidents in `index` that depend on them."""

    def __init__(self, state: AggregatorState, index: IncidentIndex) -> None:
        self._state = state
        self._index = index
        self._stale_span_keys: set[IncidentKey] = set()
        """The keys of the incidents whose first or last alert has been withdrawn."""

    def cache_alerts(self, alerts: Sequence[AlertSummary]) -> None:
        """Add each of `alerts` to the cache for its stage of review by the router."""
        state = self._state
        judged_alerts, borderline_alerts, other_alerts = [], [], []
        for alert in alerts:
            if alert.revision > 1 or (alert.is_borderline and state.pending_confirmations.pop(alert.id)):
                judged_alerts.append(alert)
            elif alert.is_borderline or alert.revision:  # a late answer of the LLM may follow the vote's revision
                borderline_alerts.append(alert)
            else:
                other_alerts.append(alert)
        self._add_to_cache(state.judged_alerts, judged_alerts)
        self._add_to_cache(state.borderline_alerts, borderline_alerts)
        self._add_to_cache(state.other_alerts, other_alerts)

    def confirm_alert(self, alert_id: str) -> None:
        """Record that the router has confirmed `alert_id`, which frees its entry in the borderline cache."""
        if alert := self._state.borderline_alerts.pop(alert_id):
            self._add_to_cache(self._state.judged_alerts, [alert])
        else:
            self._state.pending_confirmations.put(alert_id, True)

    def withdraw_alert(self, alert: AlertSummary, now: float) -> IncidentState | None:
        """Remove the cached `alert` at the wall-clock time `now`, and return the incident that included it, if any."""
        if incident := self._index.find_alert_incident(alert):
            incident.subtract_alert(alert)
            incident.notes.pop(alert.id, None)
            if alert.timestamp in (incident.alert_span or ()):
                self._stale_span_keys.add(incident.key)
            incident.record_change(now)
        for cache in self._state.alert_caches:
            cache.pop(alert.id)
        return incident

    def recompute_stale_spans(self) -> None:
        """Recompute the `alert_span` of all incidents with a stale key, in one pass over the cached alerts."""
        if not self._stale_span_keys:
            return
        for key in self._stale_span_keys:
            for incident in self._index.incidents_by_key.get(key, ()):
                incident.alert_span = incident.evicted_span
        for cache in self._state.alert_caches:
            for alert in cache.values():
                if alert.key in self._stale_span_keys and (alert_incident := self._index.find_alert_incident(alert)):
                    alert_incident.alert_span = extend_span(alert_incident.alert_span, alert.timestamp)
        self._stale_span_keys.clear()

    def _add_to_cache(self, cache: AlertCache, alerts: Sequence[AlertSummary]) -> None:
        """Add `alerts` to `cache`. The alerts that this evicts can no longer be withdrawn."""
        if not alerts:
            return
        find_incident = self._index.find_alert_incident
        evicted_by_key: dict[IncidentKey, list[AlertSummary]] = defaultdict(list)
        for alert in cache.put_all([alert.id for alert in alerts], alerts):
            evicted_by_key[alert.key].append(alert)
        for evicted_alerts in evicted_by_key.values():
            if len(evicted_alerts) > 2:
                evicted_alerts.sort(key=_get_timestamp)
                first_incident = find_incident(evicted_alerts[0])
                if first_incident and first_incident is find_incident(evicted_alerts[-1]):
                    del evicted_alerts[1:-1]  # they are within the span of the other two
            for alert in evicted_alerts:
                if incident := find_incident(alert):
                    incident.evicted_span = extend_span(incident.evicted_span, alert.timestamp)
