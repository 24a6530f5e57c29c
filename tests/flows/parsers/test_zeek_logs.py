"""Zeek's tab-separated logs as editors, terminals, labelling tools and other settings leave them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from flowsieve.common import InputError
from flowsieve.flows import LABEL, ColumnSelection
from flowsieve.flows.mapping import load_formats
from flowsieve.flows.parsers import Fingerprints, TextParser
from flowsieve.flows.sources import Source, read_batches
from tests.flows.name_samples import NAME_SELECTION, ZEEK_DNS
from tests.flows.samples import SERVER_IP, ZEEK_RECORD, make_zeek_log, read_flows, write_file

RECORD = ZEEK_RECORD | {"tunnel_parents": "(empty)", "label": "benign", "detailed-label": "-"}
MARKERS = "#set_separator\t,\n#empty_field\t(empty)\n#unset_field\t-\n"
LOG = make_zeek_log(RECORD, RECORD | {"uid": "C2", "duration": "-", "service": "-"}).replace("#path", MARKERS + "#path")
NAME_LABELS = "\tlabel\tdetailed-label"
ROW_LABELS = "\tbenign\t-"


def space_labels(header_delimiter, row_delimiter):
    log = LOG.replace(NAME_LABELS, NAME_LABELS.replace("\t", header_delimiter))
    return log.replace(ROW_LABELS, ROW_LABELS.replace("\t", row_delimiter))


VARIANTS = {
    "indented first line": "\t" + LOG,
    "indented lines": "".join("    " + line for line in LOG.splitlines(keepends=True)),
    "escaped tab": LOG.replace("\\x09", "\\t"),
    "literal tab": LOG.replace("\\x09", "\t"),
    "trailing tabs": LOG.replace("\n", "\t\n"),
    "comma": LOG.replace("\\x09", ",").replace("\t", ","),
    "bar": LOG.replace("\\x09", "\\x7c").replace("\t", "|"),
    "space": LOG.replace("\\x09", "\\x20").replace("\t", " "),
    "no separator line": LOG.partition("\n")[2],
    "comments": "# exported on Monday\n\n#\n" + LOG,
    "command line": "$ zcat conn.log.gz\n" + LOG,
    "blank lines in header": LOG.replace("\n#", "\n\n#"),
    "other markers": LOG.replace("\t-", "\tunset").replace("(empty)", "EMPTY"),
    "empty unset marker": LOG.replace("\t-", "\t"),
    "other path": LOG.replace("#path\tconn", "#path\tuplink"),
    "expanded tabs": LOG.expandtabs(),
    "four spaces": LOG.replace("\t", "    "),
    "one space": LOG.replace("\t", " "),
    **{
        f"labels {header_delimiter!r} {row_delimiter!r}": space_labels(header_delimiter, row_delimiter)
        for header_delimiter in ("\t", " ", "   ")
        for row_delimiter in ("\t", " ", "  ", "   ", "      ")
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_reads_like_original(tmp_path, variant):
    expected_frame, _ = read_flows(write_file(tmp_path, LOG))
    frame, rejections = read_flows(write_file(tmp_path, VARIANTS[variant]))
    assert_frame_equal(frame, expected_frame)
    assert (frame["flow.duration"].to_list(), frame[LABEL].to_list(), rejections) == ([1.5, 0], ["benign"] * 2, [])


def test_single_spaces_stay_in_names_and_values(tmp_path):
    log = make_zeek_log(ZEEK_RECORD | {"attack cat": "Port Scan"})
    for content in (log, log.replace("\tPort", "   Port")):
        assert read_flows(write_file(tmp_path, content))[0][LABEL].to_list() == ["Port Scan"]


def test_row_with_missing_cell_is_rejected(tmp_path):
    _, [rejection] = read_flows(write_file(tmp_path, LOG.replace("\tC2", "")))
    assert (rejection.line, rejection.detail) == (8, "16 fields, not 17")


def test_markers_end_with_their_log(tmp_path):
    second_log = make_zeek_log(RECORD | {"service": "unset"})
    path = write_file(tmp_path, VARIANTS["other markers"] + "\ufeff" + second_log)
    frame, _ = read_flows(path, ColumnSelection({"service": "category"}))
    assert frame["service"].to_list() == ["http", None, "unset"]


def test_other_set_separator_splits_answers(tmp_path):
    record = ZEEK_DNS | {"answers": f"edge.example.net|{SERVER_IP}|192.0.2.9"}
    types = "\t".join("vector[string]" if name == "answers" else "string" for name in record)
    log = make_zeek_log(record).replace("#path\tconn", f"#set_separator\t|\n#types\t{types}")
    [batch] = read_batches([write_file(tmp_path, log)], NAME_SELECTION)
    assert batch.names["answers"].to_list() == [[SERVER_IP, "192.0.2.9"]]


def test_saved_header_restores_markers():
    parser = TextParser(load_formats(None), Fingerprints())
    list(parser.parse_bytes(VARIANTS["other markers"].encode()))
    last_row = VARIANTS["other markers"].splitlines(keepends=True)[-1]
    [chunk] = TextParser(load_formats(None), Fingerprints(), parser.header).parse_bytes(last_row.encode())
    assert chunk.raw_batches[0].read_text_columns(["duration"])["duration"].to_list() == ["-"]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [(LOG.replace("\\x09", "\\x09\\x09") + LOG, "#separator on line 1"), ("a\tb\n" + LOG, "line 1 comes before")],
    ids=["separator", "rows"],
)
def test_invalid_header_is_refused(tmp_path, content, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_flows(write_file(tmp_path, content))


def test_comment_about_fields_does_not_make_a_zeek_log(tmp_path):
    path = write_file(tmp_path, "#fields are below\n#separator is a comma\nproto,up,down\ntcp,1,2\nudp,3,4\n")
    assert read_flows(path, ColumnSelection({"up": "number"}))[0]["up"].to_list() == [1, 3]


@given(variant=st.sampled_from(sorted(VARIANTS)), block_bytes=st.integers(4, 300))
def test_block_boundaries_do_not_change_result(tmp_path_factory, variant, block_bytes):
    path = write_file(tmp_path_factory.getbasetemp(), VARIANTS[variant], "blocks.log")
    frame, rejections = read_flows(Source(path, block_bytes=block_bytes))
    assert (frame["flow.duration"].to_list(), rejections) == ([1.5, 0], [])
