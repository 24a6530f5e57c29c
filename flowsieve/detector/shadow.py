"""Shadow scoring: a candidate model scores the same flows as the live model, and produces only metrics."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from flowsieve.alerts import FlowOrigins
from flowsieve.common import Monitor
from flowsieve.detector.borderline import ScoredBatch
from flowsieve.detector.metrics import OUTCOMES
from flowsieve.detector.model_reloader import ModelReloader
from flowsieve.model import Assessment, Model

# The index of a verdict in these tuples equals `is_attack`.
_LIVE_VERDICTS = ("benign", "attack")
_SHADOW_VERDICTS = (*_LIVE_VERDICTS, "unscored")
_UNKNOWN_CLASS = -1
_UNLABELLED = -1


class ShadowScorer:
    """Compares the model of `reloader` with the live model, and exports the counts to `monitor`."""

    def __init__(self, reloader: ModelReloader, monitor: Monitor) -> None:
        self._reloader = reloader
        self._model_info = monitor.create_gauge("shadow_info", "The shadow model.", "model")
        flow_counter = monitor.create_counter(
            "shadow_flows", "Flows by the live and the shadow model's verdict.", "live", "shadow"
        )
        self._confusion_series = [
            flow_counter.labels(live, shadow) for live in _LIVE_VERDICTS for shadow in _SHADOW_VERDICTS
        ]
        self._category_mismatches = monitor.create_counter(
            "shadow_other_category", "Attacks to which the shadow model gives another category."
        )
        self._outcomes = monitor.create_counter(
            "shadow_outcomes", "Labelled flows that both models scored, by each model's result.", "role", "outcome"
        )
        self._update_model_info()

    def poll_for_update(self, recent_lines: bytes) -> None:
        """Switch to a newly published shadow model, if it can score the flows in `recent_lines`."""
        if self._reloader.poll_for_update(recent_lines) == "swapped":
            self._update_model_info()

    def compare_verdicts(
        self, batches: Sequence[ScoredBatch], origins: FlowOrigins, live_model: Model, live_assessment: Assessment
    ) -> None:
        """Score `batches` with the shadow model, and count where it agrees with the live model.

        Args:
            batches: What `live_model` scored.
            origins: Those of all their flows, in order.
            live_model: The model in use.
            live_assessment: Its result for all their flows, in order.
        """
        first_lines = accumulate((len(batch.lines) for batch in batches), initial=0)
        line_indices = np.concatenate(
            [batch.flows.records + start for batch, start in zip(batches, first_lines, strict=False)]
        )
        shadow = self._reloader.current
        flows = shadow.reader.read_lines(b"".join(batch.lines.buffer for batch in batches)).table
        shadow_assessment = shadow.model.assess_flows(flows)
        _, live_rows, shadow_rows = np.intersect1d(line_indices, flows.records, assume_unique=True, return_indices=True)

        shadow_verdicts = np.full(len(line_indices), _SHADOW_VERDICTS.index("unscored"))
        shadow_verdicts[live_rows] = shadow_assessment.is_attack[shadow_rows]
        series_indices = live_assessment.is_attack * len(_SHADOW_VERDICTS) + shadow_verdicts
        flow_counts = np.bincount(series_indices, minlength=len(self._confusion_series))
        for series, flow_count in zip(self._confusion_series, flow_counts.tolist(), strict=True):
            series.inc(flow_count)

        live_class_by_name = {name: index for index, name in enumerate(live_model.classes)}
        to_live_class = np.array([live_class_by_name.get(name, _UNKNOWN_CLASS) for name in shadow.model.classes])
        is_attack_for_both = live_assessment.is_attack[live_rows] & shadow_assessment.is_attack[shadow_rows]
        shadow_classes = to_live_class[shadow_assessment.class_indices[shadow_rows]]
        is_mismatch = is_attack_for_both & (shadow_classes != live_assessment.class_indices[live_rows])
        self._category_mismatches.inc(int(is_mismatch.sum()))

        attack_labels = np.array([_UNLABELLED if value.attack is None else value.attack for value in origins.values])
        attack_labels = attack_labels[origins.codes]
        self._count_outcomes("live", attack_labels[live_rows], live_assessment.is_attack[live_rows])
        self._count_outcomes("shadow", attack_labels[live_rows], shadow_assessment.is_attack[shadow_rows])

    def _count_outcomes(self, role: str, attack_labels: np.ndarray, is_attack: np.ndarray) -> None:
        for (label, verdict), outcome in OUTCOMES.items():
            flow_count = np.count_nonzero((attack_labels == label) & (is_attack == verdict))
            self._outcomes.labels(role, outcome).inc(int(flow_count))

    def _update_model_info(self) -> None:
        self._model_info.clear()
        self._model_info.labels(self._reloader.current.model.id).set(1)
