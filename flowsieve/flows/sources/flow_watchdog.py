"""Noticing a stream that has records but no flows, such as the wrong log or an unknown framing."""

import logging
import time
from collections.abc import Callable

from flowsieve.common import Clock, Throttle, format_count
from flowsieve.flows.schema import FlowBatch, Rejection

log = logging.getLogger(__name__)

FIRST_FLOW_TIMEOUT_SECONDS = 60
NEXT_FLOW_TIMEOUT_SECONDS = 600
"""A sensor logs a flow when it ends, so on a quiet network other events can arrive alone for minutes."""
WARNING_INTERVAL_SECONDS = 600

_REMEDY = (
    "Check that the input is the sensor's log of flows (Zeek's conn.log, Suricata's flow events), "
    "and try a sample with `flowsieve inspect`."
)
_MAX_SAMPLE_LENGTH = 400


class FlowWatchdog:
    """Counts the records since the latest flow, and warns when they have had none among them for too long.

    Args:
        clock: Measures the timeouts and the interval between warnings.

    Attributes:
        has_seen_flow: Whether there was any flow.
        other_count, name_count, rejected_count: The records since the latest flow.
    """

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self._throttle = Throttle(WARNING_INTERVAL_SECONDS, clock)
        self.has_seen_flow = False
        self.other_count = self.name_count = self.rejected_count = 0
        self._first_record_time = self._last_record_time = 0.0
        self._has_unreported_records = False
        self._last_rejection: Rejection | None = None
        self._describe_sample: Callable[[], str] = str

    @property
    def record_count(self) -> int:
        return self.other_count + self.name_count + self.rejected_count

    def add_flows(self) -> None:
        """Note that at least one flow has arrived."""
        self.has_seen_flow = True
        self.other_count = self.name_count = self.rejected_count = 0
        self._has_unreported_records = False

    def add_other_records(self, batch: FlowBatch, describe_sample: Callable[[], str]) -> None:
        """Count `batch`, which has no usable flow. `describe_sample` returns a phrase about it, if one is needed."""
        if not batch.has_records:
            return
        self._last_record_time = self._clock()
        if not self.record_count:
            self._first_record_time = self._last_record_time
        self.other_count += batch.skipped_count + batch.frame.height
        self.name_count += 0 if batch.names is None else batch.names.height
        self.rejected_count += len(batch.rejections)
        self._last_rejection = batch.rejections[-1] if batch.rejections else self._last_rejection
        self._describe_sample = describe_sample
        self._has_unreported_records = True

    def warn_if_overdue(self) -> None:
        """Log `describe_records` if a timeout has expired. This is cheap enough to call for every batch."""
        if not self._has_unreported_records:
            return
        if self.has_seen_flow:  # a stream that merely stops is no fault of its content
            is_overdue = self._last_record_time - self._first_record_time >= NEXT_FLOW_TIMEOUT_SECONDS
        else:
            is_overdue = self._clock() - self._first_record_time >= FIRST_FLOW_TIMEOUT_SECONDS
        if is_overdue and self._throttle.try_acquire():
            self._has_unreported_records = False
            log.warning("Warning: %s", self.describe_records())

    def describe_records(self) -> str:
        """Return sentences about what arrived instead of flows, and what to check."""
        counts = {"other event": self.other_count, "name record": self.name_count}
        phrases = [format_count(count, noun) for noun, count in counts.items() if count]
        if self.rejected_count and (rejection := self._last_rejection):
            phrases.append(f"{self.rejected_count:,} rejected, the last as {rejection.cause} ({rejection.detail})")
        sample = self._describe_sample()[:_MAX_SAMPLE_LENGTH]
        text = f"no flow in the last {format_count(self.record_count, 'record')}: {', '.join(phrases)}. {sample}. "
        return "".join(char if char.isprintable() else "\ufffd" for char in text) + _REMEDY
