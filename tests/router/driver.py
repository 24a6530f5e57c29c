"""Running a router without Kafka and on a fake clock."""

import json
from collections import defaultdict

from confluent_kafka import Message

from flowsieve.kafka import BACKLOG_PARTITION_COUNT, Broker, DeadLetters
from flowsieve.kafka.consumer import DeliveryWait, PartitionOffsets
from flowsieve.router import (
    Calibration,
    EnsembleConfig,
    LlmOptions,
    Router,
    RouterSettings,
    VerdictEnsemble,
    list_ensemble_files,
)
from flowsieve.router.backlog_entries import BACKLOG_TOPIC
from flowsieve.router.calibration import Combination, LlmCalibration
from flowsieve.router.service import BATCH_INTERVAL
from tests.support import FakeClock, wait_until

PARTITION = ("borderline", 0)
ALWAYS_ATTACK = Combination(weights=(0, 0), threshold=-1)
LLM_ONLY = Combination(weights=(0, 0, 1), threshold=0)


class MemoryBacklog:
    """The backlog topic and the router's consumer group, in memory."""

    broker = Broker("unused")
    topic = broker.get_topic_name(BACKLOG_TOPIC)

    def __init__(self):
        self.assigned_partitions = {(self.topic, number) for number in range(BACKLOG_PARTITION_COUNT)}
        self.messages = defaultdict(list)
        self.input_lag = 0
        self.commits = dict.fromkeys(self.assigned_partitions, (0, ""))
        self.rewind_to_commits()

    def rewind_to_commits(self):
        self.positions = {partition: offset for partition, (offset, _) in self.commits.items()}
        self._initial_metadata = {partition: metadata for partition, (_, metadata) in self.commits.items()}

    def append_batch(self, batch):
        messages = self.messages[self.topic, batch.partition_number]
        for value, key, headers in zip(batch.values, batch.keys, batch.headers, strict=True):
            location = self.topic, batch.partition_number, len(messages)
            messages.append(Message(*location, key=key, value=value, headers=headers))

    def read_messages(self, paused_partitions, max_count):
        """Return up to `max_count` messages of each partition."""
        batch = []
        for partition in sorted(self.assigned_partitions - paused_partitions):
            messages = self.messages[partition][self.positions[partition] :][:max_count]
            self.positions[partition] += len(messages)
            batch += messages
        return batch

    def commit_offsets(self, limits, metadata):
        for partition, position in self.positions.items():
            text = metadata.get(partition, self._initial_metadata[partition])
            self.commits[partition] = min(position, limits.get(partition, position)), text

    def fetch_partition_count(self, topic_name):
        return BACKLOG_PARTITION_COUNT

    def fetch_offsets(self, topic_name):
        return {partition: PartitionOffsets(0, len(self.messages[partition])) for partition in self.positions}

    def get_unread_count(self, topic_name):
        return self.input_lag

    def get_lag(self, partition, offsets):
        return max(0, offsets.end - self.positions[partition])

    def get_initial_metadata(self, partitions):
        return self._initial_metadata


