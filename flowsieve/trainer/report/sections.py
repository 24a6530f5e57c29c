"""The report's sections in reading order, and the terminal summary."""

from dataclasses import replace

import lightgbm
import numpy as np

from flowsieve.evaluation import Evaluation, estimate_alert_precision
from flowsieve.trainer.balancing import compute_imbalance_ratio
from flowsieve.trainer.report.context import ReportContext
from flowsieve.trainer.report.curves import build_curves_section
from flowsieve.trainer.report.elements import (
    ReportElement,
    Section,
    Table,
    escape_control_characters,
    format_percent,
    format_table,
)
from flowsieve.trainer.report.leakage import build_leakage_section, list_leakage_warnings
from flowsieve.trainer.report.score_tables import build_class_table, build_confusion_table, build_metrics_table

_HIGH_PREVALENCE = 0.01
_LOW_PREVALENCE = 0.001
_RULE_OF_THREE = 3
"""If n trials have no event, the 95% upper bound of the event rate is about this number divided by n."""


def build_sections(context: ReportContext) -> list[Section]:
    """Return all sections of the report, followed by those of the training method."""
    evaluation = context.primary_evaluation
    score_elements: list[ReportElement] = [
        _describe_evaluation_data(context),
        build_metrics_table(evaluation),
        *_list_notes(context),
        "The confidence intervals come from resampling blocks of neighbouring flows. They show chance within this "
        "data, and say nothing about another network.",
    ]
    class_elements: list[ReportElement] = [
        "At the threshold. A flow is flagged if it raises an alert of any category.",
        build_class_table(evaluation),
        "The confusion matrix has a row for each true class and a column for each verdict, shaded by share of the row.",
        build_confusion_table(evaluation),
    ]
    return [
        Section("Scores", score_elements),
        Section("Classes", class_elements),
        build_curves_section(context),
        build_leakage_section(context),
        _build_profile_section(context),
        _build_features_section(context),
        *context.result.sections,
    ]


def format_summary(context: ReportContext) -> str:
    """Return the main scores and notes of the report as terminal text."""
    evaluation = context.primary_evaluation
    tables = list(context.result.tables)
    # For a baseline without a test file, only the false-alarm rate in the notes is meaningful.
    if context.test or context.job.rows.is_attack.any():
        tables = [build_metrics_table(evaluation), build_class_table(evaluation), *tables]
    heading = escape_control_characters(_describe_evaluation_data(context))
    notes = "\n".join(map(escape_control_characters, _list_notes(context)))
    return "\n\n".join([heading, *map(format_table, tables), notes])


def _describe_evaluation_data(context: ReportContext) -> str:
    flow_count = context.primary_evaluation.row_count
    if test_path := context.job.settings.test:
        return f"Trained on {len(context.job.rows):,} flows, and scored on the {flow_count:,} of {test_path.name}."
    return (
        f"Scored out of fold on the {flow_count:,} training flows. The same folds chose the model and its threshold; "
        "--test FILE gives an independent score."
    )


def _list_notes(context: ReportContext) -> list[str]:
    return [
        _describe_threshold(context),
        _describe_alert_precision(context.primary_evaluation),
        *context.result.notes,
        *list_leakage_warnings(context),
    ]


def _describe_threshold(context: ReportContext) -> str:
    operating_point = context.model.operating_point
    flagged_flows = f"{format_percent(operating_point.false_alarm_rate, 2)} of benign flows"
    if context.result.thresholds:
        flagged_flows += ", margin included"
    if operating_point.detection_rate is not None:
        flagged_flows += f" and {format_percent(operating_point.detection_rate)} of attacks"
    return (
        f"A score over {operating_point.threshold:.6g} is an attack. Out of fold, that flags {flagged_flows}. "
        f"The budget is {format_percent(context.job.settings.false_alarms, 2)}."
    )


