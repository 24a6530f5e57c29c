"""The sink that queues incidents, sampled alerts and judgments for the store, and checkpoints that queue."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Literal, TypeVar

from msgspec import UNSET
from msgspec.structs import replace

from flowsieve.alerts import InputRecord, NetworkSet, decode_record
from flowsieve.common import FlowsieveError, Monitor, Throttle, format_count
from flowsieve.incidents.alert_columns import AlertColumns
from flowsieve.incidents.alert_scanner import ScannedAlerts
from flowsieve.incidents.shard import Shard
from flowsieve.incidents.sinks.base import CheckpointedSink, IncidentUpdate, Sink, SinkState, UnstoredRecords
from flowsieve.incidents.storage.client import RESPONSE_TIMEOUT, StoreClient
from flowsieve.incidents.storage.continuation import ContinuationFinder
from flowsieve.incidents.storage.merging import FileMerger, FollowMerger, IncidentMerger, ServiceMerger
from flowsieve.incidents.storage.metrics import StoreMetrics
from flowsieve.incidents.storage.queue import WriteQueue
from flowsieve.incidents.storage.refresh import RefreshSchedule
from flowsieve.incidents.storage.sampling import MAX_TEXT_LENGTH, AlertSampler, should_store_judgment
from flowsieve.incidents.storage.writer import StoreWriter
from flowsieve.records import AlertView, Incident, JudgmentView
from flowsieve.store import NO_TIMESTAMP, ArchivedRecord, StoreUnavailableError

if TYPE_CHECKING:
    from flowsieve.alerts.allowlist import AllowList

log = logging.getLogger(__name__)

RunMode = Literal["files", "follow", "kafka"]

_Record = TypeVar("_Record", bound=InputRecord)

_MERGER_TYPES: dict[RunMode, type[IncidentMerger]] = {
    "files": FileMerger,
    "follow": FollowMerger,
    "kafka": ServiceMerger,
}
_INPUT_BATCH_SIZE = 512
"""The records of a larger batch do not fit in the CPU's cache."""
_MAX_QUEUED_FROM_FILES = 2000
"""At this count a run over files waits for the writer, which would otherwise compete with it for the GIL."""
_MAX_REFRESHES = 250
"""The incidents that one call of `refresh_incidents` may queue."""
_BACKPRESSURE_LOG_INTERVAL = 600


@dataclass(frozen=True)
class StoreLimits:
    """The limits of a `StoreSink`. Timeouts are in seconds."""

    max_queued_bytes: int = 64 * 1024 * 1024
    response_timeout: float = RESPONSE_TIMEOUT
    """After this, a call that has not returned counts as an outage."""
    flush_timeout: float = 3.0
    """How long a stop or a rebalance waits for the store."""
    file_timeout: float = 35.0
    """How long a run over files waits for a store that commits nothing. It exceeds the store's lock timeout."""


