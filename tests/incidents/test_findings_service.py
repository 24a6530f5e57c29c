"""Findings in the incident service on Kafka."""

import json
import math

import pytest

from flowsieve.alerts import encode_finding
from flowsieve.alerts.allowlist import AllowList
from flowsieve.incidents.routing import route_finding
from tests.alerts.samples import ATTACKER_IP, aggregate_records, make_burst, make_finding
from tests.incidents.support import (
    convert_to_view,
    create_service,
    get_recent_second,
    omit_fields,
    read_blocked_addresses,
    read_latest_incidents,
    send_records,
)
from tests.support import produce_messages, read_records, run_service, wait_until, wait_until_equal


def wait_until_incidents_match(broker, records):
    """Wait until the non-empty incidents in the topic equal those of `records` in a file, in ids and order too."""

    def read_incidents():
        reports = [report for report in json.loads(json.dumps(read_latest_incidents(broker))) if report["alerts"]]
        return omit_fields(reports, "revision", "change")

    wait_until_equal(read_incidents, omit_fields(aggregate_records(records), "revision"))


def test_findings_survive_rebalance_and_crash_and_move_between_shards(broker):
    def make_round(revision, **fields):
        scans = [make_finding(host, revision=revision, category="Scan", src_ip=f"192.0.2.{host}") for host in range(12)]
        return [scan | {"flows": revision, "score": index / 20} | fields for index, scan in enumerate(scans)]

    sent_findings = []
    alerts = make_burst(9, "192.0.2.1")

    def send_and_wait(findings):
        """Send `findings` and then duplicates of the earlier ones, with keys that do not match their shards."""
        sent_findings[:0] = findings
        send_records(broker, sent_findings, "findings", partitioner="random")
        wait_until_incidents_match(broker, alerts + sent_findings)

    assert any(len(route_finding(convert_to_view(finding), 6)) == 2 for finding in make_round(1))
    send_records(broker, alerts)
    crashing_service, temporary_service, final_service = (
        create_service(checkpoint_interval=math.inf) for _ in range(3)
    )
    with pytest.raises(ZeroDivisionError), run_service(crashing_service, broker) as future:
        send_and_wait(make_round(1, background=True))
        with run_service(temporary_service, broker):
            send_and_wait([*make_round(2)[:8], make_finding("flood", category="Flood", src_ip=None)])
        assert temporary_service.monitor.get_total("incident_findings_total", outcome="counted") > 0
        send_and_wait(make_round(3, withdrawn=True)[:2])
        crashing_service.process_batch = lambda _: 1 / 0
        wait_until(future.done)
    with run_service(final_service, broker):
        send_and_wait(make_round(4, background=True)[4:6])


def test_service_groups_alerts_when_findings_topic_is_denied(broker, monkeypatch, caplog):
    monkeypatch.setattr(
        "flowsieve.kafka.permissions.find_missing_permissions",
        lambda _, names, __: ["Read on findings"] * ("findings" in names),
    )
    send_records(broker, [make_finding(1)], "findings")
    send_records(broker, make_burst(3))
    service = create_service()
    with run_service(service, broker):
        wait_until_incidents_match(broker, make_burst(3))
    assert "lacks Read on findings" in caplog.text
    assert "findings" not in service.input_topics and service.monitor.get_total("behavior_unavailable") == 1


def test_finding_reaches_block_list_and_webhook_until_it_is_allowed(broker, receiver, tmp_path):
    path = tmp_path / "block.txt"
    (tmp_path / "allow").write_text("192.0.2.1")
    allowlist = AllowList(tmp_path / "allow")
    finding = make_finding(1, get_recent_second(), 60, names=["updates.example"])
    produce_messages(broker, "findings", [b"{}", encode_finding(convert_to_view(finding), "ocsf")])
    send_records(broker, [finding], "alerts")
    with run_service(create_service(path, receiver.url, allowlist=allowlist), broker):
        wait_until_equal(lambda: read_blocked_addresses(path), [ATTACKER_IP])
        (tmp_path / "allow").write_text("domain\nupdates.example")
        wait_until(lambda: allowlist.match_findings([convert_to_view(finding)])[0])
        send_records(broker, [finding | {"revision": 2}], "findings")
        wait_until_equal(lambda: read_blocked_addresses(path), [])
        wait_until_equal(lambda: [report["change"] for report in receiver.accepted_reports], ["opened", "closed"])
    assert receiver.accepted_reports[0]["evidence"][0]["names"] == ["updates.example"]
    assert [letter["cause"] for letter in read_records(broker, "dead")] == ["wrong_shape"] * 2
