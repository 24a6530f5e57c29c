import pytest

from flowsieve.common import InputError
from flowsieve.incidents import AggregationLimits, FileArchive
from flowsieve.presentation import format_incident_table
from flowsieve.store import describe_record, find_records
from tests.alerts.samples import (
    aggregate_records,
    make_alert,
    make_burst,
    make_finding,
    make_judgment,
    make_withdrawal,
    parse_json_lines,
    write_json_lines,
)
from tests.incidents.support import HOME_NETWORKS, aggregate_to_reports
from tests.support import capture_cli


def create_archive(directory, records):
    return FileArchive([str(write_json_lines(directory / "alerts", records))], AggregationLimits(), HOME_NETWORKS)


def test_describe_incident_shows_its_current_alerts_and_judgments(tmp_path):
    alerts = make_burst(3)
    judgment = make_judgment(alerts[2], "A scan.") | {"revision": 2}
    repeated_judgment = make_judgment(alerts[2], None) | {"pending": True}
    unrelated_alerts = [
        make_alert("class", category="DoS"),
        make_alert("host", src_ip="::2"),
        make_alert("later", 9000),
    ]
    records = [*alerts, *alerts, *unrelated_alerts, make_withdrawal(alerts[0]), judgment, repeated_judgment]
    description = describe_record(create_archive(tmp_path, records), aggregate_records(records)[0]["id"], 10)
    assert description["note"] == "A scan."
    assert description["flows"] == [alerts[1], alerts[2] | {"judgment": judgment}]


def test_describe_alert_shows_latest_revision(tmp_path):
    withdrawal = make_withdrawal(make_alert(1))
    assert describe_record(create_archive(tmp_path, [withdrawal, make_alert(1)]), "1", 10) == withdrawal


def test_find_samples_entire_time_span_of_incident(tmp_path):
    alerts = make_burst(1000)
    (result,) = find_records(create_archive(tmp_path, alerts), [aggregate_records(alerts)[0]["id"]], 20)
    indexes = [int(alert["id"].rpartition("/")[2]) for alert in result.alerts]
    assert len(indexes) == 20
    assert indexes[0] < 250
    assert indexes[-1] > 750


@pytest.mark.parametrize("record_id", ["absent", "inc-0123456789abcdef"])
def test_find_names_unknown_id_in_error(tmp_path, record_id):
    with pytest.raises(InputError, match=record_id):
        find_records(create_archive(tmp_path, make_burst(1)), [record_id], 10)


def test_incident_from_findings_has_evidence_and_not_alerts_of_same_category(tmp_path):
    records = [make_finding(1, category="Scan"), *make_burst(3, category="Scan")]
    archive = create_archive(tmp_path, records)
    from_findings, from_alerts = (describe_record(archive, item["id"], 10) for item in aggregate_records(records))
    assert (from_findings["evidence"][0]["connections"], from_findings["flows"]) == (60, [])
    assert "evidence" not in from_alerts and from_alerts["flows"] == records[1:]


def test_commands_rank_hosts_and_refuse_feedback_on_findings(tmp_path):
    records = [make_finding(1, category="Flood", src_ip=None, sensor="\x1b[2J"), *make_burst(9, "10.0.0.7")]
    path = write_json_lines(tmp_path / "records", records)
    header, victim, source = capture_cli("lookup", "--hosts", "--alerts", path).stdout.splitlines()
    assert header.split()[:3] == ["HOST", "RISK", "SEVERITY"]
    assert victim.split()[:4] == ["10.0.0.1", "69.3", "high", "\\x1b[2J"] and victim.endswith("target of Flood")
    assert source.startswith("10.0.0.7") and source.endswith("Scan")
    hosts = parse_json_lines(capture_cli("lookup", "--hosts", "--json", "--alerts", path).stdout)
    assert [(host["host"], host["role"]) for host in hosts] == [("10.0.0.1", "target"), ("10.0.0.7", "source")]
    incident_ids = [host["incidents"][0] for host in hosts]
    process = capture_cli("feedback", "false", *incident_ids, "--alerts", path, cwd=tmp_path, expected_exit_code=2)
    assert "allow-list" in process.stderr and not (tmp_path / "feedback.db").exists()


def test_table_escapes_control_characters():
    _, line = format_incident_table(aggregate_to_reports([make_alert(1, category="\x1b[2J")]))
    assert "\x1b" not in line
    assert "\\x1b[2J from" in line


def test_table_prints_markup_and_long_cells_verbatim(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    category = "[bold]Scan[/bold] :smile: " + "long " * 100
    alerts = [make_alert(1, category=category), make_alert(2, None, src_ip=None, dst_ip=None)]
    ids = {incident["category"]: incident["id"] for incident in aggregate_records(alerts)}
    header, *lines = capture_cli(
        "lookup", "--alerts", write_json_lines(tmp_path / "alerts", alerts)
    ).stdout.splitlines()
    assert header == "ID                    SEVERITY       STATUS  LAST SEEN (UTC)      DIRECTION  TOP TARGET  SUMMARY"
    assert set(lines) == {
        f"{ids[category]}  informational  open    2023-11-14 22:13:20  inbound    10.0.0.1    "
        f"{category} from 203.0.113.9: 1 alert",
        f"{ids['Scan']}  informational  open    -                    -          -           "
        "Scan from sensor default: 1 alert",
    }
