"""Queries for a model's results on labelled flows."""

from collections.abc import Callable

from flowsieve.dashboards.panels import Unit
from flowsieve.dashboards.promql import build_ratio_query, build_total_query

PERCENTAGE = Unit("percentunit", 2, 0.01)

_OUTCOME_PATTERNS = {
    "Accuracy": ("true_.*", ".+"),
    "Detection rate": ("true_positive", "true_positive|false_negative"),
    "False-alarm rate": ("false_positive", "false_positive|true_negative"),
}
"""The values of the label `outcome` in the numerator and the denominator of each measure."""
MEASURES = tuple(_OUTCOME_PATTERNS)


def build_measure_query(measure: str, build_query: Callable[[str, str, str], str], counter: str, by: str = "") -> str:
    """Return a query for one of `MEASURES`.

    Args:
        measure: The measure's name.
        build_query: `build_rate_query` or `build_total_query`.
        counter: A counter with the label `outcome`, without `flowsieve_` and `_total`.
        by: Comma-separated labels to group by.
    """
    numerator, denominator = (
        build_query(counter, by, f'{{outcome=~"{pattern}"}}') for pattern in _OUTCOME_PATTERNS[measure]
    )
    return build_ratio_query(numerator, denominator)


def build_confusion_query() -> str:
    """Return a query for the cells of the confusion matrix, with a diagonal cell for every class.

    Grafana orders rows and columns by their first cell. Sorting by the label `order` puts the diagonal first, so both
    get the same order.
    """
    series = "last_over_time(flowsieve_labelled_flows_total[$__range])"
    diagonal = " or ".join(
        f'label_join(group by ({source}) ({series}), "{target}", "", "{source}")'
        for source, target in (("actual", "predicted"), ("predicted", "actual"))
    )
    sort_keys = (
        f'label_replace({diagonal}, "order", "1 $1", "actual", "(.*)")\n'
        f'or on (actual, predicted) label_replace(group by (actual, predicted) ({series}), "order", "2", "", "")'
    )
    counts = f"{build_total_query('labelled_flows', 'actual, predicted')}\nor 0 * ({diagonal})"
    return f"({counts})\n* on (actual, predicted) group_left (order) ({sort_keys})"
