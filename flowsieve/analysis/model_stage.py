"""Scoring flows with a model beside the behavior detectors."""

from collections.abc import Sequence

from msgspec.json import Decoder

from flowsieve.analysis.result import InputSummary
from flowsieve.common import format_count
from flowsieve.detector import FileScorer
from flowsieve.flows import FlowBatch
from flowsieve.flows.sources import ReadStatistics
from flowsieve.model import Model
from flowsieve.records import AlertView

_DETECTOR_NAME = "Model"
_ALERT_DECODER = Decoder(AlertView)


class ModelStage:
    """Produces the alerts that `flowsieve score` would. The parameters are those of `FileScorer`."""

    def __init__(self, model: Model, default_sensor: str, home_cidrs: Sequence[str] | None) -> None:
        self._scorer = FileScorer(model, default_sensor, include_benign=False, home_cidrs=home_cidrs)
        self._statistics = ReadStatistics()

    def score_batch(self, batch: FlowBatch) -> list[tuple[AlertView, bytes | str]]:
        """Return `(alert, text)` for each alert of `batch`, whose rejections are the flows that cannot be scored."""
        self._statistics.add_batch(batch)
        if batch.frame.is_empty():
            return []
        return [(_ALERT_DECODER.decode(text), text) for text in self._scorer.score_batch(batch).encode_json()]

    def extend_summary(self, summary: InputSummary) -> None:
        """Add to `summary` how many flows the model scored, and a warning if it does not fit them."""
        scored_count = self._statistics.flow_count
        summary.detectors[_DETECTOR_NAME] = None if scored_count else "no flow has the inputs that it needs"
        if scored_count:
            alerts = format_count(self._scorer.attack_count, "alert")
            summary.notes.append(f"the model scored {format_count(scored_count, 'flow')} and raised {alerts}")
        if unscored_count := sum(self._statistics.rejection_counts.values()):
            reasons = "; ".join(self._statistics.describe_rejections())
            message = f"could not score {format_count(unscored_count, 'flow')}: {reasons}"
            if unscored_count > scored_count:
                summary.warnings.append(
                    f"The model {message}. A model for any sensor comes from: flowsieve train DATA --features flow"
                )
            else:
                summary.notes.append(f"the model {message}")
        misfits = self._scorer.fit_assessor.get_misfits()
        summary.warnings += [verdict.format_warning().removeprefix("Warning: ") for verdict in misfits]
