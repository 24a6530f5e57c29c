"""The topics of the behavior stage."""

from flowsieve.kafka import FINDINGS_TOPIC, Broker, require_topic_access

SOURCE_TOPIC = "flows"
SHARD_TOPIC = "behavior-shards"
STATE_TOPIC = "behavior-state"


def prepare_behavior_topics(broker: Broker) -> None:
    """Create the missing topics.

    Raises:
        InputError: Kafka refuses to create a topic, or the client's ACLs do not cover one.
    """
    require_topic_access(broker, (SHARD_TOPIC, STATE_TOPIC), (SHARD_TOPIC, STATE_TOPIC, FINDINGS_TOPIC))
