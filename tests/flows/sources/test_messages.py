"""Reading JSON messages with MessageReader."""

import json
import math

import polars as pl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from flowsieve.features import select_columns
from flowsieve.flows import ATTACK, LABEL, MAX_LINE_BYTES, RECORD, ColumnSelection
from flowsieve.flows.sources import MessageReader
from tests.flows.samples import (
    CLIENT_IP,
    EVE_ALERT,
    EVE_FLOW,
    PORTABLE_SELECTION,
    SERVER_IP,
    ZEEK_RECORD,
    make_goflow_record,
)

SELECTION = ColumnSelection({"dur": "number", "proto": "category"}, {"sttl": "number"})
VALID_LINE = b'{"dur":1.5,"proto":"tcp"}'


@pytest.mark.parametrize(
    ("line", "expected_cause"),
    [
        (b"hello", "not_json"),
        (VALID_LINE[:-1], "not_json"),
        (VALID_LINE[:12] + VALID_LINE, "not_json"),
        (VALID_LINE + VALID_LINE, "not_json"),
        (b'{"dur":01,"proto":"tcp"}', "not_json"),
        (b'{"dur":1 2,"proto":"tcp"}', "not_json"),
        (b'{"dur":1,"proto":"\xff"}', "not_json"),
        (b'{"dur":1,"proto":"\\u12"}', "not_json"),
        (b'{"dur":1,"proto":"tcp\\', "not_json"),
        (b'{1:1.5,"proto":"tcp"}', "not_json"),
        (b"\x00", "not_json"),
        (b"[1,2]", "wrong_shape"),
        (b"null", "wrong_shape"),
        (b"[" * 100_000, "too_deep"),
        (b'{"dur":1,"proto":"' + b"x" * MAX_LINE_BYTES + b'"}', "too_large"),
        (b'{"a":[' + b"1," * 5000 + b"1]}", "too_large"),
        (b"{}", "missing_field"),
        (b'{"proto":"tcp"}', "missing_field"),
        (b'{"dur":"soon","proto":"tcp"}', "bad_value"),
        (b'{"dur":"12abc","proto":"tcp"}', "bad_value"),
        (b'{"dur":[1],"proto":"tcp"}', "bad_value"),
        (b'{"dur":1,"proto":{"a":1}}', "bad_value"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_invalid_line_is_rejected_with_cause_in_isolation(line, expected_cause):
    batch = MessageReader(SELECTION).read_lines(b"\n".join([VALID_LINE, b" ", line, VALID_LINE]))
    assert [(rejection.record, rejection.cause) for rejection in batch.rejections] == [(2, expected_cause)]
    assert batch.frame.select(RECORD, "dur").rows() == [(0, 1.5), (3, 1.5)]


@pytest.mark.parametrize(
    ("line", "expected_row"),
    [
        (b'{"dur":null,"proto":null}', (None, None, None)),
        (b'{"dur":NaN,"proto":"","sttl":-Infinity}', (None, None, None)),
        (b'{"dur":1e999,"proto":6.0,"sttl":"high"}', (None, "6", None)),
        (b'{ "DUR" : " 2e1 ", "Proto":"t\\u0063p", "sttl":true }\r', (20, "tcp", 1)),
        (b'{"dur":1,"dur":2,"proto":"a\\"b\\ud800"}', (2, 'a"b?', None)),
    ],
)
def test_reader_accepts_alternative_value_spellings(line, expected_row):
    assert MessageReader(SELECTION).read_lines(line).frame.select("dur", "proto", "sttl").rows() == [expected_row]


def test_empty_buffer_gives_typed_empty_frame():
    assert MessageReader(SELECTION).read_lines(b"").frame.schema["dur"] == pl.Float64


def test_only_omittable_fields_can_be_absent():
    def encode_without_key(key):
        return json.dumps({name: value for name, value in ZEEK_RECORD.items() if name != key}).encode()

    batch = MessageReader(PORTABLE_SELECTION).read_lines(
        encode_without_key("duration") + b"\n" + encode_without_key("orig_pkts")
    )
    assert batch.frame["flow.duration"].to_list() == [0]
    assert [(rejection.cause, "orig_pkts" in rejection.detail) for rejection in batch.rejections] == [
        ("missing_field", True)
    ]


def test_labels_are_read_and_stripped():
    reader = MessageReader(SELECTION)
    line = b'{"dur":1.10,"Attack_Cat":"DoS","proto":"100%","x":{"label":1,"y":[NaN]},"label":1,"type":"dos"}'
    assert reader.read_lines(line + b"\n" + VALID_LINE).frame.select(LABEL, ATTACK).rows() == [
        ("DoS", True),
        (None, None),
    ]
    assert reader.strip_labels([VALID_LINE, line]) == [VALID_LINE, b'{"dur":1.10,"proto":"100%","x":{"y":[null]}}']


JSON_SCALARS = st.none() | st.booleans() | st.integers(-(10**20), 10**20) | st.floats() | st.text(max_size=5)
JSON_VALUES = st.recursive(
    JSON_SCALARS,
    lambda children: st.lists(children, max_size=2) | st.dictionaries(st.text(max_size=2), children, max_size=2),
)


SAMPLE_RECORDS = [
    ZEEK_RECORD,
    EVE_FLOW,
    EVE_ALERT,
    make_goflow_record(CLIENT_IP, 1, SERVER_IP, 2),
    ZEEK_RECORD | {"label": "Benign"},
]


@st.composite
def generate_mutated_record(draw):
    record = dict(draw(st.sampled_from(SAMPLE_RECORDS)))
    for key in draw(st.lists(st.sampled_from(list(record)), max_size=3, unique=True)):
        if draw(st.booleans()):
            del record[key]
        else:
            record[key] = draw(JSON_VALUES)
    return json.dumps(record).encode()


@given(st.lists(generate_mutated_record(), min_size=2, max_size=6))
def test_record_result_is_independent_of_other_records(lines):
    def get_outcome(batch, record):
        rows = batch.frame.filter(pl.col(RECORD) == record).drop(RECORD).to_dicts()
        non_null_rows = [{name: value for name, value in row.items() if value is not None} for row in rows]
        return non_null_rows, [rejection.cause for rejection in batch.rejections if rejection.record == record]

    reader = MessageReader(select_columns(PORTABLE_SELECTION.required, {"service": "category", "duration": "number"}))
    combined_batch = reader.read_lines(b"\n".join(lines))
    assert combined_batch.frame.height + len(combined_batch.rejections) + combined_batch.skipped_count == len(lines)
    for record, line in enumerate(lines):
        assert get_outcome(combined_batch, record) == get_outcome(reader.read_lines(line), 0)


def encode_keys(pairs):
    """Raise ValueError for a key with a lone surrogate, which Python accepts and the reader rejects."""
    return {key.encode(): value for key, value in pairs}


@settings(max_examples=300)
@example({"\U00010000": 1}, [(14, "{")])
@given(JSON_VALUES, st.lists(st.tuples(st.integers(0, 200), st.sampled_from(["", *'{}[]",:\\ 0-.eu\t'])), max_size=2))
def test_line_is_accepted_iff_python_parses_an_object(value, edits):
    original = text = json.dumps({"a": value, "b": -1.5e-3})
    for index, replacement in edits:
        index %= len(text)
        text = text[:index] + replacement + text[index + 1 :]
    try:
        is_valid = isinstance(json.loads(text, object_pairs_hook=encode_keys), dict)
    except ValueError:
        is_valid = False
    batch = MessageReader(ColumnSelection({})).read_lines(f"{original}\n{text}".encode())
    assert batch.frame[RECORD].to_list() == ([0, 1] if is_valid else [0])


@settings(max_examples=200)
@given(st.from_regex(r"-?[0-9]{1,19}(\.[0-9]{0,19})?", fullmatch=True))
def test_decimal_rounding_matches_python(text):
    assert MessageReader(ColumnSelection({"x": "number"})).read_lines(b'{"x":"%s"}' % text.encode()).frame["x"][
        0
    ] == float(text)


@given(st.lists(st.floats(), min_size=1, max_size=20))
def test_floats_round_trip_exactly(numbers):
    buffer = "\n".join(json.dumps({"x": number}) for number in numbers).encode()
    values = MessageReader(ColumnSelection({"x": "number"})).read_lines(buffer).frame["x"].to_list()
    assert values == [number if math.isfinite(number) else None for number in numbers]


@given(st.lists(st.from_regex(r"\A-?[0-9]{1,19}(\.[0-9]{0,12})?([eE][-+]?[0-9]{1,2})?\Z"), min_size=1, max_size=3))
def test_number_parsing_matches_python(texts):
    for text in texts:
        values = MessageReader(ColumnSelection({"x": "number"})).read_lines(b'{"x":"%s"}' % text.encode()).frame["x"]
        assert values.to_list() == [float(text)]


@pytest.mark.parametrize("unique_count", [3, 512, 513, 2000])
def test_strings_are_read_at_any_cardinality(unique_count):
    texts = [None, 'a"b', *(f"t{n % (unique_count - 2)}" for n in range(3000))]
    buffer = "\n".join(json.dumps({"x": text and f" {text} ", "y": 1}) for text in texts).encode()
    assert MessageReader(ColumnSelection({"x": "category"})).read_lines(buffer).frame["x"].to_list() == texts
