"""The training method: design the preprocessing pipeline (section III-C), then fit LightGBM with it on all rows."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from flowsieve.trainer.autodp.candidate_selection import ValidationSplit, evaluate_candidates
from flowsieve.trainer.autodp.candidates import build_candidates
from flowsieve.trainer.autodp.design import PipelineDesign
from flowsieve.trainer.autodp.profile import DataProfile
from flowsieve.trainer.autodp.recommendation import Recommendation, get_default_family, request_recommendation
from flowsieve.trainer.autodp.reduction import StatisticalEvidence, complete_selection, select_semantic_groups
from flowsieve.trainer.autodp.report_sections import build_report_section, summarize_design
from flowsieve.trainer.autodp.resampling import resample_examples
from flowsieve.trainer.autodp.stored_plan import PLAN_FILE, serialize_plan
from flowsieve.trainer.balancing import describe_sampler_fallbacks
from flowsieve.trainer.boosting import DEFAULT_CONFIG, FoldBoosters, build_validation_masks, prepare_fold
from flowsieve.trainer.clock import TrainingClock
from flowsieve.trainer.examples import EncodedExamples, merge_duplicates
from flowsieve.trainer.method import MethodResult, TrainingJob, count_cpus
from flowsieve.trainer.rows import TrainingRows, sample_stratified
from flowsieve.trainer.validation import (
    UNTESTED_PROPOSAL_NOTE,
    ValidationResult,
    boost_with_early_stopping,
    compare_llm_model,
    score_out_of_fold,
)

# The columns and the candidate are selected on a sample, whose size depends on the remaining time.
_MIN_DESIGN_ROWS = 2_000
_MAX_DESIGN_ROWS = 50_000
_DESIGN_ROWS_PER_SECOND = 2_000
_MIN_DESIGN_ROWS_PER_CLASS = 100
_EXPORT_SECONDS_PER_CLASS = 0.3

# Estimates of the run's remaining time at the start of each step, for the progress display.
_FEATURE_SELECTION_SECONDS_PER_ROW = 2e-4
_CANDIDATE_SELECTION_SECONDS_PER_ROW = 1.5e-4
_BOOSTING_SECONDS_PER_ROW = 1e-4

_BOOSTING_CONFIG = {**DEFAULT_CONFIG, "class_weight_power": 0.0}
"""LightGBM's defaults diverge on rare classes. There are no class weights: the candidate is the only balancing."""


@dataclass(frozen=True)
class _FittedDesign:
    """A design, and the models that were fitted with it on all rows and on each fold."""

    design: PipelineDesign
    boosters: FoldBoosters
    validation: ValidationResult
    notes: Sequence[str]


def train_autodp(job: TrainingJob) -> MethodResult:
    """Train on `job.rows`, and return the model with its plan file, report section and notes.

    The design without an LLM is always fitted. An LLM's design replaces it only if it validates at least as well.
    """
    rows = job.rows
    settings = job.settings
    clock = job.clock.reserve_time(_EXPORT_SECONDS_PER_CLASS * len(rows.classes))
    profile = DataProfile.from_rows(rows)
    codegen_directory = None
    if settings.codegen:
        codegen_directory = job.output_directory.with_name(f"{job.output_directory.name}-codegen")
    recommendation = request_recommendation(profile, settings, clock, codegen_directory)
    notes = list(recommendation.notes)

    default_recommendation = replace(recommendation, family=get_default_family(profile), nominations=[])
    designer = _PipelineDesigner(job, profile, clock)
    start_time = time.monotonic()
    selected = _fit_design(job, designer.design_pipeline(default_recommendation), clock)
    fit_seconds = time.monotonic() - start_time
    rejected_proposal = None
    if recommendation != default_recommendation:
        is_accepted, comparison_note = False, UNTESTED_PROPOSAL_NOTE
        if not clock.reserve_time(fit_seconds).is_expired:
            llm_fit = _fit_design(job, designer.design_pipeline(recommendation), clock)
            is_accepted, comparison_note = compare_llm_model(llm_fit.validation, selected.validation, rows)
            selected = llm_fit if is_accepted else selected
        rejected_proposal = None if is_accepted else recommendation
        notes.append(comparison_note)

    notes += selected.notes
    if designer.row_count < len(rows):
        notes.append(f"Features and resampling were chosen on a sample of {designer.row_count:,} rows.")
    return MethodResult(
        method="autodp",
        fitted_model=selected.boosters.build_fitted_model(np.ones(len(rows.classes))),
        out_of_fold_probabilities=selected.boosters.predict_out_of_fold(),
        files={PLAN_FILE: serialize_plan(selected.design, rejected_proposal)},
        sections=[build_report_section(selected.design)],
        notes=notes,
    )


