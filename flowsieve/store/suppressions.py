"""Which incidents analysts have dismissed, as a snapshot that needs no further query."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from flowsieve.records import SERIOUS_SEVERITIES, Evidence, Incident, get_current_timestamp
from flowsieve.store.keys import compute_behavior_key

if TYPE_CHECKING:
    from flowsieve.store.connection import Store

_DESTINATION_CATEGORIES = ("Beacon", "Long connection", "Exfiltration", "DNS tunnel", "Indicator")
"""The categories in which a false positive clears a destination, and not everything that the host does."""


@dataclass(frozen=True)
class Suppressions:
    """The false positives and the silences of a store. The default has none.

    Attributes:
        reviewed_peers: By the id of each false positive, its `list_peers` when it was marked.
        silence_ends: The end of each silence, by `compute_behavior_key`.
    """

    reviewed_peers: Mapping[str, Collection[str]] = field(default_factory=dict)
    silence_ends: Mapping[int, int] = field(default_factory=dict)

    @property
    def false_positive_ids(self) -> Collection[str]:
        return self.reviewed_peers.keys()

    def get_state(self, incident: Incident) -> Literal["false_positive", "silenced"] | None:
        """Return how this revision of `incident`, which need not be stored yet, is suppressed, if at all."""
        reviewed_peers = self.reviewed_peers.get(incident.id)
        if reviewed_peers is not None and not find_unreviewed_peer(incident, reviewed_peers):
            return "false_positive"
        if self.silence_ends and self.silence_ends.get(compute_behavior_key(incident), 0) > get_current_timestamp():
            return "silenced"
        return None


def read_suppressions(store: "Store") -> Suppressions:
    """Return the current snapshot. SQLAlchemy is imported here, because `Suppressions` is also used without it."""
    from sqlalchemy import select

    from flowsieve.store import schema
    from flowsieve.store.states import read_silence_ends

    incidents = schema.incidents.c
    # The condition on `is_empty` selects everything, and lets the index on it and `state` serve.
    is_false_positive = incidents.is_empty.in_([False, True]) & (incidents.state == "false_positive")
    with store.begin_read() as connection:
        rows = connection.execute(select(incidents.id, incidents.reviewed_peers).where(is_false_positive))
        reviewed_peers = {incident_id: frozenset(json.loads(peers)) for incident_id, peers in rows}
        silence_ends = read_silence_ends(connection)
    return Suppressions(reviewed_peers, silence_ends)


def list_peers(incident: Incident) -> list[str]:
    """Return the destinations and domain names that marking `incident` as a false positive clears."""
    return sorted({peer for entry in _list_destination_evidence(incident) for peer in _list_entry_peers(entry)})


def find_unreviewed_peer(incident: Incident, reviewed_peers: Collection[str]) -> str | None:
    """Return the destination of a serious finding of `incident` that has no address or name in `reviewed_peers`.

    All beacons of a host share one incident, so without this a false positive would hide a later, real one.
    """
    for entry in _list_destination_evidence(incident):
        peers = _list_entry_peers(entry)
        if peers and entry["severity"] in SERIOUS_SEVERITIES and not any(peer in reviewed_peers for peer in peers):
            return peers[0]
    return None


def _list_destination_evidence(incident: Incident) -> list[Evidence]:
    is_applicable = incident.category in _DESTINATION_CATEGORIES and not incident.many_sources
    return (incident.evidence or []) if is_applicable else []


def _list_entry_peers(entry: Evidence) -> list[str]:
    return [peer for peer in (entry.get("peer"), *entry.get("names", ())) if peer]
