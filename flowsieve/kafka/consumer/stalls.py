"""Detecting partitions that stop advancing while the others, or the broker, still respond."""

from collections.abc import Collection, Mapping

from flowsieve.kafka.broker import Partition

_MAX_LISTED_PARTITIONS = 10


class StallDetector:
    """A partition is healthy while its position advances, is at its end offset, or is paused by the service.

    Args:
        timeout: Seconds for which a partition may be unhealthy before it counts as stalled.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._positions: dict[Partition, int | None] = {}
        self._healthy_times: dict[Partition, float] = {}
        self._backlog_times: dict[Partition, float] = {}
        """Since when each partition's leader has reported messages beyond a position that does not advance."""

    def record_probe(
        self,
        positions: Mapping[Partition, int | None],
        end_offsets: Mapping[Partition, int],
        paused_partitions: Collection[Partition],
        now: float,
    ) -> None:
        """Record the result of one probe.

        Args:
            positions: The next offset to read in every assigned partition, or None where it is not known yet.
            end_offsets: The high watermarks of the partitions whose leaders responded.
            paused_partitions: The partitions that the service has paused.
            now: Monotonic time in seconds.
        """
        healthy_times = {}
        backlog_times = {}
        for partition, position in positions.items():
            end_offset = end_offsets.get(partition)
            has_advanced = partition not in self._positions or position != self._positions[partition]
            is_at_end = position is not None and end_offset is not None and position >= end_offset
            if has_advanced or is_at_end or partition in paused_partitions:
                healthy_times[partition] = now
            else:
                healthy_times[partition] = self._healthy_times[partition]
                if end_offset is not None:
                    backlog_times[partition] = self._backlog_times.get(partition, now)
        self._positions = dict(positions)
        self._healthy_times = healthy_times
        self._backlog_times = backlog_times

    def get_stalled_partitions(self, now: float) -> list[Partition]:
        """Return the partitions that have not been healthy for longer than the timeout, for any reason."""
        return self._select_timed_out(self._healthy_times, now)

    def get_unreadable_partitions(self, now: float) -> list[Partition]:
        """Return the stalled partitions whose leaders responded throughout, which excludes a broker outage."""
        return self._select_timed_out(self._backlog_times, now)

    def _select_timed_out(self, times: Mapping[Partition, float], now: float) -> list[Partition]:
        return sorted(partition for partition, start_time in times.items() if now - start_time > self._timeout)


def format_partitions(partitions: Collection[Partition]) -> str:
    """Return a text such as `flowsieve.flows [0], flowsieve.flows [3]`, which lists at most ten of `partitions`."""
    names = [f"{topic} [{number}]" for topic, number in sorted(partitions)]
    listing = ", ".join(names[:_MAX_LISTED_PARTITIONS])
    omitted_count = len(names) - _MAX_LISTED_PARTITIONS
    return f"{listing} and {omitted_count} more" if omitted_count > 0 else listing
