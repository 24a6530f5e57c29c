"""The interface between the consumer loop and a service."""

from collections.abc import Collection, Iterable, Mapping

from confluent_kafka import Message

from flowsieve.common import HealthCheck, Monitor
from flowsieve.kafka.broker import Broker, Partition
from flowsieve.kafka.consumer.group import ConsumerGroup
from flowsieve.kafka.consumer.partition_reader import StartOffset
from flowsieve.kafka.dead_letter_batch import DEAD_LETTER_TOPIC, DeadLetters
from flowsieve.kafka.permissions import AccessDeniedError
from flowsieve.kafka.sender import OutputBatch


class DeliveryWait:
    """An output that makes the loop wait until Kafka has confirmed the earlier ones, before it requests the next."""


Output = OutputBatch | DeadLetters | DeliveryWait
Outputs = Iterable[Output]


class Service:
    """The base class of what a `ConsumerLoop` runs. Only `process_batch` must be overridden.

    The loop calls every method from its own thread, and an exception ends the loop without a commit. The order is:

    - At startup: `prepare_topics`, `join_group`.
    - On assignment: `assign_partitions`, `get_start_offsets`.
    - For each batch: `get_batch_interval`, `get_paused_partitions`, `get_batch_size`, `process_batch`,
      `pop_commit_request`.
    - For each commit: `prepare_commit`, `on_outputs_confirmed`, `get_commit_limits`, `get_commit_metadata`.
    - On revocation: `flush_partitions`, a commit, `drop_partitions`. Lost partitions get only `drop_partitions`.
    - At shutdown: more batches while `defer_stop`, then `flush_partitions`, a commit, `drop_partitions`.

    Attributes:
        input_topics: The topics to consume, without the prefix.
        output_topics: The topics to create for the outputs, without the prefix.
        internal_topics: Those of `input_topics` that the metrics of input, lag and latency omit.
        batch_size: The default maximum number of messages in a batch.
        batch_interval: Seconds for which the broker collects a batch at a light load. It bounds the added latency, and
            the number of batches per second whose fixed cost the service pays.
        monitor: The service's metrics and health check, to which the loop adds its own.
        group_suffix: Appended to the consumer group's name, so that two services of one process have two groups.
        metric_prefix: Prepended to the names of the loop's metrics of input, for two services that share `monitor`.
    """

    input_topics: tuple[str, ...]
    output_topics: tuple[str, ...]
    internal_topics: tuple[str, ...] = ()
    batch_size = 8192
    batch_interval = 0.1
    monitor: Monitor
    group_suffix = ""
    metric_prefix = ""

    @property
    def health(self) -> HealthCheck:
        """The health check in which the loop records its progress and its faults."""
        return self.monitor.health

    def prepare_topics(self, broker: Broker) -> None:
        """Create the missing topics. An override may change the topic attributes, which the loop reads afterwards."""
        broker.ensure_topics({*self.input_topics, *self.output_topics, DEAD_LETTER_TOPIC})

    def handle_access_denied(self, error: AccessDeniedError, group_id: str) -> None:
        """Receive the `error` that has ended the loop of the group `group_id`. Return to let the process continue."""
        raise error

    def join_group(self, group: ConsumerGroup) -> None:
        """Receive the consumer group, before any partition is assigned."""

    def assign_partitions(self, partitions: Collection[Partition]) -> None:
        """Prepare for `partitions`, which will be read from their last commit."""

    def get_start_offsets(self) -> Mapping[Partition, StartOffset]:
        """Return where to start those newly assigned partitions that must not be read from their last commit."""
        return {}

    def get_paused_partitions(self) -> set[Partition]:
        """Return the partitions to exclude from the next batch."""
        return set()

    def get_batch_interval(self) -> float:
        """Return `batch_interval`, or more while latency does not matter. The loop's poll timeout limits the excess."""
        return self.batch_interval

    def get_batch_size(self) -> int:
        """Return the maximum number of messages in the next batch."""
        return self.batch_size

    def process_batch(self, messages: list[Message]) -> Outputs:
        """Return the outputs for `messages`, which contains no tombstones.

        Without input, the loop passes an empty list once per poll timeout: by default about five times a second.
        """
        raise NotImplementedError

    def pop_commit_request(self) -> bool:
        """Return whether to commit now and not at the next interval, and clear that request."""
        return False

    def prepare_commit(self) -> Outputs:
        """Return the buffered outputs, which Kafka must confirm before the input so far is committed."""
        return ()

    def on_outputs_confirmed(self) -> None:
        """Receive notice that Kafka has confirmed every output so far."""

    def get_commit_limits(self) -> Mapping[Partition, int]:
        """Return, by partition, the first offset that must be read again after a crash. No commit exceeds it."""
        return {}

    def get_commit_metadata(self) -> Mapping[Partition, str]:
        """Return short texts to commit with the offsets. `ConsumerGroup.get_initial_metadata` reads them back."""
        return {}

    def defer_stop(self) -> bool:
        """Return whether to process another batch although a stop is requested. The loop permits a few seconds."""
        return False

    def flush_partitions(self, partitions: Collection[Partition], stopping: bool) -> Outputs:
        """Return the last outputs before the final commit of `partitions`.

        Args:
            partitions: The partitions that this member is about to give up.
            stopping: Whether the cause is a shutdown and not a rebalance.
        """
        return ()

    def drop_partitions(self, partitions: Collection[Partition]) -> None:
        """Discard the state of `partitions`. Their next owner resumes from the last commit."""

    def on_idle_timeout(self) -> None:
        """Receive notice that the loop stops once `is_busy` is False, so that no work should be postponed."""

    def get_postponed_partitions(self) -> set[Partition]:
        """Return the partitions whose unread messages do not keep the loop's `idle_timeout` from stopping it."""
        return set()

    @property
    def is_busy(self) -> bool:
        """Whether work is in progress, in which case the loop's `idle_timeout` does not stop it."""
        return False
