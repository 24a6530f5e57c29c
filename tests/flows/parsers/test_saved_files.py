"""Files as people, Windows and spreadsheets save them."""

import csv
import io
import json
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from flowsieve.common import InputError
from flowsieve.flows import MAX_LINE_BYTES, RECORD, ColumnSelection
from flowsieve.flows.dataset import summarize_files
from flowsieve.flows.schema import MAX_COLUMNS
from flowsieve.flows.sources import Source
from tests.flows.samples import ZEEK_RECORD, read_flows, to_json_lines, write_file

SELECTION = ColumnSelection({"proto": "category", "dur": "number", "total_bytes": "number"})
HEADER = "src_ip,proto,dur,total_bytes,label\n"
ROWS = "192.168.100.200,tcp,0.25,1234567,Normal\n192.0.2.2,udp,1.125,1500,DoS\n192.0.2.3,tcp,3,12,Normal\n"
CLEAN_CSV = HEADER + ROWS
DECIMAL_COMMA_CSV = CLEAN_CSV.replace(",", ";").replace("0.25", "0,25").replace("1.125", "1,125")

VARIANTS = {
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "no final newline": CLEAN_CSV.strip(),
    "bom": CLEAN_CSV.encode("utf-8-sig"),
    "unicode text": CLEAN_CSV.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "cp1252 title": ("Données réseau\n" + CLEAN_CSV).encode("cp1252"),
    "bars": CLEAN_CSV.replace(",", "|"),
    "spaces": CLEAN_CSV.replace(",", " , "),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN_CSV),
    "header in words": "Src IP,PROTO,Dur ,Total Bytes,Label\n" + ROWS,
    "title": "Export of 3 May, by the SOC\n\n" + CLEAN_CSV,
    "padded title": "Flows,,,,\n,,,,\n" + CLEAN_CSV,
    "sep line": "sep=;\n" + CLEAN_CSV.replace(",", ";"),
    "group names": "Who,,Size,,\n" + CLEAN_CSV,
    "units": HEADER + "address,name,s,B,name\n" + ROWS,
    "empty rows": CLEAN_CSV.replace("DoS\n", "DoS\n\n  \n,,,,\n") + ",,,,\n\n",
    "repeated header": CLEAN_CSV.replace("DoS\n", "DoS\n" + HEADER),
    "totals": CLEAN_CSV + "Total,,4.375,1236079,\n",
    "trailing separators": CLEAN_CSV.replace("\n", ",\n"),
    "duplicate column": re.sub(r"(?m)^([^,]+,)([^,]+,)", r"\1\2\2", CLEAN_CSV),
    "decimal commas": DECIMAL_COMMA_CSV,
    "thousands points": DECIMAL_COMMA_CSV.replace("1234567", "1.234.567").replace("1500", "1.500"),
    "thousands spaces": DECIMAL_COMMA_CSV.replace("1234567", "1\u00a0234\u00a0567"),
    "thousands commas": CLEAN_CSV.replace("1234567", '"1,234,567"').replace("1500", '"1,500"'),
    "exponents": CLEAN_CSV.replace("1500", "1.5E+03"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_file_variant_reads_like_clean_file(tmp_path, variant):
    frame, rejections = read_flows(write_file(tmp_path, VARIANTS[variant]), SELECTION)
    assert_frame_equal(frame, read_flows(write_file(tmp_path, CLEAN_CSV), SELECTION)[0])
    assert (frame["total_bytes"].to_list(), rejections) == ([1234567, 1500, 12], [])


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "no records"),
        (HEADER, "no records"),
        (ROWS, "no header"),
        ("just some words\nand more\n", "not a table"),
        (b"\x7fELF" + bytes(range(256)) * 4, "neither text"),
        (b"PAR1 and nothing more", "cannot be read"),
        ("proto;dur;total_bytes\ntcp;1,250;7\n", "line 2 has '1,250'"),
        ("proto,dur,Dur,total_bytes\ntcp,1,2,3\n", "both called dur"),
        (HEADER + "192.0.2.1,tcp,soon,1,DoS\n", "no record is usable: 1 rejected.*line 2: dur is not a number: 'soon'"),
        ("x" * (MAX_LINE_BYTES + 9), "longer than"),
        (",".join(f"c{n}" for n in range(MAX_COLUMNS + 1)) + "\n" + "1," * MAX_COLUMNS + "1\n", "limit is 4,096"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_unusable_file_error_names_file_and_cause(tmp_path, content, expected_message):
    with pytest.raises(InputError, match=f"flows.txt: .*{expected_message}"):
        read_flows(write_file(tmp_path, content), SELECTION)


@pytest.mark.parametrize("block_bytes", [1 << 22, 1 << 12])
def test_invalid_rows_are_rejected_with_line_numbers(tmp_path, block_bytes):
    invalid_rows = [
        "a,tcp,1\n",
        'a,"tcp,1,2,DoS\n' * 2,
        "a,tcp,1,2,DoS,more\n",
        "a,tcp,#REF!,2,DoS\n",
        "x" * (MAX_LINE_BYTES + 1) + "\n",
    ]
    path = write_file(tmp_path, CLEAN_CSV + "\n" + "".join(invalid_rows) + ROWS)
    frame, rejections = read_flows(Source(path, block_bytes=block_bytes), SELECTION)
    assert frame[RECORD].to_list() == [0, 1, 2, 9, 10, 11]
    assert [(rejection.line, rejection.cause) for rejection in rejections] == [
        *((line, "wrong_shape") for line in (6, 7, 8, 9)),
        (10, "bad_value"),
        (11, "too_large"),
    ]


def test_rejection_note_names_file_among_several(tmp_path):
    write_file(tmp_path, CLEAN_CSV, "a.csv")
    write_file(tmp_path, CLEAN_CSV + "short\n", "b-1.csv")
    assert summarize_files([tmp_path])["notes"] == [
        "1 rejected as wrong_shape (first at line 5 of b-1.csv: 1 fields, not 5)"
    ]


def test_header_can_have_numeric_names(tmp_path):
    summary = summarize_files([write_file(tmp_path, ",0,1,Label\n0,0.5,7,normal\n1,0.25,9,scan\n")])
    assert (summary["rows"], list(summary["features"])) == (2, ["0", "1"])


def test_dates_are_parsed_unless_ambiguous(tmp_path):
    unambiguous_times = [
        "31/01/2026 13:05",
        "1/31/2026 1:05:00 PM",
        "31.01.2026 13:05:00",
        "31 Jan 2026 13:05",
        "1769864700000",
    ]
    path = write_file(
        tmp_path,
        "time;a;b\n" + "".join(f"{text};1;2\n" for text in [*unambiguous_times, "01/02/2026 13:05", "46053.5"]),
    )
    assert (
        read_flows(path, ColumnSelection({}))[0]["@time"].dt.strftime("%F %R").to_list()
        == ["2026-01-31 13:05"] * 5 + [None] * 2
    )
    assert summarize_files([path])["notes"] == ["2 unreadable or ambiguous times left out (first at line 7)"]


def test_json_array_rejection_has_line_of_its_record(tmp_path):
    text = json.dumps([ZEEK_RECORD, ZEEK_RECORD | {"orig_pkts": "many", "uid": '}"{'}, ZEEK_RECORD], indent=2)
    frame, rejections = read_flows(write_file(tmp_path, text))
    assert (frame[RECORD].to_list(), rejections[0].line) == ([0, 2], 2 + len(ZEEK_RECORD) + 2)


def test_label_like_name_needs_label_values(tmp_path):
    nfdump_record = {"first": "2026-01-01T00:00:00", "in_packets": 1, "in_bytes": 60, "proto": 6}
    assert (
        summarize_files(
            [write_file(tmp_path, to_json_lines(nfdump_record | {"label": "dmz"}, nfdump_record | {"label": "<none>"}))]
        )["label"]
        is None
    )
    assert summarize_files([write_file(tmp_path, "type,category,size\nFLOW,web,1\nFLOW,mail,2\n")])["label"] is None
    labelled_text = to_json_lines(nfdump_record | {"label": "benign"}, nfdump_record | {"label": "scan"})
    assert summarize_files([write_file(tmp_path, labelled_text)])["classes"] == {"benign": 1, "scan": 1}


@given(
    st.lists(
        st.tuples(st.text('ab,;"\t\né ', max_size=6), st.floats(allow_nan=False, allow_infinity=False)), max_size=9
    ),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
@example(rows=[("\t;", 0.0), ("\ta\t", 0.0)], delimiter=",", quoting=csv.QUOTE_MINIMAL)
def test_csv_module_output_round_trips(tmp_path, rows, delimiter, quoting):
    rows = [("a", 1.5)] * 30 + rows
    csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows([("name", "size"), *rows])
    frame, rejections = read_flows(
        write_file(tmp_path, text.getvalue()), ColumnSelection({"name": "category", "size": "number"})
    )
    expected = [(re.sub("[\t\n]", " ", name).strip() or None, size) for name, size in rows]
    assert (frame.select("name", "size").rows(), rejections) == (expected, [])
