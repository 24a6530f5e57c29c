"""A group member's input: the position in each assigned partition, and recovery when Kafka no longer has it."""

import logging
import time
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from confluent_kafka import Consumer, KafkaError, KafkaException

from flowsieve.kafka.broker import Broker, Partition
from flowsieve.kafka.cluster import REQUEST_TIMEOUT_SECONDS, ClusterClient, TopicIdTracker
from flowsieve.kafka.consumer.commits import Commit, CommitMetadata, fetch_commits
from flowsieve.kafka.consumer.losses import LossReporter
from flowsieve.kafka.consumer.stalls import format_partitions
from flowsieve.kafka.dead_letter_batch import DeadLetters
from flowsieve.kafka.fetcher import UNDECODABLE_BATCH_ERRORS, Fetcher, FetchEvent, find_next_record_batch
from flowsieve.kafka.message_topics import FetchedMessages

log = logging.getLogger(__name__)

_LATEST_POLICIES = {"latest", "largest", "end"}
"""Values of `auto.offset.reset` with which a partition without a commit starts at its end."""
_START_RETRY_DELAY_SECONDS = 0.2
_START_RETRY_DURATION_FACTOR = 3
"""The delay grows by this multiple of an attempt's duration, so that the readable partitions get most of the time."""
_BATCH_SEARCH_TIMEOUT_SECONDS = 10


class StartOffset(NamedTuple):
    """Where a service needs a partition to be read from, regardless of the group's commit.

    Attributes:
        offset: The first offset to read, or None for the earliest that Kafka retains.
        topic_id: The incarnation of the topic to which `offset` refers. Another one is read from its earliest offset.
    """

    offset: int | None = None
    topic_id: str | None = None


