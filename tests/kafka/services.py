"""A minimal service for tests of the consumer loop."""

from flowsieve.common import Monitor
from flowsieve.common.health import DEFAULT_STALL_TIMEOUT
from flowsieve.kafka import OutputBatch, fetch_topic_partitions, open_consumer
from flowsieve.kafka.consumer import ConsumerLoop, Service

SERVICE_NAME = "copy"


class CopyService(Service):
    """Writes `transform(value)` to `alerts` for each input message, and never commits past `commit_limits`."""

    input_topics = ("flows", "oneway")
    output_topics = ("alerts",)

    def __init__(self, transform=lambda value: value, commit_limits=None, stall_timeout=DEFAULT_STALL_TIMEOUT):
        self.monitor = Monitor(SERVICE_NAME, stall_timeout)
        self._transform = transform
        self._commit_limits = commit_limits or {}
        self.paused_partitions = set()
        self.assigned_partitions = set()

    def process_batch(self, messages):
        yield OutputBatch("alerts", [self._transform(message.value()) for message in messages])

    def get_commit_limits(self):
        return self._commit_limits

    def get_paused_partitions(self):
        return self.paused_partitions

    def assign_partitions(self, partitions):
        self.assigned_partitions = self.assigned_partitions | set(partitions)  # a new set, as tests read it meanwhile

    def drop_partitions(self, partitions):
        self.assigned_partitions = self.assigned_partitions - set(partitions)


def run_until_idle(service, broker):
    """Run `service` until it has processed all input, and return its monitor."""
    ConsumerLoop(service, broker).run(idle_timeout=0)
    return service.monitor


def encode_numbers(start, stop):
    """Return one JSON message for each number in `range(start, stop)`."""
    return [b"%d" % number for number in range(start, stop)]


def count_committed(broker):
    """Return the sum of the offsets that `CopyService` has committed in `flows`."""
    with open_consumer(broker, SERVICE_NAME) as consumer:
        commits = consumer.committed(fetch_topic_partitions(consumer, broker, "flows"))
        return sum(max(0, commit.offset) for commit in commits)