class StoreSink(CheckpointedSink):
    """Writes to the store of `client` from a background thread, which runs until `client` is closed.

    On Kafka and in `analyze --follow`, the caller must stop reading while `is_full`. A run over files is blocked
    instead, and after `file_timeout` it continues without the store and fails in `close`.

    Args:
        client: Provides the store.
        run_mode: Determines how an incident is merged with a stored one.
        gap: The session gap in seconds, for the sample of alerts.
        monitor: Receives the metrics, unless it is None.
        limits: The defaults if None.
    """

    requires_ranking = False
    requires_timelines = True

    def __init__(
        self,
        client: StoreClient,
        run_mode: RunMode,
        gap: float,
        monitor: Monitor | None = None,
        limits: StoreLimits | None = None,
    ) -> None:
        self.client = client
        self._run_mode = run_mode
        self._limits = limits or StoreLimits()
        self._sampler = AlertSampler(gap)
        self._continuation_finder = ContinuationFinder(gap)
        self._stored_ids: dict[str, str] = {}
        """By the id of an incident of this run, that of the stored incident that it continues."""
        self._refresh_schedule = RefreshSchedule()
        self._queue = WriteQueue(self._limits.max_queued_bytes)
        self._writer = StoreWriter(client, self._queue, _MERGER_TYPES[run_mode](), self._limits.response_timeout)
        self._metrics = StoreMetrics(monitor, self._writer, self._queue) if monitor else None
        self._is_outage_logged = False
        self._backpressure_throttle = Throttle(_BACKPRESSURE_LOG_INTERVAL)
        self._has_timed_out = False
        self._discarded_count = 0
        client.add_cleanup(self._writer.stop)
        self._writer.start()

    @property
    def is_full(self) -> bool:
        return self._queue.is_full

    @property
    def is_busy(self) -> bool:
        """Whether there is more to write, and the store is available."""
        return bool(self._queue or self._refresh_schedule.has_backlog) and not self._writer.get_error()

    def assign_ids(self, updates: list[IncidentUpdate]) -> list[IncidentUpdate]:
        first_reports = [update.report for update in updates if update.previous_level is None]
        if first_reports and not self._writer.get_error():
            find_ids = partial(self._continuation_finder.find_stored_ids, incidents=first_reports)
            with suppress(StoreUnavailableError):  # the other outputs continue, and `close` reports a lasting outage
                self._stored_ids |= self.client.call_with_timeout(find_ids, self._limits.response_timeout)
        return list(map(self._apply_stored_ids, updates))

    def write_updates(self, updates: Sequence[IncidentUpdate], now: float) -> None:
        for update in updates:
            self._enqueue_update(update)
            if update.shard_index is not None:
                self._refresh_schedule.record_revision(update.report)

    def refresh_incidents(self, shards: Collection[Shard], home_networks: NetworkSet) -> None:
        """Queue some incidents of `shards` whose current revision this process has not queued, if few are queued.

        Those are the incidents whose reports are backing off, and those of a checkpoint that may predate the store.
        """
        max_count = _MAX_REFRESHES - self._queue.incident_count
        for shard, incident in self._refresh_schedule.select_incidents(shards, max_count):
            self._enqueue_update(self._apply_stored_ids(shard.build_update(incident, home_networks)))
        self._writer.request_write()

    def add_alerts(
        self,
        alerts: AlertColumns,
        text_lengths: Sequence[int],
        get_record: Callable[[int], tuple[AlertView, bytes | str]],
        get_fallback_timestamp: Callable[[int], int],
        shard_index: int | None,
    ) -> None:
        """Queue those of `alerts`, none of which the allow-list matches, that belong to the sample.

        Args:
            alerts: The alerts and revisions.
            text_lengths: The length of each one's complete record. An alert whose text is empty or too long is ignored.
            get_record: Returns the alert and its text for a row of `alerts`. It is called only for the sample.
            get_fallback_timestamp: Returns the `ArchivedRecord.fallback_timestamp` for a row of `alerts`.
            shard_index: The shard whose checkpoint holds the alerts until they are stored.
        """
        rows = [row for row, length in enumerate(text_lengths) if 0 < length <= MAX_TEXT_LENGTH]
        if len(rows) < alerts.row_count:
            alerts = alerts.take_rows(rows)
        timestamps = alerts.timestamps.tolist()
        for index in (alerts.timestamps == NO_TIMESTAMP).nonzero()[0].tolist():
            timestamps[index] = get_fallback_timestamp(rows[index])
        for row in map(rows.__getitem__, self._sampler.select_alerts(alerts, timestamps)):
            self._enqueue_record(ArchivedRecord(*get_record(row), get_fallback_timestamp(row)), shard_index)

    def add_judgment(self, judgment: JudgmentView, text: bytes | str, shard_index: int | None) -> None:
        """Queue `judgment` if it can be about an alert. The other parameters are as for `add_alerts`."""
        if 0 < len(text) <= MAX_TEXT_LENGTH and should_store_judgment(judgment):
            self._enqueue_record(ArchivedRecord(judgment, text, NO_TIMESTAMP), shard_index)

    def sample_records(
        self,
        records: Iterable[tuple[_Record, bytes | str]],
        allowlist: "AllowList | None",
        fallback_timestamp: int = NO_TIMESTAMP,
    ) -> Iterator[_Record]:
        """Yield the record of each `(record, text)`, after passing the alerts and judgments to the sample."""
        iterator = iter(records)
        while batch := list(islice(iterator, _INPUT_BATCH_SIZE)):
            alerts: list[tuple[AlertView, bytes | str]] = [
                (record, text) for record, text in batch if isinstance(record, AlertView)
            ]
            if allowlist and alerts:
                matches = allowlist.match_alerts([alert for alert, _ in alerts])
                alerts = [pair for pair, is_match in zip(alerts, matches, strict=True) if not is_match]
            columns = AlertColumns.from_alerts([alert for alert, _ in alerts])
            text_lengths = [len(text) for _, text in alerts]
            self.add_alerts(columns, text_lengths, alerts.__getitem__, lambda _: fallback_timestamp, None)
            if len(alerts) < len(batch):
                for record, text in batch:
                    if isinstance(record, JudgmentView):
                        self.add_judgment(record, text, None)
            yield from [record for record, _ in batch]

    def sample_scanned_alerts(self, alerts: ScannedAlerts) -> None:
        """Pass `alerts`, which are from a file, to the sample."""
        self.add_alerts(
            alerts.columns,
            alerts.list_line_lengths(),
            lambda row: (alerts[row], alerts.get_line(row)),
            lambda _: NO_TIMESTAMP,
            None,
        )

    def flush(self, now: float, force: bool) -> tuple[()]:
        self._writer.request_write()
        is_handover = force and self._run_mode == "kafka"  # in the other modes, `close` waits
        if is_handover and not self._writer.get_error():
            self._writer.wait_until_empty(self._limits.flush_timeout, self._limits.flush_timeout)
        self._log_state_changes()
        if is_handover and self._queue:
            pending = format_count(len(self._queue), "record")
            log.warning("The store has not confirmed %s; the checkpoints keep them for the next owner", pending)
        if self._metrics:
            self._metrics.update_counters()
        return ()

    def close(self) -> None:
        if self._run_mode == "files" and not self._has_timed_out:
            self._writer.wait_until_empty(self._limits.file_timeout)
        elif not self._writer.get_error():
            self._writer.wait_until_empty(self._limits.flush_timeout)
        if unstored_count := len(self._queue) + self._discarded_count:
            cause = self._writer.get_error() or f"The store {self.client.name} did not respond in time"
            raise FlowsieveError(
                f"{cause}. Could not store {format_count(unstored_count, 'record')}; run the same command again"
            )
        if rejected_count := self._writer.outcome_counts["rejected"]:
            raise FlowsieveError(f"The store {self.client.name} rejected {format_count(rejected_count, 'record')}")

    def restore_state(self, shard_index: int, state: SinkState) -> None:
        unstored_records = state.unstored_records or UnstoredRecords()
        for text, fallback_timestamp in unstored_records.texts:
            record = decode_record(text)
            assert isinstance(record, AlertView | JudgmentView)
            self._queue.add_record(ArchivedRecord(record, text, fallback_timestamp), shard_index)
        for incident in unstored_records.incidents:
            self._queue.add_record(incident, shard_index)

    def save_states(self, states: Mapping[int, SinkState]) -> None:
        records_by_shard: dict[int | None, UnstoredRecords] = {}
        for entry in self._queue.list_entries():
            if entry.shard_index not in states:
                continue
            records = records_by_shard.setdefault(entry.shard_index, UnstoredRecords())
            if isinstance(entry.record, Incident):
                records.incidents.append(entry.record)
            else:
                _, text, fallback_timestamp = entry.record
                records.texts.append((text.encode() if isinstance(text, str) else text, fallback_timestamp))
        for shard_index, state in states.items():
            state.unstored_records = records_by_shard.get(shard_index, UNSET)

    def drop_shards(self, shard_indexes: Collection[int]) -> None:
        self._queue.remove_shards(shard_indexes)
        self._refresh_schedule = RefreshSchedule()  # it counts the removed entries as queued

    def _apply_stored_ids(self, update: IncidentUpdate) -> IncidentUpdate:
        ids = {"id": update.report.id, "merged_into": update.report.merged_into}
        stored_ids = {name: self._stored_ids[own_id] for name, own_id in ids.items() if own_id in self._stored_ids}
        return dataclasses.replace(update, report=replace(update.report, **stored_ids)) if stored_ids else update

    def _enqueue_update(self, update: IncidentUpdate) -> None:
        report = update.report
        incident = replace(report, timeline=report.timeline or update.alert_timeline, change=None)
        self._enqueue_record(incident, update.shard_index)

    def _enqueue_record(self, record: Incident | ArchivedRecord, shard_index: int | None) -> None:
        if self._has_timed_out:
            self._discarded_count += 1
            return
        self._queue.add_record(record, shard_index)
        if self._run_mode == "files" and (len(self._queue) >= _MAX_QUEUED_FROM_FILES or self._queue.is_full):
            self._has_timed_out = not self._writer.wait_until_empty(self._limits.file_timeout)

    def _log_state_changes(self) -> None:
        error = self._writer.get_error()
        if error and not self._is_outage_logged:
            log.error("Error: %s. Its records are queued, and the other outputs continue.", error)
        elif self._is_outage_logged and not error:
            log.info("The store %s is available again", self.client.name)
        self._is_outage_logged = error is not None
        if self._queue.is_full and self._backpressure_throttle.try_acquire():
            pending = format_count(len(self._queue), "record")
            log.warning("Reading is paused until the store accepts some of the %s in its queue", pending)


def find_store_sink(sinks: Iterable[Sink]) -> StoreSink | None:
    """Return the `StoreSink` among `sinks`, or None."""
    return next((sink for sink in sinks if isinstance(sink, StoreSink)), None)
