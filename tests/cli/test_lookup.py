"""The `lookup` command on a store, and its readable summaries."""

import json
import os
import pty
import subprocess
import sys

import pytest

from flowsieve.common import InputError
from flowsieve.store import get_incident, open_store, set_triage_state, write_records
from tests.alerts.samples import (
    ATTACKER_IP,
    make_alert,
    make_burst,
    make_finding,
    make_judgment,
    parse_json_lines,
    write_json_lines,
)
from tests.cli.support import invoke_command
from tests.incidents.support import create_service, send_records, wait_until_aggregated
from tests.store.support import add_llm_summary, build_incidents, store_records
from tests.support import FLOWSIEVE_COMMAND, run_service

ALERTS = make_burst(40)
SAMPLE_FLOW = {"time": "2023-11-14T22:13:20Z", "src_ip": "10.0.0.7", "dst_ip": "2001:db8::1", "dst_port": 443}
RECORDS = [
    *ALERTS,
    make_judgment(ALERTS[7], "Looks like a scan.") | {"llm_probability": 0.91},
    make_finding(1, src_ip="10.0.0.7", dst_ip="2001:db8::1", names=["a\x1b[2J.example"], sample_flows=[SAMPLE_FLOW]),
    *make_burst(2, "10.0.0.7", -200_000),
]
IDS = {(item.category, item.src_ip): item.id for item in build_incidents(RECORDS)}
ALERT_INCIDENT_ID, BEACON_ID, OLD_SCAN_ID = IDS["Scan", ATTACKER_IP], IDS["Beacon", "10.0.0.7"], IDS["Scan", "10.0.0.7"]


@pytest.fixture
def alerts_path(tmp_path):
    return write_json_lines(tmp_path / "alerts", RECORDS)


@pytest.fixture
def look_up(store, store_location):
    """A function that returns the output of `lookup` on a store with RECORDS."""
    store_records(store, RECORDS)
    return lambda *arguments: invoke_command("lookup", *arguments, "--store", store_location).stdout


@pytest.fixture
def sqlite_path(tmp_path):
    with open_store(tmp_path / "store.db", create=True) as store:
        store_records(store, [make_finding(1, src_ip="10.9.9.9")])
    return tmp_path / "store.db"


def list_ids(output):
    return [incident["id"] for incident in parse_json_lines(output)]


def test_lists_show_and_filter_the_triage_state(store, look_up):
    set_triage_state(store, [BEACON_ID], "false_positive", None, "analyst")
    header, *lines = look_up().splitlines()
    assert header.split()[:4] == ["ID", "SEVERITY", "STATUS", "STATE"]
    assert {line.split()[0]: line.split()[3] for line in lines} == {
        ALERT_INCIDENT_ID: "new",
        OLD_SCAN_ID: "new",
    }
    assert list_ids(look_up("--json", "--state", "new")) == [ALERT_INCIDENT_ID, OLD_SCAN_ID]
    assert list_ids(look_up("--json", "--state", "false-positive")) == [BEACON_ID]
    assert len(list_ids(look_up("--json", "--limit", 1))) == 1
    assert set(list_ids(look_up("--json", "--closed"))) == set(IDS.values())
    hosts = parse_json_lines(look_up("--hosts", "--json"))
    assert [(host["host"], host["severity"]) for host in hosts] == [(ATTACKER_IP, "high"), ("10.0.0.7", "low")]
    assert look_up("--state", "silenced") == ""


def test_incident_summary_has_evidence_flows_opinion_state_and_history(store, look_up):
    set_triage_state(store, [ALERT_INCIDENT_ID], "acknowledged", "called the owner", "analyst")
    summary = look_up(ALERT_INCIDENT_ID, "--flows", 3)
    expected_texts = [
        f"high  Scan from {ATTACKER_IP}  {ALERT_INCIDENT_ID}",
        "open, acknowledged",
        "The model raised 40 alerts",
        "Sample flows (3 of 40 alerts)",
        "LLM: attack (91% probability of attack)",
        "LLM note (unverified): Looks like a scan.",
        "analyst  called the owner",
    ]
    assert [text for text in expected_texts if text not in summary] == []
    assert summary.count(f"{ATTACKER_IP}:40000  10.0.0.1:22") == 3
    assert len(summary.splitlines()) < 40


def test_finding_summary_has_measurements_and_escapes_names(look_up):
    summary = look_up(BEACON_ID)
    assert "Interval: 10 s; Connections: 60" in summary
    assert "[2001:db8::1]:443" in summary and "RECEIVED" not in summary
    assert "\x1b" not in summary


def test_incident_and_its_host_show_the_llm_summary(store, look_up):
    incident = get_incident(store, BEACON_ID).incident
    write_records(store, [add_llm_summary(incident)])
    for subject in BEACON_ID, incident.src_ip:
        assert "Advice from tiny-llm" in look_up(subject)
    assert json.loads(look_up(BEACON_ID, "--json"))["triage"]["llm"] == "tiny-llm"


def test_json_from_store_extends_json_from_file(look_up, alerts_path):
    for record_id in ALERT_INCIDENT_ID, BEACON_ID, ALERTS[7]["id"]:
        expected = json.loads(invoke_command("lookup", record_id, "--flows", 50, "--alerts", alerts_path).stdout)
        actual = json.loads(look_up(record_id, "--flows", 50, "--json"))
        assert {name: actual[name] for name in expected} == expected
    assert json.loads(look_up(BEACON_ID, "--json"))["state"] == "new"


