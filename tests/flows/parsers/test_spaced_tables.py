"""Space-delimited text is a table only if its header or its values are those of flows."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.common import InputError
from flowsieve.flows import ColumnSelection, ReadOptions
from flowsieve.flows.mapping import load_formats
from flowsieve.flows.parsers import Fingerprints, TextParser
from tests.flows.samples import read_flows, write_file

MAPPING = """
recognise = [["client", "server", "log_state"]]
headerless = ["client", "server", "transport", "up", "log-state"]
skip = { log_state = "IDLE" }
unset = ["-"]
fields = { src_ip = "client", dst_ip = "server", proto = "transport", src_packets = "up" }
"""
HEADER = "client server transport up log-state\n"
ROWS = "192.0.2.1 198.51.100.2 6 8 OK\n2001:db8::1 2001:db8::2 17 3 OK\n"
IDLE_ROW = "- - - 0 IDLE\n"
SELECTION = ColumnSelection({"up": "number"})


@pytest.fixture
def options(tmp_path):
    return ReadOptions(mapping=write_file(tmp_path, MAPPING, "spaced.toml"))


@pytest.mark.parametrize(
    "content",
    [
        HEADER + ROWS,
        ROWS,
        IDLE_ROW * 400 + ROWS,
        HEADER + IDLE_ROW + ROWS,
        "Exported on Monday, by the SOC\n\n" + HEADER + ROWS,
        HEADER + ROWS.replace("OK\n", "OK\n" + HEADER, 1),
        (HEADER + ROWS).replace(" ", "    ").replace("\n", " \r\n  "),
        HEADER + ROWS.replace("OK", '"all OK"'),
    ],
    ids=["header", "headerless", "idle headerless", "idle", "title", "repeated header", "aligned", "quoted"],
)
def test_spaced_table_is_read(tmp_path, options, content):
    frame, rejections = read_flows(write_file(tmp_path, content), SELECTION, options)
    assert frame.select("@src_ip", "@proto", "up").rows() == [("192.0.2.1", "tcp", 8), ("2001:db8::1", "udp", 3)]
    assert rejections == []


def test_conventional_column_names_need_no_mapping(tmp_path):
    frame, _ = read_flows(write_file(tmp_path, "src_ip dst_ip proto up log\n" + ROWS), SELECTION)
    assert frame["up"].to_list() == [8, 3]


def test_short_row_is_rejected(tmp_path, options):
    path = write_file(tmp_path, HEADER + ROWS + "192.0.2.1 198.51.100.2  8 OK\n")
    _, [rejection] = read_flows(path, SELECTION, options)
    assert (rejection.line, rejection.detail) == (4, "4 fields, not 5")


@pytest.mark.parametrize(
    "content",
    [
        "the time and the protocol\nare words in this text\n",
        "Jan 5 10:00:00 sshd[7]: accepted\nJan 5 10:00:01 sshd[8]: refused\n",
        "192.0.2.1 - GET 200 512\n192.0.2.2 - GET 404 0\n",
        "1 2 3 4 5\n6 7 8 9 10\n",
        "name size user group mode\nfile 12 root root 644\n",
    ],
    ids=["prose", "syslog", "access log", "numbers", "other table"],
)
def test_other_text_with_equal_word_counts_is_not_a_table(tmp_path, options, content):
    with pytest.raises(InputError, match=r"not a table|neither JSON nor a row"):
        read_flows(write_file(tmp_path, content), SELECTION, options)


def test_truncated_log_keeps_its_spaced_header():
    parser = TextParser(load_formats(None), Fingerprints(), previous_header=b"src_ip dst_ip proto up log")
    [chunk] = parser.parse_bytes(ROWS.splitlines(keepends=True)[0].encode())
    assert chunk.raw_batches[0].read_columns(SELECTION.required)["up"].to_list() == [8]


@given(st.lists(st.lists(st.integers(0, 10**9), min_size=3, max_size=3), min_size=1), st.integers(1, 9))
def test_any_run_of_spaces_is_one_delimiter(rows, space_count):
    lines = [["sport", "dport", "up"], *rows]
    text = "".join((" " * space_count).join(map(str, line)) + "\n" for line in lines)
    [chunk] = TextParser(load_formats(None), Fingerprints()).parse_bytes(text.encode(), has_more=False)
    assert chunk.raw_batches[0].read_columns(SELECTION.required)["up"].to_list() == [row[2] for row in rows]
