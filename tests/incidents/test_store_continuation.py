"""Runs over logs that start at different times of one activity."""

import pytest

from flowsieve import store as stores
from tests.alerts.samples import make_alert, make_burst, make_finding, parse_json_lines, write_json_lines
from tests.cli.support import invoke_command
from tests.incidents.support import list_stored_incidents

HOUR = 3600
DAY = 24 * HOUR
ALERTS = [make_alert(index, 60 * index) for index in range(180)]
"""Three hours of one source's alerts."""


@pytest.fixture
def run_incidents(store, store_location, tmp_path):
    """A function that runs `incidents --store` on records, and returns the printed ids."""

    def run_on_records(records):
        result = invoke_command("incidents", write_json_lines(tmp_path / "log", records), "--store", store_location)
        return [report["id"] for report in parse_json_lines(result.stdout)]

    return run_on_records


@pytest.mark.parametrize(
    "logs",
    [(ALERTS[:60], ALERTS[60:120], ALERTS[120:]), (ALERTS, ALERTS[120:]), (ALERTS[120:], ALERTS)],
    ids=["consecutive", "part", "earlier start"],
)
def test_alerts_keep_stored_id_and_false_positive(store, run_incidents, logs):
    first_log, *other_logs = logs
    incident_ids = run_incidents(first_log)
    stores.set_triage_state(store, incident_ids, "false_positive", None, "analyst")
    for log in other_logs:
        assert run_incidents(log) == incident_ids
    assert [incident.alerts for incident in list_stored_incidents(store)] == [len(ALERTS)]
    assert stores.get_incident(store, incident_ids[0]).state == "false_positive"


def test_other_activity_gets_its_own_id(run_incidents):
    (stored_id,) = run_incidents(ALERTS[:60])
    other_records = [
        *make_burst(5, second=2 * HOUR),  # 61 minutes after the last alert
        *make_burst(5, "198.51.100.99", second=HOUR),
        make_finding(1, HOUR, category="Scan", src_ip=ALERTS[0]["src_ip"]),
    ]
    assert len(set(run_incidents(other_records)) - {stored_id}) == 3


def test_two_incidents_of_one_run_never_share_stored_id(run_incidents):
    run_incidents([make_alert("early", -HOUR), *ALERTS])
    assert len(set(run_incidents([ALERTS[10], ALERTS[170]]))) == 2


def test_findings_continue_across_dates_unless_only_weak_ones_remain(run_incidents):
    incident_ids = run_incidents([make_finding(1)])
    assert run_incidents([make_finding(1, DAY)]) == incident_ids
    assert run_incidents([make_finding(1, 2 * DAY - HOUR, severity="low")]) == incident_ids
    assert run_incidents([make_finding(1, 2 * DAY + HOUR, severity="low")]) != incident_ids
