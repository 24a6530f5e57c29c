"""The messages that ask the router for a second opinion."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from flowsieve.alerts import FlowOrigins
from flowsieve.detector.model_reloader import LoadedModel
from flowsieve.detector.source_context import ContextTracker
from flowsieve.features import FlowColumns, FlowHashes, has_context_columns
from flowsieve.flows import FlowTable
from flowsieve.kafka import NO_PARTITION, LineBatch, OutputBatch
from flowsieve.model import Assessment
from flowsieve.records import SourceContext, encode_borderline_messages


class RoutedAlerts(NamedTuple):
    """For each borderline flow that goes to the router, its row in its table, its native alert and its Kafka key."""

    rows: np.ndarray = np.empty(0, np.int64)
    lines: Sequence[bytes] = ()
    keys: Sequence[bytes] = ()


class ScoredBatch(NamedTuple):
    """What is kept of a batch for the work that no alert waits for."""

    lines: LineBatch
    flows: FlowTable
    origins: FlowOrigins
    hashes: FlowHashes
    streams: np.ndarray
    """The result of `FitAssessor.assess_flows`."""
    assessment: Assessment
    routed_alerts: RoutedAlerts = RoutedAlerts()


class BorderlineWriter:
    """Tracks the sources' contexts over all scored flows, with `context_tracker`."""

    def __init__(self, context_tracker: ContextTracker) -> None:
        self._context_tracker = context_tracker

    def build_output(self, loaded_model: LoadedModel, batches: Sequence[ScoredBatch]) -> OutputBatch:
        """Add the flows of `batches` to the contexts, and return a message for each of their routed alerts."""
        alert_lines = [line for batch in batches for line in batch.routed_alerts.lines]
        contexts: list[SourceContext | None] = [None] * len(alert_lines)
        if any(has_context_columns(batch.flows) for batch in batches):
            groups = groupby(batches, _has_paired_flows)  # which the tracker treats differently
            contexts = [context for _, group in groups for context in self._track_contexts(list(group))]
        flow_lines = [
            batch.lines.get_line(line_index)
            for batch in batches
            for line_index in batch.flows.records[batch.routed_alerts.rows].tolist()
        ]
        unlabelled_lines = loaded_model.reader.strip_labels(flow_lines) if flow_lines else []
        threshold = loaded_model.model.operating_point.threshold
        values = encode_borderline_messages(alert_lines, threshold, unlabelled_lines, contexts)
        return OutputBatch("borderline", values, [key for batch in batches for key in batch.routed_alerts.keys])

    def _track_contexts(self, batches: Sequence[ScoredBatch]) -> list[SourceContext | None]:
        """Return the context of each routed alert of `batches`."""
        rows = []
        first_row = 0
        for batch in batches:
            rows.append(first_row + batch.routed_alerts.rows)
            first_row += batch.flows.row_count
        parts = [
            FlowColumns.from_table(batch.flows, batch.hashes, batch.streams, batch.assessment.is_attack)
            for batch in batches
        ]
        columns = FlowColumns(*map(np.concatenate, zip(*parts, strict=True)))
        partitions = np.concatenate([batch.lines.locate_lines().partitions[batch.flows.records] for batch in batches])
        return self._context_tracker.add_flows(columns, partitions, np.concatenate(rows))


def _has_paired_flows(batch: ScoredBatch) -> bool:
    return bool(batch.lines.locate_lines().partitions[0] == NO_PARTITION)