class RouterDriver:
    """Calls a router as the consumer loop does, and collects its decoded output by topic.

    Attributes:
        wall_clock: Measures the age of flows. Unlike `clock`, it does not advance with each batch.
        backlog_batch_size: The maximum number of messages of one backlog partition in a batch.
    """

    def __init__(self, model_directory, llm=None, feedback=None, has_backlog=True, llm_options=None, **settings):
        self._config = EnsembleConfig(llm, llm_options or LlmOptions())
        self._model_directory = model_directory
        self._feedback = feedback
        self._has_backlog = has_backlog and llm is not None
        self._settings = RouterSettings(**settings)
        self.clock = FakeClock()
        self.wall_clock = FakeClock()
        self.backlog = MemoryBacklog()
        self.backlog_batch_size = Router.batch_size
        self.judgments = []
        self.alerts = []
        self.dead_letters = []
        self.start_router()

    def start_router(self):
        """Start a new router from the last commit, as after a crash."""
        self.router = Router(
            lambda: VerdictEnsemble.load(self._model_directory, self._config, self._feedback),
            list_ensemble_files(self._model_directory),
            self._settings,
            self.clock,
            self._feedback,
            wall_clock=self.wall_clock,
        )
        self.backlog.rewind_to_commits()
        if self._has_backlog:
            self.router.input_topics += (BACKLOG_TOPIC,)
            self.router.join_group(self.backlog)

    def commit_offsets(self):
        self.backlog.commit_offsets(self.router.get_commit_limits(), self.router.get_commit_metadata())

    def revoke_partitions(self, stopping):
        partitions = {PARTITION, *self.backlog.assigned_partitions}
        self.collect_outputs(self.router.flush_partitions(partitions, stopping))
        self.commit_offsets()
        self.router.drop_partitions(partitions)
        self.backlog.rewind_to_commits()

    def collect_outputs(self, outputs):
        records_by_topic = {"judgments": self.judgments, "alerts": self.alerts, "dead": self.dead_letters}
        for output in outputs:
            batch = output.to_output_batch() if isinstance(output, DeadLetters) else output
            if isinstance(batch, DeliveryWait):
                continue
            if batch.topic == BACKLOG_TOPIC:
                self.backlog.append_batch(batch)
                continue
            assert batch.topic != "judgments" or set(batch.keys) <= {b"k"}
            records_by_topic[batch.topic] += map(json.loads, batch.values)

    def process_batch(self, values=(), elapsed_seconds=BATCH_INTERVAL):
        """Advance the clock, and process the backlog and `values`, which are bytes or JSON values at offsets from 0."""
        self.clock.advance_time(elapsed_seconds)
        payloads = (value if isinstance(value, bytes) else json.dumps(value).encode() for value in values)
        messages = [Message(*PARTITION, offset, key=b"k", value=payload) for offset, payload in enumerate(payloads)]
        messages += self.backlog.read_messages(self.router.get_paused_partitions(), self.backlog_batch_size)
        self.collect_outputs(self.router.process_batch(messages))

    def run_until(self, condition):
        """Process batches without new flows until `condition` returns True."""

        def poll_condition():
            self.process_batch()
            return condition()

        wait_until(poll_condition)

    def run_until_idle(self, values=()):
        """Process `values` and then empty batches until every flow has its last judgment. Return this driver."""

        def is_idle():
            messages = self.backlog.messages
            is_at_end = all(offset == len(messages[partition]) for partition, offset in self.backlog.positions.items())
            return is_at_end and not self.router.is_busy

        self.process_batch(values)
        self.run_until(is_idle)
        return self

    def get_current_judgments(self):
        """Return the last judgment with the highest revision, by id."""
        ascending = sorted(self.judgments, key=lambda judgment: judgment.get("revision", 0))
        return {judgment["id"]: judgment for judgment in ascending}

    def get_metric(self, name, **labels):
        return self.router.monitor.get_total(name, **labels)


def write_calibration(model_directory, model_id, vote=None, llm=None):
    Calibration(model=model_id, source="a test", flags={}, results=(), vote=vote, llm=llm).write(model_directory)


def write_llm_calibration(model_directory, llm, vote=None):
    """Store a calibration in which `llm` alone decides the verdict of each flow that it classifies."""
    ensemble = VerdictEnsemble.load_uncalibrated(model_directory, EnsembleConfig(llm))
    fingerprint = ensemble.classifier.fingerprint
    llm_calibration = LlmCalibration(
        name=llm.name, fingerprint=fingerprint, threshold=0.5, failures=0, results=(), combination=LLM_ONLY
    )
    write_calibration(model_directory, ensemble.model.id, vote, llm_calibration)


def get_kafka_options(broker):
    return "--bootstrap", broker.bootstrap, "--prefix", broker.prefix


def select_fields(records, *names):
    return [tuple(record[name] for name in names) for record in records]


def get_values(records, name):
    return [record[name] for record in records]
