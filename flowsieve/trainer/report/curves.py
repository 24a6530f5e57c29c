"""The report's section on the attack score across all thresholds."""

import numpy as np
from sklearn.calibration import calibration_curve
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score, roc_curve

from flowsieve.evaluation import Evaluation, Metrics
from flowsieve.trainer.report.context import ReportContext
from flowsieve.trainer.report.elements import Chart, Line, ReportElement, Section, Table, format_percent

_MAX_LINE_POINTS = 300
_MAX_PLOTTED_FALSE_ALARM_RATE = 0.2
_CALIBRATION_BIN_COUNT = 10
_TABULATED_BUDGETS = (0.0001, 0.001, 0.005, 0.01, 0.02, 0.05)


def build_curves_section(context: ReportContext) -> Section:
    """Return the section with the ROC, precision-recall and calibration charts, and the thresholds by budget."""
    evaluations = {
        name: evaluation
        for name, evaluation in {"Out of fold": context.validation, "Test": context.test}.items()
        if evaluation and 0 < evaluation.is_attack.sum() < evaluation.row_count
    }
    charts = _build_charts(evaluations, context.primary_evaluation.metrics) if evaluations else []
    caption = "The score and detect commands take --false-alarms, which moves the threshold with no retraining:"
    return Section("The attack score", [*charts, caption, _build_budget_table(context)])


def _build_charts(evaluations: dict[str, Evaluation], threshold_metrics: Metrics) -> list[ReportElement]:
    """Return the charts, with a line for each of `evaluations`, which must have both attacks and benign flows."""
    roc_lines = {}
    precision_lines = {}
    tradeoff_lines = {}
    calibration_lines = {"Perfect": Line([0, 1], [0, 1], "dashed")}
    for name, evaluation in evaluations.items():
        is_attack = evaluation.is_attack
        scores = evaluation.attack_scores
        false_alarm_rates, detection_rates, _ = roc_curve(is_attack, scores)
        roc_label = f"{name}, area {roc_auc_score(is_attack, scores):.4f}"
        roc_lines[roc_label] = _build_downsampled_line(false_alarm_rates, detection_rates)

        in_range = (false_alarm_rates > 0) & (false_alarm_rates <= _MAX_PLOTTED_FALSE_ALARM_RATE)
        tradeoff_lines[name] = _build_downsampled_line(
            100 * false_alarm_rates[in_range], 100 * detection_rates[in_range]
        )

        precisions, recalls, _ = precision_recall_curve(is_attack, scores, drop_intermediate=True)
        precision_label = f"{name}, average {average_precision_score(is_attack, scores):.4f}"
        precision_lines[precision_label] = _build_downsampled_line(recalls, precisions)

        attack_fractions, mean_scores = calibration_curve(is_attack, scores, n_bins=_CALIBRATION_BIN_COUNT)
        calibration_lines[name] = Line(mean_scores, attack_fractions)
    if threshold_metrics.false_alarm_rate and threshold_metrics.detection_rate is not None:
        tradeoff_lines["At the threshold"] = Line(
            [100 * threshold_metrics.false_alarm_rate], [100 * threshold_metrics.detection_rate], "dots"
        )
    tradeoff_title = "Detection against false alarms"
    return [
        Chart("ROC", "False-alarm rate", "Detection rate", roc_lines),
        Chart("Precision and recall", "Recall", "Precision", precision_lines),
        Chart(tradeoff_title, "False alarms, % of benign flows", "Detected, %", tradeoff_lines, log_x=True),
        Chart("Calibration", "Mean score", "Share that are attacks", calibration_lines),
        "Calibration holds only where attacks are as common as in this data.",
    ]


def _build_budget_table(context: ReportContext) -> Table:
    thresholds = context.model.manifest.decision
    test = context.test
    header = ["Budget", "Threshold", "False alarms, out of fold", "Detected, out of fold"]
    if test:
        header += ["False alarms, test", "Detected, test"]
    rows = []
    for budget in sorted({*_TABULATED_BUDGETS, thresholds.budget}):
        operating_point = thresholds.get_operating_point(budget)
        row = [
            f"{budget:g}",
            f"{operating_point.threshold:.6g}",
            format_percent(operating_point.false_alarm_rate, 2),
            format_percent(operating_point.detection_rate),
        ]
        if test:
            is_flagged = operating_point.is_attack(test.attack_scores)
            for mask in (~test.is_attack, test.is_attack):
                row.append(format_percent(is_flagged[mask].mean() if mask.any() else None, 2))
        rows.append(row)
    return Table(header, rows)


def _build_downsampled_line(x: np.ndarray, y: np.ndarray) -> Line:
    indices = np.linspace(0, len(x) - 1, min(len(x), _MAX_LINE_POINTS)).round().astype(int)
    return Line(x[indices], y[indices])
