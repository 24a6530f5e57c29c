import pytest

from flowsieve import InputError
from flowsieve.router.summaries import SiteNotes
from flowsieve.router.summaries.quoting import MaskingQuoter
from flowsieve.router.summaries.site_notes import MAX_FILE_BYTES, MAX_NOTE_BYTES, read_site_notes
from tests.router.summaries.support import build_evidence, make_beacon_incident

EVIDENCE = build_evidence(make_beacon_incident(top_targets=[{"ip": "2001:db8::7", "flows": 60}]))


@pytest.fixture
def notes_path(tmp_path):
    return tmp_path / "notes.txt"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_file_is_read_as_users_save_it(notes_path, encoding, line_ending):
    lines = ["# hosts", "", "- 10.0.0.15\tis J\u00fcrgen's\u00a0PC\u200b ", "-----", "  # old", "10.0.0.2  # DNS", ""]
    notes_path.write_bytes(line_ending.join(lines).encode(encoding))
    assert [note.text for note in read_site_notes(notes_path)] == ["10.0.0.15 is J\u00fcrgen's PC", "10.0.0.2 # DNS"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b"x" * (MAX_FILE_BYTES + 1), "limit of 1,000,000 bytes"),
        (b"PK\3\4\0\0", "not plain text"),
    ],
    ids=["missing", "large", "binary"],
)
def test_unusable_file_is_refused(notes_path, content, message):
    if content:
        notes_path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        SiteNotes(notes_path)


def test_long_note_is_not_cut_inside_an_address(notes_path):
    prefix = "x" * (MAX_NOTE_BYTES - len(",10.0.0.1"))
    notes_path.write_text(f"{prefix},10.0.0.15 is ours")
    assert SiteNotes(notes_path).select_notes(EVIDENCE, 1024) == [(f"{prefix}, ...", "source")]


@pytest.mark.parametrize(
    ("note", "subject"),
    [
        ("Our scanner is 10.0.0.15.", "source"),
        ("scanner=10.0.0.15:22", "source"),
        ("10.0.0.15/24 is ours", "source"),
        ("::ffff:10.0.0.15 is ours", "source"),
        ("10.0.0.0/24 is the lab, behind 10.0.0.1", "source"),
        ("10.0.0.10-20 are kiosks", "source"),
        ("10.0.0.10 - 10.0.0.20 are kiosks", "source"),
        ("10.0.*.* is the office", "source"),
        ("10.0.0.x is the office", "source"),
        ("203.0.113.9 takes our backups", "target"),
        ("*.Vendor.example is our supplier", "name"),
        ("See https://sync.vendor.example/status", "name"),
        ("mirror:2001:DB8:0::7: ours", None),
        ("Backups run at 02:00:00, e.g. on Sundays", None),
    ],
)
def test_note_that_concerns_the_incident_is_selected(notes_path, note, subject):
    notes_path.write_text(note)
    assert SiteNotes(notes_path).select_notes(EVIDENCE, 1024) == [(note, subject)]


@pytest.mark.parametrize(
    "note",
    [
        "10.0.0.1 is our scanner",
        "10.0.0.150 and 110.0.0.15 are scanners",
        "10.0.0.1 scans 10.0.0.0/24 every night",
        "10.0.0.1/24 is our scanner",
        "10.0.0.1-14 and 10.0.1.0/24 are scanners",
        "10.0.0.1500 is a typo, and so is 10.0.0.300",
        "2001:db8::70 is our scanner",
        "dor.example and other.vendor.example are ours",
    ],
)
def test_note_about_another_host_is_left_out(notes_path, note):
    notes_path.write_text(note)
    assert SiteNotes(notes_path).select_notes(EVIDENCE, 1024) == []


def test_most_specific_notes_come_first(notes_path):
    specific_notes = ["10.0.0.15 a", "10.0.0.0/24 b", "10.0.0.0/8 c", "2001:db8::7 d"]
    notes_path.write_text("\n".join([*(f"general {index}" for index in range(100)), *reversed(specific_notes)]))
    assert [note.text for note in SiteNotes(notes_path).select_notes(EVIDENCE, 1024)] == [*specific_notes, "general 0"]


def test_changed_file_is_reloaded_and_a_missing_one_keeps_the_notes(notes_path, caplog):
    notes_path.write_text("old")
    notes = SiteNotes(notes_path, settle_time=0)
    notes_path.write_text("newer")
    assert notes.select_notes(EVIDENCE, 1024) == [("newer", None)]
    notes_path.unlink()
    assert notes.select_notes(EVIDENCE, 1024) == [("newer", None)]
    assert "the previous site notes stay in use" in caplog.text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[fd00::1]:22, v6:FD00:0::1 and fd00::/8", "[ADDRESS_1]:22, v6:ADDRESS_1 and NETWORK_1"),
        ("010.000.000.001 at 12:30:00", "ADDRESS_1 at 12:30:00"),
        ("MAC 00:1b:44:11:3a:b7", "MAC ADDRESS_1"),
        ("ann@corp.example, ...nas.local/share", "ann@NAME_1, ...NAME_2/share"),
        ("b\u00fccher.example xn--bcher-kva.example \u043f\u0440.\u0440\u0444", "NAME_1 NAME_1 NAME_2"),
    ],
)
def test_masking_covers_each_spelling(text, expected):
    assert MaskingQuoter().quote_text(text) == f'"{expected}"'
