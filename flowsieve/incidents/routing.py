"""The routing of records to shards, and the payloads that are forwarded to a shard in another process.

A source's shard depends only on the shard count, which is fixed for a consumer group, and not on the partition in
which its alerts arrive. The process that is assigned partition N of SHARD_TOPIC holds shard N. With equal partition
counts and the default assignor it also receives that shard's alerts and judgments, and nothing is forwarded.

A payload is JSON with its class name as the tag, so the class and field names are part of the message format.
"""

from collections.abc import Sequence, Set

import msgspec
from msgspec import Struct

from flowsieve.alerts import FitVerdict
from flowsieve.incidents.alert_summary import AlertLocation
from flowsieve.incidents.findings.keys import get_host
from flowsieve.incidents.sinks.base import LiftedBlock
from flowsieve.kafka.repartition import compute_partitions
from flowsieve.records import AlertView, Finding, JudgmentView, SummaryMessage, decode_timestamp, encode_timestamp

SHARD_TOPIC = "incidents-shards"

_MAX_CACHED_KEYS = 4096


class LocatedAlert(Struct, tag=True, omit_defaults=True, gc=False):
    alert: AlertView
    location: AlertLocation
    text: bytes = b""
    """The complete record, if the process that read it has a store."""


class WrappedJudgment(Struct, tag=True, omit_defaults=True, gc=False):
    judgment: JudgmentView
    text: bytes = b""
    """As in `LocatedAlert`."""


class WrappedFinding(Struct, tag=True, gc=False):
    finding: Finding
    is_owner: bool
    """Whether the receiving shard has the finding's incident. If not, it only removes an earlier revision."""


class WrappedSummary(Struct, tag=True, gc=False):
    message: SummaryMessage


Payload = LocatedAlert | WrappedFinding | WrappedJudgment | WrappedSummary | FitVerdict | LiftedBlock

encode_payload = msgspec.json.Encoder(enc_hook=encode_timestamp).encode
decode_payload = msgspec.json.Decoder(Payload, dec_hook=decode_timestamp).decode


def build_routing_key(source: str | None, sensor: str) -> bytes:
    """Return the key that selects the shard of an alert from `source`. The detector gives its messages the same key."""
    return (source or sensor).encode()


class ShardRouter:
    """Maps routing keys to `shard_count` shards. It caches them, because hashing even one takes many NumPy calls."""

    def __init__(self, shard_count: int) -> None:
        self._shard_count = shard_count
        self._index_by_key: dict[bytes, int] = {}

    def compute_shard_indexes(self, keys: Set[bytes]) -> dict[bytes, int]:
        """Return the shard index of each of `keys`."""
        if len(self._index_by_key) > _MAX_CACHED_KEYS:
            self._index_by_key.clear()
        if new_keys := [key for key in keys if key not in self._index_by_key]:
            indexes = compute_partitions(new_keys, self._shard_count)
            self._index_by_key.update(zip(new_keys, indexes, strict=True))
        return {key: self._index_by_key[key] for key in keys}


def route_summary(message: SummaryMessage, shard_count: int) -> Sequence[int]:
    """Return the indexes of the shards that may have the incident of `message`. Each has its own overflow incidents."""
    if message.many_sources:
        return range(shard_count)
    return compute_partitions([build_routing_key(message.host, message.sensor)], shard_count)


def route_finding(finding: Finding, shard_count: int) -> dict[int, WrappedFinding]:
    """Return the payloads for `finding` by shard index.

    A host's findings belong to the shard of its alerts, and background findings to the shard of their sensor. A
    revision can move a finding from one to the other, so both receive it.
    """
    keys = [build_routing_key(get_host(finding), finding.sensor), build_routing_key(None, finding.sensor)]
    host_index, background_index = compute_partitions(keys, shard_count)
    owner_index = background_index if finding.background else host_index
    return {index: WrappedFinding(finding, index == owner_index) for index in (host_index, background_index)}
