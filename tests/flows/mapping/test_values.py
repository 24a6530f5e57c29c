"""Values as nfdump abbreviates and pads them."""

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.flows import JSON, ColumnSelection
from flowsieve.flows.dataset import read_dataset
from flowsieve.flows.mapping import normalize_protocol, parse_numbers
from flowsieve.flows.sources import MessageReader, Source, read_frame, read_messages
from tests.flows.samples import read_flows, write_file

SELECTION = ColumnSelection({"bytes": "number"})


@given(st.integers(0, 9999), st.sampled_from([("K", 3), ("M", 6), ("G", 9), ("T", 12)]))
def test_scaled_number_is_exact(tenths, scale):
    prefix, exponent = scale
    numbers, is_invalid = parse_numbers(pl.Series([f"{tenths / 10:7.1f} {prefix}"]))
    assert (numbers.item(), is_invalid) == (tenths * 10 ** (exponent - 1), None)


@pytest.mark.parametrize("text", ["5G", "1.2 m", "1.2 MB", "M", "1.2 X", "1 2 M"])
def test_similar_text_is_not_a_number(text):
    assert parse_numbers(pl.Series([text]))[1].tolist() == [True]


def test_protocol_can_be_padded_with_no_break_spaces():
    assert normalize_protocol("UDP\u00a0\u00a0") == "udp"


@pytest.mark.parametrize("first_cell", ["4215", "", "  2.5 G"])
def test_scaled_numbers_are_read_on_every_path(tmp_path, first_cell):
    cells = [first_cell] * 400 + ["   1.2 M", "35 M"]
    path = write_file(tmp_path, "proto,bytes\n" + "".join(f"6,{cell}\n" for cell in cells))
    messages = "\n".join(line for batch in read_messages([path]) for line in batch.frame[JSON])
    frames = [
        read_dataset([Source(path, block_bytes=200)], labelled=False).frame,
        read_flows(path, SELECTION)[0],
        read_frame(pl.DataFrame({"bytes": cells}), SELECTION).frame,
        MessageReader(SELECTION).read_lines(messages.encode()).frame,
    ]
    assert [frame["bytes"][400:].to_list() for frame in frames] == [[1_200_000, 35_000_000]] * len(frames)