def test_alert_summary_has_reasons_judgment_and_features(look_up):
    summary = look_up(ALERTS[7]["id"])
    assert summary.startswith("Scan alert")
    assert "CONTRIBUTION" in summary and "Looks like a scan." in summary and "rate=3, state=open" in summary
    with pytest.raises(InputError, match="no incident or alert 'absent'"):
        look_up("absent")


def test_summary_accepts_any_type_in_unvalidated_fields(store, look_up):
    alert = make_alert("odd", None, src_ip=None, src_port=[1], flow=7, dst_port=80.0, reasons=[{"feature": "x"}])
    judgment = make_judgment(alert, None) | {"vote_verdict": {}, "llm_probability": "high", "advisory": 1}
    (incident,) = store_records(store, [alert, judgment])
    assert "LLM: attack" in look_up("odd") and "LLM: attack" in look_up(incident.id)


def test_address_summary_is_alike_from_store_and_file(look_up, alerts_path):
    for address in "10.0.0.7", "10.0.0.0/24", "2001:DB8:0::1", "192.0.2.1":
        from_file = invoke_command("lookup", address, "--alerts", alerts_path).stdout
        assert sorted(look_up(address).replace(", new;", ";").split()) == sorted(from_file.split())
    summary = look_up("10.0.0.7")
    assert summary.startswith("10.0.0.7: 2 incidents") and "of 100 (high)" in summary
    assert summary.index(BEACON_ID) < summary.index("60 connections") < summary.index(OLD_SCAN_ID)
    assert "1 more incident; --limit" in look_up("10.0.0.7", "--limit", 1)
    assert "Not ranked" in look_up("2001:db8::1")
    assert look_up("192.0.2.1") == "192.0.2.1: 0 incidents\n"
    assert set(list_ids(look_up("10.0.0.0/24", "--json"))) == set(IDS.values())
    assert [host["host"] for host in parse_json_lines(look_up("10.0.0.0/8", "--hosts", "--json"))] == ["10.0.0.7"]


def test_address_summary_from_kafka(broker, kafka):
    send_records(broker, ALERTS)
    with run_service(create_service(), broker):
        wait_until_aggregated(broker, ALERTS)
    assert "The model raised 40 alerts" in invoke_command("lookup", ATTACKER_IP, *kafka).stdout


def test_id_from_file_is_a_summary_only_on_a_terminal(alerts_path):
    assert json.loads(invoke_command("lookup", BEACON_ID, "--alerts", alerts_path).stdout)["id"] == BEACON_ID
    controller, terminal = pty.openpty()
    with os.fdopen(controller, "rb", 0) as reader, os.fdopen(terminal, "wb") as writer:
        command = [*FLOWSIEVE_COMMAND, "lookup", BEACON_ID, "--alerts", alerts_path]
        subprocess.run(command, stdout=writer, check=True, env=os.environ | {"NO_COLOR": "1"})
        assert reader.read(4096).startswith(b"high  Beacon from 10.0.0.7")


def test_command_line_source_overrides_store_in_settings(sqlite_path, alerts_path):
    environment = {"FLOWSIEVE_STORE": str(sqlite_path)}
    assert "10.9.9.9" in invoke_command("lookup", env=environment).stdout
    assert ATTACKER_IP in invoke_command("lookup", "--alerts", alerts_path, env=environment).stdout
    assert "10.9.9.9" in invoke_command("lookup", "--store", sqlite_path, env={"FLOWSIEVE_ALERTS": "absent"}).stdout


def test_feedback_file_in_settings_does_not_replace_kafka(broker, tmp_path):
    broker.ensure_topics(["incidents"])
    environment = {"FLOWSIEVE_STORE": str(tmp_path / "feedback.db"), "FLOWSIEVE_BOOTSTRAP": broker.bootstrap}
    assert "0 open incidents" in invoke_command("lookup", "--prefix", broker.prefix, env=environment).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["10.0.0.1/8"], "has host bits set"),
        (["10.0.0.0/33"], "a range such as"),
        (["--state", "done"], "expected one of"),
        (["--state", "new", "--hosts"], "no --hosts"),
        (["--alerts", "file"], "not both"),
    ],
)
def test_invalid_arguments_name_the_cause(arguments, cause):
    with pytest.raises(InputError, match=cause):
        invoke_command("lookup", *arguments, "--store", "absent.db")


def test_lookup_in_store_imports_no_slow_library(sqlite_path):
    script = """if True:
        import sys
        from flowsieve.cli import create_app
        create_app()(sys.argv[1:], standalone_mode=False)
        slow_modules = {"polars", "numba", "alembic"} & sys.modules.keys()
        assert not slow_modules, slow_modules
    """
    incident_id = build_incidents([make_finding(1, src_ip="10.9.9.9")])[0].id
    subprocess.run([sys.executable, "-c", script, "lookup", incident_id, "--store", sqlite_path], check=True)


def test_state_directory_of_replay_is_not_a_triage_filter(store, store_location):
    (incident,) = store_records(store, make_burst(40))
    result = invoke_command("lookup", "--store", store_location, env={"FLOWSIEVE_STATE": "/var/lib/flowsieve"})
    assert incident.id in result.stdout
