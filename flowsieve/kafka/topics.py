"""Topic names, and creating topics with settings that both self-hosted and managed clusters accept."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from confluent_kafka import KafkaError
from confluent_kafka.admin import AdminClient, NewTopic

from flowsieve.common import InputError

log = logging.getLogger(__name__)

FINDINGS_TOPIC = "findings"
INCIDENTS_TOPIC = "incidents"
SUMMARIES_TOPIC = "summaries"
STATE_TOPICS = ("behavior-state", "incidents-state", "dead-state")
"""Compacted topics with one partition, to which retention limits do not apply."""
TOPICS = (
    "flows",
    "oneway",
    "behavior-shards",
    "alerts",
    FINDINGS_TOPIC,
    "borderline",
    "router-backlog",
    "judgments",
    INCIDENTS_TOPIC,
    "incidents-shards",
    SUMMARIES_TOPIC,
    "dead",
    *STATE_TOPICS,
)
"""Every topic, without the prefix."""
CO_PARTITIONED_TOPICS = {"behavior-shards": "flows", "findings": "alerts", "incidents-shards": "alerts"}
"""Topics that are created with the partition count of another one, if that exists."""
BACKLOG_PARTITION_COUNT = 12
FIXED_PARTITION_COUNTS = {"router-backlog": BACKLOG_PARTITION_COUNT}
"""Topics whose partitions are not units of parallelism. Those of the router's backlog are tiers of priority."""
DEFAULT_PARTITION_COUNT = 6

_DEFAULT_REPLICA_COUNT = 3
_MIN_SEGMENT_BYTES = 50 << 20  # Confluent Cloud accepts no less
_MAX_SEGMENT_BYTES = 1 << 30
_STATE_SEGMENT_MS = 3_600_000
_SEGMENTS_PER_RETENTION_LIMIT = 4

_OPTIONAL_SETTING_PREFIXES = ("segment.", "min.insync.replicas")
"""Settings that some managed services reserve for themselves, in the order in which they are omitted on refusal."""
_REJECTED_SETTING_ERRORS = {KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG, KafkaError.INVALID_REQUEST}


@dataclass(frozen=True)
class TopicSpec:
    """How to create a topic.

    Attributes:
        partition_count: The number of partitions.
        replica_count: The replication factor. None selects three replicas, or one per broker in a smaller cluster.
        settings: The topic's configuration.
    """

    partition_count: int
    replica_count: int | None = None
    settings: Mapping[str, str] = field(default_factory=dict)


def build_state_topic_spec(replica_count: int | None) -> TopicSpec:
    """Return the specification of a topic in `STATE_TOPICS`. Kafka compacts only closed segments, so they are small."""
    segments = {"segment.bytes": str(_MIN_SEGMENT_BYTES), "segment.ms": str(_STATE_SEGMENT_MS)}
    return TopicSpec(1, replica_count, {"cleanup.policy": "compact", **segments})


def build_retention_settings(retention_ms: int, retention_bytes: int) -> dict[str, str]:
    """Return topic settings for these limits. Kafka deletes only closed segments, so those are a fraction of them."""
    settings = {
        "retention.ms": retention_ms,
        "retention.bytes": retention_bytes,
        "segment.ms": retention_ms // _SEGMENTS_PER_RETENTION_LIMIT,
        "segment.bytes": min(
            max(retention_bytes // _SEGMENTS_PER_RETENTION_LIMIT, _MIN_SEGMENT_BYTES), _MAX_SEGMENT_BYTES
        ),
    }
    return {name: str(value) for name, value in settings.items()}


def create_topics(admin: AdminClient, specs: Mapping[str, TopicSpec], broker_count: int, timeout: float) -> None:
    """Create the topics in `specs`, by full name. A topic that another process has just created is not an error.

    Args:
        admin: The client that sends the requests.
        specs: The specification of each topic.
        broker_count: The size of the cluster, which limits the default replication factor.
        timeout: Seconds to wait for each response.

    Raises:
        InputError: The cluster refuses a topic even without the optional settings.
    """
    pending_specs = dict(specs)
    for omitted_count in range(len(_OPTIONAL_SETTING_PREFIXES) + 1):
        omitted_prefixes = _OPTIONAL_SETTING_PREFIXES[:omitted_count]
        requests = [
            _build_request(topic, spec, broker_count, omitted_prefixes) for topic, spec in pending_specs.items()
        ]
        for topic, future in admin.create_topics(requests, request_timeout=timeout).items():
            failure = future.exception()
            error = failure.args[0] if failure else None
            if error is None or error.code() == KafkaError.TOPIC_ALREADY_EXISTS:
                del pending_specs[topic]
            elif error.code() in _REJECTED_SETTING_ERRORS and omitted_count < len(_OPTIONAL_SETTING_PREFIXES):
                log.info("Kafka refused a setting of %s (%s); retrying with fewer settings", topic, error.str())
            else:
                raise InputError(f"The topic {topic} does not exist and cannot be created: {error.str()}")
        if not pending_specs:
            return


def _build_request(topic: str, spec: TopicSpec, broker_count: int, omitted_prefixes: Collection[str]) -> NewTopic:
    replica_count = spec.replica_count or min(_DEFAULT_REPLICA_COUNT, broker_count)
    settings = dict(spec.settings)
    if replica_count >= _DEFAULT_REPLICA_COUNT:
        settings["min.insync.replicas"] = "2"  # a confirmed write survives the loss of one broker
    requested_settings = {
        name: value for name, value in settings.items() if not name.startswith(tuple(omitted_prefixes))
    }
    return NewTopic(topic, spec.partition_count, replica_count, config=requested_settings)
