"""Invariants that must hold for any bytes given to our own parsers. scripts/fuzz searches for counterexamples."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from confluent_kafka import Message

from flowsieve.alerts import DECODE_ERRORS, decode_record, encode_incident, parse_home_networks
from flowsieve.alerts.allowlist.entries import read_entries
from flowsieve.common import InputError
from flowsieve.features import get_portable_kinds, select_columns
from flowsieve.flows import JSON, RECORD
from flowsieve.flows.sources import MessageReader, read_batches, read_messages
from flowsieve.flows.sources.capture import CAPTURE_MAGICS, CaptureMeter, MeterSettings, create_splitter
from flowsieve.incidents import AggregationLimits, AggregationStatistics, aggregate_records
from flowsieve.kafka import METADATA_HEADER, LineBatch
from tests.flows.shippers import wrap_docker, wrap_filebeat, wrap_vector
from tests.kafka.origins import list_origins

SELECTION = select_columns({"n": "number"}, {"s": "category", **get_portable_kinds(True)})
VALID_LINE = b'{"n":1,"s":"x"}'
_reader = MessageReader(SELECTION)


def check_message(data):
    """Each line is accepted, rejected or skipped without affecting its neighbors, and numbers equal Python's."""
    lines = [VALID_LINE, *data.split(b"\n"), VALID_LINE]
    batch = _reader.read_lines(b"\n".join(lines))
    values_by_index = dict(batch.frame.select(RECORD, "n").iter_rows())
    assert values_by_index[0] == values_by_index[len(lines) - 1] == 1
    non_blank_count = sum(bool(line.strip(b" \t\r")) for line in lines)
    assert len(values_by_index) + len(batch.rejections) + batch.skipped_count == non_blank_count
    stripped_lines = _reader.strip_labels([lines[index] for index in values_by_index])
    for value, line in zip(values_by_index.values(), stripped_lines, strict=True):
        expected = json.loads(line).get("n")
        if type(expected) is float and abs(expected) < 1e300:
            assert value == expected


def check_file(data):
    """A file raises InputError, or gives the same numbers whether it is read directly or through its messages."""
    with tempfile.TemporaryDirectory() as directory, suppress(InputError):
        path = Path(directory, "flows")
        path.write_bytes(data)
        expected = [value for batch in read_batches([path], SELECTION) for value in batch.frame["n"]]
        messages = [text for batch in read_messages([path]) if batch.frame.height for text in batch.frame[JSON]]
        assert _reader.read_lines("\n".join(messages).encode()).frame["n"].to_list() == expected


def check_capture(data):
    """Up to any damage, each packet of a capture is in a flow or reported as not decoded."""
    if not data.startswith(CAPTURE_MAGICS):
        return
    frame_count = 0
    tables = []
    with CaptureMeter(MeterSettings(max_flows=4)) as meter:
        with suppress(InputError):
            for block in create_splitter(data[:4]).split_bytes(data):
                frame_count += len(block.frames)
                tables.append(meter.add_frames(block))
        tables.append(meter.flush())
        undecoded_count = sum(repair.count for repair in meter.take_repairs() if "not decoded" in repair.description)
    assert sum(table["bidirectional_packets"].sum() for table in tables) + undecoded_count == frame_count


def make_line_batch(headers, values):
    return LineBatch(
        [
            Message(topic="t", partition=0, offset=0, value=value, headers=[(METADATA_HEADER, header)])
            for header, value in zip(headers, values, strict=True)
        ]
    )


def check_envelope(data):
    """Each line of a message is accounted for, and a line gives the same number inside envelopes as without them."""
    lines = make_line_batch([b""], [data])
    batch = _reader.read_lines(lines.buffer)
    non_blank_count = sum(bool(line.strip(b" \t\r")) for line in lines.buffer.split(b"\n"))
    assert batch.frame.height + len(batch.rejections) + batch.skipped_count == non_blank_count
    for index, value in batch.frame.select(RECORD, "n").iter_rows():
        line = lines.get_line(index).decode(errors="replace")
        for wrapped_line in wrap_filebeat(line), wrap_docker(wrap_vector(line)):
            wrapped_batch = _reader.read_lines(wrapped_line.encode())
            is_too_deep = any(rejection.cause == "too_deep" for rejection in wrapped_batch.rejections)
            assert is_too_deep or wrapped_batch.frame["n"].to_list() == [value]
    check_file("\n".join(map(wrap_filebeat, data.decode(errors="replace").split("\n"))).encode())


def check_metadata_header(data):
    """Each line has an origin that survives forwarding, and the next message's origin is unaffected.

    `data` is a message's metadata header and its value, separated by a NUL byte.
    """
    header, _, value = data.partition(b"\0")
    batch = make_line_batch([header, b"next\tedge"], [value or b"{}", b"{}"])
    line_indices = np.arange(len(batch))
    assert list_origins(batch)[-1] == ("next", "edge", None)
    headers = batch.build_forwarding_headers(line_indices).split(b"\n")[:-1]
    forwarded_batch = make_line_batch(headers, [b"{}"] * len(batch))
    assert list_origins(forwarded_batch) == list_origins(batch)


def check_alert(data):
    """Any record that decodes can be aggregated, and its incident can be encoded in every format."""
    try:
        record = decode_record(data)
    except DECODE_ERRORS:
        return
    incidents = aggregate_records(
        [record], AggregationLimits(3600), parse_home_networks(None), None, AggregationStatistics()
    )
    for incident in incidents:
        assert all(json.loads(encode_incident(incident, name)) for name in ("native", "ecs", "ocsf", "eve"))


def check_allowlist(data):
    """An allow-list raises InputError, or has at most one entry per line."""
    with tempfile.TemporaryDirectory() as directory, suppress(InputError):
        path = Path(directory, "allow.csv")
        path.write_bytes(data)
        assert len(read_entries(path)) <= len(data.splitlines())


TARGETS = {
    "message": check_message,
    "file": check_file,
    "envelope": check_envelope,
    "capture": check_capture,
    "stamp": check_metadata_header,
    "alert": check_alert,
    "allow": check_allowlist,
}
"""By the name that scripts/fuzz takes."""
