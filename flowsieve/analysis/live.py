"""Analyzing logs as they grow and traffic as it is captured, without Kafka and without stored positions."""

import logging
import math
import os
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from msgspec.structs import replace

from flowsieve.analysis.inputs import check_flow_fields
from flowsieve.analysis.pipeline import DetectionPipeline
from flowsieve.analysis.ranking_view import has_min_severity
from flowsieve.analysis.result import AnalysisResult
from flowsieve.analysis.settings import AnalysisSettings
from flowsieve.analysis.timelines import TimelineCollector
from flowsieve.common import FlowsieveError, Pacer, Throttle, format_count
from flowsieve.flows import FlowBatch
from flowsieve.flows.sources import capture as captures
from flowsieve.flows.sources.follow import FollowTarget, LogFollower, create_position, resolve_target_path
from flowsieve.incidents import AggregationLimits, LiveAggregator
from flowsieve.incidents.sinks import IncidentUpdate, Sink
from flowsieve.incidents.storage import find_store_sink
from flowsieve.presentation import escape_unprintable
from flowsieve.ranking import sort_incidents
from flowsieve.records import MICROSECONDS_PER_SECOND, SEVERITIES, Incident

if TYPE_CHECKING:
    from flowsieve.analysis.summaries import LiveSummaries

log = logging.getLogger(__name__)

Change = Literal["new", "escalated", "lowered", "withdrawn", "summarized"]

_MAX_RETAINED_INCIDENTS = 10_000
_MIN_BACKLOG_RECORDS = 1000
"""A smaller batch shows that the reader has caught up with the writer."""
_MIN_ADVICE_FLOWS = 1000
"""The first few flows say too little about the home networks."""
_DROP_REMEDY = "Give the sensor more CPU time, or mirror less traffic to it."


@dataclass(frozen=True)
class LiveSchedule:
    """The intervals of a `LiveAnalysis`, in seconds, and its limit on CPU use."""

    poll_interval: float = 0.25
    evaluation_interval: float = 1.0
    snapshot_interval: float = 10.0
    warning_interval: float = 60.0
    drain_timeout: float = 2.0
    """After a request to stop, the maximum time spent on records that are already in the logs."""
    max_cpu_share: float = 0.2
    """For each of evaluations, snapshots and small batches. An interval grows until its task stays within this."""


