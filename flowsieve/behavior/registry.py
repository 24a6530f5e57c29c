"""The findings that a shard has published, from which it derives revisions and withdrawals."""

from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
from msgspec.structs import replace

from flowsieve.behavior.addresses import combine_keys, hash_addresses, pack_address_texts
from flowsieve.behavior.detectors import Detection
from flowsieve.behavior.state.table import KeySet
from flowsieve.records import MICROSECONDS_PER_SECOND, SEVERITIES, Finding

MAX_FINDINGS = 20_000
"""For one window. Beyond it, the weakest findings are forgotten: they stay published, but cannot be withdrawn."""


class RegistryEntry(msgspec.Struct, gc=False):
    """The field names are part of the checkpoint format.

    Attributes:
        host_key: The key of the host whose evaluation produced the finding.
        is_irrevocable: Some of the evidence has left the window, so a weaker result no longer disproves the finding.
    """

    finding: Finding
    host_key: int
    is_irrevocable: bool = False


class FindingRegistry:
    """The current revision of each finding of one window, starting from `entries`."""

    def __init__(self, entries: Iterable[RegistryEntry] = ()) -> None:
        self.entries = {entry.finding.id: entry for entry in entries}

    def apply_detection(self, detection: Detection, now: float) -> Iterator[Finding]:
        """Record `detection`, and yield the revisions that it causes at the wall-clock time `now`, in seconds."""
        if not len(detection.host_keys):
            return
        current_ids = set()
        for host_key, finding in detection.findings:
            current_ids.add(finding.id)
            entry = self.entries.get(finding.id)
            if entry and entry.is_irrevocable and _get_strength(finding) < _get_strength(entry.finding):
                finding = replace(entry.finding, last_seen=max(finding.last_seen, entry.finding.last_seen))
            previous_revision = entry.finding.revision if entry else 0
            if not entry or replace(finding, revision=previous_revision) != entry.finding:
                finding = replace(finding, revision=_get_next_revision(previous_revision, now))
                self.entries[finding.id] = RegistryEntry(finding, host_key, bool(entry and entry.is_irrevocable))
                yield finding
        absent_entries = [
            entry
            for finding_id, entry in self.entries.items()
            if entry.finding.category == detection.category
            and finding_id not in current_ids
            and not entry.is_irrevocable
        ]
        if absent_entries:
            host_keys = np.array([entry.host_key for entry in absent_entries], np.uint64)
            for index in np.flatnonzero(np.isin(host_keys, detection.host_keys)):
                finding = self.entries.pop(absent_entries[index].finding.id).finding
                yield replace(finding, withdrawn=True, revision=_get_next_revision(finding.revision, now))

    def expire_findings(self, removed_pairs: np.ndarray, horizon: float) -> None:
        """Drop the findings that ended before the time `horizon`. Mark those that lose evidence as irrevocable."""
        horizon_timestamp = horizon * MICROSECONDS_PER_SECOND
        entries = [entry for entry in self.entries.values() if entry.finding.last_seen >= horizon_timestamp]
        if len(entries) > MAX_FINDINGS:
            entries = sorted(entries, key=lambda entry: _get_strength(entry.finding))[-MAX_FINDINGS:]
        self.entries = {entry.finding.id: entry for entry in entries}

        src_keys, dst_keys = removed_pairs["src_key"], removed_pairs["dst_key"]
        removed_keys = KeySet.from_keys(np.concatenate([src_keys, dst_keys, combine_keys(src_keys, dst_keys)]))
        host_keys = np.array([entry.host_key for entry in entries], np.uint64)
        peer_keys = hash_addresses(pack_address_texts([entry.finding.dst_ip for entry in entries]))
        has_one_peer = np.array([entry.finding.dst_ip is not None for entry in entries], bool) & (
            peer_keys != host_keys
        )
        is_affected = removed_keys.match_keys(np.where(has_one_peer, combine_keys(host_keys, peer_keys), host_keys))
        for entry, has_lost_pairs in zip(entries, is_affected.tolist(), strict=True):
            entry.is_irrevocable |= has_lost_pairs or entry.finding.first_seen < horizon_timestamp


def _get_strength(finding: Finding) -> tuple[int, float]:
    return SEVERITIES.index(finding.severity), finding.score


def _get_next_revision(previous_revision: int, now: float) -> int:
    """Revisions follow the wall clock in milliseconds, so that they keep increasing even if the state is lost."""
    return max(previous_revision + 1, int(now * 1000))
