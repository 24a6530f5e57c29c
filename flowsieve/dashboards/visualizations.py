"""Rendering a panel of PromQL queries as one of Grafana's visualizations."""

import re
from collections.abc import Callable, Mapping
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from flowsieve.dashboards.panels import COUNT, Panel

HEIGHTS = {"number": 4, "name": 4, "rules": 6, "lines": 8, "stacked": 8, "bars": 11, "matrix": 17}
"""In grid rows. The bars of 12 categories fit without scrolling, and so do the rows of 15 classes."""

_NO_DATA_COLOR = "#8e8e8e"
_MATRIX_COLUMN_WIDTH = 70
"""Pixels. With Grafana's minimum of 150, only seven classes fit."""
_TOTAL_STEP_COUNT = 1000
"""Sets `$__interval`, the step of a total across a restart, to this fraction of the time range."""


def build_metric_panel(panel: Panel, source: models.DataSourceRef, no_data_text: str) -> Any:
    """Return the builder of `panel`, which queries the Prometheus `source` and shows `no_data_text` when empty."""
    builder = _VISUALIZATIONS[panel.kind](panel).datasource(source).unit(panel.unit.grafana_id).no_value(no_data_text)
    if panel.unit.decimals is not None:
        builder.decimals(panel.unit.decimals)
    if panel.kind in ("number", "name", "bars"):
        builder.mappings(_build_mappings(panel, no_data_text))
    builder.thresholds(_build_thresholds(panel))
    for legend, color in panel.series_colors.items():
        builder.override_by_name(legend, [models.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": color})])

    is_chart = panel.kind in ("lines", "stacked")
    if not is_chart:
        builder.max_data_points(_TOTAL_STEP_COUNT)
    for ref_id, (legend, query) in zip(ascii_uppercase, panel.queries.items(), strict=False):
        target = prometheus.Dataquery().ref_id(ref_id).datasource(source).expr(query).legend_format(legend)
        if panel.kind in ("matrix", "rules"):
            target.format(PromQueryFormat.TABLE)
        builder.with_target(target.range() if is_chart else target.instant())
    return builder


def build_cell_colors(colors: Mapping[str, str]) -> list[models.DynamicConfigValue]:
    """Return the properties of a table column whose cells have a background color, by their text."""
    mapping = models.ValueMap({text: models.ValueMappingResult(color=color) for text, color in colors.items()})
    return [
        models.DynamicConfigValue("mappings", [mapping]),
        models.DynamicConfigValue("custom.cellOptions", {"type": "color-background", "mode": "basic"}),
    ]


def _get_no_data_color(panel: Panel) -> str:
    return "red" if panel.is_required else _NO_DATA_COLOR


def _build_thresholds(panel: Panel) -> dashboard.ThresholdsConfig:
    """Return the colors by value. Grafana gives the first step's color to a panel without data, so it is not green."""
    steps = [models.Threshold(color=_get_no_data_color(panel))]
    if panel.kind in ("lines", "stacked"):  # a chart draws a line at each step
        steps = [models.Threshold(color="transparent")]
    else:
        steps.append(models.Threshold(0, "blue" if panel.alarm_threshold is None else "green"))
    if panel.alarm_threshold is not None:
        steps.append(models.Threshold(panel.alarm_threshold, "red"))
    return dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps)


def _build_mappings(panel: Panel, no_data_text: str) -> list[Any]:
    no_data = models.ValueMappingResult(no_data_text, _get_no_data_color(panel))
    mappings: list[Any] = [
        models.SpecialValueMap(models.DashboardSpecialValueMapOptions(models.SpecialValueMatch.NULL_AND_NAN, no_data))
    ]
    if panel.value_texts:
        results = {str(value): models.ValueMappingResult(text) for value, text in enumerate(panel.value_texts)}
        mappings.append(models.ValueMap(results))
    return mappings


def _reduce_to_last_value() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def _create_stat(panel: Panel) -> stat.Panel:
    if panel.kind == "name":
        text_mode = styles.BigValueTextMode.NAME
    elif any("{{" in legend for legend in panel.queries):
        text_mode = styles.BigValueTextMode.VALUE_AND_NAME
    else:
        text_mode = styles.BigValueTextMode.VALUE
    builder = stat.Panel().reduce_options(_reduce_to_last_value())
    return builder.text_mode(text_mode).graph_mode(styles.BigValueGraphMode.NONE)


def _create_bars(panel: Panel) -> bargauge.Panel:
    (legend,) = panel.queries
    builder = (
        bargauge.Panel()
        .reduce_options(_reduce_to_last_value())
        .orientation(styles.VizOrientation.HORIZONTAL)
        .display_mode(styles.BarGaugeDisplayMode.BASIC)
        .display_name(re.sub(r"{{(\w+)}}", r"${__field.labels.\1}", legend))  # Grafana omits a single bar's legend
        .name_placement(styles.BarGaugeNamePlacement.LEFT)
        .show_unfilled(False)
        .sizing(styles.BarGaugeSizing.MANUAL)
        .min_viz_height(16)
        .max_viz_height(32)
        .min(0)
    )
    return builder if panel.unit == COUNT else builder.max(panel.unit.axis_maximum)


def _create_chart(panel: Panel) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).display_mode(styles.LegendDisplayMode.LIST)
    builder = (
        timeseries.Panel()
        .legend(legend.placement(styles.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI).sort(styles.SortOrder.DESCENDING))
        .color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.PALETTE_CLASSIC))
        .min(0)
        .axis_soft_max(panel.unit.axis_maximum)
    )
    if panel.alarm_threshold is not None:
        builder.thresholds_style(common.GraphThresholdsStyleConfig().mode(styles.GraphThresholdsStyleMode.DASHED))
    if panel.kind == "stacked":  # without lines or points, since those of a zero series would outline the stack
        builder.stacking(common.StackingConfig().mode(styles.StackingMode.NORMAL))
        builder.fill_opacity(80).line_width(0).show_points(styles.VisibilityMode.NEVER)
    return builder


def _create_matrix(panel: Panel) -> table.Panel:
    fields = {"rowField": "actual", "columnField": "predicted", "valueField": "Value", "emptyValue": "zero"}
    return (
        table.Panel()
        .with_transformation(models.DataTransformerConfig("sortBy", options={"sort": [{"field": "order"}]}))
        .with_transformation(models.DataTransformerConfig("groupingToMatrix", options=fields))
        .min_width(_MATRIX_COLUMN_WIDTH)
        .override_by_name("actual\\predicted", [models.DynamicConfigValue("custom.width", 2 * _MATRIX_COLUMN_WIDTH)])
    )


def _create_rule_table(panel: Panel) -> table.Panel:
    layout = {
        "excludeByName": dict.fromkeys(("Time", "Value", "__name__", "job"), True),
        "indexByName": {"alertname": 0, "alertstate": 1, "severity": 2},
        "renameByName": {"alertname": "Rule", "alertstate": "State", "severity": "Severity"},
    }
    return (
        table.Panel()
        .with_transformation(models.DataTransformerConfig("organize", options=layout))
        .override_by_name("State", build_cell_colors({"firing": "red", "pending": "orange"}))
        # A rule lacks the labels of the other rules, and an empty cell would show the panel's no-data text.
        .override_by_regexp(".*", [models.DynamicConfigValue("noValue", " ")])
    )


_VISUALIZATIONS: dict[str, Callable[[Panel], Any]] = {
    "number": _create_stat,
    "name": _create_stat,
    "lines": _create_chart,
    "stacked": _create_chart,
    "bars": _create_bars,
    "matrix": _create_matrix,
    "rules": _create_rule_table,
}
