"""The demo's progress display."""

import time
from collections import deque
from typing import Any

import orjson
from rich.console import Group
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from flowsieve.common import Clock, Monitor, format_count
from flowsieve.detector import format_accuracy
from flowsieve.records import Finding

_VISIBLE_ALERTS = 8
_RATE_SAMPLES = 8


class ProgressView:
    """Renders the detector's progress through `flow_count` flows, and the latest alerts.

    Attributes:
        alert_count: Alerts read back from Kafka.
        finding_revision_count: Revisions of findings read back from Kafka.
        judgment_count: Judgments read back from Kafka.
    """

    def __init__(
        self, description: str, flow_count: int, detector_monitor: Monitor, clock: Clock = time.monotonic
    ) -> None:
        self._description = description
        self._flow_count = flow_count
        self._monitor = detector_monitor
        self._clock = clock
        self._progress_samples: deque[tuple[float, float]] = deque(maxlen=_RATE_SAMPLES)
        self._latest_alerts: deque[bytes] = deque(maxlen=_VISIBLE_ALERTS)
        self._finding_ids: set[str] = set()
        self.alert_count = 0
        self.finding_revision_count = 0
        self.judgment_count = 0

    def add_alert(self, alert_json: bytes) -> None:
        """Count one alert, given in the native format, and show it among the latest."""
        self.alert_count += 1
        self._latest_alerts.append(alert_json)

    def add_finding(self, finding: Finding) -> None:
        """Count one revision of a finding."""
        self.finding_revision_count += 1
        if finding.withdrawn:
            self._finding_ids.discard(finding.id)
        else:
            self._finding_ids.add(finding.id)

    def sample_status(self) -> str:
        """Record the detector's progress, and return a status line with its rate over the recent samples."""
        scored_count = self._monitor.get_total("flows_total")
        if not scored_count:
            return "Starting the detector. A first run compiles its inner loops, which later runs reuse."
        now = self._clock()
        self._progress_samples.append((now, scored_count))
        oldest_time, oldest_count = self._progress_samples[0]
        progress = f"{scored_count:,.0f} of {self._flow_count:,} flows"
        if now > oldest_time:
            progress += f" at {(scored_count - oldest_count) / (now - oldest_time):,.0f} a second (rate-limited)"
        findings = format_count(len(self._finding_ids), "finding")
        return f"{progress}; {self.alert_count:,} alerts, {findings}, {self.judgment_count:,} second opinions"

    def render_screen(self) -> Group:
        """Return the terminal display: the progress bar, the status, the accuracy and the latest alerts."""
        progress_row = Table.grid(expand=True)  # a bare ProgressBar does not end its line
        progress_row.add_row(ProgressBar(self._flow_count, self._monitor.get_total("flows_total")))
        return Group(
            Text(f"flowsieve on {_sanitize_text(self._description)}", style="bold"),
            progress_row,
            Text(self.sample_status()),
            Text(format_accuracy(self._monitor)),
            self.render_alert_table(),
        )

    def render_alert_table(self) -> Table:
        """Return a table of the latest alerts."""
        table = Table("Latest alerts", "Score", "Flow", "Reasons", box=None, padding=(0, 1, 0, 0), header_style="bold")
        for column in table.columns[:-1]:
            column.no_wrap = True
        for alert in map(orjson.loads, self._latest_alerts):
            reasons = ", ".join(f"{reason['feature']}={_format_value(reason['value'])}" for reason in alert["reasons"])
            cells = (alert["category"], f"{alert['score']:.3f}", _format_flow(alert), reasons)
            table.add_row(*(Text(_sanitize_text(cell), no_wrap=True, overflow="ellipsis") for cell in cells))
        return table


def _sanitize_text(text: str) -> str:
    """Replace control characters, so that text from a flow cannot send escape sequences to the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def _format_value(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _format_flow(alert: dict[str, Any]) -> str:
    """Return the alert's endpoints or, if it has none, its protocol and flow id."""
    if "src_ip" in alert and "dst_ip" in alert:
        port_suffix = f":{alert['dst_port']}" if "dst_port" in alert else ""
        return f"{alert['src_ip']} > {alert['dst_ip']}{port_suffix}"
    flow_id = alert.get("flow_id") or alert["id"].rpartition(":")[2]
    return f"{alert.get('proto', '')} #{flow_id}".strip()
