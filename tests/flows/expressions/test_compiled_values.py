"""The compiled parsers and SQL formulas, compared with Python and polars."""

import ipaddress
import json
import math
import random
import struct
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import polars as pl
import pytest

from flowsieve.flows import ColumnSelection
from flowsieve.flows.expressions import Number, TimeKind, opcodes, translate_sql
from flowsieve.flows.mapping import Projection, load_formats
from flowsieve.flows.parsers import JsonLinesParser
from flowsieve.flows.parsers.scan import is_utf8
from flowsieve.flows.sources import MessageReader

SAMPLE_COUNT = 5000
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def evaluate_expression(build_expression, records):
    """Return the value of `build_expression(mapper)` for each of `records`, with None for null."""
    (raw_batch,) = (
        JsonLinesParser(load_formats(None)).parse_messages("\n".join(map(json.dumps, records)).encode()).raw_batches
    )
    projection = Projection(lambda mapper: {"result": build_expression(mapper)}, lambda _: "abx")
    return projection.convert_batch(raw_batch).frame["result"].to_list()


def mutate_text(generator, text, alphabet):
    """Return `text`, usually with one character replaced, inserted or removed."""
    index = generator.randrange(len(text) + 1)
    return text[:index] + generator.choice(["", generator.choice(alphabet)]) + text[index + generator.randrange(2) :]


def generate_decimal(generator):
    digits = str(generator.randrange(10 ** generator.randint(1, 21)))
    index = generator.randrange(len(digits)) + 1
    midpoint = (2 * generator.randrange(1 << 52, 1 << 53) + 1) << generator.randrange(10)  # of two adjacent floats
    return generator.choice(["", "-"]) + generator.choice(
        [
            digits,
            f"{digits[:index]}.{digits[index:]}",
            f"0.{'0' * generator.randrange(20)}{digits}",
            f"{digits}e{generator.randint(-99, 99)}",
            repr(generator.random() * 10 ** generator.randint(-30, 30)),
            str(midpoint + generator.randint(-1, 1)),
            f"{(2 * generator.randrange(1 << 52, 1 << 53) + 1) * 5}e-1",
        ]
    )


def test_decimals_are_correctly_rounded():
    generator = random.Random(1)
    texts = [generate_decimal(generator) for _ in range(4 * SAMPLE_COUNT)]
    buffer = "\n".join(f'{{"x":"{text}"}}' for text in texts).encode()
    numbers = MessageReader(ColumnSelection({"x": "number"})).read_lines(buffer).table.numbers[0]
    assert numbers.tobytes() == struct.pack(f"{len(texts)}d", *map(float, texts))


@pytest.mark.parametrize("prefix_size", [0, 32_766, 32_767, 32_768])
def test_utf8_is_validated_across_steps(prefix_size):
    for suffix, expected in ("€".encode(), True), (b"\xe2\x82", False), (b"\xe2a\x82\xac", False):
        assert is_utf8(b"a" * prefix_size + suffix) is expected


def is_ipv4_address(text):
    try:
        return str(ipaddress.IPv4Address(text)) == text
    except ValueError:
        return False


def test_ipv4_addresses_are_those_of_python():
    generator = random.Random(2)
    octets = [0, 1, 9, 10, 99, 100, 199, 200, 249, 250, 255, 256, 260, 300]
    addresses = (".".join(map(str, generator.choices(octets, k=4))) for _ in range(SAMPLE_COUNT))
    texts = [mutate_text(generator, address, "0123456789./:a") for address in addresses]
    results = evaluate_expression(lambda mapper: mapper.read_text("x").is_ipv4_address(), [{"x": x} for x in texts])
    assert results == list(map(is_ipv4_address, texts))
    assert 0.1 < np.mean(results) < 0.9


def parse_times(texts, kind=TimeKind.ANY):
    return evaluate_expression(
        lambda mapper: mapper.read_text("x").parse_iso_time(kind, False), [{"x": text} for text in texts]
    )


def generate_time(generator):
    zone = generator.choice([None, UTC, timezone(timedelta(minutes=generator.randint(-1439, 1439)))])
    time = datetime(1700, 1, 1, tzinfo=zone) + timedelta(microseconds=generator.randrange(17 * 10**15))
    text = time.isoformat(generator.choice("T "), generator.choice(["seconds", "milliseconds", "microseconds"]))
    return text if zone is None else generator.choice([text.replace("+00:00", "Z"), text[:-3] + text[-2:]])


def get_microseconds(text):
    time = datetime.fromisoformat(text)
    return float((time.replace(tzinfo=time.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1))


def test_iso_times_are_those_of_python():
    generator = random.Random(3)
    texts = [generate_time(generator) for _ in range(SAMPLE_COUNT)]
    assert parse_times(texts) == list(map(get_microseconds, texts))
    has_offsets = [datetime.fromisoformat(text).tzinfo is not None for text in texts]
    assert [time is not None for time in parse_times(texts, TimeKind.ABSOLUTE)] == has_offsets
    assert [time is None for time in parse_times(texts, TimeKind.WALL_CLOCK)] == has_offsets

    mutated_texts = [mutate_text(generator, text, "0123456789-:.+Zx") for text in texts]
    for text, microseconds in zip(mutated_texts, parse_times(mutated_texts), strict=True):
        assert microseconds is None or microseconds == get_microseconds(text), text


@pytest.mark.parametrize(
    "formula",
    [
        "a - 14 * b + 0.1",
        "a / 1000 + 1 / b",
        "COALESCE(a / b, b, 7)",
        "NULLIF(a, 0)",
        "GREATEST(a / b, 0, b) - LEAST(a, b, 1.5)",
        "CASE WHEN a / b > 1 THEN 1 WHEN a <= b THEN a WHEN a / b = b / a THEN 3 END",
        "CASE WHEN a >= 0 THEN SIGN(b) WHEN a < b THEN CEIL(-a) ELSE FLOOR(ABS(b)) END",
        "CASE WHEN a > 0 AND b IS NOT NULL THEN 1 WHEN a IS NULL THEN 2 END",
        "a > 1 AND b > 0",
        "7",
        "a % 2",
        "a % 2 + POWER(b, 2)",
        "CASE WHEN a IS NULL OR b > 0 THEN 7 / 2 END",
    ],
)
def test_formulas_equal_polars(formula):
    values = [None, 0.0, 1.0, -2.5, 3.0, 1e300]
    records = [{"a": a, "b": b} for a in values for b in values]
    sql = pl.sql_expr(formula)
    expected = pl.DataFrame(records).with_columns(result=sql.cast(pl.Float64))["result"].to_list()
    results = evaluate_expression(
        lambda mapper: translate_sql(sql, {name: mapper.read_numbers(name, False) for name in "ab"}, "test"), records
    )
    assert results == [value if value is not None and math.isfinite(value) else None for value in expected]


def test_builtin_formulas_need_no_polars():
    for flow_format in load_formats(None):
        for formulas in (*flow_format.field_formulas.values(), *flow_format.column_formulas.values()):
            for names, sql in (formula for formula in formulas if formula.sql is not None):
                (result,) = translate_sql(sql, dict.fromkeys(names, Number.create_null()), "test").operands
                assert result.opcode != opcodes.CALL, sql
