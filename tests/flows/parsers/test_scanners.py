"""The scanners' results for a block do not depend on a line's neighbors or on its alignment."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.flows.parsers import Layer, scan
from flowsieve.flows.parsers.delimited_scanner import scan_delimited

SCALARS = ("0", "-1.5e3", "true", "false", "null", "NaN", "Infinity", "-Infinity", '""', '"a\\"b"', f'"{"x" * 40}"')
KEYS = ("a", "ab", "b", "k" * 31, "k" * 70)
CORRUPTIONS = ("", " ", ",", '"', "{", "}", "[", "]", ":", "-", "tru", "1")


def make_json(rng, depth=0):
    if depth == 2 or (depth and rng.random() < 0.7):
        return rng.choice(SCALARS)
    if depth and rng.random() < 0.3:
        return f"[{','.join(make_json(rng, depth + 1) for _ in range(rng.randrange(3)))}]"
    members = [f'"{key}":{make_json(rng, depth + 1)}' for key in KEYS if rng.random() < 0.6]
    return "{" + ",".join(members) + "}"


def scan_lines(lines):
    """Return the status of each of `lines`, scanned as one block, with its shape hash and cells if it is VALID."""
    text = "".join(line + "\n" for line in lines).encode()
    layer = Layer(text)
    results = []
    for record in layer.record_table.tolist():
        spans = layer.block.cell_spans[record[scan.FIRST_CELL] :][: record[scan.CELL_COUNT]].tolist()
        details = record[scan.SHAPE_HASH], [text[start:end] for start, end in spans]
        results.append((record[scan.STATUS], details if record[scan.STATUS] == scan.VALID else None))
    return results


def assert_lines_are_independent(lines):
    """The first line of a block is always tokenized."""
    assert scan_lines(lines) == [scan_lines([line])[0] for line in lines]


@given(st.randoms(use_true_random=True))
def test_json_line_is_scanned_as_it_is_alone(rng):
    lines = rng.choices([make_json(rng) for _ in range(12)], k=40)
    for index in rng.sample(range(len(lines)), 15):
        line = lines[index]
        offset = rng.randrange(len(line) + 1)
        lines[index] = line[:offset] + rng.choice(CORRUPTIONS) + line[offset + rng.choice((0, 1, 1, len(line))) :]
    assert_lines_are_independent(lines)


@pytest.mark.parametrize(("shape_count", "key_count"), [(40, 1), (12, 1000)], ids=["many children", "many nodes"])
def test_json_lines_with_more_shapes_than_the_trie_holds(shape_count, key_count):
    records = [{"a": 1} | {f"{shape}.{key}": key for key in range(key_count)} for shape in range(shape_count)]
    assert_lines_are_independent([json.dumps(record) for record in [*records, *reversed(records), *records]])


@pytest.mark.parametrize("value", [*SCALARS, "tru", "nul", "-", "-NaN", "-true", "Infinit", "-Infinit", "False"])
def test_json_value_is_validated_in_a_new_and_in_a_known_shape(value):
    lines = [f'{{"a":{value}}}', '{"a":1}', f'{{"a":{value}}}']
    status = scan.VALID if value in SCALARS else scan.MALFORMED
    assert [result[0] for result in scan_lines(lines)] == [status, scan.VALID, status]


@given(st.randoms(use_true_random=True), st.sampled_from(",;\t"))
def test_delimited_cells_are_found_at_any_alignment(rng, delimiter):
    column_count = rng.randint(1, 40)
    values = ("", "1", " padded  ", "x" * 31, "x" * 70, f'"a{delimiter}b"', f'"{delimiter * 40}"', '"a\nb"')
    rows = [["first", *rng.choices(values, k=column_count - 1)] for _ in range(5)]
    text = "".join(delimiter.join(row) + "\n" for row in rows)
    record_table, cell_spans, _ = scan_delimited(
        np.frombuffer(text.encode(), np.uint8), len(rows), ord(delimiter), True, column_count, False
    )
    assert record_table[:, scan.STATUS].tolist() == [scan.VALID] * len(rows)
    cells = [text[start:end] for start, end in cell_spans[: len(rows) * column_count].tolist()]
    assert cells == [value.strip() for value in itertools.chain.from_iterable(rows)]
