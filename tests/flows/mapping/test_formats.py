"""The contract that the reader of every built-in format must satisfy."""

import bz2
import gzip
import io
import json
import lzma
import re
import zipfile

import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from flowsieve.common import InputError
from flowsieve.demo import simulate_flows
from flowsieve.features import select_columns
from flowsieve.flows import ATTACK, JSON, LABEL, RECORD, SHARED_ID, ColumnSelection
from flowsieve.flows.dataset import read_dataset, summarize_files
from flowsieve.flows.sources import MessageReader, Source, read_batches, read_frame, read_messages
from tests.flows.samples import (
    CLIENT_IP,
    EVE_ALERT,
    EVE_FLOW,
    EXPECTED_FLOW,
    PORTABLE_SELECTION,
    SOURCE_SAMPLES,
    START_TIME,
    ZEEK_RECORD,
    concatenate_batches,
    make_goflow_record,
    make_zeek_log,
    read_flows,
    to_json_lines,
    write_file,
)
from tests.flows.source_samples import MORE_EXPECTED_LABELS, MORE_SOURCE_SAMPLES

ALL_SAMPLES = SOURCE_SAMPLES | MORE_SOURCE_SAMPLES
EXPECTED_LABELS = MORE_EXPECTED_LABELS | {
    "zeek/labelled": "C&C",
    "argus/binetflow": "Botnet",
    "netflow-nf/v3": "Exploits",
    "cicflowmeter/2017": "BENIGN",
    "cicflowmeter/iotid20": "Mirai",
    "unsw-nb15/raw": "Normal",
    "ton-iot/csv": "xss",
}


@pytest.mark.parametrize("source", ALL_SAMPLES)
def test_read_flows_gives_same_flow_from_every_format(tmp_path, source):
    path = write_file(tmp_path, ALL_SAMPLES[source])
    frame, rejections = read_flows(path)
    assert (frame.select(*EXPECTED_FLOW).to_dicts(), rejections) == ([EXPECTED_FLOW], [])
    assert frame.row(0, named=True).get(LABEL) == EXPECTED_LABELS.get(source)
    assert summarize_files([path])["format"] == source.split("/")[0]


@pytest.mark.parametrize("source", ALL_SAMPLES)
def test_messages_read_the_same_as_their_file(tmp_path, source):
    path = write_file(tmp_path, ALL_SAMPLES[source])
    selection = select_columns({**PORTABLE_SELECTION.required, **summarize_files([path])["features"]})
    messages, _ = concatenate_batches(read_messages([path]))
    batch = MessageReader(selection).read_lines("\n".join(messages[JSON]).encode())
    expected, _ = read_flows(path, selection)
    assert_frame_equal(
        batch.frame.drop(RECORD, SHARED_ID, strict=False), expected.drop(RECORD, LABEL, ATTACK, strict=False)
    )
    assert not re.search('label|attack|cat"|xss', json.dumps(json.loads(messages[JSON][0])), re.IGNORECASE)


def compress_zip(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("conn.log", data)
    return buffer.getvalue()


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, compress_zip])
def test_compression_is_detected_by_content(tmp_path, compress):
    frame, _ = read_flows(write_file(tmp_path, compress(SOURCE_SAMPLES["zeek/tsv"].encode())))
    assert frame.select(*EXPECTED_FLOW).to_dicts() == [EXPECTED_FLOW]


