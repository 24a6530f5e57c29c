import json
import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.common import ByteStrings, hash_spans, join_lines

STRINGS = st.binary(max_size=80).map(lambda string: string.replace(b"\n", b" "))


@given(st.lists(st.tuples(STRINGS, STRINGS)), STRINGS)
def test_join_lines_concatenates_each_row(rows, separator):
    left, right = (ByteStrings.from_list([row[index] for row in rows]) for index in range(2))
    assert join_lines([left, separator, right]) == b"".join(separator.join(row) + b"\n" for row in rows)


@given(st.lists(st.lists(STRINGS, max_size=5), max_size=4), st.randoms(use_true_random=False))
def test_concatenated_strings_can_be_taken_in_any_order(lists, rng):
    expected = [string for strings in lists for string in strings]
    rows = rng.choices(range(len(expected)), k=len(expected))
    strings = ByteStrings.concatenate(list(map(ByteStrings.from_list, lists))).take_rows(np.array(rows, np.int64))
    assert strings.to_list() == list(map(strings.get_string, range(len(rows)))) == [expected[row] for row in rows]


@given(st.lists(st.floats()))
def test_numbers_are_json(numbers):
    strings = ByteStrings.from_numbers(np.array(numbers)).to_list()
    assert list(map(json.loads, strings)) == [number if math.isfinite(number) else None for number in numbers]


def test_hash_depends_on_every_byte_and_on_the_seed_but_not_on_the_offset():
    strings = ByteStrings.from_list([b"", b"a" * 20, *(b"a" * size + b"b" + b"a" * (19 - size) for size in range(20))])
    strings = ByteStrings.concatenate([strings, strings])
    hashes = np.array([hash_spans(np.frombuffer(strings.text, np.uint8), strings.spans, seed) for seed in (0, 1)])
    first_hashes, repeated_hashes = np.split(hashes, 2, axis=1)
    assert first_hashes.tolist() == repeated_hashes.tolist()
    assert not first_hashes[:, 0].any()
    assert len(np.unique(first_hashes[:, 1:])) == first_hashes[:, 1:].size
