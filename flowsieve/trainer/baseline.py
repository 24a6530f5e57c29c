"""`--baseline`: anomaly detection, trained on unlabelled flows that are assumed to be normal.

A tree classifier needs two classes, so the second is synthetic: real flows with some values replaced. To separate the
classes, the model must learn which values occur and which occur together. The result is an ordinary bundle, and its
alerts have reasons like any other model's.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import polars as pl

from flowsieve.common import InputError
from flowsieve.flows import ATTACK, LABEL, Dataset
from flowsieve.model import DecisionThresholds, FeaturePlan
from flowsieve.trainer.boosting import DEFAULT_CONFIG, FoldBoosters, PreparedFold, build_validation_masks, prepare_fold
from flowsieve.trainer.examples import EncodedExamples, merge_duplicates
from flowsieve.trainer.method import BaselineMarks, MethodResult, TrainingJob, count_cpus
from flowsieve.trainer.report import Section
from flowsieve.trainer.rows import (
    MIN_BASELINE_FLOWS,
    TrainingRows,
    assign_blocked_folds,
    find_duplicate_groups,
    get_flow_times,
)

_CLASSES = ("Normal", "Anomaly")
_NORMAL_INDEX = 0
_ANOMALY_INDEX = 1
_MAX_FITTED_FLOW_COUNT = 200_000
"""A larger input is sampled for fitting. The threshold is still set on all flows."""
_FORWARD_FOLD_COUNT = 4
_MAX_SENSITIVE_THRESHOLD = 0.9999

_CONFIG = {**DEFAULT_CONFIG, "num_leaves": 63, "learning_rate": 0.15, "class_weight_power": 0.0}
_ROUNDS_PER_STEP = 5
_SYNTHETIC_ROWS_PER_FLOW = 4
_MIN_SYNTHETIC_ROWS = 20_000
_MAX_SYNTHETIC_ROWS = 150_000
_MAX_MARK_WEIGHT = 20
"""The weight of a distinct marked flow, relative to a synthetic row."""
_MAX_MARK_FRACTION = 0.1
"""The limit on the marks' total weight, as a fraction of the real flows'. Above it, each mark gets less weight."""
_RANGE_MARGIN = 0.1
"""How far synthetic values extend beyond a feature's range, as a fraction of that range on a log scale."""

_METHOD_DESCRIPTION = (
    "The model tells real flows from copies in which some values were replaced. A score is not the chance of an "
    "attack. The threshold is set on real flows alone, which each fold's model had not seen. Its false-alarm rates "
    "include a margin for their variation over time."
)
_FORWARD_NOTE = (
    "The threshold is set forward in time: each quarter of the log is scored by a model of the earlier ones."
)
_HIGH_THRESHOLD_NOTE = (
    "Warning: the threshold is so close to 1 that the model may miss most attacks, because the log is short or keeps "
    "changing. Train on a longer one, or raise --false-alarms."
)
_NO_TIMES_NOTE = (
    "The flows have no times, so the threshold is not set forward in time, and later traffic may exceed the budget. "
    "`flowsieve threshold` resets it from later traffic."
)


def build_baseline_rows(dataset: Dataset) -> TrainingRows:
    """Return all flows of `dataset`, labelled as normal. Raises InputError if there are too few."""
    flow_count = dataset.frame.height
    if flow_count < MIN_BASELINE_FLOWS:
        raise InputError(
            f"--baseline needs at least {MIN_BASELINE_FLOWS} flows, preferably days of traffic; "
            f"the data has {flow_count}"
        )
    labels = pl.lit(_CLASSES[_NORMAL_INDEX]).alias(LABEL), pl.lit(False).alias(ATTACK)
    frame = dataset.frame.select(*dataset.features, *labels)
    y = np.full(flow_count, _NORMAL_INDEX, np.int32)
    group_ids = find_duplicate_groups(frame, dataset.features)
    times = get_flow_times(dataset.frame)
    return TrainingRows(frame, dict(dataset.features), _CLASSES, _NORMAL_INDEX, y, group_ids, times)


