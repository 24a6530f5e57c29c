"""Finds the plan for a batch of JSON messages by the batch's set of shapes.

Grouping lines into raw batches and finding their plans takes dozens of Python calls, which cost more than converting a
few records does. For lines without envelopes, the outcome depends only on their shapes, and so it is cached.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from flowsieve.flows.expressions import CellRequest
from flowsieve.flows.mapping import Plan, Projection, RawRecordBatch
from flowsieve.flows.parsers.json_layer import Layer
from flowsieve.flows.parsers.json_lines import JsonLinesParser
from flowsieve.flows.parsers.json_records import find_presence, select_cells
from flowsieve.flows.parsers.json_shapes import Shape
from flowsieve.flows.parsers.shape_groups import MAX_SORTED_SHAPES
from flowsieve.flows.schema import FlowBatch

_MAX_CACHE_BYTES = 4 << 20
_ENTRY_OVERHEAD_BYTES = 1000
_MAX_PLAN_COUNT = 128


@dataclass(slots=True)
class _Entry:
    plan: Plan
    cell_indices: np.ndarray
    """For the plan's request, with a row for every shape."""
    is_flow_shape: np.ndarray | None
    """The mask of the shapes that are not of a sensor's other logs. None if that is all of them."""


class PlanIndex:
    """Converts the batches whose lines are all JSON records, and whose flows have one format.

    Args:
        parser: Resolves the shapes.
        projection: Has the plans.
    """

    def __init__(self, parser: JsonLinesParser, projection: Projection) -> None:
        self._parser = parser
        self._projection = projection
        self._entries: dict[bytes, _Entry | None] = {}
        self._plans: set[Plan] = set()
        self._size_bytes = 0

    def convert_layer(self, layer: Layer) -> FlowBatch | None:
        """Return the flows of `layer`, whose shapes are sorted, or None if it is not such a batch.

        The records of a sensor's other logs are counted as skipped.
        """
        if not layer.is_valid:
            return None
        key = layer.shape_keys.tobytes()
        entry = self._entries[key] if key in self._entries else self._add_entry(key, layer)
        if entry is None:
            return None
        records = _FlowRecords(self._parser, layer, entry)
        batch = entry.plan.convert_batch(records)
        if entry.is_flow_shape is None:
            return batch
        other_record_count = len(layer.record_table) - len(records.record_indices)
        return batch.copy_with(skipped_count=batch.skipped_count + other_record_count)

    def _add_entry(self, key: bytes, layer: Layer) -> _Entry | None:
        if len(layer.shape_keys) > MAX_SORTED_SHAPES:
            return None
        if self._size_bytes > _MAX_CACHE_BYTES or len(self._plans) > _MAX_PLAN_COUNT:
            self._entries, self._plans, self._size_bytes = {}, set(), 0
        entry = self._entries[key] = self._create_entry(layer)
        self._size_bytes += _ENTRY_OVERHEAD_BYTES + len(key)
        if entry:
            self._plans.add(entry.plan)
            self._size_bytes += entry.cell_indices.nbytes
        return entry

    def _create_entry(self, layer: Layer) -> _Entry | None:
        shapes = [
            shape for shape in self._parser.resolve_shapes(layer) if isinstance(shape, Shape) and not shape.payload
        ]
        flow_shapes = [shape for shape in shapes if shape.format.has_flows]
        if len(shapes) < len(layer.shape_keys) or len({shape.format for shape in flow_shapes}) != 1:
            return None
        plan = self._projection.find_plan(flow_shapes[0].format, partial(find_presence, flow_shapes))
        is_flow_shape = None if flow_shapes == shapes else np.array([shape.format.has_flows for shape in shapes])
        return _Entry(plan, select_cells(shapes, plan.program.request), is_flow_shape)


class _FlowRecords:
    """The records of `layer` that `entry` converts. Their raw batch is built only to describe a rejection."""

    __slots__ = ("_layer", "_parser", "_selection", "record_indices")

    def __init__(self, parser: JsonLinesParser, layer: Layer, entry: _Entry) -> None:
        self._parser = parser
        self._layer = layer
        line_table = layer.line_table
        if entry.is_flow_shape is not None:
            line_table = line_table.compress(entry.is_flow_shape.take(line_table[2]), axis=1)
        self.record_indices = line_table[0]
        self._selection = line_table[1], line_table[2], entry.cell_indices

    def load_cells(self, request: CellRequest, registers: np.ndarray) -> bytes:
        return self._layer.block.load_cells(self._selection, request, registers)

    def get_line_number(self, row: int) -> None:
        return None

    def take_rows(self, rows: np.ndarray) -> RawRecordBatch:
        raw_batches = self._parser.parse_layer(self._layer).raw_batches
        return next(raw_batch for raw_batch in raw_batches if raw_batch.format.has_flows).take_rows(rows)
