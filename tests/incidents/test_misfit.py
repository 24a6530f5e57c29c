"""The effect on incidents of the detector's verdict that a model does not fit the network."""

import time

import msgspec
import pytest

from flowsieve.alerts import VERDICT_TTL, FitVerdict
from flowsieve.incidents.alert_summary import AlertLocation
from flowsieve.incidents.shard_state import ShardState
from tests.alerts.samples import (
    ATTACKER_IP,
    aggregate_records,
    make_alert,
    make_burst,
    make_withdrawal,
    parse_json_lines,
    write_json_lines,
)
from tests.incidents.support import (
    add_shard_alert,
    build_report_dict,
    convert_to_view,
    create_service,
    create_shard,
    get_recent_second,
    read_blocked_addresses,
    read_latest_incidents,
    send_records,
)
from tests.support import capture_cli, run_service, wait_until_equal, wait_until_matches

MISFIT_FIELDS = {"model_misfit": True, "hosts_over_budget": 12, "hosts_assessed": 14}
RECOVERED_FIELDS = {"model_misfit": False, "hosts_over_budget": 1, "hosts_assessed": 14}


def make_verdict_alert(second=100, **fields):
    return make_alert(f"verdict/{second}", second, src_ip="10.0.0.77", **(MISFIT_FIELDS | fields))


def aggregate_attacker_incident(alerts):
    (incident,) = [incident for incident in aggregate_records(alerts) if incident["src_ip"] == ATTACKER_IP]
    return incident


def test_verdict_caps_earlier_incidents_and_states_reason():
    incident = aggregate_attacker_incident([*make_burst(400), make_verdict_alert(10**6)])
    assert (incident["severity"], incident["alerts"], incident["misfit_alerts"]) == ("low", 400, 400)
    assert "the model does not fit this network: 12 of 14 hosts" in incident["misfit"]
    assert "the model does not fit" in incident["summary"]


@pytest.mark.parametrize("scope_fields", [{"model": "new"}, {"budget": 0.02}, {"sensor": "b"}, {"replay": True}])
def test_verdict_applies_only_to_its_scope(scope_fields):
    assert aggregate_attacker_incident([*make_burst(40), make_verdict_alert(**scope_fields)])["severity"] == "high"


@pytest.mark.parametrize("later_fields", [{"model": "new"}, RECOVERED_FIELDS])
def test_alerts_of_new_or_recovered_model_raise_severity(later_fields):
    alerts = make_burst(400, **MISFIT_FIELDS) + make_burst(40, second=500, **later_fields)
    incident = aggregate_attacker_incident(alerts)
    assert (incident["severity"], incident["alerts"], incident["misfit_alerts"]) == ("high", 440, 400)
    assert "misfit" not in incident


def test_file_ignores_verdict_retracted_by_additional_hosts():
    retraction = make_verdict_alert(500, model_misfit=False, hosts_assessed=100)
    assert aggregate_attacker_incident([*make_burst(40, **MISFIT_FIELDS), retraction])["severity"] == "high"


def test_discount_outlives_verdict_and_supports_withdrawal():
    now = time.time()

    def add_and_report(shard, alerts):
        for alert in alerts:
            add_shard_alert(shard, convert_to_view(alert), AlertLocation(0, 0, 1), now)
        (incident,) = shard.collect_due_incidents(now, force=True)
        return build_report_dict(incident)

    shard = create_shard()
    before_verdict = add_and_report(shard, make_burst(40))
    shard.add_verdict(FitVerdict.from_alert(convert_to_view(make_verdict_alert())), now - VERDICT_TTL - 1)
    shard = create_shard(msgspec.msgpack.decode(msgspec.msgpack.encode(shard.state), type=ShardState))
    after_verdict = add_and_report(shard, [])
    assert (before_verdict["severity"], after_verdict["severity"]) == ("high", "low")
    assert after_verdict["revision"] > before_verdict["revision"]
    assert not shard.get_misfits()
    after_withdrawal = add_and_report(shard, [make_withdrawal(make_burst(1)[0])])
    assert (after_withdrawal["alerts"], after_withdrawal["misfit_alerts"]) == (39, 39)
    assert add_and_report(shard, make_burst(10, second=50))["severity"] == "medium"


def test_verdict_lifts_and_prevents_blocks_of_other_runs(tmp_path):
    second = get_recent_second()
    path = tmp_path / "blocked.txt"

    def run_incidents(alerts):
        alerts_path = write_json_lines(tmp_path / "alerts", alerts)
        return capture_cli("incidents", alerts_path, "--block-list", path, "--block-severity", "low")

    run_incidents(make_burst(40, second=second) + make_burst(40, "8.8.8.8", second, model="other"))
    assert read_blocked_addresses(path) == [ATTACKER_IP, "8.8.8.8"]
    process = run_incidents(make_burst(40, "8.8.4.4", second, **MISFIT_FIELDS))
    assert "the model does not fit this network: 12 of 14 hosts" in process.stderr
    assert "--baseline" in process.stderr
    assert "flowsieve threshold" in process.stderr
    assert [incident["severity"] for incident in parse_json_lines(process.stdout)] == ["low"]
    assert read_blocked_addresses(path) == ["8.8.8.8"]
    assert "Not blocking 1 severe incident" in run_incidents(make_burst(40, "9.9.9.9", second)).stderr
    assert read_blocked_addresses(path) == ["8.8.8.8"]


def test_verdict_reaches_all_processes_until_model_is_replaced(broker, tmp_path, caplog):
    second = get_recent_second()
    paths = [tmp_path / "first.txt", tmp_path / "second.txt"]
    services = [create_service(path) for path in paths]

    def get_totals(metric_name):
        return [service.monitor.get_total(metric_name) for service in services]

    def count_blocked_addresses():
        return [len(read_blocked_addresses(path) or ()) for path in paths]

    with run_service(services[0], broker), run_service(services[1], broker):
        wait_until_matches(lambda: get_totals("assigned_partitions"), all, "partitions in both processes")
        send_records(broker, [alert for host in range(12) for alert in make_burst(40, f"203.0.113.{host}", second)])
        wait_until_matches(count_blocked_addresses, lambda counts: all(counts) and sum(counts) == 12, "12 in two lists")
        send_records(broker, [make_verdict_alert(second)])
        wait_until_equal(lambda: get_totals("model_misfit"), [1, 1])
        assert count_blocked_addresses() == [0, 0]
    assert {incident["severity"] for incident in read_latest_incidents(broker)} == {"informational", "low"}
    assert "the model does not fit this network" in caplog.text

    restarted_service = create_service(paths[0])
    with run_service(restarted_service, broker):
        wait_until_equal(lambda: restarted_service.monitor.get_total("model_misfit"), 1)
        send_records(broker, make_burst(40, "8.8.4.4", second))
        send_records(broker, make_burst(40, "8.8.8.8", second, model="new"))
        wait_until_equal(lambda: len(read_latest_incidents(broker)), 15)
        send_records(broker, [make_alert("last", second, src_ip="8.8.8.8", model="new")])
        wait_until_equal(lambda: restarted_service.monitor.get_total("model_misfit"), 0)
    assert read_blocked_addresses(paths[0]) == ["8.8.8.8"]
