"""The fully fitted models of a run, and the selection between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from flowsieve.trainer.automl.search import TrialScore, find_best_score_index
from flowsieve.trainer.method import FittedModel
from flowsieve.trainer.validation import MAX_LOG_LOSS_RATIO, ValidationResult


@dataclass(frozen=True)
class CandidateModel:
    """A configuration that was fitted to all rows and validated on the full folds."""

    name: str
    fitted_model: FittedModel
    validation: ValidationResult
    binary_log_loss: float
    round_count: int
    split_count: int
    reached_deadline: bool
    """Whether the time budget stopped the boosting."""
    fit_seconds: float
    sampler_fallbacks: Mapping[int, str]


def select_candidate(candidates: Sequence[CandidateModel]) -> CandidateModel:
    """Return the best of the `candidates` whose binary log loss is close to that of the first, the default model."""
    max_log_loss = MAX_LOG_LOSS_RATIO * candidates[0].binary_log_loss
    eligible = [candidate for candidate in candidates if candidate.binary_log_loss <= max_log_loss]
    scores = [TrialScore(candidate.validation.objective, candidate.split_count) for candidate in eligible]
    return eligible[find_best_score_index(scores)]
