"""The two directions of a translated connection are one flow, between the real hosts."""

import pytest

from flowsieve.flows import JSON, get_conversation_keys
from flowsieve.flows.sources import MessageReader, read_messages
from tests.flows.exporter_samples import (
    BACKEND,
    COUNTERS,
    ENDPOINT_COLUMNS,
    INSIDE,
    PUBLIC,
    REPLY,
    REQUEST,
    SERVER,
    UNSET,
    make_mapped_goflow_record,
    make_nfdump_csv_record,
    make_nfdump_record,
    make_nprobe_record,
    make_pmacct_record,
    read_rows,
    to_table,
)
from tests.flows.samples import PORTABLE_SELECTION, concatenate_batches, to_json_lines, write_file

INSIDE_6, PUBLIC_6, SERVER_6 = ("fd00::5", 50001), ("2001:db8::1", 61001), ("2001:db8:1::2", 443)
SAME_PORT = (PUBLIC[0], INSIDE[1])

# The endpoints of the request and of the reply, before and after translation, and those of the flow.
COMPLETE_TRANSLATIONS = {
    "source": ((INSIDE, SERVER, PUBLIC, SERVER), (SERVER, PUBLIC, SERVER, INSIDE), (*INSIDE, *SERVER)),
    "destination": ((INSIDE, SERVER, INSIDE, BACKEND), (BACKEND, INSIDE, SERVER, INSIDE), (*INSIDE, *BACKEND)),
    "double": ((INSIDE, SERVER, PUBLIC, BACKEND), (BACKEND, PUBLIC, SERVER, INSIDE), (*INSIDE, *BACKEND)),
    "zero-if-unchanged": ((INSIDE, SERVER, PUBLIC, UNSET), (SERVER, PUBLIC, UNSET, INSIDE), (*INSIDE, *SERVER)),
    "zero": ((INSIDE, SERVER, UNSET, UNSET), (SERVER, INSIDE, UNSET, UNSET), (*INSIDE, *SERVER)),
    "zero-ports": (
        (INSIDE, SERVER, (PUBLIC[0], 0), UNSET),
        (SERVER, SAME_PORT, UNSET, (INSIDE[0], 0)),
        (*INSIDE, *SERVER),
    ),
    "mirrored-reply": ((INSIDE, SERVER, PUBLIC, SERVER), (SERVER, INSIDE, SERVER, PUBLIC), (*INSIDE, *SERVER)),
    "only-in-request": ((INSIDE, SERVER, PUBLIC, SERVER), (SERVER, INSIDE, None, None), (*INSIDE, *SERVER)),
    "only-in-reply": ((INSIDE, SERVER, None, None), (SERVER, PUBLIC, SERVER, INSIDE), (*INSIDE, *SERVER)),
    "ipv6": ((INSIDE_6, SERVER_6, PUBLIC_6, ("::", 0)), (SERVER_6, PUBLIC_6, None, INSIDE_6), (*INSIDE_6, *SERVER_6)),
}
# One record has only the outside endpoints, so no function of a single record gives both the same key.
PARTIAL_TRANSLATIONS = {
    "outside-reply": ((INSIDE, SERVER, PUBLIC, SERVER), (SERVER, PUBLIC, UNSET, UNSET), (*INSIDE, *SERVER)),
    "outside-request": ((PUBLIC, SERVER, None, None), (SERVER, PUBLIC, SERVER, INSIDE), (*INSIDE, *SERVER)),
    "forwarded-request": ((INSIDE, SERVER, None, None), (BACKEND, INSIDE, SERVER, INSIDE), (*INSIDE, *BACKEND)),
    "double-outside-reply": ((INSIDE, SERVER, PUBLIC, BACKEND), (BACKEND, PUBLIC, None, None), (*INSIDE, *BACKEND)),
}
TRANSLATIONS = COMPLETE_TRANSLATIONS | PARTIAL_TRANSLATIONS


def make_pair(translation, make_record=make_nfdump_record):
    request, reply, _ = TRANSLATIONS[translation]
    return [make_record(*request, **REQUEST), make_record(*reply, **REPLY)]


@pytest.mark.parametrize("translation", TRANSLATIONS)
def test_translated_directions_pair_in_either_order(tmp_path, translation):
    records = make_pair(translation)
    expected = [(*TRANSLATIONS[translation][2], *COUNTERS)]
    assert read_rows(tmp_path, records) == read_rows(tmp_path, records[::-1]) == expected


@pytest.mark.parametrize(
    "make_record", [make_nfdump_csv_record, make_mapped_goflow_record, make_pmacct_record, make_nprobe_record]
)
def test_each_collector_gives_translation(tmp_path, make_record):
    records = make_pair("double", make_record)[::-1]
    expected = [(*INSIDE, *BACKEND, *COUNTERS)]
    assert read_rows(tmp_path, records) == read_rows(tmp_path, to_table(records, ",")) == expected


@pytest.mark.parametrize("translation", COMPLETE_TRANSLATIONS)
def test_translated_directions_have_one_conversation_key(translation):
    reader = MessageReader(PORTABLE_SELECTION)
    lines = [to_json_lines(record).encode() for record in make_pair(translation)]
    keys = [get_conversation_keys(reader.read_lines(buffer).table) for buffer in (*lines, b"".join(lines))]
    assert len({key for batch_keys in keys for key in batch_keys}) == 1


def test_replayed_message_keeps_endpoints_from_reply(tmp_path):
    path = write_file(tmp_path, to_json_lines(*make_pair("outside-request")))
    messages, _ = concatenate_batches(read_messages([path]))
    frame = MessageReader(PORTABLE_SELECTION).read_lines(messages[JSON].item().encode()).frame
    assert frame.select(ENDPOINT_COLUMNS).rows() == [(*INSIDE, *SERVER)]


def test_reply_is_not_given_to_another_host_behind_same_address(tmp_path):
    other_host = ("10.0.0.6", INSIDE[1])
    records = [
        make_nfdump_record(other_host, SERVER, PUBLIC, SERVER, **REQUEST),
        make_nfdump_record(SERVER, PUBLIC, SERVER, INSIDE, **REPLY),
        make_nfdump_record(INSIDE, SERVER, PUBLIC, SERVER, **REQUEST),
    ]
    assert read_rows(tmp_path, records, ["@src_ip", "flow.dst_packets"]) == [(other_host[0], 0), (INSIDE[0], 7)]
