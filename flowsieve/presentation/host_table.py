"""The text table of ranked hosts that `lookup --hosts` prints."""

from collections.abc import Sequence

from flowsieve.presentation.descriptions import list_host_evidence
from flowsieve.presentation.text_table import MISSING_VALUE, format_table, format_time_cell
from flowsieve.records import HostRisk

_HEADERS = ("HOST", "RISK", "SEVERITY", "SENSOR", "LAST SEEN (UTC)", "INCIDENTS", "TOP INCIDENT", "EVIDENCE")


def format_host_table(hosts: Sequence[HostRisk]) -> list[str]:
    """Return a header line and one line for each of `hosts`."""
    return format_table(_HEADERS, map(_build_row, hosts))


def _build_row(host: HostRisk) -> tuple[str, ...]:
    return (
        host.host,
        f"{host.risk:.1f}",
        host.severity,
        f"{host.sensor} (replay)" if host.replay else host.sensor,
        format_time_cell(host.last_seen),
        f"{len(host.incidents):,}",
        host.incidents[0],
        ", ".join(list_host_evidence(host)) or MISSING_VALUE,
    )
