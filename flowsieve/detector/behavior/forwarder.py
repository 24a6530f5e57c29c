"""Buffering flows and name records, and splitting them into one message for each shard."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from flowsieve.behavior import Observations, extract_observations, merge_observations, split_observations
from flowsieve.common import take_rows
from flowsieve.detector.behavior.messages import encode_repeatable_rows, encode_rows
from flowsieve.detector.fit_assessor import Origin
from flowsieve.flows import RECORD, FlowTable
from flowsieve.kafka import LineBatch, LineLocations
from flowsieve.kafka.repartition import SourceRange, compute_source_ranges

_IGNORED_LINE = -1
"""The origin code of a line whose rows must not be forwarded."""


class ObservationBuffer:
    """The flows and name records of several batches. Encoding them together saves a fixed cost for each batch.

    Args:
        default_sensor: The sensor of a record that names none.
        max_message_bytes: The size above which a message is split.

    Attributes:
        line_count: The number of lines in the buffered batches.
        topic_id: The incarnation of the topic from which they were read. The caller sets it.
    """

    def __init__(self, default_sensor: str, max_message_bytes: int) -> None:
        self._default_sensor = default_sensor
        self._max_message_bytes = max_message_bytes
        self._flow_parts: list[Observations] = []
        self._name_tables: list[pl.DataFrame] = []
        self._locations: list[LineLocations] = []
        self._code_by_origin: dict[Origin, int] = {}
        self._origin_codes: list[np.ndarray] = []
        self.line_count = 0
        self.topic_id: str | None = None

    def add_lines(self, lines: LineBatch, ignored_lines: list[int]) -> int:
        """Record the origin of `lines`, and return the index of the first among all buffered lines.

        The rows of the lines at the indexes `ignored_lines` in `lines` will not be forwarded.
        """
        self._locations.append(lines.locate_lines())
        origins = [
            Origin(metadata.sensor or self._default_sensor, bool(metadata.replay))
            for metadata in lines.metadata.unique_values
        ]
        codes = [self._code_by_origin.setdefault(origin, len(self._code_by_origin)) for origin in origins]
        line_codes = np.array(codes)[lines.metadata.codes]
        if ignored_lines:
            line_codes[ignored_lines] = _IGNORED_LINE
        self._origin_codes.append(line_codes)
        self.line_count += len(lines)
        return self.line_count - len(lines)

    def add_flows(self, flows: FlowTable, line_indexes: np.ndarray) -> None:
        """Buffer `flows`, which were read from the buffered lines at `line_indexes`."""
        flows = replace_records(flows, line_indexes)
        for origin, rows in self._group_by_origin(line_indexes):
            origin_flows = flows if len(rows) == flows.row_count else flows.take_rows(rows)
            self._flow_parts += extract_observations(origin_flows, None, *origin)

    def add_names(self, names: pl.DataFrame, line_indexes: np.ndarray) -> None:
        """Buffer the name records `names`, which were read from the buffered lines at `line_indexes`."""
        self._name_tables.append(names.with_columns(pl.Series(RECORD, line_indexes)))

    def encode_messages(self, shard_count: int) -> dict[int, list[bytes]]:
        """Return the messages for each of `shard_count` shards that has any row, in the order of sending."""
        parts_by_shard: defaultdict[int, list[Observations]] = defaultdict(list)
        for observations in merge_observations([*self._flow_parts, *self._extract_names()]):
            for shard_index, part in split_observations(observations, shard_count).items():
                parts_by_shard[shard_index].append(part)
        locations = LineLocations(*map(np.concatenate, zip(*self._locations, strict=True)))
        encoder = _MessageEncoder(locations, self.topic_id, self._max_message_bytes)
        return {
            shard_index: list(encoder.encode_lines(parts, 0, self.line_count))
            for shard_index, parts in parts_by_shard.items()
        }

    def _extract_names(self) -> Iterator[Observations]:
        if self._name_tables:
            names = pl.concat(self._name_tables, rechunk=True)
            for origin, rows in self._group_by_origin(names[RECORD].to_numpy()):
                yield from extract_observations(None, take_rows(names, rows), *origin)

    def _group_by_origin(self, line_indexes: np.ndarray) -> Iterator[tuple[Origin, np.ndarray]]:
        """Yield each origin of the lines at `line_indexes`, with the indexes into that array that have it."""
        self._origin_codes = [np.concatenate(self._origin_codes)]
        codes = self._origin_codes[0][line_indexes]
        for origin, code in self._code_by_origin.items():
            if len(rows := np.flatnonzero(codes == code)):
                yield origin, rows


class _MessageEncoder:
    """Encodes a shard's rows, bisecting by line so that each message covers whole ranges of the source partitions."""

    def __init__(self, locations: LineLocations, topic_id: str | None, max_bytes: int) -> None:
        self._locations = locations
        self._topic_id = topic_id
        self._max_bytes = max_bytes
        self._ranges: dict[tuple[int, int], list[SourceRange]] = {}

    def encode_lines(self, parts: list[Observations], start: int, stop: int) -> Iterator[bytes]:
        """Yield the messages for `parts`, all of whose rows come from the lines in `range(start, stop)`."""
        if not parts:
            return
        value = encode_rows(parts, self._locations, self._get_ranges(start, stop), self._topic_id)
        if len(value) <= self._max_bytes or (stop - start == 1 and all(part.address_names is None for part in parts)):
            yield value
            return
        # Address names are aggregated over lines, so they cannot be bisected with the other rows.
        if address_names := [
            Observations(part.sensor, part.replay, address_names=part.address_names)
            for part in parts
            if part.address_names is not None
        ]:
            yield from encode_repeatable_rows(address_names, self._max_bytes)
        middle = (start + stop) // 2
        for half in (range(start, middle), range(middle, stop)):
            halves = [_select_line_range(part, half) for part in parts]
            yield from self.encode_lines([part for part in halves if part.row_count], half.start, half.stop)

    def _get_ranges(self, start: int, stop: int) -> list[SourceRange]:
        if (start, stop) not in self._ranges:
            locations = LineLocations(*(column[start:stop] for column in self._locations))
            self._ranges[start, stop] = compute_source_ranges(locations)
        return self._ranges[start, stop]


def replace_records(flows: FlowTable, records: np.ndarray) -> FlowTable:
    """Return `flows` with `records` as the column RECORD."""
    integers = flows.integers.copy()
    integers[flows.layout.integer_indices[RECORD]] = records
    return replace(flows, integers=integers)


def _select_line_range(part: Observations, lines: range) -> Observations:
    masks = [(records >= lines.start) & (records < lines.stop) for records in (part.flow_records, part.lookup_records)]
    return replace(part.select_rows(*masks), address_names=None)
