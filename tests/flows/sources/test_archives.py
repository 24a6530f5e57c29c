"""Tar and zip archives give the results of their unpacked directories."""

import gzip
import io
import json
import logging
import os
import subprocess
import sys
import tarfile
import threading
import tracemalloc
from contextlib import suppress

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flowsieve
from flowsieve.common import InputError
from flowsieve.flows.dataset import summarize_files
from flowsieve.flows.sources import find_sources, read_batches
from flowsieve.flows.sources.archives import members
from flowsieve.kafka import build_id_expression
from tests.flows.name_samples import ZEEK_DNS
from tests.flows.samples import (
    EVE_FLOW,
    PORTABLE_SELECTION,
    ZEEK_RECORD,
    make_zeek_log,
    read_flows,
    to_json_lines,
    write_file,
)
from tests.flows.sources.archives import make_tar, make_zip
from tests.flows.sources.captures import make_ethernet_frames, make_pcap, make_udp_segments
from tests.flows.sources.follow.harness import COMPRESSORS, FollowHarness
from tests.support import call_cli, read_records


def make_log(*uids):
    return make_zeek_log(*(ZEEK_RECORD | {"uid": uid} for uid in uids)).encode()


def make_parquet():
    buffer = io.BytesIO()
    pl.DataFrame([ZEEK_RECORD | {"uid": "parquet"}]).write_parquet(buffer)
    return buffer.getvalue()


FILES = {
    "z/eve.json.zst": COMPRESSORS["zst"](to_json_lines(EVE_FLOW).encode()),
    "day2/conn.log.gz": gzip.compress(make_log("c")),
    "day1/conn.log": make_log("a", "b"),
    "day1/._conn.log": b"\x00\x05\x16\x07" + bytes(200),
    "day1/dns.log": make_zeek_log(ZEEK_DNS).replace("\tconn", "\tdns").encode(),
    "day1/known_hosts.log": make_zeek_log({"ts": 1, "host": "192.0.2.1"}).encode(),
    "day1/stderr.log": b"listening on eth0\n",
    "day1/empty.log": b"",
    "day1/" + "long" * 40 + ".parquet": make_parquet(),
}
ARCHIVES = {
    "tar": make_tar(FILES),
    "gnu": make_tar(FILES, tar_format=tarfile.GNU_FORMAT),
    **{suffix: compress(make_tar(FILES)) for suffix, compress in COMPRESSORS.items()},
    "concatenated": b"".join(make_tar({name: content}) for name, content in FILES.items()),
    "zip": make_zip(FILES | {"__MACOSX/day1/x": b"attributes"}),
    "tar in zip": make_zip({"logs.tar": make_tar(FILES)}),
}