def train_baseline(job: TrainingJob) -> MethodResult:
    """Fit LightGBM to separate `job.rows`, from `build_baseline_rows`, from synthetic anomalies."""
    rows = job.rows
    seed = job.settings.seed
    clock = job.clock
    marks = job.baseline_marks or BaselineMarks(len(rows), rows.frame.clear())
    is_marked = np.arange(len(rows)) >= marks.first_row_index
    times = None if rows.times is None else rows.times[~is_marked]
    time_order = np.arange(marks.first_row_index) if times is None else np.argsort(times, kind="stable")
    fold_ids = _assign_folds(rows, is_marked, None if times is None else time_order, seed)
    masks = build_validation_masks(fold_ids, include_final=True)

    def prepare_contrastive_fold(validation_mask: np.ndarray) -> PreparedFold:
        is_training = ~validation_mask
        # The first fold has no past, so it is predicted from the later ones. It does not count toward the threshold.
        if times is not None and (fold_id := fold_ids[validation_mask].max(initial=0)):
            is_training &= is_marked | (fold_ids < fold_id)
        fold_marks = replace(marks, first_row_index=int((is_training & ~is_marked).sum()))
        return prepare_fold(
            rows,
            validation_mask,
            lambda subset: _build_contrastive_examples(subset, is_training[~validation_mask], fold_marks, seed),
        )

    max_round_count = _CONFIG["n_estimators"]
    folds = list(map(prepare_contrastive_fold, masks))  # in parallel, the peak memory would grow with the CPU count
    with ThreadPoolExecutor(count_cpus()) as pool:
        boosters = FoldBoosters(folds, _CONFIG, seed, pool)
        setup_seconds = clock.elapsed_seconds
        while not boosters.round_count or (boosters.round_count < max_round_count and not clock.is_expired):
            boosters.add_rounds(_ROUNDS_PER_STEP)
            estimated_seconds = (clock.elapsed_seconds - setup_seconds) * (max_round_count / boosters.round_count - 1)
            clock.report_progress("Learning normal traffic", estimated_seconds)
    probabilities = boosters.predict_out_of_fold()
    threshold_indices = time_order if times is None else time_order[fold_ids[time_order] > 0]
    scores = probabilities[threshold_indices, _ANOMALY_INDEX]
    thresholds = DecisionThresholds.fit_with_margin(scores, job.settings.false_alarms)
    notes = [
        f"All {len(rows):,} flows were taken to be normal: an attack among them has been learnt as normal too.",
        "An alert means that a flow is unlike them. To measure detection, give labelled flows with --test.",
        _NO_TIMES_NOTE if times is None else _FORWARD_NOTE,
    ]
    if job.settings.exclude_incidents is None:
        notes.insert(1, "To leave attacks out, give --exclude-incidents the output of `flowsieve analyze --json`.")
    if thresholds.get_operating_point().threshold > _MAX_SENSITIVE_THRESHOLD:
        notes.append(_HIGH_THRESHOLD_NOTE)
    if boosters.round_count < max_round_count:
        notes.append(f"Boosting was stopped after {boosters.round_count} rounds; more time may give a better model.")
    return MethodResult(
        method="baseline",
        fitted_model=boosters.build_fitted_model(np.ones(len(_CLASSES))),
        out_of_fold_probabilities=probabilities,
        sections=[Section("Baseline", [_METHOD_DESCRIPTION])],
        notes=notes,
        thresholds=thresholds,
    )


def _assign_folds(rows: TrainingRows, is_marked: np.ndarray, time_order: np.ndarray | None, seed: int) -> np.ndarray:
    """Return each row's validation fold.

    Args:
        is_marked: True for the marked rows, which must come last.
        time_order: The indices of the other rows by time, which makes the folds consecutive. None if they have no time.
    """
    if time_order is not None:
        unmarked_fold_ids = np.argsort(time_order) * _FORWARD_FOLD_COUNT // len(time_order)
    else:
        # Contiguous blocks that ignore duplicates. Normal traffic repeats: with a heartbeat's duplicates in one fold,
        # all of them would be scored as unseen and would exhaust the false-alarm budget.
        ungrouped_rows = replace(rows, group_ids=np.arange(len(rows)))
        unmarked_fold_ids = assign_blocked_folds(ungrouped_rows.select_rows(~is_marked), seed)
    # The duplicates of a marked flow share a fold, so that its out-of-fold score is that of an unseen flow.
    marked_fold_ids = np.unique(rows.group_ids[is_marked], return_inverse=True)[1] % (unmarked_fold_ids.max() + 1)
    return np.concatenate([unmarked_fold_ids, marked_fold_ids])


