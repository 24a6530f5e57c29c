"""Flow ids, and the fingerprints that they contain."""

import gzip
import os
import re
import sys

import numpy as np
import polars as pl
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.flows import FINGERPRINT, RECORD, ColumnSelection, FlowBatch
from flowsieve.flows.mapping import load_formats
from flowsieve.flows.parsers import Fingerprints, TextParser
from flowsieve.flows.sources import Source, read_batches
from flowsieve.kafka import build_file_ids, build_id_expression
from tests.flows.samples import (
    CLIENT_IP,
    SERVER_IP,
    ZEEK_RECORD,
    make_goflow_record,
    make_zeek_log,
    to_json_lines,
    write_file,
)


def read_ids(path, sensor=None):
    """Return the ids that `replay` gives the flows in `path`, which must equal those of `score`."""
    batches = [batch for batch in read_batches([path], ColumnSelection({})) if batch.frame.height]
    ids = []
    for batch in batches:
        batch_ids = batch.frame.select(build_id_expression(batch.source, sensor=sensor))["id"].to_list()
        assert build_file_ids(batch.table, np.arange(batch.flow_count), batch.source, sensor) == batch_ids
        ids += batch_ids
    return ids


def format_csv(*records):
    return pl.DataFrame(records).write_csv()


def make_records(uids):
    return [ZEEK_RECORD | {"uid": uid} for uid in uids]


@pytest.mark.parametrize("format_log", [to_json_lines, make_zeek_log, format_csv])
def test_id_is_stable_across_growth_rotation_and_compression(tmp_path, format_log):
    ids = read_ids(write_file(tmp_path, format_log(*make_records("ab")), "conn.log"))
    assert all(re.fullmatch(rf"conn\.log-[0-9a-f]{{12}}:0:{index}", ids[index]) for index in range(2))
    grown_content = format_log(*make_records("abc")).encode()
    copies = {
        "conn.log": grown_content,
        "conn.log.1": bytes(10_000) + grown_content,
        "conn.log-20260101.zst": zstandard.compress(grown_content),
        "conn.10:00:00-11:00:00.log.gz": gzip.compress(grown_content),
    }
    for name, content in copies.items():
        assert read_ids(write_file(tmp_path, content, name))[:2] == ids


@pytest.mark.parametrize("format_log", [to_json_lines, make_zeek_log, format_csv])
def test_files_share_ids_only_up_to_first_difference(tmp_path, format_log):
    first_ids, second_ids = (
        read_ids(write_file(tmp_path, format_log(*make_records("a" * 1000 + uid + "a" * 1000)))) for uid in "xy"
    )
    assert first_ids[:1000] == second_ids[:1000]
    assert len({*first_ids, *second_ids}) == 1000 + 2 * 1001


def test_named_sensors_share_no_id(tmp_path):
    path = write_file(tmp_path, to_json_lines(ZEEK_RECORD), "my log:1")
    ids = [read_ids(path, sensor)[0] for sensor in (None, "default", "east", "west")]
    assert ids[0] == ids[1] and len(set(ids)) == 3 and ids[2].startswith("east.my_log_1-")


def test_parquet_files_differing_in_one_cell_share_no_id(tmp_path):
    ids = []
    for value in (1, 2):
        pl.DataFrame({"n": [0, value, 3], "m": 0}).write_parquet(tmp_path / "flows.parquet")
        ids += read_ids(tmp_path / "flows.parquet")
    assert len(set(ids)) == 6


def test_pair_has_id_of_its_first_record(tmp_path):
    request = make_goflow_record(CLIENT_IP, 1, SERVER_IP, 80)
    reply = make_goflow_record(SERVER_IP, 80, CLIENT_IP, 1, flags=18)
    expected = read_ids(write_file(tmp_path, to_json_lines(request)))
    assert read_ids(write_file(tmp_path, to_json_lines(request, reply))) == expected


def test_fingerprint_hash_is_frozen(tmp_path):
    assert read_ids(write_file(tmp_path, "n,m\n1,2\n30000000000000000000,40000000000000000000\n", "a.csv")) == [
        "a.csv-029c4b3bdd97:0:0",
        "a.csv-e81fb061b83a:0:1",
    ]


def test_pipes_with_same_header_give_different_ids(monkeypatch):
    header = b"n,m\n"
    ids = []
    for row in (b"1,2\n", b"3,4\n"):
        read_descriptor, write_descriptor = os.pipe()
        with os.fdopen(write_descriptor, "wb") as writer:
            writer.write(header + row)
        with os.fdopen(read_descriptor) as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            ids += read_ids(Source(path=None, block_bytes=len(header)))  # the header arrives in a block of its own
    assert len(ids) == len(set(ids)) == 2


@given(st.sampled_from([to_json_lines, make_zeek_log, format_csv]), st.lists(st.integers(4, 2000), max_size=8))
def test_fingerprints_do_not_depend_on_block_boundaries(format_log, offsets):
    text = (format_log(*make_records("abcdef")) + "broken\n\n" + format_log(*make_records("gh"))).encode()

    def compute_fingerprints(offsets):
        parser = TextParser(load_formats(None), fingerprints := Fingerprints())
        for start, end in zip([0, *offsets], [*offsets, None], strict=True):
            list(parser.parse_bytes(text[start:end]))
        return fingerprints.attach_column(FlowBatch(pl.DataFrame({RECORD: range(9)}), [])).frame[FINGERPRINT].to_list()

    assert compute_fingerprints(sorted(offsets)) == compute_fingerprints([])
