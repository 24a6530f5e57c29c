"""The detection stages of one process: batches of flows in, findings and alerts out."""

from typing import TYPE_CHECKING

from flowsieve.analysis.conversion import FlowConverter, split_batch
from flowsieve.analysis.home_advice import EndpointSample
from flowsieve.analysis.result import InputSummary
from flowsieve.analysis.settings import AnalysisSettings
from flowsieve.behavior import BehaviorEngine
from flowsieve.common import format_count
from flowsieve.flows import FlowBatch
from flowsieve.flows.sources import ReadStatistics
from flowsieve.incidents.storage import StoreSink
from flowsieve.records import FINDING_CATEGORIES, AlertView, Finding
from flowsieve.store import NO_TIMESTAMP

if TYPE_CHECKING:
    from flowsieve.analysis.model_stage import ModelStage


class DetectionPipeline:
    """Passes each batch to the behavior detectors and to the model, if `settings` has one.

    `store_sink` samples the model's alerts, which lose their `flow` after this stage.

    Attributes:
        converter: The batches must come from it.
        read_statistics: The totals of the batches so far.
    """

    def __init__(self, settings: AnalysisSettings, store_sink: StoreSink | None = None) -> None:
        self._store_sink = store_sink
        self._settings = settings
        self._engine = BehaviorEngine(settings.behavior, sensor=settings.sensor)
        self._model_stage: ModelStage | None = None
        if settings.model:
            from flowsieve.analysis import model_stage  # the model's libraries are slow to import

            self._model_stage = model_stage.ModelStage(settings.model, settings.sensor, settings.home_cidrs)
        self._endpoint_sample = EndpointSample()
        self._time_span: tuple[int, int] | None = None
        model_selection = settings.model.plan.column_selection if settings.model else None
        self.converter = FlowConverter(settings.read_options, model_selection)
        self.read_statistics = ReadStatistics()

    def process_batch(self, batch: FlowBatch, fallback_timestamp: int = NO_TIMESTAMP) -> list[AlertView | Finding]:
        """Return the alerts of `batch`, and the findings whose state is about to expire.

        `fallback_timestamp` is the time, in microseconds, that aggregation gives to an alert without one.
        """
        batch, scorable_batch = split_batch(batch)
        self.read_statistics.add_batch(batch)
        self._endpoint_sample.add_flows(batch.frame)
        self._extend_time_span(batch)
        scored_alerts = self._model_stage.score_batch(scorable_batch) if self._model_stage else []
        if self._store_sink:
            alerts = self._store_sink.sample_records(scored_alerts, self._settings.allowlist, fallback_timestamp)
        else:
            alerts = (alert for alert, _ in scored_alerts)
        return [*alerts, *self._engine.add_batch(batch)]

    def evaluate_behavior(self) -> list[Finding]:
        """Return the revisions of findings since the last call."""
        return self._engine.evaluate()

    def build_summary(self, suppressed_alert_count: int, suppressed_finding_count: int) -> InputSummary:
        """Return the summary of the batches so far. The counts are those that the allow-list matched."""
        statistics = self.read_statistics
        summary = InputSummary(
            flow_count=statistics.flow_count,
            name_counts=dict(statistics.name_counts),
            rejected_count=sum(statistics.rejection_counts.values()),
            time_span=self._time_span,
            detectors={},
            notes=statistics.format_notes(),
        )
        self._add_coverage(summary)
        if self._model_stage:
            self._model_stage.extend_summary(summary)
        suppressed_counts = {"finding": suppressed_finding_count, "alert": suppressed_alert_count}
        summary.notes += [
            f"{format_count(count, noun)} suppressed by the allow-list"
            for noun, count in suppressed_counts.items()
            if count
        ]
        if advice := self._endpoint_sample.assess_home_networks(self._settings.behavior.home_networks):
            summary.warnings.append(advice.format_warning())
        return summary

    def _add_coverage(self, summary: InputSummary) -> None:
        coverage = self._engine.coverage
        inactive_detectors = coverage.get_inactive_detectors()
        summary.detectors |= {category: inactive_detectors.get(category) for category in FINDING_CATEGORIES}
        summary.notes += coverage.get_limitations()
        statistics = self._engine.shard.get_statistics()
        omissions = [
            (statistics.repeated_flow_count, "repeated flow", "counted once"),
            (statistics.mistimed_flow_count, "flow", "left out for a time far from that of all others"),
            (
                statistics.evicted_pair_count,
                "pair",
                "of hosts forgotten early, at the limits in [window] of the thresholds",
            ),
        ]
        summary.notes += [f"{format_count(count, noun)} {outcome}" for count, noun, outcome in omissions if count]
        lacking_counts = {"time": coverage.flows_without_time, "address": coverage.flows_without_address}
        phrases = [f"{format_count(count, 'flow')} with no {field}" for field, count in lacking_counts.items() if count]
        if phrases:
            is_majority = 2 * coverage.flow_count < summary.flow_count
            messages = summary.warnings if is_majority else summary.notes
            messages.append(f"Behavior detection needs times and addresses, and left out {' and '.join(phrases)}.")

    def _extend_time_span(self, batch: FlowBatch) -> None:
        for frame in (batch.frame, batch.names):
            if frame is not None and "@time" in frame.columns:
                timestamps = frame["@time"].to_physical().drop_nulls().to_numpy()
                if len(timestamps):
                    known_bounds = self._time_span or ()
                    bounds = [int(timestamps.min()), int(timestamps.max()), *known_bounds]
                    self._time_span = min(bounds), max(bounds)
