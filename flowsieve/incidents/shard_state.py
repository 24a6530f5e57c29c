"""The content of a shard's checkpoint."""

from msgspec import UNSET, UnsetType, field

from flowsieve.incidents.aggregator_state import AggregatorState
from flowsieve.incidents.findings.aggregator import FindingAggregatorState
from flowsieve.incidents.sinks.base import UnstoredRecords
from flowsieve.incidents.sinks.block_files import Block
from flowsieve.incidents.sinks.notifications.checkpoint import NotificationRecord
from flowsieve.incidents.summaries import UnmatchedSummary
from flowsieve.kafka.state import CheckpointedState
from flowsieve.records import Incident


class ShardState(CheckpointedState):
    """The state of one shard. The order of the fields and their `name` keys are part of the checkpoint format."""

    aggregator: AggregatorState = field(default_factory=AggregatorState, name="memory")
    undelivered_reports: list[Incident] = field(default_factory=list, name="unposted")
    """The reports that the webhook has not yet accepted."""
    blocks: list[Block] = field(default_factory=list)
    arrival_count: int = 0
    """The `AlertSummary.arrival_index` of the next alert."""
    verdict_times: dict[str, float] = field(default_factory=dict)
    """When each of `aggregator.verdicts` was last confirmed, in seconds since 1970, oldest first."""
    replaced_scopes: set[str] = field(default_factory=set)
    """The scopes in `aggregator.verdicts` whose sensor now uses another model."""
    findings: FindingAggregatorState | UnsetType = UNSET
    """Absent from the checkpoint of a shard that has never received a finding."""
    notifications: list[NotificationRecord] | UnsetType = UNSET
    """Absent from the checkpoint of a shard that has no such record."""
    unstored_records: UnstoredRecords | UnsetType = UNSET
    """Absent while the store has confirmed everything."""
    unmatched_summaries: dict[str, UnmatchedSummary] | UnsetType = UNSET
    """Absent from the checkpoint of a shard that has never received a summary."""
