"""The panels' colors, axes, sizes and texts, as far as their JSON determines them."""

import re

import pytest

from flowsieve.records import SEVERITIES
from tests.dashboards.support import get_defaults, get_overrides, get_panel, list_panels

CONTENT_WIDTH_PIXELS = 1250
"""A full-width panel in a window of 1600 pixels, beside Grafana's menu."""
TABLE_ROW_PIXELS = 36
GRID_ROW_PIXELS = 38
PANEL_CHROME_PIXELS = 56
"""A panel's margin, title and padding."""


def get_content_height(panel):
    return panel["gridPos"]["h"] * GRID_ROW_PIXELS - PANEL_CHROME_PIXELS


@pytest.mark.parametrize("title", ["Open incidents by severity", "Finding rate by severity"])
def test_severities_are_stacked_in_order_with_fixed_colors(title):
    panel = get_panel(title)
    assert [target["legendFormat"] for target in panel["targets"]] == list(SEVERITIES)
    assert all(f'severity="{target["legendFormat"]}"' in target["expr"] for target in panel["targets"])
    colors = [get_overrides(panel)[severity]["color"]["fixedColor"] for severity in SEVERITIES]
    assert colors[1:] == ["blue", "yellow", "orange", "red"]


@pytest.mark.parametrize("title", ["Hosts by risk", "Who attacked whom"])
def test_severity_cells_are_colored(title):
    (mapping,) = get_overrides(get_panel(title))["Severity"]["mappings"]
    assert set(mapping["options"]) == set(SEVERITIES)
    assert mapping["options"]["critical"]["color"] == "red"


def test_stacked_charts_have_no_outline():
    styles = [get_defaults(panel)["custom"] for panel in list_panels("timeseries")]
    stacked_styles = [style for style in styles if "stacking" in style]
    assert stacked_styles
    assert {(style["lineWidth"], style["showPoints"]) for style in stacked_styles} == {(0, "never")}


def test_all_zero_charts_have_a_small_axis():
    for defaults in map(get_defaults, list_panels("timeseries")):
        assert defaults["min"] == 0
        assert 0 < defaults["custom"]["axisSoftMax"] <= (1 if defaults["unit"] == "percentunit" else 5)


def test_drift_scales_include_the_threshold():
    chart, bars = (get_defaults(get_panel(title)) for title in ("Drift (PSI)", "Drift by input (PSI)"))
    assert chart["thresholds"]["steps"][-1] == {"value": 0.25, "color": "red"}
    assert chart["custom"]["thresholdsStyle"]["mode"] == "dashed"
    assert chart["custom"]["axisSoftMax"] > 0.25 and bars["max"] > 0.25


def test_every_panel_has_a_text_for_no_data():
    assert all(get_defaults(panel)["noValue"] for panel in list_panels())


def test_bar_panels_fit_twelve_named_bars_without_a_background():
    for panel in list_panels("bargauge"):
        assert 12 * (panel["options"]["minVizHeight"] + 10) <= get_content_height(panel)
        assert panel["options"]["showUnfilled"] is False
        assert re.fullmatch(r"\$\{__field\.labels\.\w+\}", get_defaults(panel)["displayName"])


def test_confusion_matrix_fits_fifteen_classes_at_1600_pixels():
    panel = get_panel("Confusion matrix")
    assert get_content_height(panel) >= 16 * TABLE_ROW_PIXELS
    label_width = get_overrides(panel)["actual\\predicted"]["custom.width"]
    assert panel["gridPos"]["w"] == 24
    assert label_width + 15 * get_defaults(panel)["custom"]["minWidth"] <= CONTENT_WIDTH_PIXELS


@pytest.mark.parametrize("title", ["Hosts by risk", "Who attacked whom"])
def test_store_tables_leave_room_for_their_text_column(title):
    fixed_widths = [properties["custom.width"] for properties in get_overrides(get_panel(title)).values()]
    assert sum(fixed_widths) + 250 <= CONTENT_WIDTH_PIXELS


def test_rates_name_their_unit_and_counts_are_integers():
    for defaults in map(get_defaults, list_panels()):
        assert re.fullmatch(r"suffix: [a-z]+/s|locale|percentunit|s|bytes|none", defaults["unit"])
        assert defaults["unit"] != "locale" or defaults["decimals"] == 0
    for title in ("Assigned partitions", "Open incidents by severity", "Consumer lag", "Confusion matrix"):
        assert get_defaults(get_panel(title))["decimals"] == 0
