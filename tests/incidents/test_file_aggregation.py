"""The incidents of a file: their fields, their severity and the handling of the input."""

import gzip
import json

import pytest

from flowsieve.alerts import line_blocks, read_record_files, search_record_files
from flowsieve.common import InputError
from tests.alerts.samples import (
    ATTACKER_IP,
    aggregate_records,
    make_alert,
    make_burst,
    make_judgment,
    parse_json_lines,
    write_json_lines,
)
from tests.support import run_cli


def convert_to_windows_text(content):
    return content.decode().replace("\n", "\r\n\r\n").encode("utf-16")


def test_incident_summarizes_its_alerts():
    alerts = [*make_burst(3), make_alert("x", 10, dst_ip="10.0.0.2", dst_port=53, proto="udp", score=0.5)]
    records = [*alerts, make_judgment(alerts[1], "A scan."), make_alert("benign", verdict="benign")]
    (incident,) = aggregate_records(records)
    assert incident | {"id": ""} == {
        "id": "",
        "revision": 8,
        "status": "open",
        "severity": "low",
        "summary": f"Scan from {ATTACKER_IP}: 4 alerts",
        "category": "Scan",
        "src_ip": ATTACKER_IP,
        "direction": "inbound",
        "sensor": "default",
        "alerts": 4,
        "source_flows": 4,
        "expected_alerts": 0.04,
        "surprise": 6.28,
        "score": 0.8,
        "first_seen": "2023-11-14T22:13:20.000000Z",
        "last_seen": "2023-11-14T22:13:30.000000Z",
        "top_targets": [{"ip": "10.0.0.1", "alerts": 3}, {"ip": "10.0.0.2", "alerts": 1}],
        "top_ports": [{"port": 22, "proto": "tcp", "alerts": 3}, {"port": 53, "proto": "udp", "alerts": 1}],
        "reasons": [{"feature": "rate", "alerts": 4}],
        "note": "A scan.",
        "note_verdict": "attack",
        "note_alert": alerts[1]["id"],
    }


@pytest.mark.parametrize("fields", [{"src_ip": "::2"}, {"category": "DoS"}, {"sensor": "b"}, {"replay": True}])
def test_alerts_with_different_keys_form_separate_incidents(fields):
    assert len({incident["id"] for incident in aggregate_records([make_alert(1), make_alert(2, **fields)])}) == 2


def test_incident_closes_only_after_a_gap():
    periodic_alerts = [make_alert(index, 3000 * index) for index in range(40)]
    incidents = aggregate_records([*periodic_alerts, make_alert("later", 3000 * 39 + 3601)])
    assert [(incident["alerts"], incident["status"]) for incident in incidents] == [(40, "closed"), (1, "open")]


def test_alerts_without_addresses_or_times_group_by_category():
    absent_fields = {"src_ip": None, "dst_ip": None, "dst_port": None}
    alerts = [make_alert(index, None, category="A" if index % 3 else "B", **absent_fields) for index in range(9)]
    incidents = aggregate_records(alerts)
    assert [(incident["category"], incident["alerts"]) for incident in incidents] == [("A", 6), ("B", 3)]
    assert not {"src_ip", "first_seen", "direction"} & incidents[0].keys()


def test_severity_ranks_busy_host_within_budget_last():
    first, last = aggregate_records([*make_burst(2000, "10.0.0.7", source_flows=100), *make_burst(40, "10.0.0.8")])
    assert (first["src_ip"], first["severity"], last["severity"]) == ("10.0.0.8", "high", "informational")


def test_severity_of_burst_is_not_masked_by_benign_history():
    (incident,) = aggregate_records([make_alert("first", source_flows=10**7), *make_burst(100)])
    assert incident["severity"] == "high"


