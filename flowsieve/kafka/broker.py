"""The connection settings of a Kafka cluster, and creating clients and topics on it."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, ClusterMetadata, PartitionMetadata

from flowsieve.common import FlowsieveError, InputError, Throttle
from flowsieve.kafka.topics import (
    CO_PARTITIONED_TOPICS,
    DEFAULT_PARTITION_COUNT,
    FIXED_PARTITION_COUNTS,
    STATE_TOPICS,
    TopicSpec,
    build_state_topic_spec,
    create_topics,
)

log = logging.getLogger(__name__)
_librdkafka_log = logging.getLogger("librdkafka")

Partition = tuple[str, int]
"""A topic's full name and a partition number."""

_ClientT = TypeVar("_ClientT")

_SECURITY_ERRORS = {KafkaError._AUTHENTICATION: "refused the login", KafkaError._SSL: "failed the TLS handshake"}
_NEW_TOPIC_ERRORS = {KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError.LEADER_NOT_AVAILABLE}
"""What a broker reports for a topic whose creation has not reached it yet."""

_SYSLOG_CRITICAL = 2
_SYSLOG_DEBUG = 7
_ERROR_LOG_INTERVAL_SECONDS = 30
_CONNECT_ATTEMPT_TIMEOUT_SECONDS = 2
_METADATA_RETRY_INTERVAL_SECONDS = 0.05


class _ThrottledErrorLogger:
    """An `error_cb` that logs at a limited rate. librdkafka recovers from these errors by itself."""

    def __init__(self) -> None:
        self._throttle = Throttle(_ERROR_LOG_INTERVAL_SECONDS)

    def __call__(self, error: KafkaError) -> None:
        if self._throttle.try_acquire():
            log.warning("Kafka: %s", error.str())


