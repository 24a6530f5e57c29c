"""Filtering alerts through the allow-list and encoding them in the configured output format."""

from itertools import compress
from pathlib import Path

import numpy as np

from flowsieve.alerts.allowlist import AllowList
from flowsieve.alerts.batch import AlertBatch, Column
from flowsieve.alerts.siem import OutputFormat
from flowsieve.alerts.siem_alerts import convert_alert_lines
from flowsieve.common import Monitor
from flowsieve.kafka import OutputBatch


class AlertWriter:
    """Encodes batches of alerts for standard output or the `alerts` topic.

    Args:
        output_format: The format of each line or message.
        allowlist_path: The allow-list file, if any. It is reloaded when it changes.
        monitor: Receives the metrics of the allow-list and of suppressed alerts.

    Attributes:
        allowlist: The allow-list, or None.
        suppressed_count: The number of attack alerts that the allow-list has matched.
    """

    def __init__(
        self, output_format: OutputFormat = "native", allowlist_path: Path | None = None, monitor: Monitor | None = None
    ) -> None:
        self._output_format = output_format
        self.allowlist = AllowList(allowlist_path, monitor) if allowlist_path else None
        self._suppressed_counter = (
            monitor.create_counter("suppressed_alerts", "Alerts that the allow-list suppressed.") if monitor else None
        )
        self.suppressed_count = 0

    def refresh_allowlist(self) -> None:
        """Reload the allow-list if it changed. A service also calls this when idle, to report an invalid edit early."""
        if self.allowlist:
            self.allowlist.reload_if_changed()

    def apply_allowlist(self, alerts: AlertBatch) -> np.ndarray:
        """Return a mask of the rows that the allow-list matches, and count the attacks among them as suppressed."""
        if not self.allowlist:
            return np.zeros(len(alerts), bool)
        is_allowed = self.allowlist.match_records(alerts.get_values, len(alerts))
        if is_allowed.any():
            attack_count = int((is_allowed & _get_attack_mask(alerts)).sum())
            self.suppressed_count += attack_count
            if self._suppressed_counter:
                self._suppressed_counter.inc(attack_count)
        return is_allowed

    def encode_lines(self, alerts: AlertBatch, keep_suppressed: bool = False) -> memoryview:
        """Return `alerts` as JSON Lines.

        Args:
            alerts: The rows to encode.
            keep_suppressed: Whether an allowed attack keeps its line, with `suppressed: true`, or is left out.
        """
        is_suppressed = self.apply_allowlist(alerts)
        if is_suppressed.any():
            is_suppressed &= _get_attack_mask(alerts)
        if keep_suppressed and is_suppressed.any():
            alerts = alerts.with_fields(suppressed=Column((None, True), is_suppressed))
        is_selected = ~is_suppressed | keep_suppressed
        if self._output_format == "native" and is_selected.all():
            return alerts.encode_json_lines()
        lines = self._format_rows(alerts.encode_json(), is_selected.tolist())
        return memoryview(b"\n".join([*lines, b""]))

    def build_output(self, alerts: AlertBatch, native_lines: list[bytes], row_mask: np.ndarray) -> OutputBatch:
        """Return messages for the `alerts` topic.

        Args:
            alerts: The candidate rows.
            native_lines: The result of `alerts.encode_json()`.
            row_mask: True for each row to send.
        """
        is_selected = row_mask.tolist()
        values = self._format_rows(native_lines, is_selected)
        return OutputBatch("alerts", values, list(compress(alerts.message_keys, is_selected)))

    def build_filtered_output(self, alerts: AlertBatch) -> OutputBatch:
        """Return a message for the `alerts` topic for each row of `alerts` that the allow-list does not match."""
        return self.build_output(alerts, alerts.encode_json(), ~self.apply_allowlist(alerts))

    def _format_rows(self, native_lines: list[bytes], is_selected: list[bool]) -> list[bytes]:
        return convert_alert_lines(list(compress(native_lines, is_selected)), self._output_format)


def _get_attack_mask(alerts: AlertBatch) -> np.ndarray:
    return np.array([verdict == "attack" for verdict in alerts.get_values("verdict")], bool)
