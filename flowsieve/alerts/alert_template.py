"""The native JSON of alerts: which segments a line has, and where each one's tokens come from."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson

from flowsieve.alerts.json_writer import (
    FIELD,
    INTEGER,
    INTEGER_LIMIT,
    OMITTED,
    ROW_PADDING,
    SPAN_SHIFT,
    TEXT,
    TIME,
    VALUE,
    LineTemplate,
    Segment,
)
from flowsieve.common import jit_compile, jit_inline
from flowsieve.flows import TableLayout
from flowsieve.records import ALERT_FIELDS, Reason

if TYPE_CHECKING:
    from flowsieve.alerts.batch import AlertBatch

# The sources of tokens. Each has an operand: the row of an array of the flow table, or a reason's rank.
(
    _ROW_INDEX,
    _INTEGERS,
    _SPANS,
    _OPTIONAL_CODES,
    _CODES,
    _NUMBERS,
    _REASON_FEATURE,
    _REASON_VALUE,
    _CONTRIBUTION,
    _IF_EXPLAINED,
) = range(10)
_NAMES_ARRAY = 0
"""The index of the array of the inputs' names. The fields' arrays follow, then the categories, then the fractions."""


class AlertTemplate:
    """Encodes the batches that have the same columns. The parameters are those of `get_template`."""

    def __init__(
        self, layout: TableLayout, field_names: Sequence[str], input_names: Sequence[str], reason_count: int
    ) -> None:
        self._segments: list[Segment] = []
        self._token_sources: list[tuple[int, int]] = []
        self._field_segments: dict[str, int] = {}
        self._values_array = _NAMES_ARRAY + 1 + len(field_names)
        self._add_scalar_fields(layout, field_names)
        self._add_reasons(reason_count)
        self._first_input_segment = len(self._segments)
        self._add_inputs(layout, input_names)
        self._line_template = LineTemplate(self._segments)
        self._text_template = LineTemplate([*self._segments[:-1], Segment(self._segments[-1].prefix + b"\n")])
        self._source_table = np.array(self._token_sources)

    def encode_alerts(self, alerts: "AlertBatch") -> list[bytes]:
        """Return the line of each of `alerts`."""
        return self._line_template.build_lines(*self._tokenize_alerts(alerts), alerts.flows.text)

    def encode_text(self, alerts: "AlertBatch") -> memoryview:
        """Return `alerts` as JSON Lines."""
        return self._text_template.build_text(*self._tokenize_alerts(alerts), alerts.flows.text)[0].data

    def _tokenize_alerts(self, alerts: "AlertBatch") -> tuple[np.ndarray, list[Sequence[object] | np.ndarray]]:
        flows = alerts.flows
        tokens, used_codes, fractions = _build_tokens(
            self._source_table,
            self._first_input_segment,
            alerts.rows,
            flows.numbers,
            flows.integers,
            flows.spans,
            flows.codes,
            len(flows.categories),
            alerts.reason_indices,
            alerts.contributions,
            alerts.is_explained,
        )
        arrays: list[Sequence[object] | np.ndarray] = [alerts.input_names]
        for name, (values, codes) in alerts.fields.items():
            arrays.append(values)
            if codes is not None:
                tokens[self._field_segments[name], :-ROW_PADDING] = codes
        arrays += list(map(flows.categories.__getitem__, used_codes.tolist())), fractions
        return tokens, arrays

    def _add_segment(self, segment: Segment, source: int = _ROW_INDEX, operand: int = 0) -> None:
        self._segments.append(segment)
        self._token_sources.append((source, operand))

    def _add_scalar_fields(self, layout: TableLayout, field_names: Sequence[str]) -> None:
        for name in ALERT_FIELDS:
            prefix = (b"," if self._segments else b"{") + _encode_key(name)
            column_name = f"@{name}"
            if name in field_names:
                self._field_segments[name] = len(self._segments)
                self._add_segment(Segment(prefix, FIELD, _NAMES_ARRAY + 1 + field_names.index(name)))
            elif column_name not in layout.schema:
                continue
            elif column_name in layout.text_indices:
                self._add_segment(Segment(prefix, TEXT), _SPANS, layout.text_indices[column_name])
            elif column_name in layout.integer_indices:
                kind = TIME if name == "time" else INTEGER
                self._add_segment(Segment(prefix, kind), _INTEGERS, layout.integer_indices[column_name])
            else:
                segment = Segment(prefix, VALUE, self._values_array)
                self._add_segment(segment, _OPTIONAL_CODES, layout.category_indices[column_name])

    def _add_reasons(self, reason_count: int) -> None:
        feature_key, value_key, contribution_key = map(_encode_key, Reason.__struct_fields__)
        self._add_segment(Segment(b"," + _encode_key("reasons") + b"["))
        for rank in range(reason_count):
            prefix = (b"},{" if rank else b"{") + feature_key
            self._add_segment(Segment(prefix, VALUE, _NAMES_ARRAY), _REASON_FEATURE, rank)
            self._add_segment(Segment(b"," + value_key, VALUE, self._values_array), _REASON_VALUE, rank)
            self._add_segment(Segment(b"," + contribution_key, VALUE, self._values_array), _CONTRIBUTION, rank)
        self._add_segment(Segment(b"}"), _IF_EXPLAINED)

    def _add_inputs(self, layout: TableLayout, input_names: Collection[str]) -> None:
        for index, name in enumerate(input_names):
            prefix = (b"," if index else b"]," + _encode_key("flow") + b"{") + _encode_key(name)
            segment = Segment(prefix, VALUE, self._values_array)
            if name in layout.number_indices:
                self._add_segment(segment, _NUMBERS, layout.number_indices[name])
            else:
                self._add_segment(segment, _CODES, layout.category_indices[name])
        self._add_segment(Segment(b"}}"))


@lru_cache(maxsize=64)
def get_template(
    layout: TableLayout, field_names: tuple[str, ...], input_names: tuple[str, ...], reason_count: int
) -> AlertTemplate:
    """Return the template for batches with these flow columns, keys of `fields`, inputs and number of reasons."""
    return AlertTemplate(layout, field_names, input_names, reason_count)


def _encode_key(name: str) -> bytes:
    return orjson.dumps(name) + b":"


@jit_inline
def _tokenize_float(value: float, fractions: np.ndarray, fraction_count: int, first_token: int) -> tuple[Any, int]:
    """Return the VALUE token of `value`, and the new `fraction_count`. `first_token` is that of `fractions[0]`."""
    is_integer = (value < INTEGER_LIMIT) & (np.floor(value) == value) & ~np.signbit(value)
    fractions[np.uint64(fraction_count)] = value
    return ~np.int64(value) if is_integer else first_token + fraction_count, fraction_count + (not is_integer)


@jit_inline
def _tokenize_categories(
    sources: np.ndarray,
    rows: np.ndarray,
    codes: np.ndarray,
    code_tokens: np.ndarray,
    used_codes: np.ndarray,
    tokens: np.ndarray,
) -> int:
    """Fill the tokens of the categories, which are indices into `used_codes`, and return the number of those.

    `code_tokens` is scratch space, with -1 for each category.
    """
    used_count = 0
    for segment in range(len(sources)):
        source, operand = sources[segment, 0], sources[segment, 1]
        if source in (_CODES, _OPTIONAL_CODES):
            for index in range(len(rows)):
                code = codes[operand, rows[index]]
                if code_tokens[code] < 0:
                    code_tokens[code] = used_count
                    used_codes[used_count] = code
                    used_count += 1
                tokens[segment, index] = OMITTED if code == 0 and source == _OPTIONAL_CODES else code_tokens[code]
    return used_count


@jit_inline
def _tokenize_context(
    sources: np.ndarray, rows: np.ndarray, integers: np.ndarray, spans: np.ndarray, tokens: np.ndarray
) -> None:
    """Fill the tokens of the fields, the ports, the time and the texts."""
    for segment in range(len(sources)):
        source, operand = sources[segment, 0], sources[segment, 1]
        if source == _ROW_INDEX:
            for index in range(len(rows)):
                tokens[segment, index] = index
        elif source == _INTEGERS:
            for index in range(len(rows)):
                tokens[segment, index] = integers[operand, rows[index]]
        elif source == _SPANS:
            for index in range(len(rows)):
                start, end = spans[operand, rows[index], 0], spans[operand, rows[index], 1]
                tokens[segment, index] = start << SPAN_SHIFT | end if start < end else OMITTED


@jit_compile
def _build_tokens(
    sources: np.ndarray,
    first_input_segment: int,
    rows: np.ndarray,
    numbers: np.ndarray,
    integers: np.ndarray,
    spans: np.ndarray,
    codes: np.ndarray,
    category_count: int,
    reason_indices: np.ndarray,
    contributions: np.ndarray,
    is_explained: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the token table for `rows`, the category codes that it refers to, and the floats that orjson must encode.

    Each row of `sources` is a segment's source and operand.
    """
    tokens = np.empty((len(sources), len(rows) + ROW_PADDING), np.int64)
    used_codes = np.empty(category_count, np.int64)
    code_tokens = np.full(category_count, -1, np.int32)
    used_count = _tokenize_categories(sources, rows, codes, code_tokens, used_codes, tokens)
    _tokenize_context(sources, rows, integers, spans, tokens)

    fractions = np.empty(len(sources) * len(rows))
    fraction_count = 0
    for segment in range(len(sources) - 1, -1, -1):  # in reverse, because a reason copies the token of its input
        source, operand = sources[segment, 0], sources[segment, 1]
        if source == _NUMBERS:
            for index, row in enumerate(rows):
                value = numbers[operand, np.uint64(row)]
                tokens[segment, index], fraction_count = _tokenize_float(value, fractions, fraction_count, used_count)
        elif source >= _REASON_FEATURE:
            for index, row in enumerate(rows):
                token = reason_indices[row, operand]
                if not is_explained[row]:
                    token = OMITTED
                elif source == _REASON_VALUE:
                    token = tokens[first_input_segment + token, index]
                elif source == _CONTRIBUTION:
                    value = contributions[row, operand]
                    token, fraction_count = _tokenize_float(value, fractions, fraction_count, used_count)
                tokens[segment, index] = token
    return tokens, used_codes[:used_count], fractions[:fraction_count]
