"""Batches and memory stay bounded, however far the input expands."""

import bz2
import gc
import gzip
import io
import json
import lzma
import subprocess
import sys
import tracemalloc
import weakref
import zipfile

import polars as pl
import pytest
import zstandard

from flowsieve.common import InputError
from flowsieve.flows import JSON, ColumnSelection
from flowsieve.flows.bounded_pairing import BoundedFlowPairer
from flowsieve.flows.mapping import load_formats
from flowsieve.flows.parsers import Fingerprints, TextParser, parse_frame_chunk
from flowsieve.flows.schema import MAX_BATCH_BYTES, MAX_BATCH_RECORDS
from flowsieve.flows.sources import read_batches, read_messages
from flowsieve.flows.sources.follow import FollowTarget, LogFollower, create_position
from tests.flows.samples import (
    CLIENT_IP,
    SERVER_IP,
    ZEEK_RECORD,
    make_goflow_record,
    make_zeek_log,
    read_flows,
    to_json_lines,
    write_file,
)

INVALID_LINE_COUNT = 2 * MAX_BATCH_RECORDS + 7
VALID_CSV = "n,m\n" + "1,2\n" * 400
INVALID_FILES = {
    "json": to_json_lines(ZEEK_RECORD) + "x\n" * INVALID_LINE_COUNT,
    "json with carriage returns": to_json_lines(ZEEK_RECORD) + "x\r" * INVALID_LINE_COUNT,
    "json array": f"[{json.dumps(ZEEK_RECORD)}" + ",x" * INVALID_LINE_COUNT + "]",
    "zeek": make_zeek_log(ZEEK_RECORD) + "x\n" * INVALID_LINE_COUNT,
    "csv": VALID_CSV + "x\n" * INVALID_LINE_COUNT,
    "csv after an open quote": VALID_CSV + '"' + "x\n" * INVALID_LINE_COUNT,
}


def compress_zip_bzip2(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_BZIP2, compresslevel=1) as archive:
        archive.writestr("conn.log", data)
    return buffer.getvalue()


def compress_xz(data):
    return lzma.compress(data, preset=0)


@pytest.mark.parametrize("file_type", INVALID_FILES)
def test_invalid_lines_are_rejected_in_bounded_batches(tmp_path, file_type):
    path = write_file(tmp_path, gzip.compress(INVALID_FILES[file_type].encode()))
    rejection_counts = [len(batch.rejections) for batch in read_batches([path], ColumnSelection({}))]
    assert sum(rejection_counts) == INVALID_LINE_COUNT and max(rejection_counts) <= MAX_BATCH_RECORDS


def test_follower_yields_bounded_batches(tmp_path):
    batches = LogFollower([FollowTarget(write_file(tmp_path, INVALID_FILES["json"]), create_position())]).read_batches()
    rejection_counts = [len(batch.rejections) for batch in iter(batches.__next__, None)]
    assert sum(rejection_counts) == INVALID_LINE_COUNT and max(rejection_counts) <= MAX_BATCH_RECORDS


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, compress_xz, zstandard.compress, compress_zip_bzip2])
def test_overlong_line_is_rejected_without_being_buffered(tmp_path, compress):
    line_bytes = 100 << 20
    record = to_json_lines(ZEEK_RECORD).encode()
    if compress in (zstandard.compress, compress_zip_bzip2):
        content = compress(record * 2 + b"x" * line_bytes + b"\n" + record)
    else:  # concatenated streams are faster to create
        content = compress(record * 2) + compress(b"x" * (line_bytes // 10)) * 10 + compress(b"\n" + record)
    read_flows(write_file(tmp_path, record * 2 + b"x\n"))  # loads the compiled code
    tracemalloc.start()
    try:
        frame, rejections = read_flows(write_file(tmp_path, content))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (frame.height, [rejection.cause for rejection in rejections]) == (3, ["too_large"])
    assert peak_bytes < 0.8 * line_bytes


@pytest.mark.parametrize("compress", [compress_xz, zstandard.compress])
def test_truncated_compressed_frame_raises(tmp_path, compress):
    with pytest.raises(InputError, match="truncated"):
        read_flows(
            write_file(
                tmp_path,
                compress(to_json_lines(ZEEK_RECORD).encode()) + compress(to_json_lines(ZEEK_RECORD).encode())[:-5],
            )
        )


def test_xz_dictionary_above_limit_is_rejected(tmp_path):
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 0, "dict_size": 192 << 20}]
    with pytest.raises(InputError, match="Memory usage limit"):
        read_flows(write_file(tmp_path, lzma.compress(to_json_lines(ZEEK_RECORD).encode(), filters=filters)))


def test_wide_records_give_smaller_batches(tmp_path):
    pl.DataFrame({"n": range(800), "text": "x" * 100_000}).write_parquet(tmp_path / "flows.parquet")
    for path in (tmp_path / "flows.parquet", write_file(tmp_path, "a" * 100_000 + ",b\n" + "1,2\n" * 800)):
        sizes = [batch.frame[JSON].str.len_bytes() for batch in read_messages([path])]
        assert sum(map(len, sizes)) == 800 and max(size.sum() for size in sizes) < 1.1 * MAX_BATCH_BYTES


def test_large_parquet_row_group_is_decoded_in_slices(tmp_path):
    row_count = 8_000_000
    path = tmp_path / "flows.parquet"
    pl.select(pl.repeat(0.5, row_count).alias(name) for name in "abcdef").write_parquet(path, row_group_size=row_count)
    program = (
        "import sys, psutil, pathlib\n"
        "from flowsieve.flows.sources.parquet import read_parquet_frames\n"
        "get_rss = lambda: psutil.Process().memory_info().rss\n"
        "start = get_rss()\n"
        "print(max(get_rss() for _ in read_parquet_frames(pathlib.Path(sys.argv[1]))) - start)"
    )
    assert int(subprocess.check_output([sys.executable, "-c", program, path])) < row_count * 6 * 8 / 3


def test_parsed_frame_is_freed_without_garbage_collection(monkeypatch):
    frame = pl.DataFrame([ZEEK_RECORD])
    columns = frame.get_columns()
    reference = weakref.ref(columns[0])
    monkeypatch.setattr(pl.DataFrame, "__iter__", lambda _: iter(columns))
    gc.disable()
    try:
        parse_frame_chunk(frame, load_formats(None))
        columns.clear()
        assert reference() is None
    finally:
        gc.enable()


def test_pairer_releases_records_above_retained_bytes_limit():
    parser = TextParser(load_formats(None), Fingerprints())
    pairer = BoundedFlowPairer(max_retained_bytes=35_000)
    released_records = []
    for port in range(10):
        (chunk,) = parser.parse_bytes(
            to_json_lines(make_goflow_record(CLIENT_IP, port, SERVER_IP, 80, pad="x" * 10_000)).encode()
        )
        released_records += [
            int(record) for raw_batch in pairer.pair_chunk(chunk).raw_batches for record in raw_batch.record_indices
        ]
    assert released_records == list(range(6))
