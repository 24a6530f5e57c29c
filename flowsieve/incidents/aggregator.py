"""Aggregating a stream of alerts into incidents: session windows by key, in bounded memory.

`now` is always the wall-clock time in seconds since 1970. Event times are in microseconds.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

from flowsieve.incidents.aggregator_state import AggregationLimits, AggregatorState
from flowsieve.incidents.alert_assignment import ArrivalLocator, AttackBatch
from flowsieve.incidents.alert_columns import AlertColumns
from flowsieve.incidents.alert_summary import IncidentKey, Note
from flowsieve.incidents.incident_expiry import expire_incidents
from flowsieve.incidents.incident_index import IncidentIndex
from flowsieve.incidents.incident_state import IncidentState
from flowsieve.incidents.withdrawals import WithdrawalTracker


class IncidentAggregator:
    """Maintains the incidents of one file or one shard.

    The arrival indexes of the alerts that it receives must increase.

    Args:
        limits: The session gap and the incident limit.
        state: A restored state to continue from. It is modified in place.
        shard_index: Distinguishes the ids of different shards' overflow incidents.
        has_timelines: Whether each incident gets a `histogram`.
    """

    def __init__(
        self,
        limits: AggregationLimits,
        state: AggregatorState | None = None,
        shard_index: int = 0,
        has_timelines: bool = False,
    ) -> None:
        self.state = state or AggregatorState()
        self._limits = limits
        self._alerts_per_update = max(1, limits.max_incidents // 2)  # an update frees up to half of the capacity
        self._index = IncidentIndex(limits, self.state, shard_index, has_timelines)
        self._withdrawals = WithdrawalTracker(self.state, self._index)

    def add_alerts(self, alerts: AlertColumns, now: float, locate: ArrivalLocator | None = None) -> list[bool]:
        """Add each of `alerts`, or replace its earlier revision. Return False for each duplicate, which is ignored.

        The result does not depend on how a stream is cut into batches.

        Args:
            alerts: Alerts and revisions. One that is not an attack only withdraws the earlier revision.
            now: The wall-clock time.
            locate: Returns an alert's position in Kafka, if `alerts` are from one partition and in offset order.
        """
        is_added = self.state.seen_ids.add_ids(alerts.ids)
        if all(is_added):
            self._add_revisions(alerts, now, locate)
            return is_added
        rows: list[int] = []
        for row, context in enumerate(alerts.contexts):
            if not is_added[row] and context.revision:
                if rows:  # the earlier revision may be among them
                    self._add_revisions(alerts.take_rows(rows), now, locate)
                    rows = []
                is_added[row] = self._withdraw_earlier_revision(alerts, row, now, locate)
            if is_added[row]:
                rows.append(row)
        if rows:
            self._add_revisions(alerts.take_rows(rows), now, locate)
        return is_added

    def add_unique_alerts(self, alerts: AlertColumns, now: float, notes: Mapping[str, Note]) -> None:
        """Add the attacks `alerts` and their `notes`, by id, without deduplication or caching for a withdrawal."""
        for segment in self._split_at_updates(alerts, now):
            self._add_attacks(segment, now, None, notes.get if notes else None)

    def confirm_alert(self, alert_id: str) -> None:
        """Record that the router has confirmed `alert_id`, which frees its entry in the borderline cache."""
        self._withdrawals.confirm_alert(alert_id)

    def add_note(self, alert_id: str, note: Note, now: float) -> None:
        """Attach `note` to the incident of `alert_id`, or store it until a revision that is an attack arrives."""
        alert = self.state.get_alert(alert_id)
        if alert is None or not alert.is_attack:
            self.state.pending_notes.put(alert_id, note)
        elif (incident := self._index.find_alert_incident(alert)) and incident.add_note(alert_id, note):
            incident.record_change(now)

    def update_incidents(self, now: float) -> None:
        """Apply the deferred work: recompute spans, discount misfits, and close and retire incidents."""
        self._withdrawals.recompute_stale_spans()
        state = self.state
        if state.verdicts:
            for incident in state.incidents.values():
                if incident.scope_counts:
                    incident.discount_misfits(state.verdicts)
        expire_incidents(state, self._index, self._limits, now)

    def pop_retired_incidents(self) -> list[IncidentState]:
        """Remove and return the incidents that can no longer change."""
        retired_incidents = self.state.retired_incidents
        self.state.retired_incidents = []
        return retired_incidents

    def _split_at_updates(self, alerts: AlertColumns, now: float) -> Iterator[AlertColumns]:
        """Yield slices of `alerts` for the caller to add, and call `update_incidents` at regular counts of attacks."""
        state = self.state
        start = 0
        while start < alerts.row_count:
            next_update_count = (state.added_alert_count // self._alerts_per_update + 1) * self._alerts_per_update
            stop = start + next_update_count - state.added_alert_count
            yield alerts.slice_rows(start, stop)
            if state.added_alert_count == next_update_count:
                self.update_incidents(now)
            start = stop

    def _add_revisions(self, alerts: AlertColumns, now: float, locate: ArrivalLocator | None) -> None:
        """Add and cache `alerts`, of which no earlier revision is counted."""
        pending_notes = self.state.pending_notes
        get_note = pending_notes.get if pending_notes.current or pending_notes.previous else None
        for segment in self._split_at_updates(alerts, now):
            if all(context.is_attack for context in set(segment.contexts)):
                keys = self._add_attacks(segment, now, locate, get_note)
            else:
                keys = segment.list_keys()
                if rows := [row for row, context in enumerate(segment.contexts) if context.is_attack]:
                    attack_keys = self._add_attacks(segment.take_rows(rows), now, locate, get_note)
                    for row, key in zip(rows, attack_keys, strict=True):
                        keys[row] = key
            self._withdrawals.cache_alerts(segment.build_summaries(keys))

    def _add_attacks(
        self,
        alerts: AlertColumns,
        now: float,
        locate: ArrivalLocator | None,
        get_note: Callable[[str], Note | None] | None,
    ) -> list[IncidentKey]:
        """Add `alerts` and the notes that `get_note` returns for their ids, and return the keys of their incidents."""
        keys = AttackBatch(self.state, self._index, alerts, now, locate).add_to_incidents()
        if get_note:
            self._add_notes(alerts, keys, list(map(get_note, alerts.ids)))
        return keys

    def _add_notes(self, alerts: AlertColumns, keys: Sequence[IncidentKey], notes: Sequence[Note | None]) -> None:
        """Attach `notes` to the incidents of `alerts`. `keys` and `notes` have an element for each row."""
        for row, note in enumerate(notes):
            if note:
                timestamp, arrival_index = alerts.timestamps.item(row), alerts.arrival_indexes.item(row)
                if incident := self._index.find_incident(keys[row], timestamp, arrival_index):
                    incident.add_note(alerts.ids[row], note)

    def _withdraw_earlier_revision(
        self, alerts: AlertColumns, row: int, now: float, locate: ArrivalLocator | None
    ) -> bool:
        """Withdraw the cached revision that `row` of `alerts` replaces. Return False if there is none."""
        earlier_revision = self.state.get_alert(alerts.ids[row])
        if earlier_revision is None or earlier_revision.revision >= alerts.contexts[row].revision:
            return False
        if (incident := self._withdrawals.withdraw_alert(earlier_revision, now)) and locate:
            location = locate(alerts.arrival_indexes.item(row))
            incident.add_start_offset(location.partition, location.offset)
        return True
