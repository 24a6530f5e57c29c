"""The method's section of the training report."""

from collections.abc import Mapping, Sequence

import numpy as np

from flowsieve.trainer.examples import EncodedExamples
from flowsieve.trainer.issa.classifiers import CLASSIFIER_TITLES
from flowsieve.trainer.issa.selection import FeatureSelection
from flowsieve.trainer.issa.swarm import SALP_COUNT
from flowsieve.trainer.report import Chart, Line, ReportElement, Section, Table, format_percent
from flowsieve.trainer.validation import ValidationResult


def build_balancing_table(class_names: Sequence[str], original: EncodedExamples, balanced: EncodedExamples) -> Table:
    """Return the size of each class in the `original` and in the `balanced` examples."""
    class_sizes = zip(class_names, original.class_counts, balanced.class_counts, strict=True)
    rows = [[name, f"{before:,.0f}", f"{after:,.0f}"] for name, before, after in class_sizes]
    return Table(["Class", "Before", "After"], rows)


def build_report_section(
    selection: FeatureSelection, balancing_table: Table, validation_results: Mapping[str, ValidationResult]
) -> Section:
    """Return the section that shows `selection`, `balancing_table`, and the `validation_results` by classifier."""
    score_rows = [
        [
            CLASSIFIER_TITLES[name],
            format_percent(result.metrics.weighted_f1, 2),
            format_percent(result.metrics.macro_f1, 2),
        ]
        for name, result in validation_results.items()
    ]
    elements: list[ReportElement] = [
        _describe_selection(selection),
        _build_fitness_chart(selection),
        "SMOTE-Tomek changed the training rows as follows. It never touches the rows that judge a model.",
        balancing_table,
        Table(["Classifier", "Weighted F1, out of fold", "Macro F1"], score_rows),
    ]
    return Section("Salp swarm", elements)


def _describe_selection(selection: FeatureSelection) -> str:
    return (
        f"{SALP_COUNT} salps tried {selection.evaluated_mask_count:,} different sets of features on "
        f"{selection.row_count:,} rows. Fitness is mostly the error of five nearest neighbours, and ended at "
        f"{selection.fitness_curve[-1]:.4f}, against {selection.all_features_fitness:.4f} for all features. "
        f"Kept: {', '.join(selection.feature_names)}."
    )


def _build_fitness_chart(selection: FeatureSelection) -> Chart:
    epochs = np.arange(len(selection.fitness_curve))
    lines = {
        "Best salp": Line(epochs, selection.fitness_curve),
        "All features": Line(epochs, [selection.all_features_fitness] * len(epochs), "dashed"),
    }
    return Chart("Fitness (lower is better)", "Epoch", "Fitness", lines)