def _build_contrastive_examples(
    rows: TrainingRows, is_training: np.ndarray, marks: BaselineMarks, seed: int
) -> EncodedExamples:
    """Return the real flows and false alarms as the normal class, and synthetic rows and attacks as anomalies.

    Only the `rows` under `is_training` are used, and `marks.first_row_index` is an index among those.
    """
    rng = np.random.default_rng(seed)
    rows = rows if is_training.all() else rows.select_rows(is_training)
    plan = FeaturePlan.fit(rows.frame, rows.features)
    real_indices = np.sort(rng.permutation(marks.first_row_index)[:_MAX_FITTED_FLOW_COUNT])
    real_rows = plan.encode(rows.frame[real_indices]).matrix
    synthetic_count = int(np.clip(_SYNTHETIC_ROWS_PER_FLOW * len(real_rows), _MIN_SYNTHETIC_ROWS, _MAX_SYNTHETIC_ROWS))
    synthetic_rows = _generate_anomalies(real_rows, real_rows, synthetic_count, plan, rng)

    false_alarms = plan.encode(rows.frame[marks.first_row_index :].unique(maintain_order=True)).matrix
    attacks = plan.encode(marks.attacks.unique(maintain_order=True)).matrix
    max_total_mark_weight = _MAX_MARK_FRACTION * synthetic_count / _SYNTHETIC_ROWS_PER_FLOW
    mark_weight = np.clip(max_total_mark_weight / max(len(false_alarms) + len(attacks), 1), 1, _MAX_MARK_WEIGHT)
    if len(false_alarms):
        # Without anomalies generated around it, a false alarm would make all more extreme values normal too.
        extra_count = int(_SYNTHETIC_ROWS_PER_FLOW * mark_weight * len(false_alarms))
        normal_rows = np.concatenate([real_rows, false_alarms])
        extra_rows = _generate_anomalies(false_alarms, normal_rows, extra_count, plan, rng)
        synthetic_rows = np.concatenate([synthetic_rows, extra_rows])

    matrices = real_rows, false_alarms, synthetic_rows, attacks
    row_counts = list(map(len, matrices))
    real_weight = synthetic_count / (_SYNTHETIC_ROWS_PER_FLOW * len(real_rows))
    y = np.repeat([_NORMAL_INDEX, _NORMAL_INDEX, _ANOMALY_INDEX, _ANOMALY_INDEX], row_counts).astype(np.int32)
    weights = np.repeat([real_weight, mark_weight, 1, mark_weight], row_counts)
    return merge_duplicates(EncodedExamples(plan, np.concatenate(matrices), y, weights, len(_CLASSES), _NORMAL_INDEX))


def _generate_anomalies(
    source_rows: np.ndarray, normal_rows: np.ndarray, row_count: int, plan: FeaturePlan, rng: np.random.Generator
) -> np.ndarray:
    """Return `row_count` random `source_rows`, with some values replaced by draws from the columns of `normal_rows`."""
    anomalies = source_rows[rng.integers(len(source_rows), size=row_count)]
    # Most rows differ in one or two features, which tightens the boundary; a few differ in all, to cover outliers.
    replacement_probabilities = rng.random(row_count) ** 2
    always_replaced_columns = rng.integers(normal_rows.shape[1], size=row_count)
    for column_index, feature in enumerate(plan.features):
        is_replaced = (rng.random(row_count) < replacement_probabilities) | (always_replaced_columns == column_index)
        row_indices = np.flatnonzero(is_replaced)
        anomalies[row_indices, column_index] = _draw_replacements(
            normal_rows[:, column_index], len(feature.codes), len(row_indices), rng
        )
    return anomalies


def _draw_replacements(column: np.ndarray, code_count: int, value_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `value_count` values, drawn in equal parts from `column`, its distinct values, and its entire domain.

    `code_count` is the number of category codes, or 0 for a numeric column.
    """
    if code_count:
        domain_values = rng.integers(code_count, size=value_count)
    else:
        domain_values = _draw_log_uniform(column[~np.isnan(column)], value_count, rng)
    candidates = rng.choice(column, value_count), rng.choice(np.unique(column), value_count), domain_values
    return np.choose(rng.integers(len(candidates), size=value_count), candidates)


def _draw_log_uniform(observed_values: np.ndarray, value_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `value_count` values, uniform on a signed log scale over the range of `observed_values` plus a margin."""
    bounds = np.array([observed_values.min(), observed_values.max()] if len(observed_values) else [0, 0], float)
    low, high = np.copysign(np.log1p(np.abs(bounds)), bounds)
    margin = max(_RANGE_MARGIN * (high - low), 1)  # at least 1, so that rounded values can still lie outside the range
    log_values = rng.uniform(low - margin, high + margin, value_count)
    max_float32 = np.finfo(np.float32).max
    values = np.copysign(np.expm1(np.abs(log_values)), log_values).clip(-max_float32, max_float32)
    return values.round() if (observed_values % 1 == 0).all() else values
