"""The storage of the shards' checkpoints."""

from flowsieve.incidents.migration import migrate_states
from flowsieve.incidents.shard_state import ShardState
from flowsieve.kafka import Broker
from flowsieve.kafka.state import CompactedTopicStorage
from flowsieve.records import decode_timestamp, encode_timestamp

STATE_TOPIC = "incidents-state"


def create_checkpoint_storage(broker: Broker, group_name: str) -> CompactedTopicStorage[ShardState]:
    """Return the storage of the consumer group `group_name` in STATE_TOPIC. It reads format versions 1 and 2."""
    return CompactedTopicStorage(
        broker,
        STATE_TOPIC,
        group_name,
        ShardState,
        migrate_version_1=migrate_states,
        enc_hook=encode_timestamp,
        dec_hook=decode_timestamp,
    )
