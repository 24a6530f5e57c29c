"""The contexts of a file's flows, as a column of a flow table. Training stores it, and calibration reads it."""

from collections.abc import Sequence

import msgspec
import numpy as np
import polars as pl

from flowsieve.features.flow_hashes import hash_flows
from flowsieve.features.source_history import (
    CONTEXT_WINDOW_SECONDS,
    MAX_STREAMS,
    NO_STREAM,
    REPLY_PACKETS,
    FlowColumns,
    SourceHistory,
    has_context_columns,
)
from flowsieve.flows import CONTEXT_COLUMNS, FlowTable
from flowsieve.records import MICROSECONDS_PER_SECOND, SourceContext

CONTEXT = "@context"
"""Struct: the fields of `SourceContext`, and PERIOD. Null for a flow without a time or an address."""
OCCURRENCES = "@occurrences"
"""In a table of distinct flows, the list of the complete CONTEXT values of a flow's duplicates."""
PERIOD = "period"
"""The flow's time in context windows, counted from the file's first flow, so that it reveals no date."""

_CONTEXT_DTYPE = pl.Struct(
    {
        **dict.fromkeys(("window_seconds", "flows", "peers", "ports"), pl.Int32),
        **dict.fromkeys(("unanswered_share", "flagged_share"), pl.Float64),
        "complete": pl.Boolean,
        PERIOD: pl.Int64,
    }
)


class FileContextBuilder:
    """Computes the contexts that a detector would, if it were started on the same flows in the same order."""

    def __init__(self) -> None:
        self._history = SourceHistory()
        self._streams_by_sensor: dict[str | None, int] = {}
        self._start_time: int | None = None

    def add_flows(self, flows: pl.DataFrame, is_flagged: np.ndarray, rows: np.ndarray) -> pl.Series:
        """Add the file's next `flows`, labelled or not, and return the CONTEXT of those at the indices `rows`.

        `is_flagged` says for each of `flows` whether the trees' verdict is attack.
        """
        if not has_context_columns(flows):
            return pl.Series(CONTEXT, [None] * len(rows), _CONTEXT_DTYPE)
        used_columns = pl.selectors.by_name(*CONTEXT_COLUMNS, REPLY_PACKETS, require_all=False)
        table = FlowTable.from_frame(flows.select(used_columns))
        columns = FlowColumns.from_table(table, hash_flows(table), self._assign_streams(table), is_flagged)
        if self._start_time is None:
            self._start_time = flows["@time"].to_physical().drop_nulls()[0]
        periods = (columns.times[rows] - self._start_time) // (CONTEXT_WINDOW_SECONDS * MICROSECONDS_PER_SECOND)
        values = [
            context and {**msgspec.structs.asdict(context), PERIOD: period}
            for context, period in zip(self._history.add_flows(columns, rows), periods.tolist(), strict=True)
        ]
        return pl.Series(CONTEXT, values, _CONTEXT_DTYPE)

    def _assign_streams(self, flows: FlowTable) -> np.ndarray:
        """Return each flow's stream. The first MAX_STREAMS sensors get one each."""
        codes = flows.codes[flows.layout.category_indices["@sensor"]]
        streams = self._streams_by_sensor
        for code in dict.fromkeys(codes.tolist()):
            if len(streams) < MAX_STREAMS:
                streams.setdefault(flows.categories[code], len(streams))
        return np.array([streams.get(sensor, NO_STREAM) for sensor in flows.categories])[codes]


def aggregate_occurrences() -> pl.Expr:
    """Return the aggregation of a group's CONTEXT into OCCURRENCES."""
    return pl.col(CONTEXT).filter(pl.col(CONTEXT).struct.field("complete")).alias(OCCURRENCES)


def decode_contexts(column: pl.Series) -> Sequence[SourceContext | None]:
    """Return the values of a CONTEXT `column` as records."""
    return msgspec.convert(column.to_list(), list[SourceContext | None])
