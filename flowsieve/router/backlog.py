"""The flows that wait for the LLM in Kafka: deferring them, reading them back in bounded memory, and shedding them."""

import heapq
from collections.abc import Collection, Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

import msgspec
from confluent_kafka import Message

from flowsieve.common import Clock, Throttle
from flowsieve.kafka import DeadLetters, OutputBatch, Partition
from flowsieve.kafka.consumer import ConsumerGroup, TopicOffsets
from flowsieve.records import Judgment
from flowsieve.router.backlog_entries import BACKLOG_TOPIC, BacklogEntry, BacklogTiers, EntryHeader, decode_entry
from flowsieve.router.backlog_window import BacklogWindow
from flowsieve.router.pending import PendingFlow

DEFAULT_MAX_WAIT = 3600.0
MAX_INPUT_LAG = 10_000
"""While more messages of `borderline` await their vote, the backlog is not read."""
_OFFSET_REFRESH_INTERVAL = 1.0


class BacklogLimits(NamedTuple):
    """When a waiting flow is shed."""

    max_flows: int | None
    """Once this many less certain flows are waiting. None sets no limit."""
    max_wait: float
    """Seconds after its arrival."""


class Backlog:
    """One router's partitions of the backlog. It can defer a flow to any partition.

    Args:
        group: The router's consumer group.
        limits: When a flow is shed.
        clock: Throttles the requests for end offsets.

    Attributes:
        topic: The topic's full name.
    """

    def __init__(self, group: ConsumerGroup, limits: BacklogLimits, clock: Clock) -> None:
        self.topic = group.broker.get_topic_name(BACKLOG_TOPIC)
        self._group = group
        self._limits = limits
        self._tiers = BacklogTiers(group.fetch_partition_count(BACKLOG_TOPIC))
        self._windows: dict[Partition, BacklogWindow] = {}
        self._offsets: TopicOffsets = {}
        self._refresh_throttle = Throttle(_OFFSET_REFRESH_INTERVAL, clock)

    def build_outputs(self, flows: Iterable[tuple[PendingFlow, Judgment]]) -> Iterator[OutputBatch]:
        """Yield the messages that defer `flows`, each of which comes with its first judgment."""
        return self._tiers.build_outputs(
            (pending.certainty, pending.flow.key, pending.flow.message, EntryHeader(pending.arrival_time, judgment))
            for pending, judgment in flows
        )

    def read_entries(self, messages: Iterable[Message]) -> tuple[list[BacklogEntry], DeadLetters]:
        """Return the unfinished entries among `messages`. Pass each to `add_flows` or `finish_entries` next."""
        for window in self._windows.values():
            window.advance_mask()
        entries = []
        dead_letters = DeadLetters()
        for message in messages:
            try:
                entry = decode_entry(message)
            except msgspec.DecodeError as error:
                dead_letters.add_invalid_message(message, error)
                continue
            if entry.partition not in self._windows:
                commit_metadata = self._group.get_initial_metadata([entry.partition])[entry.partition]
                self._windows[entry.partition] = BacklogWindow(entry.offset, commit_metadata)
            if self._windows[entry.partition].accept_offset(entry.offset):
                entries.append(entry)
        return entries, dead_letters

    def add_flows(self, flows: Iterable[PendingFlow]) -> None:
        """Keep `flows` until they finish. Each replaces an earlier flow of the same entry."""
        for pending in flows:
            self._windows[pending.flow.partition].flows[pending.flow.offset] = pending

    def finish_entries(self, entries: Iterable[BacklogEntry]) -> None:
        """Record that `entries` have their last judgments, which lets the commit pass them."""
        for entry in entries:
            self._windows[entry.partition].finish_offset(entry.offset)

    def list_entries(self) -> list[BacklogEntry]:
        """Return the entries of the flows that are in memory."""
        flows = (pending for window in self._windows.values() for pending in window.flows.values())
        return [pending.entry for pending in flows if pending.entry]

    def select_expired_flows(self, now: float) -> list[PendingFlow]:
        """Return the flows that have waited for longer than the limit. `now` is in seconds since the epoch."""
        cutoff_time = now - self._limits.max_wait
        return [
            pending
            for window in self._windows.values()
            for pending in takewhile(lambda pending: pending.arrival_time < cutoff_time, window.flows.values())
        ]

    def select_excess_flows(self) -> list[PendingFlow]:
        """Return the flows that have at least `max_flows` less certain flows ahead of them."""
        if self._limits.max_flows is None:
            return []
        excess_flows = []
        free_count = self._limits.max_flows
        for number in self._tiers.partition_numbers:
            if window := self._windows.get((self.topic, number)):
                excess_count = len(window.flows) - max(0, free_count)
                excess_flows += heapq.nlargest(excess_count, window.flows.values(), lambda pending: pending.certainty)
                free_count -= len(window.flows)
            free_count -= self._count_unread((self.topic, number))
        return excess_flows

    def refresh_offsets(self, force: bool = False) -> None:
        """Ask Kafka for the end offsets, since those of a paused partition do not arrive with its messages."""
        if force or ((self.has_flows or self._is_input_lagging) and self._refresh_throttle.try_acquire()):
            self._offsets = self._group.fetch_offsets(BACKLOG_TOPIC) or self._offsets

    def count_flows(self) -> int:
        """Return the number of flows in this router's partitions, as of `refresh_offsets`."""
        return sum(len(window.flows) for window in self._windows.values()) + sum(map(self._count_unread, self._offsets))

    def get_oldest_arrival_time(self) -> float | None:
        """Return the arrival time of the flow that has waited the longest, if any."""
        oldest_flows = (window.flows[window.start_offset] for window in self._windows.values() if window.flows)
        return min((pending.arrival_time for pending in oldest_flows), default=None)

    @property
    def has_flows(self) -> bool:
        """Whether any flow is in memory."""
        return any(window.flows for window in self._windows.values())

    def get_assigned_partitions(self) -> set[Partition]:
        return {partition for partition in self._group.assigned_partitions if partition[0] == self.topic}

    def get_paused_partitions(self) -> set[Partition]:
        if self._is_input_lagging:
            return self.get_assigned_partitions()
        return {partition for partition, window in self._windows.items() if window.is_full}

    def get_commit_limits(self) -> dict[Partition, int]:
        return {partition: window.start_offset for partition, window in self._windows.items() if window.flows}

    def get_commit_metadata(self) -> dict[Partition, str]:
        return {partition: window.encode_commit_metadata() for partition, window in self._windows.items()}

    def drop_partitions(self, partitions: Collection[Partition]) -> list[PendingFlow]:
        """Discard the windows of `partitions`, and return their flows."""
        self._offsets = {}
        windows = [self._windows.pop(partition) for partition in partitions if partition in self._windows]
        return [pending for window in windows for pending in window.flows.values()]

    @property
    def _is_input_lagging(self) -> bool:
        return self._group.get_unread_count("borderline") > MAX_INPUT_LAG

    def _count_unread(self, partition: Partition) -> int:
        if partition not in self._offsets or partition not in self._group.assigned_partitions:
            return 0
        return self._group.get_lag(partition, self._offsets[partition])
