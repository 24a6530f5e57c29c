"""Waiting until this member's shards have everything that follows from the flows that are in Kafka now.

In a backlog, partitions are hours of event time apart, and a destination's prevalence arrives after its flows. An
evaluation of that partial state would publish findings that the next one withdraws. The wait has three steps:

1. The group reads `flows` to its current end, and forwards it.
2. The group reads `behavior-shards` to the end that it then has, and broadcasts the profiles.
3. This member reads its partitions of `behavior-shards` to the end that they then have.

Another member's progress is visible in its commits, which follow its forwards and its profiles. On live traffic the
three steps take a fraction of a second, plus up to two commit intervals if there are other members.
"""

from collections.abc import Callable, Generator, Iterable, Iterator

from flowsieve.common import Clock, Throttle
from flowsieve.detector.behavior.topics import SHARD_TOPIC, SOURCE_TOPIC
from flowsieve.kafka.consumer import ConsumerGroup, DeliveryWait, Output
from flowsieve.kafka.repartition import Barrier

Steps = Iterator[Output | None]
"""A task that spans batches. It yields outputs, and None to be resumed after the next batch."""

_REQUEST_INTERVAL_SECONDS = 0.3


class GroupSynchronizer:
    """Runs the three steps for one member.

    Args:
        group: The member's consumer group.
        forward_rows: Returns the outputs that empty the member's buffer.
        broadcast_profiles: Returns the outputs with the pending profiles of the member's shards.
        clock: The source of time for the interval between requests.
    """

    def __init__(
        self,
        group: ConsumerGroup,
        forward_rows: Callable[[], Iterable[Output]],
        broadcast_profiles: Callable[[], Iterable[Output]],
        clock: Clock,
    ) -> None:
        self._group = group
        self._forward_rows = forward_rows
        self._broadcast_profiles = broadcast_profiles
        self._request_throttle = Throttle(_REQUEST_INTERVAL_SECONDS, clock)

    def synchronize(self) -> Steps:
        """Return a task that ends once the three steps are complete. It has no timeout."""
        while not self._group.has_started_partitions:
            yield None
        yield from self._wait_for_group(SOURCE_TOPIC, self._forward_rows)
        yield from self._wait_for_group(SHARD_TOPIC, self._broadcast_profiles)
        yield from self._read_to_end(SHARD_TOPIC)

    def _wait_for_group(self, topic_name: str, get_outputs: Callable[[], Iterable[Output]]) -> Steps:
        """Wait until every member has read `topic_name` to its current end, and has delivered what follows from it."""
        barrier = yield from self._read_to_end(topic_name)
        yield from get_outputs()
        yield DeliveryWait()
        while not barrier.have_other_members_committed():
            yield from self._wait_for_next_request()

    def _read_to_end(self, topic_name: str) -> Generator[None, None, Barrier]:
        while (offsets := self._group.fetch_offsets(topic_name)) is None:
            yield from self._wait_for_next_request()
        barrier = Barrier(self._group, topic_name, SHARD_TOPIC, offsets)
        while not barrier.has_read_source():
            yield None
        return barrier

    def _wait_for_next_request(self) -> Iterator[None]:
        self._request_throttle.restart_interval()
        while not self._request_throttle.try_acquire():
            yield None
