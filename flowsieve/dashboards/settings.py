"""What the dashboards need to know about an installation."""

from dataclasses import dataclass

from flowsieve.common.http import DEFAULT_CONSOLE_URL

DEFAULT_DATA_SOURCE_UID = "flowsieve-prometheus"
DEFAULT_STORE_SOURCE_UID = "flowsieve-postgres"
"""This uid and the previous one are those in grafana/provisioning/datasources."""
NO_STORE_SOURCE = "none"
"""The value of `--store-data-source` that omits the tables of the store."""


@dataclass(frozen=True)
class DashboardSettings:
    """The defaults are those of the Compose stack.

    Attributes:
        data_source_uid: The Prometheus data source.
        store_source_uid: The PostgreSQL data source, or None to show a notice instead of its tables.
        console_url: A result of `parse_console_url`.
    """

    data_source_uid: str = DEFAULT_DATA_SOURCE_UID
    store_source_uid: str | None = DEFAULT_STORE_SOURCE_UID
    console_url: str = DEFAULT_CONSOLE_URL
