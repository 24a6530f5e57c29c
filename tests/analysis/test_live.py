from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

import flowsieve
from flowsieve.analysis import LiveAnalysis, load_settings
from flowsieve.analysis.live import IncidentHistory, LiveSchedule
from tests.alerts.samples import make_finding
from tests.analysis.samples import SCANNER_IP, build_result, list_behaviors, make_scan, write_log
from tests.support import wait_until

FAST_SCHEDULE = LiveSchedule(poll_interval=0.01, evaluation_interval=0.01, snapshot_interval=0.01, max_cpu_share=1)


def test_history_announces_changes_of_severity_only():
    (incident,) = build_result([make_finding(1)]).incidents
    history = IncidentHistory("medium")
    severities = ["low", "medium", "medium", "high", "low", "low", "high"]
    changes = [history.add_revision(replace(incident, severity=severity)) for severity in severities]
    assert changes == [None, "new", None, "escalated", "lowered", None, "new"]
    assert history.add_revision(replace(incident, alerts=0)) == "withdrawn"
    assert history.list_incidents() == []


def test_history_drops_the_least_severe_above_its_limit():
    findings = [
        make_finding(index, src_ip=f"10.0.0.{index}", severity="low" if index else "high") for index in range(50)
    ]
    history = IncidentHistory("medium", max_count=10)
    for incident in build_result(findings).incidents:
        history.add_revision(incident)
    assert len(history.list_incidents()) <= 10
    assert history.list_incidents()[0].severity == "high"


def test_live_result_agrees_with_a_run_over_the_files(conn_log, probe_model):
    settings = load_settings(model=probe_model)
    analysis = LiveAnalysis([conn_log.parent], settings, "medium", FAST_SCHEDULE)
    analysis.request_stop()
    result = analysis.run_until_stopped(lambda incident, change: None)

    def list_outcomes(incidents):
        return [(item.src_ip, item.category, item.severity, item.alerts) for item in incidents]

    assert list_outcomes(result.incidents) == list_outcomes(flowsieve.analyze(conn_log, model=settings.model))


def test_log_that_appears_later_is_announced_and_saved_despite_a_failed_save(tmp_path):
    analysis = LiveAnalysis([tmp_path / "conn.log"], load_settings(), "medium", FAST_SCHEDULE)
    changes, snapshots = [], []

    def save_snapshot(result):
        snapshots.append(result)
        if len(snapshots) == 1:
            raise flowsieve.FlowsieveError("No space left on device")

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(analysis.run_until_stopped, lambda _, change: changes.append(change), save_snapshot)
        try:
            wait_until(lambda: snapshots)
            write_log(tmp_path / "conn.log", make_scan())
            wait_until(lambda: snapshots[-1].incidents)
        finally:
            analysis.request_stop()
    assert changes == ["new"]
    assert list_behaviors(future.result().incidents) == [(SCANNER_IP, "Scan")]


def test_log_without_addresses_is_refused(tmp_path):
    path = write_log(tmp_path / "flows.json", [{"ts": 1.0, "duration": 2, "bytes": 3}])
    with pytest.raises(flowsieve.InputError, match="no addresses"):
        LiveAnalysis([path], load_settings(), "medium", FAST_SCHEDULE).run_until_stopped(print)
