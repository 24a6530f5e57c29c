"""Rendering a view of the PostgreSQL store as a table with links to the console."""

from typing import Any

from grafana_foundation_sdk.builders import table, text
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.cog.variants import Dataquery
from grafana_foundation_sdk.models import dashboard as models

from flowsieve.dashboards.panels import SEVERITY_COLORS, StoreTable
from flowsieve.dashboards.visualizations import build_cell_colors

TABLE_HEIGHT = 10
NOTICE_HEIGHT = 3

_MAX_ROWS = 100
_NOTICE = (
    'This table needs a PostgreSQL store and a Grafana data source for it: see "Hosts and incidents" in'
    " docs/monitoring.md. The [console](<{console_url}/>) shows the same from any store."
)


class _SqlQuery(Dataquery, Builder[Dataquery]):
    """A query of Grafana's PostgreSQL data source, and its own builder. The SDK has neither."""

    def __init__(self, sql: str, source: models.DataSourceRef) -> None:
        self._sql = sql
        self._source = source

    def build(self) -> "_SqlQuery":
        return self

    def to_json(self) -> dict[str, object]:
        return {
            "refId": "A",
            "datasource": self._source,
            "format": "table",
            "editorMode": "code",
            "rawQuery": True,
            "rawSql": self._sql,
        }


def build_store_table(definition: StoreTable, source: models.DataSourceRef, console_url: str) -> Any:
    """Return the builder of a table that queries the PostgreSQL `source` and links to the console at `console_url`."""
    builder = (
        table.Panel()
        .datasource(source)
        .with_target(_SqlQuery(_build_sql(definition), source))
        .unit("none")
        .no_value("None")
        .filterable(True)
        .inspect(True)
    )
    for column in definition.columns:
        properties = build_cell_colors(SEVERITY_COLORS) if column.expression == "severity" else []
        if column.expression == "last_seen":
            properties.append(models.DynamicConfigValue("unit", "dateTimeAsIso"))
        if column.width:
            properties.append(models.DynamicConfigValue("custom.width", column.width))
        if column.console_path:
            url = f"{console_url}{column.console_path}${{__value.raw:percentencode}}"
            link = {"title": "Open in the console", "url": url, "targetBlank": True}
            properties.append(models.DynamicConfigValue("links", [link]))
        if properties:
            builder.override_by_name(column.title, properties)
    return builder


def build_store_notice(console_url: str) -> Any:
    """Return the builder of the text that replaces a table if there is no PostgreSQL data source."""
    return text.Panel().content(_NOTICE.format(console_url=console_url))


def _build_sql(definition: StoreTable) -> str:
    """Return the table's query. It has no dashboard variable, since Grafana pastes their values from the URL."""
    columns = ", ".join(f'{column.expression} AS "{column.title}"' for column in definition.columns)
    return f"SELECT {columns}\nFROM {definition.view}\nORDER BY {definition.order}\nLIMIT {_MAX_ROWS}"
