"""The detector's scoring stage: the model's verdicts on single flows, as alerts and borderline messages."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np

from flowsieve.alerts import MISFIT_GAUGE, AlertWriter, Column, FlowOrigins, build_alert_batch, parse_home_networks
from flowsieve.common import Clock, Monitor
from flowsieve.detector.borderline import BorderlineWriter, RoutedAlerts, ScoredBatch
from flowsieve.detector.drift import DriftMetrics
from flowsieve.detector.fit_assessor import FitAssessor
from flowsieve.detector.metrics import InputMetrics, ModelMetrics
from flowsieve.detector.model_reloader import LoadedModel, ModelReloader
from flowsieve.detector.settings import DetectorSettings
from flowsieve.detector.shadow import ShadowScorer
from flowsieve.detector.source_context import ContextTracker, TopicProgress
from flowsieve.detector.source_counts import SourceFlowCounter
from flowsieve.detector.token_bucket import TokenBucket
from flowsieve.features import hash_flows
from flowsieve.flows import FlowTable
from flowsieve.kafka import LineBatch, OutputBatch
from flowsieve.model import Assessment

_BORDERLINE_BURST_SECONDS = 60
_MAX_DEFERRED_BYTES = 2 << 20
"""The size of the scored lines at which the deferred work is done without waiting for `flush_deferred_work`."""


class ScoringStage:
    """Scores flows with the current model of `model_directory`, and compares the shadow model with it.

    Args:
        model_directory: The bundle of the live model.
        settings: The other options.
        monitor: Receives the metrics of the models.
        input_metrics: Counts the scored flows by sensor.
        alert_writer: Filters and encodes the alerts.
        clock: Measures the rate of borderline messages.
        get_progress: See `ContextTracker`.

    Attributes:
        current_model: The live model.
        fit_assessor: The assessment of whether the current model fits. A new model gets a new assessor.
    """

    def __init__(
        self,
        model_directory: Path,
        settings: DetectorSettings,
        monitor: Monitor,
        input_metrics: InputMetrics,
        alert_writer: AlertWriter,
        clock: Clock,
        get_progress: Callable[[], TopicProgress],
    ) -> None:
        self._get_progress = get_progress
        self._input_metrics = input_metrics
        self._metrics = ModelMetrics(monitor, input_metrics)
        self._drift_metrics = DriftMetrics(monitor)
        self._alert_writer = alert_writer
        self._source_counter = SourceFlowCounter()
        self._borderline_limiter = TokenBucket(
            settings.borderline_rate, _BORDERLINE_BURST_SECONDS * settings.borderline_rate, clock
        )
        loader = settings.model_loader
        self._model_reloader = ModelReloader(model_directory, loader, settings.reload_poll_interval)
        self._shadow_scorer: ShadowScorer | None = None
        if settings.shadow_directory:
            shadow_reloader = ModelReloader(settings.shadow_directory, loader, settings.reload_poll_interval)
            self._shadow_scorer = ShadowScorer(shadow_reloader, monitor)
        self._home_networks = parse_home_networks(settings.home_cidrs)
        self._imported_metadata: set[str] = set()
        self._deferred_batches: list[ScoredBatch] = []
        self._deferred_bytes = 0
        self._deferred_outputs: list[OutputBatch] = []
        self._has_scored_flows = False
        self._activate_model(self._model_reloader.current)
        monitor.create_gauge(*MISFIT_GAUGE).set_function(lambda: bool(self.fit_assessor.get_misfits()))

    def reload_models(self, recent_lines: bytes) -> None:
        """Switch to any newly published live or shadow model that can score the flows in `recent_lines`."""
        if result := self._model_reloader.poll_for_update(recent_lines):
            self._metrics.count_reload(result)
        if self._model_reloader.current is not self.current_model:
            self._activate_model(self._model_reloader.current)
        if self._shadow_scorer:
            self._shadow_scorer.poll_for_update(recent_lines)

    def import_misfits(self, commit_metadata: Collection[str]) -> None:
        """Import the verdicts in those texts of `commit_metadata` that the previous call did not have."""
        for text in set(commit_metadata) - self._imported_metadata:
            self.fit_assessor.import_misfits(text)
        self._imported_metadata = set(commit_metadata)

    def reset_source_history(self) -> None:
        """Discard the flows behind the sources' contexts, which are then incomplete for one window."""
        self._context_tracker = ContextTracker(self._get_progress, self._has_scored_flows)
        self._borderline_writer = BorderlineWriter(self._context_tracker)

    def score_flows(self, lines: LineBatch, flows: FlowTable) -> Iterator[OutputBatch]:
        """Yield the outputs for `flows`, which were read from `lines` with the columns of `current_model`.

        Only the alerts are certain to be among them. The rest follows by the next call to `flush_deferred_work`.
        """
        assessment = self.current_model.model.assess_flows(flows, explain=True)
        origins = self._input_metrics.resolve_origins(flows, lines.metadata)
        hashes = hash_flows(flows)
        streams = self.fit_assessor.assess_flows(flows, hashes, assessment.is_attack, origins)
        source_flow_counts = self._source_counter.count_flows(hashes, streams, assessment.is_attack)
        batch = ScoredBatch(lines, flows, origins, hashes, streams, assessment)
        (rows,) = (assessment.is_attack | assessment.is_borderline).nonzero()
        if len(rows):
            alert_output, routed_alerts = self._build_alerts(batch, rows, source_flow_counts)
            batch = batch._replace(routed_alerts=routed_alerts)
            yield alert_output
        self._has_scored_flows = True
        self._deferred_batches.append(batch)
        self._deferred_bytes += len(lines.buffer)
        if self._deferred_bytes >= _MAX_DEFERRED_BYTES:
            yield from self.flush_deferred_work()

    def flush_deferred_work(self) -> list[OutputBatch]:
        """Update the metrics with the flows so far, and return their borderline messages.

        This work costs about as much for one flow as for a thousand, so it is done for many small batches at once.
        """
        self._process_deferred_batches()
        self._context_tracker.restart_if_caught_up()
        outputs, self._deferred_outputs = self._deferred_outputs, []
        return outputs

    def _build_alerts(
        self, batch: ScoredBatch, rows: np.ndarray, source_flow_counts: np.ndarray
    ) -> tuple[OutputBatch, RoutedAlerts]:
        """Return the messages of the attacks among `rows`, and the borderline ones that the rate limit permits."""
        assessment = batch.assessment
        fields = {
            "id": Column(batch.lines.build_ids(batch.flows.records[rows])),
            "source_flows": Column(source_flow_counts[rows]),
            **batch.origins.build_alert_fields(rows),
            **self.fit_assessor.build_alert_fields(batch.origins, rows),
        }
        alerts = build_alert_batch(self.current_model.model, batch.flows, assessment, rows, fields)
        native_lines = alerts.encode_json()
        is_reportable = ~self._alert_writer.apply_allowlist(alerts)
        output = self._alert_writer.build_output(alerts, native_lines, assessment.is_attack[rows] & is_reportable)
        if not (indices := (assessment.is_borderline[rows] & is_reportable).nonzero()[0].tolist()):
            return output, RoutedAlerts()
        permitted_count = self._borderline_limiter.acquire_tokens(len(indices))
        if excess_count := len(indices) - permitted_count:
            self._metrics.borderline_over_cap.inc(excess_count)
        del indices[permitted_count:]
        keys = alerts.message_keys
        return output, RoutedAlerts(
            rows[indices], [native_lines[index] for index in indices], [keys[index] for index in indices]
        )

    def _process_deferred_batches(self) -> None:
        if not (batches := self._deferred_batches):
            return
        self._deferred_batches = []
        self._deferred_bytes = 0
        origins = FlowOrigins.concatenate([batch.origins for batch in batches])
        assessment = Assessment.concatenate([batch.assessment for batch in batches])
        self.fit_assessor.update_verdicts()
        self._metrics.count_flows(origins, assessment)
        self._drift_metrics.observe_flows(assessment)
        if self._shadow_scorer:
            self._shadow_scorer.compare_verdicts(batches, origins, self.current_model.model, assessment)
        self._deferred_outputs.append(self._borderline_writer.build_output(self.current_model, batches))

    def _activate_model(self, loaded_model: LoadedModel) -> None:
        """Switch to `loaded_model`, and reset the state and metrics that depend on the model."""
        self._process_deferred_batches()
        self.current_model = loaded_model
        model = loaded_model.model
        self.fit_assessor = FitAssessor(model.id, model.budget, self._home_networks, log_changes=True)
        self.reset_source_history()  # it has the previous model's verdicts
        self._metrics.set_model(model)
        if allowlist := self._alert_writer.allowlist:
            allowlist.set_attack_classes(model.attack_classes)
        self._drift_metrics.set_profile(loaded_model.profile)
