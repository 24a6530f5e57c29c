"""The shapes of JSON lines. Lines with the same keys have the same shape, which is parsed and detected only once."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import orjson

from flowsieve.flows.expressions import CellRequest
from flowsieve.flows.mapping import ColumnPresence, FlowFormat, get_presence
from flowsieve.flows.parsers import scan
from flowsieve.flows.parsers.cells import ScannedBlock
from flowsieve.flows.parsers.envelopes.record_keys import (
    MAX_PREFIX_LENGTH,
    NESTED,
    Payload,
    RecordFinder,
    find_event_object,
    flatten_tree,
)
from flowsieve.flows.parsers.json_cells import build_skeleton
from flowsieve.flows.schema import RejectionCause

ABSENT = -1
"""The cell index of a column that a shape lacks."""

_MAX_SHAPE_CACHE_BYTES = 1 << 22
_CACHE_ENTRY_OVERHEAD_BYTES = 100
_MAX_RESULTS_PER_SHAPE = 32

_Result = TypeVar("_Result")


class ParseFailure(NamedTuple):
    cause: RejectionCause
    detail: str


INVALID_JSON = ParseFailure("not_json", "not valid JSON")


@dataclass(frozen=True, eq=False)
class Shape:
    """The structure that lines have in common if they differ only in their scalar values."""

    format: FlowFormat
    tree: dict[str, Any]
    """The record, with each scalar replaced by its cell index."""
    cell_indices: dict[str, int]
    """The cell index of each column, or NESTED."""
    has_envelope: bool
    """Whether the line has more than `tree`, such as a shipper's keys."""
    is_folded: bool
    """Whether the line was folded from several."""
    payload: Payload | None
    """Set if a line of this shape can be an envelope around a string."""
    _presences: dict[frozenset[str], ColumnPresence] = field(default_factory=dict)
    _selections: dict[CellRequest, bytes] = field(default_factory=dict)

    def get_presence(self, names: frozenset[str]) -> ColumnPresence:
        """Return which of the columns `names` the shape has."""
        if (presence := self._presences.get(names)) is None:
            present_names = names.intersection(self.cell_indices)
            nested_names = frozenset(name for name in present_names if self.cell_indices[name] == NESTED)
            presence = _store_result(self._presences, names, get_presence(present_names, frozenset(), nested_names))
        return presence

    def select_cells(self, request: CellRequest) -> bytes:
        """Return the shape's row of `cell_indices` for `extract_cells`, as the bytes of an int64 array."""
        if (selection := self._selections.get(request)) is None:
            row = [
                *(self.cell_indices.get(name, ABSENT) for name in request.value_names),
                *(name not in self.cell_indices for name in request.absent_names),
                *(self.cell_indices.get(name) == NESTED for name in request.nested_names),
            ]
            selection = _store_result(self._selections, request, np.array(row, np.int64).tobytes())
        return selection

    @cached_property
    def element_indices(self) -> dict[str, list[int]]:
        """The cell indices of the scalars in arrays, by their path as a column name."""
        indices_by_key: dict[str, list[int]] = {}
        for key, cell_index in _flatten_arrays(self.tree, key="", is_in_array=False):
            indices_by_key.setdefault(key, []).append(cell_index)
        return {self.format.get_column_name(key): indices for key, indices in indices_by_key.items()}

    def get_element_indices(self, path: str) -> list[int]:
        """Return the cell indices of the scalars at `path`, as for `RawRecordBatch.read_elements`."""
        cell_index = self.cell_indices.get(path, ABSENT)
        return [cell_index] if cell_index >= 0 else self.element_indices.get(path, [])


class ShapeCache:
    """Parses each shape on its first use.

    Args:
        formats: The candidates for format detection.
        is_folded: Whether the text is the output of `fold_json`.
    """

    def __init__(self, formats: tuple[FlowFormat, ...], is_folded: bool) -> None:
        self._record_finder = RecordFinder(formats)
        self._is_folded = is_folded
        self._shapes: dict[tuple[int, int], Shape | ParseFailure] = {}
        """By shape hash and cell count."""
        self._size_bytes = 0

    def resolve_shapes(
        self, shape_keys: np.ndarray, first_records: np.ndarray, block: ScannedBlock
    ) -> list[Shape | ParseFailure]:
        """Return the shape for each of `shape_keys`, and cache the new ones.

        Args:
            shape_keys: From `group_shapes`.
            first_records: For each shape, the row of the record table of one of its records.
        """
        return [
            self._shapes.get((shape_hash, cell_count)) or self._add_shape(first_records[index].tolist(), block)
            for index, (shape_hash, cell_count) in enumerate(shape_keys.tolist())
        ]

    def _add_shape(self, record: list[int], block: ScannedBlock) -> Shape | ParseFailure:
        if self._size_bytes > _MAX_SHAPE_CACHE_BYTES:
            self._shapes = {}
            self._size_bytes = 0
        skeleton = build_skeleton(record, block.text, block.cell_spans)
        shape = self._shapes[record[scan.SHAPE_HASH], record[scan.CELL_COUNT]] = self._parse_skeleton(skeleton)
        self._size_bytes += len(skeleton) + _CACHE_ENTRY_OVERHEAD_BYTES
        return shape

    def _parse_skeleton(self, skeleton: bytes) -> Shape | ParseFailure:
        try:
            root = orjson.loads(skeleton)
        except orjson.JSONDecodeError:
            return INVALID_JSON
        if (event := find_event_object(root)) is None:
            return ParseFailure("wrong_shape", "not a JSON object")
        flow_format, tree, payload = self._record_finder.find_record(event)
        cell_indices: dict[str, int] = {}
        for key, cell_index in dict(flatten_tree(tree)).items():
            name = flow_format.get_column_name(key)
            # If two keys normalize to one name, as `@timestamp` and `timestamp` do, the exact spelling wins.
            if name and (name not in cell_indices or key == name):
                cell_indices[name] = cell_index
        return Shape(flow_format, tree, cell_indices, tree is not root, self._is_folded, payload)


def _store_result(cache: dict[Any, _Result], key: object, result: _Result) -> _Result:
    """Add `result` to one of a shape's caches, which stays bounded, and return it."""
    if len(cache) >= _MAX_RESULTS_PER_SHAPE:
        cache.clear()
    cache[key] = result
    return result


def _flatten_arrays(node: Any, key: str, is_in_array: bool) -> Iterator[tuple[str, int]]:
    """Yield the dotted path, without array positions, and the cell index of each scalar that is inside an array."""
    if isinstance(node, dict):
        for child_key, child in node.items():
            yield from _flatten_arrays(child, f"{key[:MAX_PREFIX_LENGTH]}.{child_key}", is_in_array)
    elif isinstance(node, list):
        for child in node:
            yield from _flatten_arrays(child, key, is_in_array=True)
    elif is_in_array:
        yield key, node
