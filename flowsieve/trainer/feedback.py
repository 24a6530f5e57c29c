"""Training on analyst feedback: marked flows are appended to the training rows, and the report shows their effect."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from sklearn.neighbors import KDTree

from flowsieve.common import InputError
from flowsieve.flows import ATTACK, LABEL, ColumnKind, Dataset
from flowsieve.flows.dataset import remove_identifiers
from flowsieve.flows.mapping import normalize_label
from flowsieve.model import FeaturePlan, Model, compute_attack_scores
from flowsieve.store import Mark, StoreLocation, build_mark_frame, format_store_name, read_marks
from flowsieve.trainer.method import BaselineMarks, MethodResult, TrainingJob
from flowsieve.trainer.report import Section, Table

_ROWS_PER_MARK = 5
"""The rows that a mark is repeated as. It comes from the monitored network, and the other training rows may not."""
_TARGET_MAJORITY_RATIO = 5
"""False alarms that conflict with training attacks are repeated until they outnumber those attacks by this factor."""
_MAX_MARK_FRACTION = 0.1
"""If the repeated marks would exceed this fraction of the training rows, the repeat counts are scaled down."""
_SIMILARITY_RADIUS = 0.05
"""Two flows are similar if their categories are equal and each numeric feature differs by about this fraction."""
_MAX_CONFLICT_RATIO = 20
"""A false alarm above this ratio, such as a single unanswered SYN, is excluded: too many attacks would be missed."""
_MAX_COMPARED_ROWS = 200_000
_MISSING_COORDINATE = -1000
"""Stands for a missing value in the similarity search. It is far from the arcsinh of any float32."""

_TABLE_HEADER = ("Marked as", "Flows", "Mean score then", "Mean score now", "Alert now", "Alert when held out")
_TABLE_EXPLANATION = (
    "Held out, a flow is scored by a model that learnt the other marks but neither this flow nor its copies,"
    " which shows what the marks do for traffic that is merely similar. The threshold and the other figures in"
    " this report come from the training rows alone."
)
_CONFLICT_EXPLANATION = (
    "the data has far more attacks that look the same. The allow-list can tell them apart, by address and port."
)


@dataclass(frozen=True)
class FeedbackDataset:
    """A training data set that is extended with marked flows."""

    dataset: Dataset
    """The original rows, then each appended mark once, then the repeats of those marks."""
    original_row_count: int
    marks: list[Mark]
    """The marks that have all the selected features. `marked_flows` and the masks below are parallel to this list."""
    marked_flows: pl.DataFrame
    is_excluded: np.ndarray
    """True for a false alarm that conflicts with too many training attacks."""
    is_appended: np.ndarray
    """True for a mark that is among the rows of `dataset`."""
    report_notes: list[str]
    baseline_marks: BaselineMarks | None = None
    """Set if the data has no labels. The true attacks are then here, and not in `dataset`."""

    def remove_marked_rows(self, job: TrainingJob, result: MethodResult) -> tuple[TrainingJob, MethodResult]:
        """Return `job` and `result` with only the original rows.

        Marked flows were selected for their high scores, so they would bias the threshold.
        """
        indices = np.arange(self.original_row_count)
        return (
            replace(job, rows=job.rows.select_rows(indices), fold_ids=job.fold_ids[indices]),
            replace(result, out_of_fold_probabilities=result.out_of_fold_probabilities[indices]),
        )

    def build_report_section(self, model: Model, out_of_fold_probabilities: np.ndarray) -> Section:
        """Return the section that compares the marks' original scores with their scores from `model`.

        Args:
            out_of_fold_probabilities: One row for each row of `dataset`, including the appended marks.
        """
        assessment = model.assess_flows(self.marked_flows)
        is_attack = self.marked_flows[ATTACK].to_numpy()
        mark_probabilities = out_of_fold_probabilities[self.original_row_count :][: self.is_appended.sum()]
        out_of_fold_scores = compute_attack_scores(mark_probabilities, model.benign_index)
        is_flagged_out_of_fold = assessment.is_attack.copy()
        is_flagged_out_of_fold[self.is_appended] = model.operating_point.is_attack(out_of_fold_scores)
        original_scores = np.array([mark.score for mark in self.marks])

        def build_row(name: str, mask: np.ndarray) -> tuple[object, ...]:
            is_in_every_fold = self.baseline_marks is not None and is_attack[mask].any()
            return (
                name,
                int(mask.sum()),
                f"{original_scores[mask].mean():.3f}",
                f"{assessment.scores[mask].mean():.3f}",
                int(assessment.is_attack[mask].sum()),
                "n/a" if is_in_every_fold else int(is_flagged_out_of_fold[mask].sum()),
            )

        masks = {
            "false alarm": ~is_attack & self.is_appended,
            "false alarm, left out": self.is_excluded,
            "attack": is_attack,
        }
        rows = [build_row(name, mask) for name, mask in masks.items() if mask.any()]
        return Section("Feedback", [*self.report_notes, Table(_TABLE_HEADER, rows), _TABLE_EXPLANATION])


def add_feedback(dataset: Dataset, store_location: StoreLocation) -> FeedbackDataset:
    """Return `dataset` extended with the marked flows in the feedback file or incident store at `store_location`.

    An alert has only the inputs of the model that raised it, so the features that the marks lack are dropped. Leaving
    those values missing would teach the model that a missing value identifies a marked flow.
    """
    stored_marks = read_marks(store_location)
    store_name = format_store_name(store_location)
    if not stored_marks:
        raise InputError(f"The feedback store {store_name} holds no marks")
    is_baseline = ATTACK not in dataset.frame.columns
    if is_baseline:
        benign_labels = pl.lit(dataset.benign).alias(LABEL), pl.lit(False).alias(ATTACK)
        dataset = replace(dataset, frame=dataset.frame.with_columns(benign_labels))
    features = _select_features(stored_marks, dataset, store_name)
    dropped_features = [name for name in dataset.features if name not in features]
    marks = [mark for mark in stored_marks if mark.flow.keys() >= features.keys()]
    marked_flows = _build_marked_flows(marks, features, dataset)

    conflict_ratios = _compute_conflict_ratios(dataset, marked_flows, features)
    is_excluded = conflict_ratios > _MAX_CONFLICT_RATIO
    is_appended = ~is_excluded & ~(marked_flows[ATTACK].to_numpy() & is_baseline)
    appended_flows = marked_flows.filter(is_appended)
    repeat_counts = _compute_repeat_counts(conflict_ratios[is_appended], dataset.frame.height)
    repeats = appended_flows[np.repeat(np.arange(appended_flows.height), repeat_counts - 1)]
    frame = pl.concat(
        [dataset.frame.drop(dropped_features), appended_flows, repeats], how="diagonal_relaxed", rechunk=True
    )

    attacks = marked_flows.filter(ATTACK).select(*features)
    notes = [_describe_appended_marks(repeat_counts, attacks.height, is_baseline)]
    if len(marks) < len(stored_marks):
        notes.append(f"{len(stored_marks) - len(marks):,} marks were left out: their alerts lack some of the features.")
    if dropped_features:
        notes.append(
            f"The marked alerts lack these features, so the model does without them: {', '.join(dropped_features)}."
        )
    report_notes = notes.copy()
    if is_excluded.any():
        summary = f"{is_excluded.sum():,} false alarms were left out"
        report_notes.append(f"{summary}: {_CONFLICT_EXPLANATION}")
        # An alert's id may contain a sensor's or a file's name, so only the terminal shows it.
        notes.append(f"{summary}, such as {marks[is_excluded.argmax()].alert}: {_CONFLICT_EXPLANATION}")

    return FeedbackDataset(
        dataset=replace(
            dataset,
            frame=frame,
            features=features,
            excluded_columns=dataset.excluded_columns | dict.fromkeys(dropped_features, "the marked alerts lack it"),
            notes=[*dataset.notes, *notes],
            report_notes=[*dataset.report_notes, *report_notes],
        ),
        original_row_count=dataset.frame.height,
        marks=marks,
        marked_flows=marked_flows,
        is_excluded=is_excluded,
        is_appended=is_appended,
        report_notes=report_notes,
        baseline_marks=BaselineMarks(dataset.frame.height, attacks) if is_baseline else None,
    )


def _select_features(marks: list[Mark], dataset: Dataset, store_name: str) -> dict[str, ColumnKind]:
    """Return the subset of `dataset.features` that maximizes the feature count times the count of marks that have it.

    Marks may come from several models with different inputs. Raises InputError if no mark matches `dataset`.
    """
    shared_names = [frozenset(mark.flow.keys() & dataset.features.keys()) for mark in marks]
    # A model of other data shares at most a few column names, which may have different meanings there.
    matching_sets = [names for names, mark in zip(shared_names, marks, strict=True) if 2 * len(names) > len(mark.flow)]
    if not matching_sets:
        option = "--features flow" if any(name.startswith("flow.") for name in marks[0].flow) else "--features all"
        example_name = min(marks[0].flow.keys() - shared_names[0])
        raise InputError(
            f"The alerts marked in {store_name} have features that the data lacks, such as {example_name}. "
            f"Train on the data of the model that raised them, with {option}"
        )
    distinct_sets = sorted(set(matching_sets), key=sorted)
    candidates = [*distinct_sets, frozenset.intersection(*distinct_sets)]
    selected_names = max(candidates, key=lambda names: len(names) * sum(names <= other for other in matching_sets))
    return {name: kind for name, kind in dataset.features.items() if name in selected_names}


def _build_marked_flows(marks: list[Mark], features: dict[str, ColumnKind], dataset: Dataset) -> pl.DataFrame:
    """Return a row per mark, without identifiers, and with labels spelled as in `dataset` (`dos` becomes `DoS`).

    A label that `dataset` lacks becomes a new class.
    """
    flows = build_mark_frame(marks, features, dataset.benign)
    mark_labels = sorted(flows[LABEL].unique())
    spellings = {normalize_label(label): label for label in [*mark_labels, *dataset.frame[LABEL].unique()]}
    flows = flows.with_columns(
        flows[LABEL].replace({label: spellings[normalize_label(label)] for label in mark_labels})
    )
    if (flows[ATTACK] & (flows[LABEL] == dataset.benign)).any():
        raise InputError(f"An alert is marked as a true attack of the benign class {dataset.benign}; mark it again")
    return flows.with_columns(remove_identifiers(flows[name]) for name, kind in features.items() if kind == "category")


def _compute_conflict_ratios(
    dataset: Dataset, marked_flows: pl.DataFrame, features: dict[str, ColumnKind]
) -> np.ndarray:
    """Return (similar training attacks - similar benign rows) / similar false alarms for each mark; 0 for an attack."""
    sample = dataset.frame.sample(min(dataset.frame.height, _MAX_COMPARED_ROWS), seed=0)
    combined = pl.concat([frame.select(*features) for frame in (sample, marked_flows)], how="vertical_relaxed")
    plan = FeaturePlan.fit(combined, features)
    matrix = plan.encode(combined).matrix.astype(float)
    is_categorical = [bool(feature.codes) for feature in plan.features]
    points = np.nan_to_num(np.where(is_categorical, matrix, np.arcsinh(matrix)), nan=_MISSING_COORDINATE)
    sample_points, mark_points = np.split(points, [sample.height])

    def count_similar(reference_points: np.ndarray) -> np.ndarray:
        if not len(reference_points):
            return np.zeros(len(mark_points))
        tree = KDTree(reference_points, metric="chebyshev")
        return tree.query_radius(mark_points, _SIMILARITY_RADIUS, count_only=True)

    is_attack = sample[ATTACK].to_numpy()
    is_false_alarm = ~marked_flows[ATTACK].to_numpy()
    sample_attack_surplus = count_similar(sample_points[is_attack]) - count_similar(sample_points[~is_attack])
    attack_surplus = sample_attack_surplus * dataset.frame.height / sample.height
    return np.where(is_false_alarm, attack_surplus / np.maximum(count_similar(mark_points[is_false_alarm]), 1), 0)


def _compute_repeat_counts(conflict_ratios: np.ndarray, training_row_count: int) -> np.ndarray:
    """Return the number of rows, at least 1, that each mark contributes."""
    target_counts = np.maximum(_TARGET_MAJORITY_RATIO * conflict_ratios, _ROWS_PER_MARK)
    max_scale = _MAX_MARK_FRACTION * training_row_count / max(target_counts.sum(), 1)
    return np.ceil(target_counts * min(max_scale, 1)).astype(int)


def _describe_appended_marks(repeat_counts: np.ndarray, attack_count: int, is_baseline: bool) -> str:
    appended_count = len(repeat_counts)
    if is_baseline:
        return (
            f"Feedback: {appended_count:,} false alarms are learnt as normal traffic,"
            f" and {attack_count:,} attacks as examples of anomalies."
        )
    return (
        f"Feedback: {appended_count - attack_count:,} false alarms and {attack_count:,} attacks join the training"
        f" rows, counting as {repeat_counts.sum():,}."
    )
