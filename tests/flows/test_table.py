"""The conversions and operations of FlowTable."""

from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from flowsieve.flows import CONTEXT_COLUMNS, NULL_INTEGER, ONE_WAY, RECORD, FlowBatch, FlowTable

FRAME = pl.DataFrame(
    {
        RECORD: [0, 2, 5],
        "bytes": [1.5, None, -3.0],
        "service": ["dns", None, "hé"],
        "@time": [datetime(2026, 1, 1, tzinfo=UTC), None, datetime(9999, 1, 1, 0, 0, 0, 1, tzinfo=UTC)],
        "@src_ip": [None, "10.0.0.1", "::1"],
        "@flow_id": ['a"\n', "é", None],
        "@dst_port": [None, 0, 65535],
        "@proto": ["tcp", "dns", None],
        ONE_WAY: [True, None, False],
    },
    schema_overrides={name: CONTEXT_COLUMNS[name] for name in ("@time", "@dst_port")},
)


@pytest.mark.parametrize("repeat_count", [0, 1, 400])
def test_frame_round_trip(repeat_count):
    frame = FRAME[np.tile(np.arange(3), repeat_count)]
    assert_frame_equal(FlowTable.from_frame(frame).to_frame(), frame)


def test_context_columns_have_fixed_indices():
    table = FlowTable.from_frame(FRAME)
    assert table.records.tolist() == [0, 2, 5]
    assert table.integers[2:4].tolist() == [[NULL_INTEGER] * 3, [NULL_INTEGER, 0, 65535]]
    assert [table.categories[code] for code in table.codes[0]] == ["tcp", "dns", None]
    assert table.text[slice(*table.spans[0, 1])].tobytes() == b"10.0.0.1"


def test_concatenation_merges_columns_and_categories():
    other_frame = pl.DataFrame({RECORD: [1], "state": ["open"], "@proto": ["udp"], "@dst_ip": ["10.0.0.2"]})
    frames = [FRAME, other_frame, FRAME.clear(), FRAME]
    table = FlowTable.concatenate([FlowTable.from_frame(frame) for frame in frames])
    rows = np.array([6, 3, 0, 5])
    assert_frame_equal(table.take_rows(rows).to_frame(), pl.concat(frames, how="diagonal")[rows])


def test_batch_converts_between_frame_and_table():
    assert_frame_equal(FlowBatch(FlowBatch(FRAME, []).table, []).frame, FRAME)