class PartitionReader:
    """Fetches the assigned partitions from their commits, and handles expired offsets and recreated topics.

    Args:
        broker: The cluster.
        group_id: The consumer group.
        topics: The full names of the input topics.
        member: The client that has joined `group_id`. It is used only to read the commits.
        losses: Where input that can no longer be read is reported.
        batch_interval: As for `Fetcher`.

    Attributes:
        topic_ids: The incarnation of each topic to which `positions` and the returned messages belong.
        paused_partitions: Assigned partitions that are not fetched for now. The caller sets it.
        positions: The offset after the last returned message. A partition has none until its commit has been read.
        initial_metadata: The service's text in the commit from which each partition was started.
        dead_letters: For the caller to send before it commits `positions`.
        needs_restart: Set when earlier offsets have become invalid. The caller must then remove all partitions, clear
            the flag, and add them again.
    """

    def __init__(
        self,
        broker: Broker,
        group_id: str,
        topics: Collection[str],
        member: Consumer,
        losses: LossReporter,
        batch_interval: float,
    ) -> None:
        self._member = member
        self._losses = losses
        self._starts_at_end = broker.properties.get("auto.offset.reset", "").lower() in _LATEST_POLICIES
        self.cluster = ClusterClient(broker)
        self._fetcher = Fetcher(broker, group_id, batch_interval)
        self._id_tracker = TopicIdTracker(self.cluster, topics)
        self.topic_ids: dict[str, str] = {}
        self.assigned_partitions: set[Partition] = set()
        self.paused_partitions: set[Partition] = set()
        self.positions: dict[Partition, int] = {}
        self.initial_metadata: dict[Partition, str] = {}
        self.dead_letters = DeadLetters()
        self.needs_restart = False
        self._rewound_partitions: set[Partition] = set()
        """Partitions whose commit is invalid, and which start from their earliest offset."""
        self._start_offsets: dict[Partition, StartOffset] = {}
        self._recreated_topics: set[str] = set()
        self._end_offsets: dict[Partition, int] = {}
        """As of the last full batch or query for a lag, which the consumer loop makes at each commit."""
        self._revoked_lags: dict[Partition, int] = {}
        """Deleting a topic revokes its partitions before the new id is known, which shows that these are lost."""
        self._next_start_time = 0.0

    @property
    def has_prefetched_messages(self) -> bool:
        """Whether the last batch was full, so that the next one probably needs no wait."""
        return not self._fetcher.is_drained

    def close(self) -> None:
        self._fetcher.close()

    def add_partitions(self, partitions: Collection[Partition], start_offsets: Mapping[Partition, StartOffset]) -> None:
        """Add `partitions` to the assignment, and permit an immediate attempt to start reading them.

        Those without an entry in `start_offsets` start from the group's commit.
        """
        self._start_offsets |= start_offsets
        self.assigned_partitions.update(partitions)
        self._next_start_time = 0.0

    def remove_partitions(self, partitions: Collection[Partition]) -> None:
        """Stop fetching `partitions`, and discard their positions and commit metadata."""
        self._revoked_lags |= self._compute_lags(partitions)
        self._fetcher.unassign_partitions(partitions)
        self.assigned_partitions.difference_update(partitions)
        self.paused_partitions.difference_update(partitions)
        for partition in partitions:
            self.positions.pop(partition, None)
            self._end_offsets.pop(partition, None)
            self.initial_metadata.pop(partition, None)
            self._start_offsets.pop(partition, None)

    def start_partitions(self) -> None:
        """Set the position of each newly assigned partition. A later call retries those that fail, after a backoff."""
        attempt_time = time.monotonic()
        if len(self.positions) == len(self.assigned_partitions) or attempt_time < self._next_start_time:
            return
        self.verify_topics()
        partitions = {
            partition
            for partition in self.assigned_partitions - self.positions.keys()
            if partition[0] not in self._id_tracker.unverified_topics
        }
        if self.needs_restart or not partitions:
            return
        try:
            commits = fetch_commits(self._member, partitions, REQUEST_TIMEOUT_SECONDS)
        except KafkaException as error:
            log.warning("Cannot read the committed offsets, and will retry: %s", error.args[0].str())
        else:
            self._set_initial_positions(partitions, self._select_valid_commits(commits))
        self._revoked_lags = {
            partition: lag
            for partition, lag in self._revoked_lags.items()
            if partition[0] in self._id_tracker.missing_topics
        }
        now = time.monotonic()
        self._next_start_time = now + _START_RETRY_DELAY_SECONDS + _START_RETRY_DURATION_FACTOR * (now - attempt_time)

    def read_batch(self, max_count: int, timeout: float) -> FetchedMessages:
        """Return up to `max_count` messages and advance `positions`, waiting `timeout` seconds for the first."""
        if self._id_tracker.unverified_topics:
            self.verify_topics(wait=False)
        if self.needs_restart:
            return FetchedMessages()
        self._fetcher.assign_partitions(self._get_readable_positions())
        previous_drain_time = self._fetcher.drain_time
        messages, events = self._fetcher.fetch_batch(max_count, timeout)
        if not messages and not events:
            return FetchedMessages()
        new_positions = {
            partition: position
            for partition, position in self._fetcher.get_positions(messages).items()
            if position > self.positions[partition]
        }
        message_topics = {topic for topic, _ in new_positions}
        event_topics = {event.partition[0] for event in events} & self.topic_ids.keys()
        # After the fetch, so that the messages are known to belong to `topic_ids`.
        self.verify_topics(topics=message_topics | event_topics)
        if self.needs_restart:
            return FetchedMessages()
        if unverified_topics := self._id_tracker.unverified_topics:
            self._fetcher.assign_partitions(self._get_readable_positions())  # their messages are fetched again later
            messages = messages.select_messages(lambda message: message.topic() not in unverified_topics)
            events = [event for event in events if event.partition[0] not in unverified_topics]
            new_positions = {key: value for key, value in new_positions.items() if key[0] not in unverified_topics}
            message_topics -= unverified_topics
        self._id_tracker.extend_verification(message_topics, previous_drain_time)
        self.positions |= new_positions
        if self.has_prefetched_messages:
            self._end_offsets |= self._fetcher.get_end_offsets(self.positions)
        if events:
            self._handle_events(events)
        messages.topics = message_topics
        return messages

    def verify_topics(self, wait: bool = True, topics: Collection[str] | None = None) -> None:
        """Set `needs_restart` if an input topic has been deleted and created again.

        The arguments are as for `TopicIdTracker.refresh_ids`.
        """
        previously_missing = self._id_tracker.missing_topics
        self._id_tracker.refresh_ids(wait, topics)
        for topic in self._id_tracker.missing_topics - previously_missing:
            log.error("Error: the topic %s no longer exists; waiting for it to be created", topic)
        for topic, topic_id in self._id_tracker.topic_ids.items():
            if self.topic_ids.setdefault(topic, topic_id) != topic_id:
                self.topic_ids[topic] = topic_id
                self._recreated_topics.discard(topic)
                self._report_recreation(topic)
                partitions = [partition for partition in self.assigned_partitions if partition[0] == topic]
                revoked_partitions = [partition for partition in self._revoked_lags if partition[0] == topic]
                lags = {partition: self._revoked_lags.pop(partition) for partition in revoked_partitions}
                self._losses.report_lost_messages("topic_deleted", lags | self._compute_lags(partitions))
                self._rewind_partitions(partitions)
                self._fetcher.reconnect()  # its cached leader epochs belong to the deleted topic

    def build_commits(
        self, limits: Mapping[Partition, int], service_metadata: Mapping[Partition, str]
    ) -> dict[Partition, Commit]:
        """Return a commit for each position.

        Args:
            limits: The highest offset to commit, for partitions that have a limit.
            service_metadata: The text to commit. A partition without an entry keeps its `initial_metadata`.
        """
        commits = {}
        for partition, position in self.positions.items():
            text = service_metadata.get(partition, self.initial_metadata.get(partition, ""))
            offset = min(position, limits.get(partition, position))
            commits[partition] = Commit(offset, CommitMetadata(text, self.topic_ids))
        return commits

    def get_lag(self, topics: Collection[str]) -> int:
        """Return the number of unread messages in the assigned partitions of `topics`, as of the latest fetches."""
        partitions = [partition for partition in self.positions if partition[0] in topics]
        self._end_offsets |= self._fetcher.get_end_offsets(partitions)
        return sum(self._compute_lags(partitions).values())

    def select_unread_partitions(self, partitions: Iterable[Partition]) -> list[Partition]:
        """Return those of `partitions` whose lag is positive or unknown, as of the latest fetches."""
        partitions = list(partitions)
        self._end_offsets |= self._fetcher.get_end_offsets(partitions)
        lags = self._compute_lags(partitions)
        return [partition for partition in partitions if lags.get(partition, 1)]

    def get_missing_topics(self) -> list[str]:
        return sorted(self._id_tracker.missing_topics)

    def are_topics_verified(self) -> bool:
        return not self._id_tracker.unverified_topics

    def is_at_end(self, ignored_partitions: Collection[Partition]) -> bool:
        """Ask Kafka whether all assigned partitions but `ignored_partitions` have been read; False on no response."""
        self.verify_topics()
        if self.needs_restart or not self.are_topics_verified() or len(self.positions) < len(self.assigned_partitions):
            return False
        ranges = self.cluster.fetch_offset_ranges(self.assigned_partitions)
        return all(
            partition in ranges and ranges[partition].stop == offset
            for partition, offset in self.positions.items()
            if partition not in ignored_partitions
        )

    def _compute_lags(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        """Return the unread message count of those `partitions` that have a position and a known end."""
        return {
            partition: max(0, self._end_offsets[partition] - self.positions[partition])
            for partition in partitions
            if partition in self._end_offsets and partition in self.positions
        }

    def _get_readable_positions(self) -> dict[Partition, int]:
        if not self.paused_partitions and not self._id_tracker.unverified_topics:
            return self.positions
        return {
            partition: position
            for partition, position in self.positions.items()
            if partition not in self.paused_partitions and partition[0] not in self._id_tracker.unverified_topics
        }

    def _select_valid_commits(self, commits: Mapping[Partition, Commit]) -> dict[Partition, Commit]:
        """Omit the commits of rewound partitions, and those made to an earlier incarnation of their topic."""
        valid_commits = {}
        for partition, commit in commits.items():
            committed_ids = commit.metadata.topic_ids
            changed_topics = {
                topic for topic, topic_id in self.topic_ids.items() if committed_ids.get(topic, topic_id) != topic_id
            }
            for topic in changed_topics:
                self._report_recreation(topic)
            if partition[0] not in changed_topics and partition not in self._rewound_partitions:
                valid_commits[partition] = commit
        return valid_commits

    def _set_initial_positions(self, partitions: Collection[Partition], commits: Mapping[Partition, Commit]) -> None:
        ranges = self.cluster.fetch_offset_ranges(partitions)
        for partition in partitions:
            if partition not in self._start_offsets and (commit := commits.get(partition)):
                self.positions[partition] = commit.offset
                self.initial_metadata[partition] = commit.metadata.service_metadata
            elif partition in ranges:
                self.positions[partition] = self._select_start_offset(partition, ranges[partition])
                self._rewound_partitions.discard(partition)
        self._skip_expired_offsets(ranges)

    def _select_start_offset(self, partition: Partition, offsets: range) -> int:
        """Return where to start a partition that has a `StartOffset`, or has no valid commit."""
        start = self._start_offsets.get(partition)
        is_rewound = partition in self._rewound_partitions
        if start and start.offset is not None and start.topic_id == self.topic_ids.get(partition[0]) and not is_rewound:
            return start.offset
        if partition[0] in self._recreated_topics:
            return 0  # messages that have already expired are then counted as lost
        if start or is_rewound:
            return offsets.start
        if self._starts_at_end:
            return offsets.stop
        if offsets.start:
            name = format_partitions([partition])
            log.warning(
                "The group has no offset in %s, whose first %d messages are already deleted", name, offsets.start
            )
        return offsets.start

    def _skip_expired_offsets(self, ranges: Mapping[Partition, range]) -> set[Partition]:
        """Move positions that retention has deleted to the earliest offset, and return the partitions that moved."""
        lost_counts = {
            partition: offsets.start - self.positions[partition]
            for partition, offsets in ranges.items()
            if self.positions[partition] < offsets.start
        }
        self._losses.report_lost_messages("expired", lost_counts)
        self.positions.update({partition: ranges[partition].start for partition in lost_counts})
        return set(lost_counts)

    def _handle_events(self, events: list[FetchEvent]) -> None:
        out_of_range_partitions: set[Partition] = set()
        undecodable_events: dict[Partition, FetchEvent] = {}
        for event in events:
            if event.error.code() == KafkaError._PARTITION_EOF:
                # The end may lie past the last message, behind a transaction marker, and the lag must still reach 0.
                self.positions[event.partition] = max(event.offset, self.positions[event.partition])
            elif event.error.code() == KafkaError._AUTO_OFFSET_RESET:
                out_of_range_partitions.add(event.partition)
            elif event.error.code() in UNDECODABLE_BATCH_ERRORS and event.partition in self.positions:
                undecodable_events.setdefault(event.partition, event)
            else:
                log.warning("Kafka: %s", event.error.str())
        if not out_of_range_partitions and not undecodable_events:
            return
        # A partition that is not resolved below is assigned again at its position, and fails again.
        failed_partitions = [*out_of_range_partitions, *undecodable_events]
        self._fetcher.unassign_partitions(failed_partitions)
        ranges = self.cluster.fetch_offset_ranges(failed_partitions)
        expired_partitions = self._skip_expired_offsets(ranges)
        for partition in sorted((out_of_range_partitions & ranges.keys()) - expired_partitions):
            self._losses.report_reset("truncated", format_partitions([partition]))
            self._rewind_partitions([partition])
        for partition in undecodable_events.keys() & ranges.keys():
            self._skip_record_batch(undecodable_events[partition], ranges[partition].stop)

    def _skip_record_batch(self, event: FetchEvent, end_offset: int) -> None:
        try:
            next_offset = find_next_record_batch(self._fetcher, event, end_offset, _BATCH_SEARCH_TIMEOUT_SECONDS)
        except KafkaException as error:
            log.warning("Cannot skip a record batch (%s): %s", event.error.str(), error.args[0].str())
            return
        topic, number = event.partition
        first_offset = max(event.offset, self.positions[event.partition])
        if first_offset < next_offset:
            detail = f"offsets {first_offset} to {next_offset - 1} are in a record batch that is too large or corrupt"
            self.dead_letters.add("too_large", detail, None, topic=topic, partition=number, offset=first_offset)
            self._losses.report_lost_messages("undecodable", {event.partition: next_offset - first_offset})
            self.positions[event.partition] = next_offset

    def _report_recreation(self, topic: str) -> None:
        if topic not in self._recreated_topics:
            self._recreated_topics.add(topic)
            self._losses.report_reset("recreated", topic)

    def _rewind_partitions(self, partitions: Collection[Partition]) -> None:
        self._rewound_partitions.update(partitions)
        self.needs_restart = True
        for partition in partitions:
            self.positions.pop(partition, None)
            self._end_offsets.pop(partition, None)