def write_directory(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def read_rows(path):
    """Return the id and the uid of each flow."""
    batches = [batch for batch in read_batches([path], PORTABLE_SELECTION) if batch.frame.height]
    return [
        row for batch in batches for row in batch.frame.select(build_id_expression(batch.source), "@flow_id").rows()
    ]


def read_uids(path):
    return "".join(uid for _, uid in read_rows(path))


def connect_stdin(monkeypatch, write_content):
    """Make standard input a pipe, which a thread passes to `write_content`."""
    read_descriptor, write_descriptor = os.pipe()

    def write_pipe():
        with suppress(BrokenPipeError), os.fdopen(write_descriptor, "wb", buffering=0) as pipe:
            write_content(pipe)

    threading.Thread(target=write_pipe, daemon=True).start()
    monkeypatch.setattr(sys, "stdin", os.fdopen(read_descriptor))


@pytest.mark.parametrize("kind", ARCHIVES)
def test_archive_reads_like_directory(tmp_path, monkeypatch, caplog, kind):
    directory = write_directory(tmp_path / "logs", FILES)
    path = write_file(tmp_path, ARCHIVES[kind])
    expected_rows = read_rows(directory)
    assert len(dict(expected_rows)) == 5
    assert read_rows(path) == expected_rows
    connect_stdin(monkeypatch, lambda pipe: pipe.write(ARCHIVES[kind]))
    with sys.stdin:
        assert read_rows("-") == expected_rows
    assert caplog.messages == ["Left out 4 files with no flows: dns.log, empty.log, known_hosts.log, stderr.log"] * 3
    assert summarize_files([path]) == summarize_files([directory])


def test_live_pipe_gives_flows_before_it_ends(monkeypatch):
    has_read = threading.Event()
    lines = to_json_lines(*[ZEEK_RECORD] * 10).encode()
    connect_stdin(monkeypatch, lambda pipe: (pipe.write(lines), has_read.wait(60)))
    with sys.stdin:
        batches = read_batches(["-"], PORTABLE_SELECTION)
        assert next(batches).frame.height == 10
        has_read.set()
        assert not list(batches)


def test_analyze_and_replay_match_directory(tmp_path, broker, kafka):
    scan = [ZEEK_RECORD | {"id.resp_p": port, "conn_state": "REJ", "resp_pkts": 1} for port in range(1, 500)]
    capture = make_pcap(make_ethernet_frames(make_udp_segments(5000, 10, 20)))
    files = FILES | {"scan/conn.log": make_zeek_log(*scan).encode(), "lab.pcap.xz": COMPRESSORS["xz"](capture)}
    paths = [write_directory(tmp_path / "logs", files), write_file(tmp_path, gzip.compress(make_tar(files)))]
    incidents, archive_incidents = ([incident.summary for incident in flowsieve.analyze(path)] for path in paths)
    assert incidents and archive_incidents == incidents
    for path in paths:
        call_cli("replay", path, *kafka)
    messages = [json.dumps(record) for record in read_records(broker, "flows")]
    assert len(messages) == 2 * (5 + 1 + len(scan) + 1)
    assert {messages.count(message) for message in messages} == {2}


def test_messages_name_the_member(tmp_path, caplog):
    files = {"a/conn.log": make_log("a") + b"short\n", "b/conn.log": make_log("b"), "c\x1b[2J": b"just\nwords\n"}
    path = write_file(tmp_path, make_tar(files), "logs.tar")
    assert "line 5 of conn.log" in summarize_files([path])["notes"][0]
    assert f"Left out {path}/c\ufffd[2J: the file is not a table" in caplog.text


def test_names_and_links_never_reach_the_file_system(tmp_path, monkeypatch, caplog):
    outside_path = write_file(tmp_path, make_log("x"), "outside.log")
    links = [
        ("directory", tarfile.DIRTYPE, ""),
        ("latest.log", tarfile.SYMTYPE, "up.log"),
        ("hard.log", tarfile.LNKTYPE, "up.log"),
        ("link.log", tarfile.SYMTYPE, str(outside_path)),
        ("fifo", tarfile.FIFOTYPE, ""),
    ]
    files = [("../up.log", make_log("o")), (f"{tmp_path}/absolute.log", make_log("a")), ("./up.log", make_log("b"))]
    path = write_file(tmp_path, gzip.compress(make_tar(files, links)), "logs.tgz")
    monkeypatch.chdir(tmp_path)
    assert sorted(read_uids(path)) == ["a", "b"]
    assert sorted(tmp_path.iterdir()) == [path, outside_path]
    assert caplog.messages == [f"Left out 1 link to files outside {path}, such as link.log"]


def test_sparse_member_is_read_without_its_hole(tmp_path):
    with (tmp_path / "conn.log").open("wb") as file:
        file.seek(1 << 36)
        file.write(make_log("a"))
    subprocess.run(["tar", "--sparse", "-cf", "logs.tar", "conn.log"], cwd=tmp_path, check=True)
    (tmp_path / "conn.log").unlink()
    assert read_uids(tmp_path / "logs.tar") == "a"


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("damage", "expected_message"),
    [
        (lambda tar: tar[:1800], "logs/a.log: .*truncated"),
        (lambda tar: tar[:1024], "logs: .*truncated"),
        (lambda tar: tar[:1100], "logs: .*header before byte 1,100"),
        (lambda tar: tar[:1030] + b"x" + tar[1031:], "logs: .*header before byte 1,536"),
    ],
    ids=["in content", "between members", "in header", "checksum"],
)
def test_damaged_tar_gives_earlier_flows_and_then_fails(tmp_path, compress, damage, expected_message):
    tar = make_tar({"b.log": make_log("b"), "a.log": make_log(*"acdefg")})
    batches = read_batches([write_file(tmp_path, compress(damage(tar)), "logs")], PORTABLE_SELECTION)
    assert next(batches).frame["@flow_id"].to_list() == ["b"]
    with pytest.raises(InputError, match=expected_message):
        list(batches)


