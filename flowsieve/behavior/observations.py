"""The input of a shard, and its columnar encoding for Kafka."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl

from flowsieve.behavior.addresses import NON_UNICAST_NETWORKS, compute_shards, hash_addresses, pack_addresses
from flowsieve.behavior.flow_rows import FLOW_DTYPE, build_flow_rows, read_times
from flowsieve.common import factorize_column, take_rows
from flowsieve.flows import RECORD, FlowTable

REQUIRED_COLUMNS = frozenset({"@time", "@src_ip", "@dst_ip"})

_FORMAT_VERSION = 1


class Profile(NamedTuple):
    """What the shard that owns a destination tells the others about it."""

    dst_key: int
    host_count: int
    """The number of distinct sources that use the destination."""
    time: float
    names: tuple[str, ...]
    host_keys: tuple[int, ...] = ()
    """The keys of a few of those sources if DNS has named the destination, to count the users of each name."""
    is_public: bool = False
    """Whether it is a home server with many outside clients."""


@dataclass(frozen=True)
class Observations:
    """Records of one sensor's live or replayed traffic. Times are in seconds since the epoch.

    Attributes:
        flows: FLOW_DTYPE rows.
        lookups: `time`, `src_ip`, `dst_ip`, `protocol`, `name` and `query_type` of each name record.
        address_names: `time`, `address`, `name` and `is_resolved` (by DNS) of each address that a name record names.
        flow_records: The RECORD of each of `flows`. It is empty after `slice` or `decode_observations`.
        lookup_records: The same for `lookups`.
    """

    sensor: str
    replay: bool
    flows: np.ndarray = field(default_factory=lambda: np.empty(0, FLOW_DTYPE))
    lookups: pl.DataFrame | None = None
    address_names: pl.DataFrame | None = None
    profiles: Sequence[Profile] = ()
    flow_records: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    lookup_records: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def row_count(self) -> int:
        """The length of the longest table."""
        frame_heights = (frame.height for frame in (self.lookups, self.address_names) if frame is not None)
        return max(len(self.flows), len(self.profiles), *frame_heights)

    def slice(self, start: int, stop: int) -> "Observations":
        """Return the rows from `start` to `stop` of each table."""
        lookups, address_names = (
            frame[start:stop] if frame is not None and start < frame.height else None
            for frame in (self.lookups, self.address_names)
        )
        flows = self.flows[start:stop]
        return Observations(self.sensor, self.replay, flows, lookups, address_names, self.profiles[start:stop])

    def select_rows(self, flow_mask: np.ndarray, lookup_mask: np.ndarray) -> "Observations":
        """Return the flows and lookups under these masks, with all of the other tables, whose rows may be repeated."""
        return replace(
            self,
            flows=self.flows.compress(flow_mask),
            lookups=None if self.lookups is None or not lookup_mask.any() else self.lookups.filter(lookup_mask),
            flow_records=self.flow_records[flow_mask] if len(self.flow_records) else self.flow_records,
            lookup_records=self.lookup_records[lookup_mask] if len(self.lookup_records) else self.lookup_records,
        )


class _EncodedObservations(msgspec.Struct, array_like=True, tag=_FORMAT_VERSION):
    sensor: str
    replay: bool
    flows: memoryview
    lookups: bytes | None
    address_names: bytes | None
    profiles: Sequence[Profile]


_DECODER = msgspec.msgpack.Decoder(_EncodedObservations)


def extract_observations(
    table: FlowTable | None, names: pl.DataFrame | None, default_sensor: str, replay: bool
) -> list[Observations]:
    """Return the observations of each sensor, without flows that lack a time or an address, or are not unicast.

    Args:
        table: Flows that were read with `features.select_activity`.
        names: `FlowBatch.names`.
        default_sensor: The sensor of a record that names none.
        replay: Whether the records are replayed traffic.
    """
    parts = []
    if table is not None and table.row_count and table.layout.schema.keys() >= REQUIRED_COLUMNS:
        flows, is_usable = build_flow_rows(table)
        for side in ("src", "dst"):
            is_usable &= ~NON_UNICAST_NETWORKS.match_addresses(flows[side])
        sensor_codes = table.codes[table.layout.category_indices["@sensor"]]
        for code in np.bincount(sensor_codes).nonzero()[0].tolist():
            is_selected = is_usable & (sensor_codes == code)
            sensor = table.categories[code] or default_sensor
            records = table.records[is_selected]
            parts.append(Observations(sensor, replay, flows.compress(is_selected), flow_records=records))
    if names is not None and names.height:
        for sensor, is_of_sensor in _group_by_sensor(names, default_sensor):
            parts.append(_extract_names(take_rows(names, np.flatnonzero(is_of_sensor)), sensor, replay))
    return merge_observations([part for part in parts if part.row_count])


def merge_observations(parts: Sequence[Observations]) -> list[Observations]:
    """Return `parts` concatenated by sensor, with live and replayed traffic apart."""
    parts_by_origin = defaultdict(list)
    for part in parts:
        parts_by_origin[part.sensor, part.replay].append(part)
    return [
        group[0]
        if len(group) == 1
        else Observations(
            *origin,
            np.concatenate([part.flows.view(np.uint8) for part in group]).view(FLOW_DTYPE),
            _concatenate_frames([part.lookups for part in group]),
            _concatenate_frames([part.address_names for part in group]),
            [profile for part in group for profile in part.profiles],
            np.concatenate([part.flow_records for part in group]),
            np.concatenate([part.lookup_records for part in group]),
        )
        for origin, group in parts_by_origin.items()
    ]


def split_observations(observations: Observations, shard_count: int) -> dict[int, Observations]:
    """Return the part of `observations` for each shard that has one.

    A flow goes to the shards of its source and its destination, and a profile to every shard.
    """
    flows = observations.flows
    src_shards, dst_shards = (compute_shards(hash_addresses(flows[side]), shard_count) for side in ("src", "dst"))
    lookup_shards = _compute_row_shards(observations.lookups, "src_ip", shard_count)
    address_names = _split_frame(observations.address_names, "address", shard_count)
    parts = {
        index: replace(
            observations.select_rows((src_shards == index) | (dst_shards == index), lookup_shards == index),
            address_names=address_names.get(index),
        )
        for index in range(shard_count)
    }
    return {index: part for index, part in parts.items() if part.row_count}


def encode_observations(observations: Observations) -> bytes:
    """Return `observations` as one message."""
    lookups, address_names = (
        None if frame is None else frame.write_ipc_stream(None, compat_level=pl.CompatLevel.oldest()).getvalue()
        for frame in (observations.lookups, observations.address_names)
    )
    flows = observations.flows.view(np.uint8).data
    return msgspec.msgpack.encode(
        _EncodedObservations(
            observations.sensor, observations.replay, flows, lookups, address_names, observations.profiles
        )
    )


def decode_observations(message: bytes) -> Observations:
    """Return the observations that `encode_observations` wrote, or raise ValueError."""
    try:
        encoded = _DECODER.decode(message)
        lookups, address_names = (
            None if data is None else pl.read_ipc_stream(io.BytesIO(data))
            for data in (encoded.lookups, encoded.address_names)
        )
    except (msgspec.DecodeError, pl.exceptions.PolarsError, OSError) as error:
        raise ValueError(f"the message does not hold observations: {error}") from None
    flows = np.frombuffer(encoded.flows, FLOW_DTYPE).copy()
    return Observations(encoded.sensor, encoded.replay, flows, lookups, address_names, encoded.profiles)


def _group_by_sensor(frame: pl.DataFrame, default_sensor: str) -> Iterator[tuple[str, np.ndarray]]:
    if "@sensor" not in frame.columns:
        yield default_sensor, np.ones(frame.height, bool)
        return
    codes, sensors = factorize_column(frame["@sensor"])
    for code, sensor in enumerate(sensors):
        yield sensor or default_sensor, codes == code


def _extract_names(names: pl.DataFrame, sensor: str, replay: bool) -> Observations:
    records = names.with_columns(pl.Series("time", read_times(names["@time"]), nan_to_null=True)).lazy()
    lookups = records.select("time", "protocol", "name", "query_type", src_ip="@src_ip", dst_ip="@dst_ip")
    answers = records.select("time", "name", address="answers", is_resolved=True).explode("address")
    servers = records.filter(pl.col("protocol") != "dns").select("time", "name", address="@dst_ip", is_resolved=False)
    address_names = (
        pl.concat([answers, servers])
        .drop_nulls()
        .group_by("address", "name")
        .agg(pl.max("time"), pl.any("is_resolved"))
    )
    observations = Observations(sensor, replay, lookups=lookups.collect(), address_names=address_names.collect())
    return replace(observations, lookup_records=names[RECORD].to_numpy())


def _concatenate_frames(frames: Sequence[pl.DataFrame | None]) -> pl.DataFrame | None:
    present_frames = [frame for frame in frames if frame is not None]
    return pl.concat(present_frames) if present_frames else None


def _compute_row_shards(frame: pl.DataFrame | None, address_column: str, shard_count: int) -> np.ndarray:
    if frame is None:
        return np.empty(0, np.int64)
    return compute_shards(hash_addresses(pack_addresses(frame[address_column])), shard_count)


def _split_frame(frame: pl.DataFrame | None, address_column: str, shard_count: int) -> dict[int, pl.DataFrame]:
    if frame is None:
        return {}
    shards = _compute_row_shards(frame, address_column, shard_count)
    return {index: take_rows(frame, np.flatnonzero(shards == index)) for index in np.unique(shards).tolist()}