def _fit_design(job: TrainingJob, design: PipelineDesign, clock: TrainingClock) -> _FittedDesign:
    rows = job.rows

    def preprocess_rows(train_rows: TrainingRows) -> EncodedExamples:
        examples = resample_examples(design.layout.fit_transform(train_rows), design.best_result.candidate)
        return merge_duplicates(examples.select_features(np.array(design.selected_columns)))

    def should_continue(boosters: FoldBoosters) -> bool:
        remaining_fraction = 1 - boosters.round_count / _BOOSTING_CONFIG["n_estimators"]
        clock.report_progress("Fitting on all rows", _BOOSTING_SECONDS_PER_ROW * len(rows) * remaining_fraction)
        return clock.remaining_seconds > 0

    held_out_masks = build_validation_masks(job.fold_ids, include_final=True)
    with ThreadPoolExecutor(count_cpus()) as executor:
        folds = list(executor.map(lambda mask: prepare_fold(rows, mask, preprocess_rows), held_out_masks))
        boosters = boost_with_early_stopping(
            folds, rows.y, _BOOSTING_CONFIG, job.settings.seed, executor, should_continue
        )

    notes = [summarize_design(design), *describe_sampler_fallbacks(folds[0].examples, rows.classes)]
    if clock.remaining_seconds <= 0:
        notes.append(f"Boosting was stopped after {boosters.round_count} rounds; more time may give a better model.")
    validation = score_out_of_fold(boosters.predict_out_of_fold(), rows, job.settings.false_alarms)
    return _FittedDesign(design, boosters, validation, notes)


class _PipelineDesigner:
    """Selects the columns and the candidate for any recommendation, on one sample of `row_count` rows."""

    def __init__(self, job: TrainingJob, profile: DataProfile, clock: TrainingClock) -> None:
        rows = job.rows
        self._rows = rows
        self._profile = profile
        self._clock = clock
        max_rows = int(np.clip(_DESIGN_ROWS_PER_SECOND * clock.remaining_seconds, _MIN_DESIGN_ROWS, _MAX_DESIGN_ROWS))
        sample = rows.select_rows(sample_stratified(rows.y, max_rows, job.settings.seed, _MIN_DESIGN_ROWS_PER_CLASS))
        self.row_count = len(sample)
        clock.report_progress("Scoring the features", _FEATURE_SELECTION_SECONDS_PER_ROW * len(rows))
        self._split = ValidationSplit.from_rows(sample, profile.feature_names)
        self._evidence = StatisticalEvidence.from_examples(self._split.train_examples, self._split.layout)

    def design_pipeline(self, recommendation: Recommendation) -> PipelineDesign:
        """Return the design that follows from the family and the nominations of `recommendation`."""
        rows = self._rows
        clock = self._clock
        semantic_groups = select_semantic_groups(self._split.train_examples, recommendation.nominations)
        selected_columns = complete_selection([group.representative_index for group in semantic_groups], self._evidence)
        clock.report_progress("Comparing the resampling candidates", _CANDIDATE_SELECTION_SECONDS_PER_ROW * len(rows))
        candidates = build_candidates(recommendation.family, rows.class_counts)
        return PipelineDesign(
            profile=self._profile,
            recommendation=recommendation,
            layout=self._split.layout.extend_vocabularies(rows),
            semantic_groups=semantic_groups,
            evidence=self._evidence,
            selected_columns=selected_columns,
            candidate_results=evaluate_candidates(
                self._split, selected_columns, candidates, clock.allocate_fraction(0.5)
            ),
        )