@dataclass(frozen=True)
class Broker:
    """How to reach a Kafka cluster. Throughout this package a `topic_name` lacks the prefix, and a `topic` has it.

    Attributes:
        bootstrap: HOST:PORT of one or more brokers, separated by commas.
        prefix: The first part of every topic name and default group id.
        properties: librdkafka properties, which override the defaults. They may hold secrets.
        connect_timeout: Seconds to wait for a broker, or for a new topic.
    """

    bootstrap: str
    prefix: str = "flowsieve"
    properties: Mapping[str, str] = field(default_factory=dict, repr=False)
    connect_timeout: float = 15
    _error_logger: _ThrottledErrorLogger = field(
        default_factory=_ThrottledErrorLogger, init=False, repr=False, compare=False
    )
    """Shared by all clients, since they all report the same outage."""

    def get_topic_name(self, name: str) -> str:
        """Return the full name of a topic, such as `flowsieve.alerts` for the `name` `alerts`."""
        return f"{self.prefix}.{name}"

    def create_client(
        self, client_type: type[_ClientT], defaults: Mapping[str, Any], overrides: Mapping[str, Any] = {}
    ) -> _ClientT:
        """Return a new client.

        Args:
            client_type: `Producer`, `Consumer` or `AdminClient`.
            defaults: librdkafka settings that the user's `properties` may replace.
            overrides: librdkafka settings that take precedence over `properties`.

        Raises:
            InputError: librdkafka rejects a setting.
        """
        # librdkafka logs every retry, and warns of each property that is meant for another type of client.
        logging_settings = {
            "logger": _librdkafka_log,
            "log_level": _SYSLOG_DEBUG if "debug" in self.properties else _SYSLOG_CRITICAL,
            "error_cb": self._error_logger,
        }
        settings = {"bootstrap.servers": self.bootstrap, **logging_settings, **defaults, **self.properties, **overrides}
        try:
            return client_type(settings)  # type: ignore[call-arg]
        except KafkaException as error:
            raise InputError(f"Bad Kafka setting: {error.args[0].str()}") from None

    def ensure_topics(
        self,
        topic_names: Iterable[str],
        partition_count: int = DEFAULT_PARTITION_COUNT,
        settings: Mapping[str, str] = {},
        replica_count: int | None = None,
    ) -> None:
        """Wait for a broker, create those of `topic_names` that do not exist, and wait until the broker lists them.

        Args:
            topic_names: The topics, without the prefix.
            partition_count: For new topics, except `STATE_TOPICS`, `CO_PARTITIONED_TOPICS` and
                `FIXED_PARTITION_COUNTS`.
            settings: The configuration of new topics, except `STATE_TOPICS`.
            replica_count: As in `TopicSpec`.
        """
        errors: list[KafkaError] = []
        admin = self.create_client(AdminClient, {"error_cb": errors.append, "allow.auto.create.topics": False})
        cluster = self.fetch_cluster_metadata(admin, errors)
        data_spec = TopicSpec(partition_count, replica_count, settings)
        state_spec = build_state_topic_spec(replica_count)
        specs = {self.get_topic_name(name): state_spec if name in STATE_TOPICS else data_spec for name in topic_names}
        for name, reference_name in CO_PARTITIONED_TOPICS.items():
            topic = self.get_topic_name(name)
            if topic in specs and (reference := cluster.topics.get(self.get_topic_name(reference_name))):
                specs[topic] = replace(data_spec, partition_count=len(reference.partitions))
        for name, fixed_count in FIXED_PARTITION_COUNTS.items():
            if (topic := self.get_topic_name(name)) in specs:
                specs[topic] = replace(data_spec, partition_count=fixed_count)
        missing_specs = {topic: spec for topic, spec in specs.items() if topic not in cluster.topics}
        if is_embedded(cluster):  # the embedded broker creates a topic only when a client requests its metadata
            admin = self.create_client(AdminClient, {"allow.auto.create.topics": True})
        elif missing_specs:
            create_topics(admin, missing_specs, len(cluster.brokers), self.connect_timeout)
        for topic in missing_specs:
            try:
                fetch_partition_metadata(admin, topic, self.connect_timeout)
            except KafkaException as error:
                raise FlowsieveError(f"Kafka does not list the new topic {topic}: {error.args[0].str()}") from None

    def fetch_cluster_metadata(self, admin: AdminClient, errors: Sequence[KafkaError] = ()) -> ClusterMetadata:
        """Return the cluster's brokers and topics, waiting up to `connect_timeout` for a connection.

        Args:
            admin: The client that makes the request.
            errors: The list to which the `error_cb` of `admin` appends. It supplies the cause of a failure.

        Raises:
            InputError: No broker responds in time, or authentication or the TLS handshake fails.
        """
        deadline = time.monotonic() + self.connect_timeout
        while True:
            try:
                return admin.list_topics(timeout=min(_CONNECT_ATTEMPT_TIMEOUT_SECONDS, self.connect_timeout))
            except KafkaException:
                admin.poll(0)  # runs `error_cb`
            causes = [error for error in errors if error.code() != KafkaError._ALL_BROKERS_DOWN]
            for error in causes:
                if error.code() in _SECURITY_ERRORS:
                    raise InputError(f"Kafka at {self.bootstrap} {_SECURITY_ERRORS[error.code()]}: {error.str()}")
            if time.monotonic() >= deadline:
                raise InputError(
                    f"Cannot reach Kafka at {self.bootstrap} within {self.connect_timeout:g} s"
                    f" ({causes[-1].str() if causes else 'no answer'}). Check --bootstrap, that security.protocol"
                    " matches the listener, and that the broker advertises an address that this machine can reach."
                )


def is_embedded(cluster: ClusterMetadata) -> bool:
    """Return whether `cluster` is librdkafka's built-in mock broker, which has no administration API."""
    return (cluster.cluster_id or "").startswith("mockCluster")


def fetch_partition_metadata(
    client: AdminClient | Consumer, topic: str, timeout: float
) -> dict[int, PartitionMetadata]:
    """Return the partitions of `topic` by number, waiting up to `timeout` seconds for an unknown topic.

    The controller confirms a new topic before every broker knows it.
    """
    deadline = time.monotonic() + timeout
    while error := (metadata := client.list_topics(topic, timeout).topics[topic]).error:
        if error.code() not in _NEW_TOPIC_ERRORS or time.monotonic() >= deadline:
            raise KafkaException(error)
        time.sleep(_METADATA_RETRY_INTERVAL_SECONDS)
    return metadata.partitions
