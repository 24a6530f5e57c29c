"""Boosting on all rows and on the full folds, within the time budget."""

import time
from concurrent.futures import Executor
from dataclasses import dataclass

from flowsieve.trainer.boosting import BoostingConfig, FoldBoosters, PreparedFold, build_validation_masks, prepare_folds
from flowsieve.trainer.examples import Preprocessor
from flowsieve.trainer.method import TrainingJob
from flowsieve.trainer.validation import boost_with_early_stopping

EXPORT_SECONDS_PER_SPLIT = 3e-5

_MAX_LEARNING_RATE = 0.25


@dataclass(frozen=True)
class FinalFit:
    """The result of `fit_all_rows`. The first of `folds`, and of the boosters, has all rows."""

    folds: list[PreparedFold]
    boosters: FoldBoosters
    reached_deadline: bool
    """Whether the time budget stopped the boosting."""


def fit_all_rows(
    job: TrainingJob,
    name: str,
    preprocess: Preprocessor,
    config: BoostingConfig,
    pool: Executor,
    pending_work_ratio: float,
) -> FinalFit:
    """Fit `config` to all rows of `job` and to each fold, leaving time on its clock for the export.

    Only the deadline shortens this fit. Ctrl-C ends the search, and the best configuration is then fitted in full.

    Args:
        name: The model's name, for the progress display.
        pending_work_ratio: The work that follows, as a multiple of this fit, for the progress display.
    """
    clock = job.clock
    folds = prepare_folds(job.rows, build_validation_masks(job.fold_ids, include_final=True), preprocess, pool)
    start_time = time.monotonic()
    planned_rounds = config["n_estimators"]
    reached_deadline = False

    def should_continue(boosters: FoldBoosters) -> bool:
        nonlocal reached_deadline
        round_count = boosters.round_count
        seconds_per_round = (time.monotonic() - start_time) / round_count
        if pending_work_ratio and job.settings.time_budget:
            estimated_seconds = clock.remaining_seconds
        else:
            estimated_seconds = seconds_per_round * (planned_rounds * (1 + pending_work_ratio) - round_count)
        clock.report_progress(f"{name}: fitting on all rows", estimated_seconds)

        export_seconds = EXPORT_SECONDS_PER_SPLIT * boosters.split_count
        marginal_seconds = seconds_per_round + export_seconds / round_count
        feasible_rounds = round_count + (clock.remaining_seconds - export_seconds) / marginal_seconds
        if feasible_rounds < planned_rounds:  # a higher learning rate loses less accuracy than stopping midway
            learning_rate = config["learning_rate"] * planned_rounds / max(feasible_rounds, 1)
            boosters.set_learning_rate(min(learning_rate, _MAX_LEARNING_RATE))
        reached_deadline = feasible_rounds <= round_count
        return not reached_deadline

    boosters = boost_with_early_stopping(folds, job.rows.y, config, job.settings.seed, pool, should_continue)
    return FinalFit(folds, boosters, reached_deadline)
