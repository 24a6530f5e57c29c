"""The report's section on the leakage audit."""

from dataclasses import asdict

import numpy as np

from flowsieve.evaluation import METRIC_NAMES, Evaluation, Metrics
from flowsieve.trainer.audit import SUSPECT_ACCURACY, TTL_COLUMNS, LeakageAudit
from flowsieve.trainer.report.context import ReportContext
from flowsieve.trainer.report.elements import ReportElement, Section, Table, format_percent

_TOP_FEATURE_COUNT = 5
"""The feature table lists this many of the most accurate features, and every suspect."""


def build_leakage_section(context: ReportContext) -> Section:
    """Return the section on duplicates, label conflicts, test overlap and suspect features."""
    audit = context.audit
    row_count = len(context.job.rows)
    if context.job.settings.baseline:
        fold_note = "They count in every fold, since normal traffic goes on repeating itself."
    else:
        fold_note = "Copies stay in one fold, except those of a row that makes up 1% of its class."
    elements: list[ReportElement] = [
        *context.warnings,
        f"{audit.duplicate_row_count:,} training rows ({format_percent(audit.duplicate_row_count / row_count)}) "
        f"repeat an earlier row. {fold_note}",
        f"{audit.conflicting_row_count:,} training rows ({format_percent(audit.conflicting_row_count / row_count)}) "
        "have features that also occur under another label. "
        f"No model could get more than {format_percent(audit.max_accuracy, 2)} of the rows right.",
    ]
    overlap_mask = context.test_overlap_mask
    if context.test and overlap_mask is not None:
        elements.append(_describe_test_overlap(context.test, overlap_mask))
        if overlap_mask.any() and not overlap_mask.all():
            metrics = {
                "All test flows": context.test.metrics,
                "New flows only": context.test.compute_subset_metrics(~overlap_mask),
            }
            elements.append(_build_comparison_table(metrics))
    if audit.single_feature_accuracies:
        elements += _build_suspect_elements(audit)
    return Section("Leakage audit", elements)


def list_leakage_warnings(context: ReportContext) -> list[str]:
    """Return the audit's results that belong in the terminal summary and at the top of the report."""
    audit = context.audit
    warnings = list(context.warnings)
    if context.test and context.test_overlap_mask is not None and context.test_overlap_mask.any():
        warnings.append(_describe_test_overlap(context.test, context.test_overlap_mask))
    if audit.suspect_features:
        warning = f"Features that may give the label away: {', '.join(audit.suspect_features)}."
        if audit.ablation:
            f1_with, f1_without = (format_percent(metrics.weighted_f1) for metrics in audit.ablation)
            warning += f" A small model's weighted F1 is {f1_with} with them and {f1_without} without."
        warnings.append(warning)
    return warnings


def _describe_test_overlap(test: Evaluation, overlap_mask: np.ndarray) -> str:
    if not overlap_mask.any():
        return "No test flow occurs in training."
    if overlap_mask.all():
        return "Every test flow also occurs in training, so the test says nothing about new flows."
    return (
        f"{overlap_mask.sum():,} test flows ({format_percent(overlap_mask.mean())}) also occur in training. "
        f"Without them, weighted F1 is {format_percent(test.compute_subset_metrics(~overlap_mask).weighted_f1)}."
    )


def _build_suspect_elements(audit: LeakageAudit) -> list[ReportElement]:
    definition = (
        "A feature is suspect if by itself it tells attacks from benign flows with "
        f"{format_percent(SUSPECT_ACCURACY, 0)} balanced accuracy, or if it is a TTL column, which tells the machines "
        "of a testbed apart."
    )
    rows = [
        [name, format_percent(accuracy), _format_suspect_status(name, accuracy)]
        for rank, (name, accuracy) in enumerate(audit.single_feature_accuracies.items())
        if rank < _TOP_FEATURE_COUNT or name in audit.suspect_features
    ]
    elements: list[ReportElement] = [
        definition if audit.suspect_features else f"{definition} None is.",
        Table(["Feature", "Balanced accuracy alone", "Suspect"], rows),
    ]
    if audit.ablation:
        metrics = {"With them": audit.ablation.with_suspects, "Without them": audit.ablation.without_suspects}
        elements += [
            "A small model on a sample of the training rows, out of fold, shows how much hangs on the suspects:",
            _build_comparison_table(metrics),
        ]
    elif audit.suspect_features:
        elements.append("The score without them was not measured, for lack of time or of other features.")
    return elements


def _format_suspect_status(feature_name: str, accuracy: float) -> str:
    if accuracy >= SUSPECT_ACCURACY:
        return "yes"
    return "yes, as a TTL column" if feature_name in TTL_COLUMNS else "no"


def _build_comparison_table(metrics_by_label: dict[str, Metrics]) -> Table:
    rows = [
        [label, *(format_percent(asdict(metrics)[key], 2) for key in METRIC_NAMES)]
        for label, metrics in metrics_by_label.items()
    ]
    return Table(["", *METRIC_NAMES.values()], rows)
