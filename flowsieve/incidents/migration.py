"""Converting version 1 checkpoints, which have one state for each partition of `alerts`, to shards."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from operator import attrgetter

from flowsieve.incidents.aggregator_state import AggregatorState
from flowsieve.incidents.alert_summary import UNKNOWN_SCOPE, IncidentKey
from flowsieve.incidents.incident_state import IncidentState
from flowsieve.incidents.routing import build_routing_key
from flowsieve.incidents.shard_state import ShardState
from flowsieve.kafka.repartition import compute_partitions
from flowsieve.kafka.state import format_position_key


def migrate_states(old_states: Mapping[int, ShardState], shard_count: int) -> dict[int, ShardState]:
    """Return the state of each of `shard_count` shards. `old_states`, by partition, is consumed.

    A source keeps its index unless the partition count has changed or its alerts' producer had another partitioner.
    A source that moves loses only the ids of the alerts that can no longer be withdrawn.
    """
    states = _create_shard_states(old_states, shard_count)
    active_incidents: dict[tuple[int, IncidentKey], list[IncidentState]] = {}
    for partition, old_state in old_states.items():
        old_aggregator = old_state.aggregator
        default_index = partition % shard_count
        index_by_key = _compute_shard_indexes(old_aggregator, default_index, shard_count)
        index_by_incident_id = {}
        for incident in (*old_aggregator.incidents.values(), *old_aggregator.retired_incidents):
            _fill_version_2_fields(incident, partition)
            index = index_by_incident_id[incident.id] = index_by_key[incident.key]
            if old_aggregator.incidents.get(incident.id) is incident:
                active_incidents.setdefault((index, incident.key), []).append(incident)
            else:
                states[index].aggregator.retired_incidents.append(incident)
        for cache_index, old_cache in enumerate(old_aggregator.alert_caches):
            for alert in old_cache.values():
                aggregator = states[index_by_key[alert.key]].aggregator
                aggregator.seen_ids.add_ids([alert.id])
                aggregator.alert_caches[cache_index].current[alert.id] = alert
        for block in old_state.blocks:
            states[index_by_incident_id.get(block.id, default_index)].blocks.append(block)
        for report in old_state.undelivered_reports:
            states[index_by_incident_id.get(report.id, default_index)].undelivered_reports.append(report)
    for (index, _), incidents in active_incidents.items():
        _add_incidents(states[index].aggregator, incidents)
    return states


def _create_shard_states(old_states: Mapping[int, ShardState], shard_count: int) -> dict[int, ShardState]:
    """Return states with the positions of all partitions, and with the data that cannot be attributed to a source."""
    positions = {
        format_position_key(topic, partition): position
        for partition, old_state in old_states.items()
        for topic, position in old_state.positions.items()
    }
    # Version 1 used Kafka offsets as arrival indexes, so new indexes must start above all of them.
    arrival_count = max((position.offset for position in positions.values()), default=0)
    states = {}
    for index in range(shard_count):
        state = states[index] = ShardState(positions=deepcopy(positions), arrival_count=arrival_count)
        if old_state := old_states.get(index):
            old_aggregator = old_state.aggregator
            state.aggregator = AggregatorState(
                seen_ids=old_aggregator.seen_ids,
                pending_confirmations=old_aggregator.pending_confirmations,
                pending_notes=old_aggregator.pending_notes,
                overflow_counts=old_aggregator.overflow_counts,
                added_alert_count=old_aggregator.added_alert_count,
            )
    return states


def _compute_shard_indexes(state: AggregatorState, overflow_index: int, shard_count: int) -> dict[IncidentKey, int]:
    """Return the shard of each key in `state`. An overflow key has no source, so it gets `overflow_index`."""
    incident_keys = {incident.key for incident in (*state.incidents.values(), *state.retired_incidents)}
    alert_keys = {alert.key for cache in state.alert_caches for alert in cache.values()}
    keys = list(incident_keys | alert_keys)
    indexes = compute_partitions([build_routing_key(key.source, key.sensor) for key in keys], shard_count)
    return {key: overflow_index if key.is_overflow else index for key, index in zip(keys, indexes, strict=True)}


def _fill_version_2_fields(incident: IncidentState, partition: int) -> None:
    incident.start_offsets = {partition: incident.first_arrival_index}
    counts = [incident.alert_count, incident.expected_alerts]
    incident.scope_counts = {UNKNOWN_SCOPE: counts} if incident.alert_count else {}


def _add_incidents(state: AggregatorState, incidents: Iterable[IncidentState]) -> None:
    """Add `incidents`, which have one key, to `state`, merging those that version 1 split between partitions."""
    previous = None
    for incident in sorted(incidents, key=attrgetter("start_time")):
        if previous and (incident.start_time <= previous.end_time or incident.id == previous.id):
            previous.merge_incident(incident)
            if incident.id != previous.id:
                state.retired_incidents.append(incident.create_merge_tombstone(previous.id))
        else:
            previous = state.incidents[incident.id] = incident
