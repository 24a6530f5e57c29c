import ipaddress
import math
from datetime import UTC, datetime

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.alerts.allowlist import AllowList
from flowsieve.alerts.allowlist.entries import parse_entries
from flowsieve.alerts.allowlist.index import AllowListIndex
from flowsieve.common import InputError, Monitor
from tests.alerts.samples import match_table, parse_json_lines
from tests.support import FakeClock, run_cli

SCHEMA = {"src_ip": pl.String, "dst_ip": pl.String, "dst_port": pl.Int32, "proto": pl.String, "category": pl.String}
HEADER = "source,port,protocol,category,expires,comment\n"
BODY = "10.0.0.0/24,22,tcp,DoS,2031-03-25,backups\n::1,,,,,\n"
CANONICAL_TEXT = HEADER + BODY

VALID_ADDRESSES = ["10.0.0.0", "10.0.0.1", "10.0.0.255", "10.0.1.0", "255.255.255.255", "2001:db8::1", "::1", None]
INVALID_ADDRESSES = ["junk", "10.0.0", "10.0.0.256", "10.0.0.1.1", "10..0.1", "10.0.0.1\0", "10.0.0.1000"]
ADDRESSES = VALID_ADDRESSES * 2 + INVALID_ADDRESSES
NETWORKS = ["10.0.0.1", "10.0.0.0/24", "10.0.0.0/8", "0.0.0.0/0", "2001:db8::/32", "::1", "", "", ""]
ALERT_ROWS = st.tuples(
    *map(st.sampled_from, (ADDRESSES, ADDRESSES, [0, 22, 80, 81, None], ["tcp", "udp", None], ["DoS", "Scan"]))
)
ENTRY_ROWS = st.tuples(
    *map(st.sampled_from, (NETWORKS, NETWORKS, ["", "0", "22", "22-80"], ["", "udp"], ["", "dos", "worm"]))
).filter(lambda row: not (row[0] and row[1]) or (":" in row[0]) == (":" in row[1]))


def match_entry(entry_row, alert_row):
    """Return whether the entry allows the alert. This is the reference implementation for the index."""

    def match_address(address, network):
        is_valid = address not in (None, *INVALID_ADDRESSES)
        return is_valid and ipaddress.ip_address(address) in ipaddress.ip_network(network)

    def match_port(port, port_range):
        return port is not None and int(port_range.split("-")[0]) <= port <= int(port_range.split("-")[-1])

    def match_name(name, expected_name):
        return (name or "").lower() == expected_name

    matchers = (match_address, match_address, match_port, match_name, match_name)
    fields = zip(matchers, alert_row, entry_row, strict=True)
    return all(not condition or matcher(value, condition) for matcher, value, condition in fields)


@given(st.lists(ENTRY_ROWS.filter(any), max_size=6), st.lists(ALERT_ROWS, max_size=20))
def test_index_agrees_with_linear_search(entry_rows, alert_rows):
    entries = parse_entries("\n".join(["source,destination,port,protocol,category", *map(",".join, entry_rows)]))
    is_matched = match_table(AllowListIndex(entries), pl.DataFrame(alert_rows, SCHEMA, orient="row"), now=0)
    assert is_matched.tolist() == [any(match_entry(entry, alert) for entry in entry_rows) for alert in alert_rows]


def test_index_requires_every_field_that_entry_constrains():
    index = AllowListIndex(parse_entries("source,category\n10.0.0.1,Scan\n,DoS"))
    assert match_table(index, pl.DataFrame({"category": ["DoS", "Scan"]}), now=0).tolist() == [True, False]


def test_entry_expires_at_end_of_its_last_day():
    index = AllowListIndex(parse_entries("10.0.0.1,,,,2031-03-25"))
    table = pl.DataFrame({"src_ip": ["10.0.0.1"]})
    midnight = datetime(2031, 3, 26, tzinfo=UTC).timestamp()
    assert [match_table(index, table, now)[0] for now in (midnight - 1, midnight)] == [True, False]


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_TEXT.replace(",", ";").replace("\n", "\r\n"),
        CANONICAL_TEXT.replace(",", "\t").upper(),
        "Our allow-list\n\n" + CANONICAL_TEXT + "\n,,,,,\n# the end",
        BODY,
        CANONICAL_TEXT + HEADER,
        CANONICAL_TEXT.replace("source", "Address").replace("tcp", "6").replace("backups", "backups, nightly #12"),
        *(
            CANONICAL_TEXT.replace("2031-03-25", expiry)
            for expiry in ("25.03.2031", "3/25/31", "25 Mar 2031", "2031-03-26T01:00+01")
        ),
    ],
)
def test_parse_entries_accepts_common_csv_variants(text):
    assert parse_entries(text) == parse_entries(CANONICAL_TEXT)


