"""The limits of alert aggregation, and its data, which checkpoints store."""

from dataclasses import dataclass

from msgspec import Struct, field

from flowsieve.alerts import MILLION, FitVerdict
from flowsieve.incidents.alert_summary import AlertSummary, Note
from flowsieve.incidents.caches import DeduplicationFilter, GenerationalCache
from flowsieve.incidents.incident_state import IncidentState
from flowsieve.kafka.repartition import Watermark

AlertCache = GenerationalCache[AlertSummary]


@dataclass(frozen=True)
class AggregationLimits:
    gap: float = 3600
    """Seconds without an alert that end an incident."""
    max_incidents: int = 10_000
    """Above this count, new sources share an overflow incident. Persistent sources may add as many incidents again."""

    @property
    def gap_microseconds(self) -> int:
        return round(self.gap * MILLION)


class AggregatorState(Struct):
    """The aggregator's data. The order of the fields and their `name` keys are part of the checkpoint format."""

    incidents: dict[str, IncidentState] = field(default_factory=dict)
    retired_incidents: list[IncidentState] = field(default_factory=list, name="retired")
    """Incidents that can no longer change, until the caller pops them."""
    seen_ids: DeduplicationFilter = field(default_factory=DeduplicationFilter, name="ids")
    """It covers more alerts than a detector resends after a crash."""
    borderline_alerts: AlertCache = field(default_factory=lambda: GenerationalCache(20_000), name="borderline")
    """Alerts that the router may still revise. Their cache is separate so that other alerts cannot evict them."""
    judged_alerts: AlertCache = field(default_factory=lambda: GenerationalCache(2_000), name="judged")
    """Alerts that the router has judged, and may judge again after a crash."""
    other_alerts: AlertCache = field(default_factory=lambda: GenerationalCache(10_000), name="others")
    pending_confirmations: GenerationalCache[bool] = field(
        default_factory=lambda: GenerationalCache(2_000), name="upheld"
    )
    """The ids of the alerts whose confirmation by the router arrived before the alert."""
    pending_notes: GenerationalCache[Note] = field(default_factory=lambda: GenerationalCache(2_000), name="notes")
    """By alert id, the notes that arrived before their alerts."""
    overflow_counts: GenerationalCache[int] = field(default_factory=lambda: GenerationalCache(20_000), name="crowd")
    """The alert count of each source in an overflow incident."""
    watermarks: dict[str, Watermark] = field(default_factory=dict)
    """By sensor, separately for live and replayed traffic."""
    verdicts: dict[str, FitVerdict] = field(default_factory=dict)
    """By scope. `update_incidents` discounts the alerts in these scopes."""
    added_alert_count: int = field(default=0, name="added")

    @property
    def alert_caches(self) -> tuple[AlertCache, AlertCache, AlertCache]:
        return self.borderline_alerts, self.judged_alerts, self.other_alerts

    def get_alert(self, alert_id: str) -> AlertSummary | None:
        """Return the latest revision of `alert_id`, or None if it is not cached."""
        return (
            self.judged_alerts.get(alert_id) or self.borderline_alerts.get(alert_id) or self.other_alerts.get(alert_id)
        )