@pytest.mark.parametrize(
    ("source", "target", "home_networks", "expected_direction"),
    [
        ("10.0.0.1", "8.8.8.8", None, "outbound"),
        ("fd00::1", "fd00::2", None, "internal"),
        ("8.8.4.4", "8.8.8.8", None, "external"),
        ("10.0.0.1", "2001:db8::1", ["2001:db8::/32"], "inbound"),
    ],
)
def test_direction_follows_home_networks(source, target, home_networks, expected_direction):
    (incident,) = aggregate_records([make_alert(1, src_ip=source, dst_ip=target)], home_networks)
    assert incident["direction"] == expected_direction


def test_closed_incidents_free_capacity_for_new_ones():
    alerts = [make_alert(index, index, src_ip=f"11.0.{index >> 8}.{index & 255}") for index in range(6000)]
    assert len(aggregate_records(alerts, gap=10, max_incidents=100)) == 6000


@pytest.mark.parametrize("convert_content", [gzip.compress, convert_to_windows_text])
def test_reader_accepts_compressed_and_utf16_files(tmp_path, convert_content):
    path = write_json_lines(tmp_path / "alerts", make_burst(3))
    path.write_bytes(convert_content(path.read_bytes()))
    assert [record.id for record, _ in read_record_files([str(path)])] == [alert["id"] for alert in make_burst(3)]


def test_reader_result_does_not_depend_on_block_boundaries(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(line_blocks, "MAX_LINE_BYTES", 2000)
    lines = [json.dumps(make_alert(f"é{index}"), ensure_ascii=False).encode() for index in range(5)]
    oversized_line = json.dumps(make_alert("long", padding="x" * 5000)).encode()
    path = tmp_path / "alerts"
    path.write_bytes(b"%b\r\n\n\xef\xbb\xbf%b\r%b\n%b\n\xff{\n%b\n%b" % (*lines[:2], oversized_line, *lines[2:]))
    for block_length in (1, 7, len(lines[0]), 1999):
        monkeypatch.setattr(line_blocks, "_BLOCK_LENGTH", block_length)
        caplog.clear()
        assert [line.strip() for _, line in read_record_files([str(path)])] == lines
        assert "skipped 2 lines that are not alerts; the first is line 4" in caplog.text


def test_reader_requires_one_record_on_each_line(tmp_path):
    first, second, third, fourth = (json.dumps(alert) for alert in make_burst(4))
    path = tmp_path / "alerts"
    for invalid_lines in (second + third + "\n" + fourth.replace(' "flow": ', ' "flow":\n'), second + third):
        path.write_text(f"{first}\n{invalid_lines}\n")
        assert [line for _, line in read_record_files([str(path)])] == [f"{first}\n".encode()]


def test_note_reaches_incident_from_any_position_in_large_file():
    alerts = [*make_burst(3000, "10.0.0.7"), *make_burst(1200, second=3000)]
    incidents = aggregate_records([*alerts, make_judgment(alerts[-1], "A scan.")])
    assert [incident.get("note") for incident in incidents if incident["src_ip"] == ATTACKER_IP] == ["A scan."]


def test_search_finds_escaped_strings_and_skips_other_records(tmp_path):
    path = tmp_path / "alerts"
    lines = [json.dumps(make_alert(alert_id)) for alert_id in ("a/1", "a/10", "b")]
    path.write_text("\n".join([*lines, lines[0].replace("/", "\\/")]))
    assert [record.id for record, _ in search_record_files([str(path)], ["a/1"])] == ["a/1", "a/1"]
    assert [record.id for record, _ in search_record_files([str(path)], ["b", "Scan"])] == ["a/1", "a/10", "b", "a/1"]


def test_reader_rejects_file_of_flows(tmp_path):
    with pytest.raises(InputError, match="holds no alerts"):
        list(read_record_files([str(write_json_lines(tmp_path / "flows", [{"proto": "tcp"}]))]))


def test_command_reports_and_skips_invalid_lines():
    lines = ["{", json.dumps(make_alert(1, score="high")), "[" * 100_000, "x" * 3_000_000, json.dumps(make_alert(2))]
    process = run_cli("incidents", "-", input="\n".join(lines))
    assert [incident["alerts"] for incident in parse_json_lines(process.stdout)] == [1]
    assert "4 lines that are not alerts; the first is line 1" in process.stderr
