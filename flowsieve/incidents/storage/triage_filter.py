"""Leaving false positives and silenced incidents out of the service's gauges."""

from collections.abc import Iterable, Iterator

from flowsieve.alerts import NetworkSet
from flowsieve.incidents.shard import AnyIncidentState, Shard
from flowsieve.incidents.storage.client import StoreClient
from flowsieve.records import Incident, get_current_timestamp
from flowsieve.store import compute_behavior_key


class TriageFilter:
    """Applies the suppressions of `client`, which is None without a store. `home_networks` is for building reports."""

    def __init__(self, client: StoreClient | None, home_networks: NetworkSet) -> None:
        self._client = client
        self._home_networks = home_networks
        self._behavior_keys: dict[str, int] = {}
        """By incident id. With them, only a false positive needs a report in each call."""

    def iterate_unsuppressed(self, shards: Iterable[Shard]) -> Iterator[AnyIncidentState]:
        """Yield the incidents of `shards`, except the open ones that are false positives or silenced."""
        suppressions = self._client.suppressions if self._client else None
        cached_keys, self._behavior_keys = self._behavior_keys, {}
        for shard in shards:
            if not suppressions or not (suppressions.silence_ends or suppressions.false_positive_ids):
                yield from shard.iterate_incidents()
                continue
            now = get_current_timestamp()
            false_positive_ids = suppressions.false_positive_ids
            for incident in shard.iterate_incidents():
                if suppressions.silence_ends and not incident.is_closed:
                    key = cached_keys.get(incident.id) or compute_behavior_key(self._build_report(shard, incident))
                    self._behavior_keys[incident.id] = key
                    if suppressions.silence_ends.get(key, 0) > now:
                        continue
                is_marked = incident.id in false_positive_ids and not incident.is_closed
                if not (is_marked and suppressions.get_state(self._build_report(shard, incident))):
                    yield incident

    def _build_report(self, shard: Shard, incident: AnyIncidentState) -> Incident:
        return shard.build_update(incident, self._home_networks).report
