from .commit_storage import CommitMetadataStorage as CommitMetadataStorage
from .positions import CheckpointedState as CheckpointedState
from .positions import InputPosition as InputPosition
from .positions import format_position_key as format_position_key
from .storage import CheckpointStorage as CheckpointStorage
from .store import PartitionState as PartitionState
from .store import PartitionStateStore as PartitionStateStore
from .topic_storage import CompactedTopicStorage as CompactedTopicStorage
