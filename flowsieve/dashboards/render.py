"""Rendering dashboard definitions as Grafana's JSON."""

import json
from itertools import count
from typing import Any

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as models

from flowsieve.dashboards import model, pipeline, security
from flowsieve.dashboards.panels import Dashboard, Panel, Row, StoreTable
from flowsieve.dashboards.settings import DashboardSettings
from flowsieve.dashboards.store_tables import NOTICE_HEIGHT, TABLE_HEIGHT, build_store_notice, build_store_table
from flowsieve.dashboards.visualizations import HEIGHTS, build_metric_panel

_TAGS = ["flowsieve"]
_GRID_COLUMNS = 24


def render_dashboards(settings: DashboardSettings | None = None) -> dict[str, dict[str, Any]]:
    """Return each dashboard's JSON by name, by default for the Compose stack."""
    settings = settings or DashboardSettings()
    definitions = (security.DASHBOARD, pipeline.DASHBOARD, model.DASHBOARD)
    return {
        definition.name: json.loads(JSONEncoder().encode(_build_dashboard(definition, settings)))
        for definition in definitions
    }


def _build_dashboard(definition: Dashboard, settings: DashboardSettings) -> models.Dashboard:
    navigation_links = dashboard.DashboardLink("flowsieve").type(models.DashboardLinkType.DASHBOARDS).tags(_TAGS)
    console_link = dashboard.DashboardLink("Console").type(models.DashboardLinkType.LINK).icon("external link")
    builder = (
        dashboard.Dashboard(f"flowsieve: {definition.title}")
        .uid(f"flowsieve-{definition.name}")
        .description(definition.description)
        .tags(_TAGS)
        .time("now-15m", "now")
        .refresh("10s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(navigation_links.include_vars(True).keep_time(True))
        .link(console_link.url(f"{settings.console_url}/").target_blank(True))
        .with_variable(_build_sensor_variable(_get_prometheus(settings)))
    )
    panel_ids = count(1)
    for row in definition.rows:
        builder.with_row(dashboard.Row(row.title).id(next(panel_ids)))
        for line in row.lines:
            height = max(_get_height(panel, settings) for panel in line)
            for index, panel in enumerate(line):
                width = _GRID_COLUMNS * (index + 1) // len(line) - _GRID_COLUMNS * index // len(line)
                panel_builder = _build_panel(panel, row, settings).title(panel.title).description(panel.description)
                builder.with_panel(panel_builder.id(next(panel_ids)).span(width).height(height))
    return builder.build()


def _get_prometheus(settings: DashboardSettings) -> models.DataSourceRef:
    return models.DataSourceRef("prometheus", settings.data_source_uid)


def _build_sensor_variable(source: models.DataSourceRef) -> dashboard.QueryVariable:
    sensor = (
        dashboard.QueryVariable("sensor")
        .label("Sensor")
        .datasource(source)
        .query("label_values(flowsieve_flows_total, sensor)")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".+")
        .current(models.VariableOption(text="All", value="$__all"))
    )
    variable = sensor.build()
    variable.auto = variable.auto_min = variable.auto_count = None  # the SDK's defaults for another kind of variable
    return sensor


def _get_height(panel: Panel | StoreTable, settings: DashboardSettings) -> int:
    if isinstance(panel, Panel):
        return HEIGHTS[panel.kind]
    return TABLE_HEIGHT if settings.store_source_uid else NOTICE_HEIGHT


def _build_panel(panel: Panel | StoreTable, row: Row, settings: DashboardSettings) -> Any:
    if isinstance(panel, Panel):
        return build_metric_panel(panel, _get_prometheus(settings), panel.no_data_text or row.no_data_text)
    if not settings.store_source_uid:
        return build_store_notice(settings.console_url)
    source = models.DataSourceRef("grafana-postgresql-datasource", settings.store_source_uid)
    return build_store_table(panel, source, settings.console_url)
