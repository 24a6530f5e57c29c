"""Asking Kafka whether this client's ACLs cover a topic, before a refused request would stop a service."""

from collections.abc import Collection
from contextlib import suppress

from confluent_kafka import KafkaException, TopicCollection
from confluent_kafka.admin import AclOperation, AdminClient

from flowsieve.common import FlowsieveError, InputError
from flowsieve.kafka.broker import Broker, is_embedded

SUMMARIES_UNAVAILABLE_GAUGE = "summaries_unavailable", "1 if incident summaries are off because Kafka denies them."
"""The name and the description of a gauge that the router and the incident service both export."""


class AccessDeniedError(FlowsieveError):
    """Kafka's ACLs deny a service one of its topics or its consumer group."""


def require_topic_access(broker: Broker, read_names: Collection[str], write_names: Collection[str]) -> None:
    """Create the missing topics among `read_names` and `write_names`, and check this client's permissions on them.

    Raises:
        InputError: A topic cannot be created, or the cluster would deny an operation.
    """
    broker.ensure_topics({*read_names, *write_names})
    if missing_permissions := find_missing_permissions(broker, read_names, write_names):
        raise InputError(f"This Kafka user lacks {', '.join(missing_permissions)}")


def find_missing_permissions(broker: Broker, read_names: Collection[str], write_names: Collection[str]) -> list[str]:
    """Return a text such as `Write on flowsieve.findings` for each operation that the cluster says it would deny.

    Args:
        broker: The cluster. One that does not report permissions, as before Kafka 2.3, gives an empty list.
        read_names: The existing topics that will be read, without the prefix.
        write_names: The existing topics that will be written, without the prefix.
    """
    admin = broker.create_client(AdminClient, {"allow.auto.create.topics": False})
    if is_embedded(broker.fetch_cluster_metadata(admin)):
        return []
    required_operations = [(broker.get_topic_name(name), AclOperation.READ) for name in read_names]
    required_operations += [(broker.get_topic_name(name), AclOperation.WRITE) for name in write_names]
    topics = TopicCollection(list({topic for topic, _ in required_operations}))
    results = admin.describe_topics(topics, include_authorized_operations=True, request_timeout=broker.connect_timeout)
    missing_permissions = []
    for topic, operation in required_operations:
        with suppress(KafkaException):
            permitted_operations = results[topic].result().authorized_operations
            if permitted_operations and operation not in permitted_operations:
                missing_permissions.append(f"{operation.name.capitalize()} on {topic}")
    return missing_permissions
