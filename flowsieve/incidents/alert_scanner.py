"""Reading large volumes of native alerts directly into columns, without an object for each alert.

The compiled JSON scanner transposes the lines, and msgspec decodes each column with the type of its field in
`AlertView`. Any other line makes the caller decode the whole batch by record, so errors have one source.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from types import GenericAlias
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_type_hints, overload

import msgspec
import numpy as np
from msgspec.json import Decoder

from flowsieve.alerts import DECODE_ERRORS, InputRecord, convert_times, decode_native_alert
from flowsieve.incidents.alert_columns import (
    CONTEXT_FIELDS,
    AlertColumns,
    format_port,
    intern_context,
    pack_numbers,
)
from flowsieve.incidents.caches import Memo
from flowsieve.records import AlertView, Reason

if TYPE_CHECKING:
    from flowsieve.flows.parsers import JsonTransposer

_MIN_LOADING_BYTES = 128 << 20
"""Loading the scanner takes 0.3 seconds and 85 MB. It saves that time on about this volume of alerts."""
_MIN_SCANNED_BYTES = 128 << 10
"""A smaller batch is faster to decode by record."""
_MAX_CACHED_BYTES = 1024

_FIELDS = {field.name: field for field in msgspec.structs.fields(AlertView)}
_SINGLE_FIELDS = ("id", "src_ip", "dst_ip", "time", "score", "source_flows")
"""Each has its own column."""
_PORT_FIELDS = ("dst_port", "proto")
_SHARED_FIELDS = (
    *CONTEXT_FIELDS,
    *(name for name in _FIELDS if name not in (*_SINGLE_FIELDS, *_PORT_FIELDS, *CONTEXT_FIELDS, "reasons")),
)
"""They share a column, which has few distinct lines. Those after CONTEXT_FIELDS are only validated."""
_COLUMN_FIELDS = (*((name,) for name in _SINGLE_FIELDS), _SHARED_FIELDS, _PORT_FIELDS)
"""The features of `reasons` follow as the last column."""


class ScannedAlerts(Sequence[AlertView]):
    """Alerts whose `columns` are known. Reading an element decodes its line.

    Args:
        block: Includes the lines.
        line_spans: For each alert, the offsets in `block` of its line's start and newline.
    """

    def __init__(self, columns: AlertColumns, block: bytes, line_spans: np.ndarray) -> None:
        self.columns = columns
        self._block = block
        self._line_spans = line_spans

    def __len__(self) -> int:
        return self.columns.row_count

    @overload
    def __getitem__(self, index: int) -> AlertView: ...
    @overload
    def __getitem__(self, index: slice) -> list[AlertView]: ...
    def __getitem__(self, index: int | slice) -> AlertView | list[AlertView]:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        return decode_native_alert(self.get_line(index))

    def get_line(self, row: int) -> bytes:
        """Return the line of the alert at `row`, with its newline."""
        start, end = self._line_spans[row].tolist()
        return self._block[start : end + 1]

    def list_line_lengths(self) -> list[int]:
        """Return the length of `get_line` for each row."""
        return (self._line_spans[:, 1] + 1 - self._line_spans[:, 0]).tolist()

    def take_rows(self, rows: list[int]) -> "ScannedAlerts":
        """Return the alerts at the indexes `rows`."""
        return ScannedAlerts(self.columns.take_rows(rows), self._block, self._line_spans[rows])


class AlertScanner:
    """Scans batches, once `min_loading_bytes` of large batches have been offered or announced."""

    def __init__(
        self, min_loading_bytes: int = _MIN_LOADING_BYTES, min_scanned_bytes: int = _MIN_SCANNED_BYTES
    ) -> None:
        self._missing_bytes = min_loading_bytes
        self._min_scanned_bytes = min_scanned_bytes

    def expect_bytes(self, byte_count: int) -> None:
        """Announce that `byte_count` bytes of input are waiting."""
        if byte_count >= self._missing_bytes:
            self._missing_bytes = 0

    def is_large_batch(self, texts: list[bytes]) -> bool:
        """Return whether `texts`, of which there must be one, are enough for `scan_texts` to consider them."""
        return len(texts) * len(texts[0]) >= self._min_scanned_bytes

    def scan_block(self, block: bytes) -> ScannedAlerts | None:
        """Return the alerts on the lines of `block`, or None if the caller must decode them."""
        return self._scan_lines(block) if self._should_scan(len(block), block[: block.find(b"\n")]) else None

    def scan_texts(self, texts: list[bytes]) -> ScannedAlerts | None:
        """Return the alert in each of `texts`, of which there must be one, or None if the caller must decode them."""
        if not self._should_scan(len(texts) * len(texts[0]), texts[0]):
            return None
        alerts = self._scan_lines(b"\n".join([*texts, b""]))
        return alerts if alerts and len(alerts) == len(texts) else None  # a text can have several lines

    def _should_scan(self, byte_count: int, first_text: bytes) -> bool:
        if byte_count < self._min_scanned_bytes:
            return False
        try:
            decode_native_alert(first_text)
        except DECODE_ERRORS:  # most likely, the other records are of another type or format too
            return False
        self._missing_bytes -= byte_count
        return self._missing_bytes < 0

    def _scan_lines(self, block: bytes) -> ScannedAlerts | None:
        if lines := self._transposer.transpose_lines(block):
            with suppress(*DECODE_ERRORS):
                return ScannedAlerts(self._column_decoder.decode_columns(lines.columns), block, lines.line_spans)
        return None

    @cached_property
    def _transposer(self) -> "JsonTransposer":
        from flowsieve.flows.parsers import JsonTransposer  # it loads numba

        return JsonTransposer(_select_values)

    @cached_property
    def _column_decoder(self) -> "_ColumnDecoder":
        return _ColumnDecoder()


def select_alerts(records: Sequence[InputRecord]) -> tuple[Sequence[AlertView], AlertColumns]:
    """Return the attacks and the revisions among `records`, which may be `ScannedAlerts`, and their columns."""
    if isinstance(records, ScannedAlerts):
        contexts = records.columns.contexts
        if ignored_contexts := {context for context in set(contexts) if not (context.is_attack or context.revision)}:
            records = records.take_rows(
                [row for row, context in enumerate(contexts) if context not in ignored_contexts]
            )
        return records, records.columns
    alerts = [
        record
        for record in records
        if isinstance(record, AlertView) and (record.verdict == "attack" or record.revision)
    ]
    return alerts, AlertColumns.from_alerts(alerts)


class _ColumnDecoder:
    """Decodes the columns of `_select_values`. A line of several values is decoded once for each distinct text."""

    def __init__(self) -> None:
        self._decoders = [Decoder(_FIELDS[name].type, strict=False) for name in _SINGLE_FIELDS]
        decode_shared_fields = _create_tuple_decoder(_SHARED_FIELDS).decode
        decode_port_fields = _create_tuple_decoder(_PORT_FIELDS).decode
        _, reason_limit = get_args(_FIELDS["reasons"].type)
        feature_type = get_type_hints(Reason, include_extras=True)["feature"]
        features_type: Any = Annotated[GenericAlias(tuple, (feature_type, ...)), reason_limit]
        decode_features = Decoder(features_type, strict=False).decode
        self._memos: list[Memo[bytes, Any]] = [
            Memo(lambda text: intern_context(decode_shared_fields(_build_array(text))[: len(CONTEXT_FIELDS)])),
            Memo(lambda text: format_port(decode_port_fields(_build_array(text)))),
            Memo(lambda text: decode_features(_build_array(text))),
        ]

    def decode_columns(self, texts: list[bytes]) -> AlertColumns:
        """Return the alerts in `texts`, or raise one of DECODE_ERRORS."""
        ids, sources, targets, times, scores, flow_counts = map(Decoder.decode_lines, self._decoders, texts)
        contexts, ports, reason_features = (
            list(map(memo.__getitem__, text[:-1].split(b"\n")))
            for memo, text in zip(self._memos, texts[len(self._decoders) :], strict=True)
        )
        numbers = pack_numbers(contexts, convert_times(times), scores, flow_counts)
        return AlertColumns(ids, sources, targets, contexts, ports, reason_features, numbers)


def _build_array(values: bytes) -> bytes:
    """Return the JSON array of the comma-separated `values`, or raise DecodeError if they are too long to cache."""
    if len(values) > _MAX_CACHED_BYTES:
        raise msgspec.DecodeError(f"the values have {len(values):,} bytes, above the limit of {_MAX_CACHED_BYTES:,}")
    return b"[%b]" % values


def _create_tuple_decoder(field_names: Sequence[str]) -> Decoder[tuple[Any, ...]]:
    return Decoder(GenericAlias(tuple, tuple(_FIELDS[name].type for name in field_names)), strict=False)


def _select_values(tree: Any) -> list[list[int | bytes]] | None:
    """Implement `ValueSelector` for an alert. An absent field gets its default."""
    if not isinstance(tree, dict) or any(field.required and name not in tree for name, field in _FIELDS.items()):
        return None
    reasons = tree.get("reasons", [])
    if not isinstance(reasons, list) or not all(isinstance(reason, dict) for reason in reasons):
        return None
    columns = [
        [tree[name] if name in tree else msgspec.json.encode(_FIELDS[name].default) for name in names]
        for names in _COLUMN_FIELDS
    ]
    columns.append([reason.get("feature") for reason in reasons])
    return columns if all(isinstance(value, int | bytes) for values in columns for value in values) else None
