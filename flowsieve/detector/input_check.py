"""Reporting a `flows` topic whose messages have no flows: in the log, as metrics, and when the detector ends."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from flowsieve.common import Clock, Monitor
from flowsieve.flows import FlowBatch
from flowsieve.flows.sources import FlowWatchdog, MessageReader

log = logging.getLogger(__name__)

_MIN_FLOWLESS_SECONDS = 1
"""A batch without flows that follows a flow sooner is normal, and is not searched for name records."""


class InputCheck:
    """Watches what the detector reads.

    A sender may partition a healthy topic by event type. So a replica that has only some partitions does not warn if
    it gets name records. The alert rule, which sees all replicas, covers that case.

    Args:
        monitor: Receives the gauges.
        reader: Reads name records, whatever the detector's own reader does.
        has_all_partitions: Returns whether this replica reads the whole topic.
        clock: Measures the watchdog's timeouts.
    """

    def __init__(
        self, monitor: Monitor, reader: MessageReader, has_all_partitions: Callable[[], bool], clock: Clock
    ) -> None:
        self._reader = reader
        self._has_all_partitions = has_all_partitions
        self._watchdog = FlowWatchdog(clock)
        self._clock = clock
        self._latest_flow_clock_time = -math.inf
        self._is_topic_shared = False
        self._last_flow_time = monitor.create_gauge(
            "last_flow_timestamp_seconds", "When the latest batch with a usable flow was read; 0 before the first."
        )
        self._last_other_time = monitor.create_gauge(
            "last_flowless_batch_timestamp_seconds", "When the latest batch with no usable flow was read."
        )

    def add_flows(self) -> None:
        """Note a batch with a usable flow, which may be a one-way record that awaits pairing."""
        self._last_flow_time.set(time.time())
        self._latest_flow_clock_time = self._clock()
        self._watchdog.add_flows()

    def add_other_records(self, batch: FlowBatch, buffer: bytes, counts_names: bool) -> None:
        """Note a `batch` with no usable flow. It was read from `buffer` without name records.

        With `counts_names`, a warning tells those apart from other events.
        """
        if not batch.has_records:
            return
        self._last_other_time.set(time.time())
        self._is_topic_shared = not self._has_all_partitions()
        needs_names = counts_names or (self._is_topic_shared and not self._watchdog.name_count)
        is_flowless = self._clock() - self._latest_flow_clock_time > _MIN_FLOWLESS_SECONDS
        if needs_names and is_flowless and batch.skipped_count:
            names = self._reader.read_lines(buffer).names
            if names is not None:
                batch = replace(batch, names=names, skipped_count=batch.skipped_count - names.height)
        self._watchdog.add_other_records(batch, partial(self._reader.describe_lines, buffer))

    def warn_if_overdue(self) -> None:
        if not self._may_be_healthy:
            self._watchdog.warn_if_overdue()

    def warn_if_no_flows(self) -> None:
        """Warn if the detector, which is ending, has read records and never a flow."""
        watchdog = self._watchdog
        if watchdog.record_count and not (watchdog.has_seen_flow or self._may_be_healthy):
            log.warning("Warning: %s", watchdog.describe_records())

    @property
    def _may_be_healthy(self) -> bool:
        return self._is_topic_shared and bool(self._watchdog.name_count)