def test_wrong_gzip_checksum_is_reported(tmp_path):
    content = gzip.compress(make_tar({"conn.log": make_log("a")}))
    with pytest.raises(InputError, match="CRC"):
        read_rows(write_file(tmp_path, content[:-8] + bytes(4) + content[-4:]))


def test_nesting_is_limited(tmp_path):
    content = make_log("a")
    for make_archive in (make_tar, make_zip, make_tar):
        content = gzip.compress(make_archive({"inner": content, "conn.log": make_log("b")}))
    assert read_uids(write_file(tmp_path, content)) == "bbba"
    with pytest.raises(InputError, match="nested more than 3 deep"):
        read_rows(write_file(tmp_path, make_tar({"inner": content})))


@pytest.mark.parametrize("make_archive", [make_tar, make_zip])
def test_entry_count_is_limited(tmp_path, monkeypatch, make_archive):
    monkeypatch.setattr(members, "MAX_ENTRIES", 3)
    with pytest.raises(InputError, match="more than 3 entries"):
        read_rows(write_file(tmp_path, make_archive({name: make_log(name) for name in "abcd"})))


def test_large_header_and_member_are_not_buffered(tmp_path):
    files = {"conn.log": make_log("a"), "blank.log": b"\n" * (30 << 20), "x" * (20 << 20): b""}
    path = write_file(tmp_path, COMPRESSORS["zst"](make_tar(files)))
    tracemalloc.start()
    try:
        sources = find_sources([path])
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 45 << 20  # two steps of Zstandard
    assert "larger than 262,144 bytes" in sources[-1].member.error


def test_spreadsheet_is_refused(tmp_path):
    with pytest.raises(InputError, match="save it as CSV"):
        read_rows(write_file(tmp_path, make_zip({"[Content_Types].xml": b"", "sheet.xml": b""})))


def test_follower_refuses_archive(tmp_path, caplog):
    caplog.set_level(logging.WARNING)
    write_file(tmp_path, ARCHIVES["gz"], "logs.tar.gz")
    assert not FollowHarness(tmp_path).poll_until_idle().sent_messages
    assert "an archive, which cannot be followed" in caplog.text


@pytest.mark.parametrize(
    ("head", "expected_hint"),
    [
        ("0ca50200 00010701", "nfdump -r FILE -o json"),
        ("0ca50100 00000000", "nfdump -r FILE -o json"),
        ("83100020 00000000 e5712dcb", "ra -r FILE"),
        ("000a0040 695b8bf0 00000001 00000000 00020030", "raw IPFIX"),
        ("377abcaf 271c0004", "7z x"),
        ("52617221 1a070100", "unrar x"),
        ("04224d18 6440a700", "lz4 -dc"),
    ],
)
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_known_binary_gets_hint(tmp_path, head, expected_hint, compress):
    with pytest.raises(InputError, match=expected_hint):
        read_flows(write_file(tmp_path, compress(bytes.fromhex(head) + b"payload")))


@given(kind=st.sampled_from(["tar", "zip"]), offset=st.integers(0, 3000), data=st.binary(min_size=1, max_size=4))
def test_corruption_raises_only_input_errors(tmp_path_factory, kind, offset, data):
    content = {"tar": make_tar, "zip": make_zip}[kind]({"a" * 120: make_log("a"), "b": make_log("b")})
    offset %= len(content)
    path = write_file(
        tmp_path_factory.getbasetemp(), content[:offset] + data + content[offset + len(data) :], "corrupt"
    )
    with suppress(InputError):
        assert len(read_rows(path)) <= 3