def test_truncated_archive_yields_flows_then_raises(tmp_path):
    compressed_data = gzip.compress(simulate_flows(3000).write_csv().encode())
    batches = read_batches([write_file(tmp_path, compressed_data[: len(compressed_data) // 2])], PORTABLE_SELECTION)
    assert next(batches).frame.height > 1000
    with pytest.raises(InputError, match="cannot be read"):
        list(batches)


@pytest.mark.parametrize("container", ["csv", "ndjson", "json", "parquet"])
def test_flows_are_independent_of_container_and_block_size(tmp_path, container):
    table = simulate_flows(300)
    table.write_csv(tmp_path / "reference")
    selection = select_columns({**PORTABLE_SELECTION.required, **read_dataset([tmp_path / "reference"]).features})
    expected, _ = read_flows(tmp_path / "reference", selection)
    getattr(table, f"write_{container}")(tmp_path / "flows")
    actual, _ = read_flows(Source(tmp_path / "flows", block_bytes=4099), selection)
    assert_frame_equal(actual, expected, check_exact=True)
    messages, _ = concatenate_batches(read_messages([Source(tmp_path / "flows", block_bytes=4099)]))
    message_flows = MessageReader(selection).read_lines("\n".join(messages[JSON]).encode()).frame
    assert_frame_equal(message_flows.hstack(messages.select(LABEL, ATTACK)), expected, check_exact=True)


def test_frames_read_the_same_as_their_file(tmp_path):
    table = simulate_flows(200).with_columns(pl.when(pl.col("id") > 3).then(pl.col("service", "dur")).name.keep())
    table.write_csv(tmp_path / "flows.csv")
    dataset = read_dataset([tmp_path / "flows.csv"])
    pandas_frame = pd.read_csv(tmp_path / "flows.csv")
    for frame in (
        table,
        table.lazy(),
        pandas_frame,
        pandas_frame.convert_dtypes(),
        pandas_frame.astype(object).rename(columns=str.upper),
    ):
        assert_frame_equal(read_frame(frame, ColumnSelection(dataset.features)).frame.drop(RECORD), dataset.frame)
    assert_frame_equal(read_dataset(pandas_frame).frame, dataset.frame)
    with pytest.raises(InputError, match="lack sttl"):
        read_frame(table.drop("sttl"), ColumnSelection(dataset.features))


def test_concatenated_zeek_logs_keep_their_column_order(tmp_path):
    scan = dict(reversed((ZEEK_RECORD | {"duration": "-", "service": "-", "conn_state": "S0", "resp_pkts": 0}).items()))
    selection = select_columns({**PORTABLE_SELECTION.required, "service": "category"})
    path = write_file(tmp_path, make_zeek_log(ZEEK_RECORD) + "#close\tx\n" + make_zeek_log(scan))
    frame, _ = read_flows(path, selection)
    assert frame.select(RECORD, "flow.duration", "flow.state", "service").rows() == [
        (0, 1.5, "closed", "http"),
        (1, 0, "unanswered", None),
    ]


def test_suricata_ids_are_exact_and_ipv6_is_compressed(tmp_path):
    record = EVE_FLOW | {"src_ip": "2001:0db8:0000:0000:0000:0000:0000:0001"}
    frame, _ = read_flows(write_file(tmp_path, to_json_lines(record)))
    assert frame.select("@flow_id", "@src_ip").row(0) == ("9007199254740993", "2001:db8::1")


def test_ethernet_padding_is_removed_from_refused_probe(tmp_path):
    counters = {"pkts_toserver": 1, "pkts_toclient": 1, "bytes_toserver": 60, "bytes_toclient": 60}
    probe = EVE_FLOW | {"flow": EVE_FLOW["flow"] | counters, "tcp": {"tcp_flags_ts": "02", "tcp_flags_tc": "14"}}
    frame, _ = read_flows(write_file(tmp_path, to_json_lines(probe)))
    assert frame.select("flow.src_bytes", "flow.dst_bytes", "flow.state").row(0) == (44, 40, "reset")


def test_invalid_end_time_rejects_record_without_duration(tmp_path):
    invalid_record = EVE_FLOW | {"flow": EVE_FLOW["flow"] | {"end": "later"}}
    _, rejections = read_flows(write_file(tmp_path, to_json_lines(EVE_FLOW, invalid_record)))
    assert [rejection.detail for rejection in rejections] == ["flow_end is not a time: 'later'"]


def test_log_without_flow_events_is_an_error(tmp_path):
    with pytest.raises(InputError, match="no flows, only 2 other events"):
        read_flows(write_file(tmp_path, to_json_lines(EVE_ALERT, EVE_ALERT)))


@pytest.mark.parametrize("source", ["zeek/tsv", "zeek/json", "suricata/eve"])
def test_missing_columns_error_gives_remedy(tmp_path, source):
    with pytest.raises(InputError, match=r"lack sttl, dttl\..*flowsieve train DATA --features flow"):
        read_flows(
            write_file(tmp_path, SOURCE_SAMPLES[source]),
            ColumnSelection({"proto": "category", "sttl": "number", "dttl": "number"}),
        )


def test_directory_yields_flow_logs_in_order_and_logs_others(tmp_path, caplog):
    write_file(tmp_path, make_zeek_log(ZEEK_RECORD | {"uid": "second"}), "conn.2.log")
    write_file(tmp_path, gzip.compress(make_zeek_log(ZEEK_RECORD | {"uid": "first"}).encode()), "conn.1.log.gz")
    write_file(tmp_path, make_zeek_log({"ts": START_TIME, "id.orig_h": CLIENT_IP, "query": "example.org"}), "dns.log")
    assert read_flows(tmp_path)[0]["@flow_id"].to_list() == ["first", "second"]
    assert "dns.log" in caplog.text
    assert read_flows(tmp_path / "conn.*")[0]["@flow_id"].to_list() == ["first", "second"]


@pytest.mark.parametrize("seconds", [0, 15.5, 46_053.5, 86_400])
def test_sensor_clock_may_start_at_1970(tmp_path, seconds):
    texts = [
        make_zeek_log(ZEEK_RECORD | {"ts": seconds}),
        SOURCE_SAMPLES["argus/csv"].replace(str(START_TIME), str(seconds)),
        SOURCE_SAMPLES["netflow-nf/v3"].replace(str(int(START_TIME * 1000)), str(int(seconds * 1000))),
        to_json_lines(make_goflow_record(CLIENT_IP, 1, CLIENT_IP, 2, seconds - START_TIME, seconds - START_TIME)),
    ]
    for text in texts:
        frame, _ = read_flows(write_file(tmp_path, text))
        assert frame["@time"].dt.epoch("us").to_list() == [seconds * 1e6]


@pytest.mark.parametrize("text", ["-", "-1", "nan"])
def test_unset_time_is_null(tmp_path, text):
    frame, _ = read_flows(write_file(tmp_path, make_zeek_log(ZEEK_RECORD | {"ts": text})))
    assert frame["@time"].to_list() == [None]