def test_parse_entries_accepts_comments_in_address_list():
    assert parse_entries("10.0.0.1 # the scanner, by the door\n::1") == parse_entries("source\n10.0.0.1\n::1")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("source\n10.0.0.1\n10.0.0.300", "line 3"),
        ("10.0.0.1/8", "host bits"),
        ("source,prot\n10.0.0.1,tcp", "unknown column 'prot'"),
        ("source,ip\n10.0.0.1,10.0.0.2", "repeated column"),
        ("source,port\n10.0.0.1,70000", "not a port"),
        ("source,port\n10.0.0.1,80,443", "column that has no name"),
        ("source,comment\n,why not", "allow everything"),
        ("source,expires\n10.0.0.1,01/02/2031", "day first or month first"),
        ("10.0.0.300,22\nsource,port\n10.0.0.1,22", "line 1"),
    ],
)
def test_parse_entries_rejects_ambiguous_input_with_cause(text, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        parse_entries(text)


@given(st.text('10./:-,;#"\n sourcept', max_size=60))
def test_parse_entries_never_returns_unconditional_entry(text):
    try:
        entries = parse_entries(text)
    except ValueError:
        return
    for entry in entries:
        assert any((entry.source, entry.destination, entry.domain, entry.port, entry.protocol, entry.category))
        assert entry.expires == math.inf


def test_allowlist_requires_readable_file_at_start(tmp_path):
    with pytest.raises(InputError, match="Cannot read"):
        AllowList(tmp_path / "allow.csv")


def test_allowlist_reloads_edits_and_keeps_last_valid_version(tmp_path, caplog):
    path = tmp_path / "allow.csv"
    monitor = Monitor("detector")
    clock = FakeClock()
    path.write_text("10.0.0.1")
    allowlist = AllowList(path, monitor, poll_interval=1, settle_time=0, clock=clock)
    table = pl.DataFrame({"src_ip": ["10.0.0.1", "10.0.0.2"]})

    path.write_text("10.0.0.2\n")  # each version has another size, since the edits may share a timestamp
    assert match_table(allowlist, table).tolist() == [True, False]
    clock.advance_time(1)
    assert match_table(allowlist, table).tolist() == [False, True]

    path.write_text("10.0.0.1\noops")
    clock.advance_time(1)
    allowlist.reload_if_changed()
    assert monitor.get_total("allow_list_broken") == 1
    assert "line 2" in caplog.text and "Keeping the last good list" in caplog.text
    assert match_table(allowlist, table).tolist() == [False, True]

    path.write_text("")
    clock.advance_time(1)
    assert match_table(allowlist, table).tolist() == [False, False]
    assert monitor.get_total("allow_list_broken") == 0


def test_allowlist_postpones_reload_of_recently_changed_file(tmp_path):
    path = tmp_path / "allow.csv"
    path.write_text("10.0.0.1")
    allowlist = AllowList(path, poll_interval=0, settle_time=3600)
    path.write_text("")
    assert match_table(allowlist, pl.DataFrame({"src_ip": ["10.0.0.1"]})).tolist() == [True]


def test_score_omits_allowed_alerts_or_marks_them_with_all(bundle, simulated, tmp_path):
    (tmp_path / "allow.csv").write_text("category\ndos\n")
    arguments = "score", bundle, simulated / "test.csv", "--allow", tmp_path / "allow.csv"
    all_records = parse_json_lines(run_cli(*arguments, "--all").stdout)
    suppressed_records = [record for record in all_records if record.get("suppressed")]
    assert len(all_records) == 2000 and suppressed_records
    assert suppressed_records == [record for record in all_records if record["category"] == "DoS"]

    process = run_cli(*arguments)
    attacks = [record for record in all_records if record["verdict"] == "attack"]
    assert parse_json_lines(process.stdout) == [record for record in attacks if record not in suppressed_records]
    assert f"{len(suppressed_records):,}" in process.stderr


@pytest.mark.parametrize(
    "row",
    [",,tpc,", ",,https,", ",,tcp/udp,", ",,443,", ",,-,", ",,,?", "10.0.0.1,2001:db8::/32,,", "::1,0.0.0.0/0,,"],
)
def test_value_that_can_never_match_is_refused(row):
    with pytest.raises(ValueError, match=r"^line 3: "):
        parse_entries(f"source,destination,protocol,category\n10.0.0.1,::/0,tcp,\n{row}\n")


@pytest.mark.parametrize(
    ("entry_protocol", "alert_protocol"),
    [
        ("88", "eigrp"),
        ("EIGRP", "88"),
        ("ICMPv6", "ipv6-icmp"),
        ("ospf", "ospfigp"),
        ("UDPLite", "udp-l"),
        ("arp", "2054"),
        *(
            (name, name)
            for name in ("unknown_transport", "ipx/spx", "rtcp", "a/n", "tp++", "unas", "0", "253", "35020")
        ),
    ],
)
def test_protocol_matches_in_any_spelling(entry_protocol, alert_protocol):
    index = AllowListIndex(parse_entries(f"protocol\n{entry_protocol}\n"))
    assert match_table(index, pl.DataFrame({"proto": [alert_protocol, "tcp"]}), now=0).tolist() == [True, False]


@pytest.mark.parametrize(
    ("category", "intended_name"),
    [("Scna", "Scan"), ("scans", "Scan"), ("brute-forse", "Brute force"), ("Beacn", "Beacon"), ("Exploit", "Exploits")],
)
def test_misspelled_category_is_refused(tmp_path, category, intended_name):
    path = tmp_path / "allow.csv"
    path.write_text(f"category\nDoS\n{category}\n")
    with pytest.raises(InputError, match=f"line 3: .*did you mean {intended_name}"):
        AllowList(path).check_categories(["DoS", "Exploits"])


def test_class_of_another_model_is_a_warning(tmp_path, caplog):
    path = tmp_path / "allow.csv"
    path.write_text("category\nDoS\nDDoS\nlong connection\n")
    AllowList(path).check_categories(["DoS"])
    [message] = caplog.messages
    assert "matches nothing here at line 3 ('ddos')." in message
