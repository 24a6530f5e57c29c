"""Counting what a live capture has read and lost, and logging the losses as they grow."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from flowsieve.common import Throttle, format_count
from flowsieve.flows.schema import Repair

log = logging.getLogger(__name__)


@dataclass
class CaptureStatistics:
    """The totals of a capture. One thread writes them, and any thread may read them."""

    interface_name: str
    frame_count: int = 0
    flow_count: int = 0
    """The flows that have been queued, including those that the queue then dropped."""
    own_flow_count: int = 0
    """The flows of the process's own connections, which are not queued."""
    kernel_drop_count: int = 0
    interface_drop_count: int = 0
    queue_drop_count: int = 0
    """In flows. The other drops are frames."""
    repair_counts: Counter[str] = field(default_factory=Counter)
    """The meter's counts by description, such as those of the frames that it did not decode."""

    def add_repairs(self, repairs: Iterable[Repair]) -> None:
        repair_counts = self.repair_counts.copy()  # a reader may be iterating over the current one
        for repair in repairs:
            repair_counts[repair.description] += repair.count
        self.repair_counts = repair_counts

    def describe_drops(self) -> str:
        """Return a phrase with the count of each kind of drop that has occurred, or nothing if there is none."""
        drops = [
            (self.kernel_drop_count, "frame", "by the kernel"),
            (self.interface_drop_count, "frame", "by the interface"),
            (self.queue_drop_count, "flow", "from the full queue"),
        ]
        return ", ".join(f"{format_count(count, noun)} dropped {cause}" for count, noun, cause in drops if count)

    def describe_repairs(self) -> list[str]:
        return [f"{count:,} {description}" for description, count in self.repair_counts.items()]

    def format_notes(self) -> list[str]:
        """Return the lines of a summary."""
        frames = format_count(self.frame_count, "frame")
        notes = [f"{frames} captured on {self.interface_name}; {self.describe_drops() or 'none dropped'}"]
        notes += self.describe_repairs()
        if self.own_flow_count:
            notes.append(f"{format_count(self.own_flow_count, 'flow')} of this sensor's own connections left out")
        return notes


class LossLogger:
    """Logs the drops when they have grown, and the meter's counts when one has doubled.

    A link always has some frames that belong to no flow, such as ARP, which would otherwise be logged forever.

    Args:
        statistics: The totals to log.
        interval: The minimum seconds between two messages of a kind.
    """

    def __init__(self, statistics: CaptureStatistics, interval: float) -> None:
        self._statistics = statistics
        self._drop_throttle = Throttle(interval)
        self._repair_throttle = Throttle(interval)
        self._logged_drops = ""
        self._logged_repair_counts: Counter[str] = Counter()

    def log_growth(self) -> None:
        statistics = self._statistics
        if (drops := statistics.describe_drops()) != self._logged_drops and self._drop_throttle.try_acquire():
            self._logged_drops = drops
            log.warning("Warning: traffic on %s is being lost. So far: %s", statistics.interface_name, drops)
        counts = statistics.repair_counts
        has_doubled = any(count >= 2 * self._logged_repair_counts[description] for description, count in counts.items())
        if has_doubled and self._repair_throttle.try_acquire():
            self._logged_repair_counts = counts
            log.info("So far on %s: %s", statistics.interface_name, "; ".join(statistics.describe_repairs()))
