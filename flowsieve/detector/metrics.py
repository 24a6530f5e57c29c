"""The detector's metrics. Every label has bounded cardinality, so the number of series does not grow with traffic."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

import numpy as np

from flowsieve.alerts import FlowOrigins
from flowsieve.common import OVERFLOW_LABEL, LabelLimiter, Monitor, format_count
from flowsieve.detector.behavior.metrics import format_behavior_summary
from flowsieve.detector.model_reloader import ReloadResult
from flowsieve.flows import FlowTable
from flowsieve.flows.mapping import normalize_label
from flowsieve.kafka import FlowMetadata, MetadataColumn
from flowsieve.model import Assessment, Model

MAX_SENSORS = 64
"""The number of sensors that get a separate series. Any others share one."""

_SCORE_BIN_COUNT = 10
OUTCOMES = {
    (False, False): "true_negative",
    (False, True): "false_positive",
    (True, False): "false_negative",
    (True, True): "true_positive",
}
"""By whether the label, and then whether the verdict, is an attack."""


class InputMetrics:
    """Registers the metrics that need no model. A flow that names no sensor counts under `default_sensor`.

    Attributes:
        flows, skipped_records: Counters that the stages increment directly.
    """

    def __init__(self, monitor: Monitor, default_sensor: str) -> None:
        self._default_sensor = default_sensor
        self._sensor_limiter = LabelLimiter(MAX_SENSORS)
        self.flows = monitor.create_counter("flows", "Flows scored or, without a model, read.", "sensor")
        self.skipped_records = monitor.create_counter(
            "skipped_records", "Records that are not flows, such as other event types."
        )

    def get_sensor_label(self, metadata: FlowMetadata) -> str:
        """Return the value of the `sensor` label for a flow with `metadata`."""
        return self._sensor_limiter.limit_value(metadata.sensor or self._default_sensor)

    def count_unscored_flows(self, flows: FlowTable, line_metadata: MetadataColumn) -> None:
        """Count `flows`, which a detector without a model has read from lines with `line_metadata`."""
        origins = self.resolve_origins(flows, line_metadata)
        for metadata, flow_count in zip(origins.values, np.bincount(origins.codes).tolist(), strict=False):
            if flow_count:
                self.flows.labels(self.get_sensor_label(metadata)).inc(flow_count)

    def resolve_origins(self, flows: FlowTable, line_metadata: MetadataColumn) -> FlowOrigins:
        """Return the origins of `flows`, which were read from lines with `line_metadata`."""
        codes = line_metadata.codes[flows.records]
        return FlowOrigins.resolve(flows, line_metadata.unique_values, codes, self._default_sensor)


class ModelMetrics:
    """Registers the metrics of the live model with `monitor`, and counts the scored flows in `input_metrics`.

    Attributes:
        borderline_over_cap: A counter that the scoring stage increments directly.
    """

    def __init__(self, monitor: Monitor, input_metrics: InputMetrics) -> None:
        self._input_metrics = input_metrics
        create_counter = monitor.create_counter
        create_gauge = monitor.create_gauge

        self._attacks = create_counter("attacks", "Flows with an attack verdict.", "sensor", "category")
        self._borderline_flows = create_counter("borderline_flows", "Flows near the threshold or with an unseen value.")
        self._unseen_category_flows = create_counter(
            "unseen_category_flows", "Flows with a category value that training never saw."
        )
        scores = create_counter("scores", "Flows by tenth of the score range, named by its start.", "tenth")
        self._labelled_flows = create_counter("labelled_flows", "Labelled flows by class.", "actual", "predicted")
        self._outcomes = create_counter("outcomes", "Labelled flows by whether the verdict was correct.", "outcome")
        self._model_info = create_gauge("model_info", "The model in use.", "model", "method", "engine")
        self._threshold = create_gauge("threshold", "The score above which a flow is an attack.")
        self._expected_false_alarm_ratio = create_gauge(
            "expected_false_alarm_ratio", "False alarms at the threshold, in validation."
        )
        self.borderline_over_cap = create_counter(
            "borderline_over_cap", "Borderline flows that were not routed because of the rate limit."
        )
        self._model_reloads = create_counter("model_reloads", "Newly published bundles, by result.", "result")
        self._model_reload_failed = create_gauge(
            "model_reload_failed", "1 while the newest published bundle is refused."
        )

        # Creating a series exports it with the value 0.
        self._score_series = [scores.labels(f"0.{tenth}") for tenth in range(_SCORE_BIN_COUNT)]
        for result in get_args(ReloadResult):
            self._model_reloads.labels(result)
        for outcome in OUTCOMES.values():
            self._outcomes.labels(outcome)

    def set_model(self, model: Model) -> None:
        """Export the description of `model`, and interpret later assessments by its classes."""
        self._classes = model.classes
        self._benign_index = model.benign_index
        self._class_by_label = {normalize_label(name): name for name in model.classes}
        self._model_info.clear()
        self._model_info.labels(model.id, model.manifest.method, model.engine).set(1)
        self._threshold.set(model.operating_point.threshold)
        self._expected_false_alarm_ratio.set(model.operating_point.false_alarm_rate)

    def count_reload(self, result: ReloadResult) -> None:
        """Count one finished reload, and set the failure gauge from its `result`."""
        self._model_reloads.labels(result).inc()
        self._model_reload_failed.set(result == "refused")

    def count_flows(self, origins: FlowOrigins, assessment: Assessment) -> None:
        """Count the flows that have these `origins` and this `assessment`."""
        self._borderline_flows.inc(int(assessment.is_borderline.sum()))
        self._unseen_category_flows.inc(int(assessment.has_unseen_category.sum()))
        score_bins = (assessment.scores * _SCORE_BIN_COUNT).astype(int).clip(max=_SCORE_BIN_COUNT - 1)
        bin_counts = np.bincount(score_bins, minlength=_SCORE_BIN_COUNT)
        for series, flow_count in zip(self._score_series, bin_counts.tolist(), strict=True):
            series.inc(flow_count)

        counts_by_sensor_and_class: Counter[tuple[str, int]] = Counter()
        for metadata, class_index, flow_count in _group_flows(origins, assessment.class_indices):
            sensor = self._input_metrics.get_sensor_label(metadata)
            counts_by_sensor_and_class[sensor, class_index] += flow_count
            if metadata.attack is not None:
                self._count_labelled_flows(metadata.attack, metadata.label, class_index, flow_count)
        for (sensor, class_index), flow_count in counts_by_sensor_and_class.items():
            self._input_metrics.flows.labels(sensor).inc(flow_count)
            if class_index != self._benign_index:
                self._attacks.labels(sensor, self._classes[class_index]).inc(flow_count)

    def _count_labelled_flows(self, is_attack: bool, label: str | None, predicted_index: int, flow_count: int) -> None:
        if is_attack:
            actual_class = self._class_by_label.get(normalize_label(label or ""), OVERFLOW_LABEL)
        else:
            actual_class = self._classes[self._benign_index]
        self._labelled_flows.labels(actual_class, self._classes[predicted_index]).inc(flow_count)
        self._outcomes.labels(OUTCOMES[is_attack, predicted_index != self._benign_index]).inc(flow_count)


def _group_flows(origins: FlowOrigins, class_indices: np.ndarray) -> Iterator[tuple[FlowMetadata, int, int]]:
    """Yield `(metadata, class_index, flow_count)` for each combination that occurs."""
    origin_count = len(origins.values)
    group_keys, flow_counts = np.unique(class_indices * origin_count + origins.codes, return_counts=True)
    for group_key, flow_count in zip(group_keys.tolist(), flow_counts.tolist(), strict=True):
        class_index, origin_code = divmod(group_key, origin_count)
        yield origins.values[origin_code], class_index, flow_count


def format_summary(monitor: Monitor) -> str:
    """Return a one-line summary of the totals in a detector's `monitor`."""
    dead_letter_count = monitor.get_total("dead_letters_total")
    sentences = [f"{_format_flow_counts(monitor)}; {format_count(dead_letter_count, 'dead letter')}."]
    if skipped_count := monitor.get_total("skipped_records_total"):
        sentences.append(f"Skipped {format_count(skipped_count, 'other event')}.")
    if suppressed_count := monitor.get_total("suppressed_alerts_total"):
        sentences.append(f"The allow-list suppressed {format_count(suppressed_count, 'alert')}.")
    sentences += [format_accuracy(monitor), format_behavior_summary(monitor)]
    return " ".join(filter(None, sentences))


