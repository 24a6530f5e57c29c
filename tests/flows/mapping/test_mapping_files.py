"""Formats that a user describes with `--mapping`."""

import re

import pytest
from polars.testing import assert_frame_equal

from flowsieve.common import InputError
from flowsieve.flows import JSON, ColumnSelection, ReadOptions
from flowsieve.flows.sources import MessageReader, read_messages
from tests.flows.samples import (
    CLIENT_IP,
    EXPECTED_FLOW,
    PORTABLE_SELECTION,
    SOURCE_SAMPLES,
    START_TIME,
    read_flows,
    write_file,
)

FIREWALL_MAPPING = """
[fields]
time = "opened"
src_ip = "client"
proto = "transport"
duration = "millis / 1000"
src_packets = "up"
dst_packets = "total - up"
src_bytes = "sent"
dst_bytes = "received"
state = "result"
[states]
closed = "done"
"""


def write_mapping(directory, text):
    """Write a mapping file, and return the options that select it."""
    return ReadOptions(mapping=write_file(directory, text, "custom.toml"))


def test_mapping_reads_new_format_in_files_and_messages(tmp_path):
    options = write_mapping(tmp_path, FIREWALL_MAPPING)
    header = "Opened;Client;Transport;Millis;Up;Total;Sent;Received;Result;Dst Port\n"
    path = write_file(tmp_path, header + f"{START_TIME};{CLIENT_IP};TCP;1500;6;10;500;2000;Done;80\n")
    frame, _ = read_flows(path, options=options)
    expected = {name: value for name, value in EXPECTED_FLOW.items() if name not in ("@src_port", "@dst_ip")}
    assert frame.select(*expected).to_dicts() == [expected]
    message = next(read_messages([path], options)).frame[JSON][0]
    assert_frame_equal(MessageReader(PORTABLE_SELECTION, options).read_lines(message.encode()).frame, frame)


def test_mapping_accepts_source_spelling_of_columns(tmp_path):
    options = write_mapping(tmp_path, 'recognise = [["Bytes Sent"]]\nrename = { "Bytes Sent" = "sbytes" }')
    frame, _ = read_flows(write_file(tmp_path, "Bytes Sent,dur\n7,1\n"), ColumnSelection({"sbytes": "number"}), options)
    assert frame["sbytes"].to_list() == [7]


def test_mapping_overrides_one_field_of_builtin_format(tmp_path):
    options = write_mapping(tmp_path, 'extends = "argus"\nfields.src_bytes = "srcbytes"\n')
    frame, _ = read_flows(write_file(tmp_path, SOURCE_SAMPLES["argus/csv"]), options=options)
    assert frame.select("flow.src_bytes", "flow.dst_bytes").row(0) == (584, 2000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("feilds = 1", "unknown key feilds"),
        ("signatures = []", "unknown key signatures"),
        ("fields.bytes = 'x'", "fields.bytes: unknown field bytes"),
        ("fields.duration = 'a +'", "fields.duration: 'a +' is neither a column name nor an SQL expression"),
        ("fields.duration = 3", "fields.duration: expected a column name"),
        ("omitted = 'x'", "omitted must be a list"),
        ("omitted = [1]", "omitted[0] must be text"),
        ("recognise = ['x']", "recognise[0] must be a list"),
        ("recognise = [['!x*']]", "recognise[0][0]: '!x*' cannot have both ! and *"),
        ("padded = 1", "padded must be true or false"),
        ("rename = []", "rename must be a table"),
        ("states.done = 'x'", "states.done: unknown state done"),
        ("extends = 'nope'", "extends must be one of"),
        ("extends = []", "extends must be one of"),
        ("extends = 'zeek'\nomitted.a = 'x'", "omitted must be a list"),
        ("skip.a = '('", "skip.a: '(' is not a regular expression"),
        ("[", ""),
    ],
)
def test_invalid_mapping_error_names_file_and_key(tmp_path, text, message):
    options = write_mapping(tmp_path, text)
    with pytest.raises(InputError, match=re.escape(f"The mapping {options.mapping} is not valid: {message}")):
        read_flows(write_file(tmp_path, SOURCE_SAMPLES["zeek/json"]), options=options)