class IncidentHistory:
    """The latest revision of each incident since the start. Above `max_count`, the least severe are dropped.

    Args:
        min_severity: An incident is announced once it reaches this severity.
    """

    def __init__(self, min_severity: str, max_count: int = _MAX_RETAINED_INCIDENTS) -> None:
        self._min_severity = min_severity
        self._max_count = max_count
        self._incidents: dict[str, Incident] = {}

    @property
    def incident_ids(self) -> Collection[str]:
        return self._incidents.keys()

    def add_revision(self, incident: Incident) -> Change | None:
        """Store `incident`, and return what to announce about it, if anything."""
        previous = self._incidents.pop(incident.id, None)
        was_announced = previous is not None and has_min_severity(previous.severity, self._min_severity)
        if not incident.alerts or incident.merged_into:
            return "withdrawn" if was_announced else None
        self._incidents[incident.id] = replace(incident, change=None)
        if len(self._incidents) > self._max_count:
            retained_incidents = self.list_incidents()[: self._max_count * 9 // 10]
            self._incidents = {retained.id: retained for retained in retained_incidents}
        if previous is None or not was_announced:
            return "new" if has_min_severity(incident.severity, self._min_severity) else None
        level_change = SEVERITIES.index(incident.severity) - SEVERITIES.index(previous.severity)
        if level_change:
            return "escalated" if level_change > 0 else "lowered"
        return "summarized" if incident.triage != previous.triage else None

    def list_incidents(self) -> list[Incident]:
        """Return the incidents, most severe first."""
        return sort_incidents(self._incidents.values())


class LiveAnalysis:
    """Follows logs from the beginning of their current files, through rotation, until `request_stop`.

    Args:
        paths: File names, glob patterns and directories.
        settings: What decides the incidents.
        min_severity: An incident is announced once it reaches this severity.
        schedule: The defaults if None.
        output_path: A file that the caller writes. It is not followed.
        sinks: They receive every report, whatever its severity, and the caller closes them.
        capture: An interface to read beside the logs. `run_until_stopped` starts it, and also returns if it fails.
        summaries: Adds an LLM's summaries, each as a further revision.
    """

    def __init__(
        self,
        paths: Sequence[str | os.PathLike[str]],
        settings: AnalysisSettings,
        min_severity: str,
        schedule: LiveSchedule | None = None,
        output_path: Path | None = None,
        sinks: Sequence[Sink] = (),
        capture: "captures.LiveCapture | None" = None,
        summaries: "LiveSummaries | None" = None,
    ) -> None:
        self._summaries = summaries
        self._has_model = settings.model is not None
        self._schedule = schedule or LiveSchedule()
        self._timelines = TimelineCollector()
        self._sinks = [self._timelines, *sinks]
        self._store_sink = find_store_sink(sinks)
        self._pipeline = DetectionPipeline(settings, self._store_sink)
        converter = self._pipeline.converter
        target_paths = dict.fromkeys(map(resolve_target_path, paths))
        targets = [FollowTarget(path, create_position(), output_path) for path in target_paths]
        self._target_paths = set(map(str, target_paths))
        self._follower = LogFollower(
            targets, converter.options, selection=converter.selection, converter=converter.convert_batch
        )
        self._capture = capture
        self._capture_reader = capture and captures.LiveReader(capture, converter.convert_batch, converter.selection)
        self._aggregator = LiveAggregator(
            AggregationLimits(), settings.behavior.home_networks, settings.allowlist, has_timelines=True
        )
        self._history = IncidentHistory(min_severity)
        self._warning_throttle = Throttle(self._schedule.warning_interval)
        self._logged_warning_count = 0
        self._logged_rejection_count = 0
        self._is_snapshot_stale = True
        self._stop_deadline: float | None = None

    def request_stop(self) -> None:
        """Make `run_until_stopped` return soon. This is safe in a signal handler and in another thread."""
        self._stop_deadline = time.monotonic() + self._schedule.drain_timeout
        if self._capture:
            self._capture.request_stop()

    def run_until_stopped(
        self,
        announce_change: Callable[[Incident, Change], None],
        save_snapshot: Callable[[AnalysisResult], None] | None = None,
    ) -> AnalysisResult:
        """Return the result of everything since the start.

        Args:
            announce_change: Receives each incident that is new, or whose severity or summary has changed.
            save_snapshot: Receives the result so far, now and then while it changes. It may raise FlowsieveError.

        Raises:
            InputError: The log that the user named is unreadable, or has no times or addresses, or the capture cannot
                start.
        """
        schedule = self._schedule

        def evaluate_records(force: bool = False) -> None:
            self._aggregator.add_records(self._pipeline.evaluate_behavior())
            updates = self._aggregator.pop_updates(force=force)
            for sink in self._sinks:
                updates = sink.assign_ids(updates)
            if summaries := self._summaries:
                updates = list(map(summaries.attach_summary, updates))
            self._publish_updates(updates, force, announce_change)
            if summaries and (
                updates := summaries.collect_updates(self._history.list_incidents, self._timelines.get_timeline)
            ):
                self._publish_updates(updates, force, announce_change)
            self._timelines.retain_incidents(self._history.incident_ids)

        def update_snapshot() -> None:
            if save_snapshot and self._is_snapshot_stale:
                try:
                    save_snapshot(self._build_result())
                except FlowsieveError as error:  # a full disk must not end the detection
                    log.warning("%s; trying again later", error)
                else:
                    self._is_snapshot_stale = False

        def create_pacer(min_interval: float) -> Pacer:
            return Pacer(schedule.max_cpu_share, min_interval, math.inf, time.monotonic, time.process_time)

        tasks: list[tuple[Callable[[], None], Pacer]] = [
            (evaluate_records, create_pacer(schedule.evaluation_interval)),
            (update_snapshot, create_pacer(schedule.snapshot_interval)),
        ]
        with self._capture or nullcontext():
            self._read_until_stopped(tasks)
        while batch := self._read_capture():  # the flows that were still open, whatever the drain timeout
            self._add_batch(batch)
        evaluate_records(force=True)
        if self._summaries:
            self._summaries.log_totals()
        return self._build_result()

    def _publish_updates(
        self, updates: Sequence[IncidentUpdate], force: bool, announce_change: Callable[[Incident, Change], None]
    ) -> None:
        self._write_to_sinks(updates, force)
        for update in updates:
            self._is_snapshot_stale = True
            incident = self._summaries.renumber_revision(update.report) if self._summaries else update.report
            if change := self._history.add_revision(incident):
                announce_change(incident, change)

    def _write_to_sinks(self, updates: Sequence[IncidentUpdate], force: bool) -> None:
        now = time.time()
        for sink in self._sinks:
            if updates:
                sink.write_updates(updates, now)
            sink.flush(now, force)
        if self._store_sink and not force:
            self._aggregator.refresh_store(self._store_sink)

    def _read_until_stopped(self, tasks: Sequence[tuple[Callable[[], None], Pacer]]) -> None:
        with closing(self._follower.read_batches()) as log_batches:
            while True:
                if self._capture and self._capture.is_finished and self._stop_deadline is None:
                    self.request_stop()
                stop_deadline = self._stop_deadline  # before the read, which then covers all earlier records
                start_cpu_time = time.process_time()
                is_paused = self._store_sink is not None and self._store_sink.is_full
                batches = [] if is_paused else list(filter(None, [next(log_batches), self._read_capture()]))
                for batch in batches:
                    self._add_batch(batch)
                cpu_seconds = time.process_time() - start_cpu_time
                if stop_deadline is not None:
                    if not batches or time.monotonic() >= stop_deadline:
                        return
                    continue
                for action, pacer in tasks:
                    if pacer.is_due:
                        with pacer.measure_cpu_time():
                            action()
                        pacer.schedule_next_run()
                self._log_warnings()
                time.sleep(self._compute_pause(batches, cpu_seconds))

    def _read_capture(self) -> FlowBatch | None:
        return self._capture_reader.read_batch() if self._capture_reader else None

    def _compute_pause(self, batches: Sequence[FlowBatch], cpu_seconds: float) -> float:
        """Return the seconds to wait after `batches`. Without a pause, a steady writer causes a loop of tiny ones."""
        if not batches:
            return self._schedule.poll_interval
        record_count = sum(
            batch.frame.height + batch.skipped_count + (0 if batch.names is None else batch.names.height)
            for batch in batches
        )
        if record_count >= _MIN_BACKLOG_RECORDS:
            return 0
        return min(cpu_seconds / self._schedule.max_cpu_share, self._schedule.poll_interval)

    def _add_batch(self, batch: FlowBatch) -> None:
        has_first_flows = batch.frame.height and not self._pipeline.read_statistics.flow_count
        if has_first_flows and batch.source in self._target_paths and not self._has_model:
            check_flow_fields(batch.source, batch)
        now = time.time()
        self._aggregator.add_records(self._pipeline.process_batch(batch, round(now * MICROSECONDS_PER_SECOND)), now)
        self._is_snapshot_stale = True

    def _log_warnings(self) -> None:
        """Log the rejected records and the summary's warnings when there are more of them than before."""
        statistics = self._pipeline.read_statistics
        rejection_count = sum(statistics.rejection_counts.values())
        has_new_rejections = rejection_count > self._logged_rejection_count
        if not (has_new_rejections or statistics.flow_count >= _MIN_ADVICE_FLOWS):
            return
        if not self._warning_throttle.try_acquire():
            return
        if has_new_rejections:
            self._logged_rejection_count = rejection_count
            log.warning("So far: %s", escape_unprintable("; ".join(statistics.describe_rejections())))
        warnings = self._pipeline.build_summary(0, 0).warnings
        if len(warnings) > self._logged_warning_count:
            for warning in warnings:
                log.warning("Warning: %s", escape_unprintable(warning))
        self._logged_warning_count = len(warnings)

    def _build_result(self) -> AnalysisResult:
        aggregator = self._aggregator
        summary = self._pipeline.build_summary(aggregator.suppressed_count, aggregator.suppressed_finding_count)
        if lost_file_count := self._follower.lost_file_count:
            summary.warnings.append(f"{format_count(lost_file_count, 'log file')} went missing or could not be read.")
        if self._capture:
            statistics = self._capture.statistics
            summary.notes[:0] = statistics.format_notes()
            if drops := statistics.describe_drops():
                summary.warnings.append(
                    f"Traffic was lost, so incidents may be missing or wrong: {drops}. {_DROP_REMEDY}"
                )
        return AnalysisResult(self._history.list_incidents(), summary, self._timelines.get_timeline)