def _describe_alert_precision(evaluation: Evaluation) -> str:
    metrics = evaluation.metrics
    caveat = ""
    if metrics.false_alarm_rate == 0:
        upper_bound = min(1.0, _RULE_OF_THREE / evaluation.confusion_matrix[evaluation.benign_index].sum())
        metrics = replace(metrics, false_alarm_rate=upper_bound)
        caveat = f" No false alarm was seen, so this takes the rate's upper bound, {format_percent(upper_bound, 3)}."
    high_precision = estimate_alert_precision(metrics, _HIGH_PREVALENCE)
    low_precision = estimate_alert_precision(metrics, _LOW_PREVALENCE)
    if high_precision is None or low_precision is None:
        return "The share of true alerts cannot be estimated without both attacks and benign flows."
    return (
        f"Of 100 alerts, about {100 * high_precision:.0f} would be true where attacks are "
        f"{format_percent(_HIGH_PREVALENCE, 0)} of traffic, and {100 * low_precision:.0f} where they are "
        f"{format_percent(_LOW_PREVALENCE)}.{caveat}"
    )


def _build_profile_section(context: ReportContext) -> Section:
    dataset = context.dataset
    rows = context.job.rows
    class_counts = rows.class_counts
    distinct_indices, _ = rows.find_distinct_rows()
    distinct_counts = np.bincount(rows.y[distinct_indices], minlength=len(class_counts))
    if dataset.label_column:
        label_description = (
            f"The labels are in {dataset.label_column}, and {dataset.benign} is benign. The largest class is "
            f"{compute_imbalance_ratio(class_counts):,.1f} times the smallest."
        )
    else:
        label_description = "They have no labels, and are all taken to be benign."
    class_rows = [
        [name, f"{count:,}", format_percent(count / len(rows), 2), f"{distinct_count:,}"]
        for name, count, distinct_count in zip(rows.classes, class_counts, distinct_counts, strict=True)
    ]
    categorical_count = rows.categorical_feature_count
    elements: list[ReportElement] = [
        f"{', '.join(context.file_names) or 'A data frame'}: {len(rows):,} flows in the {dataset.format_name} format, "
        f"with {len(rows.features) - categorical_count} numeric and {categorical_count} categorical features.",
        label_description,
        *dataset.report_notes,
        Table(["Class", "Flows", "Share", "Distinct"], class_rows),
    ]
    if dataset.excluded_columns:
        elements.append(Table(["Column left out", "Reason"], list(dataset.excluded_columns.items())))
    return Section("Data profile", elements)


def _build_features_section(context: ReportContext) -> Section:
    plan = context.model.plan
    estimator = context.result.fitted_model.estimator
    rows = context.job.rows
    is_booster = isinstance(estimator, lightgbm.Booster)
    gains = estimator.feature_importance("gain") if is_booster else estimator.feature_importances_
    importances = gains @ plan.input_shares / (gains.sum() or 1)
    table_rows = []
    shades = []
    for importance, column in sorted(zip(importances, plan.inputs, strict=True), key=lambda pair: -pair[0]):
        missing_fraction = rows.frame[column.name].null_count() / len(rows)
        table_rows.append([column.name, column.kind, format_percent(missing_fraction), format_percent(importance)])
        shades.append([0, 0, 0, importance / (importances.max() or 1)])
    elements: list[ReportElement] = [
        f"The model takes {len(plan.inputs)} of {len(rows.features)} candidates, and refuses a source that lacks one.",
        Table(["Input", "Kind", "Missing", "Importance"], table_rows, shades),
    ]
    if ratio_names := [feature.name for feature in plan.features if feature.divisor is not None]:
        elements.append(
            f"It also computes these ratios, whose importance counts half for each input: {', '.join(ratio_names)}."
        )
    if unused_names := [name for name in rows.features if name not in plan.column_selection.required]:
        elements.append(f"Not selected: {', '.join(unused_names)}.")
    return Section("Features", elements)