def _format_flow_counts(monitor: Monitor) -> str:
    flow_count = monitor.get_total("flows_total")
    if not monitor.get_total("model_info"):
        return f"Read {format_count(flow_count, 'flow')} without a model"
    attack_count = monitor.get_total("attacks_total")
    borderline_count = monitor.get_total("borderline_flows_total")
    return (
        f"Scored {format_count(flow_count, 'flow')}: {attack_count:,.0f} attack,"
        f" {flow_count - attack_count:,.0f} benign ({borderline_count:,.0f} borderline)"
    )


def format_accuracy(monitor: Monitor) -> str:
    """Return the accuracy, recall and false-alarm rate in a detector's `monitor`, or "" if no flow had a label."""
    true_negatives, false_positives, false_negatives, true_positives = (
        monitor.get_total("outcomes_total", outcome=outcome) for outcome in OUTCOMES.values()
    )
    attack_count = true_positives + false_negatives
    benign_count = true_negatives + false_positives
    if not attack_count + benign_count:
        return ""
    accuracy = (true_negatives + true_positives) / (attack_count + benign_count)
    return (
        f"Against the labels: {accuracy:.1%} right; caught {_format_fraction(true_positives, attack_count)} attacks,"
        f" with false alarms on {_format_fraction(false_positives, benign_count)} benign flows."
    )


def _format_fraction(count: float, total: float) -> str:
    percentage = f" ({count / total:.1%})" if total else ""
    return f"{count:,.0f} of {total:,.0f}{percentage}"
