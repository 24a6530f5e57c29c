"""The incident service on Kafka."""

import json
import math
import resource
from functools import partial

import pytest

from flowsieve.incidents import TopicArchive
from flowsieve.store import describe_record
from tests.alerts.samples import (
    ATTACKER_IP,
    aggregate_records,
    make_alert,
    make_burst,
    make_judgment,
    make_withdrawal,
    parse_json_lines,
)
from tests.incidents.support import (
    create_service,
    get_recent_second,
    read_blocked_addresses,
    read_latest_incidents,
    send_records,
    wait_until_aggregated,
)
from tests.support import (
    capture_cli,
    produce_messages,
    read_records,
    run_cli,
    run_service,
    wait_until,
    wait_until_equal,
)

# librdkafka's default partitioner differs from the detector's, so most of these records arrive outside their shard.
send_with_default_partitioner = partial(send_records, partitioner="consistent_random")


def get_ids(incidents):
    return {incident["id"] for incident in incidents}


def test_incident_opens_updates_and_closes_under_one_id(broker):
    alerts = make_burst(3, borderline=True)
    judgment = make_judgment(alerts[1], "A scan.")
    with run_service(create_service(), broker):
        send_with_default_partitioner(broker, alerts)
        wait_until_aggregated(broker, alerts, compare_status=True)
        send_with_default_partitioner(broker, [make_withdrawal(alerts[0])])
        send_with_default_partitioner(broker, [judgment], "judgments", ATTACKER_IP)
        produce_messages(broker, "alerts", [b"\xff", b"{}"])
        wait_until_aggregated(broker, [*alerts[1:], judgment], compare_status=True)
        send_with_default_partitioner(broker, [make_alert("much later", 10_000)])
        wait_until_equal(lambda: len(read_latest_incidents(broker)), 2)
    incident_id = aggregate_records(alerts)[0]["id"]
    reports = [report for report in read_records(broker, "incidents") if report["id"] == incident_id]
    assert [(report["change"], report["alerts"]) for report in reports[-2:]] == [("updated", 2), ("closed", 2)]
    assert reports[0]["change"] == "opened"
    assert [report["revision"] for report in reports] == sorted({report["revision"] for report in reports})
    assert sorted(letter["cause"] for letter in read_records(broker, "dead")) == ["not_json", "wrong_shape"]
    flows = describe_record(TopicArchive(broker), incident_id, 10)["flows"]
    assert flows == [alerts[1] | {"judgment": judgment}, alerts[2]]


def test_untimed_alerts_use_message_time_and_close_by_wall_clock(broker):
    def read_closed_reports():
        return [report for report in read_records(broker, "incidents") if report["status"] == "closed"]

    send_with_default_partitioner(broker, [make_alert(index, None, src_ip=None) for index in range(3)])
    with run_service(create_service(gap=1), broker):
        (report,) = wait_until(read_closed_reports)
    assert report["alerts"] == 3
    assert report["first_seen"] > "2025"
    assert len(describe_record(TopicArchive(broker), report["id"], 10)["flows"]) == 3


def test_full_disk_stops_service_and_restart_completes_file(broker, kafka, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (7000, 7000))

    alerts = [make_alert(index, src_ip=f"203.0.113.{index}") for index in range(60)]
    send_with_default_partitioner(broker, alerts)
    path = tmp_path / "incidents"
    command = ["incidents", *kafka, "--append-to", path, "--until-idle", "0.2"]
    failed_process = run_cli(*command, expected_exit_code=1, preexec_fn=limit_file_size)
    assert "Cannot write incidents" in failed_process.stderr
    capture_cli(*command)
    assert get_ids(parse_json_lines(path.read_bytes())) == get_ids(aggregate_records(alerts))


def test_unkeyed_alerts_in_several_partitions_form_one_incident(broker):
    for partition, alert in enumerate(make_burst(3)):
        produce_messages(broker, "alerts", [json.dumps(alert)], partition=partition)
    with run_service(create_service(), broker):
        wait_until_aggregated(broker, make_burst(3), compare_status=True)


def test_rebalances_crash_and_duplicates_change_no_incident(broker):
    rounds = [
        [alert for host in range(12) for alert in make_burst(5, f"10.0.0.{host}", 10 * round_index)]
        for round_index in range(4)
    ]
    sent_alerts = []

    def send_and_wait(new_alerts):
        """Send `new_alerts` after duplicates of all earlier alerts."""
        sent_alerts.extend(new_alerts)
        send_with_default_partitioner(broker, sent_alerts)
        wait_until_aggregated(broker, sent_alerts, compare_status=True)

    crashing_service, temporary_service, final_service = (
        create_service(checkpoint_interval=math.inf) for _ in range(3)
    )
    with pytest.raises(ZeroDivisionError), run_service(crashing_service, broker) as future:
        send_and_wait(rounds[0])
        with run_service(temporary_service, broker):
            send_and_wait(rounds[1])
        assert temporary_service.monitor.get_total("incident_alerts_total", outcome="counted") > 0
        send_and_wait(rounds[2])
        crashing_service.process_batch = lambda _: 1 / 0  # no checkpoint includes the third round
        wait_until(future.done)
    with run_service(final_service, broker):
        send_and_wait([*rounds[3], make_withdrawal(rounds[0][1]), make_withdrawal(rounds[2][1])])
    assert get_ids(read_records(broker, "incidents")) == get_ids(aggregate_records(sent_alerts))


def test_blocks_and_undelivered_reports_survive_restart(broker, receiver, tmp_path):
    path = tmp_path / "block.txt"
    receiver.default_status = 503
    send_with_default_partitioner(broker, make_burst(40, second=get_recent_second()))
    with run_service(create_service(path, receiver.url), broker):
        wait_until(lambda: receiver.request_headers)
        wait_until_equal(lambda: read_blocked_addresses(path), [ATTACKER_IP])
    path.unlink()
    receiver.default_status = 200
    with run_service(create_service(path, receiver.url), broker):
        wait_until(lambda: receiver.accepted_reports)
        wait_until(path.exists)
    assert path.read_text() == f"{ATTACKER_IP}\n"
    assert receiver.accepted_reports[-1]["alerts"] == 40


def test_commands_work_on_kafka_with_siem_format(broker, kafka, tmp_path):
    send_with_default_partitioner(broker, make_burst(5) + make_burst(2, "10.0.0.9"))
    (tmp_path / "allow").write_text("10.0.0.9")
    process = capture_cli("incidents", *kafka, "--until-idle", 0, "--format", "ocsf", "--allow", tmp_path / "allow")
    assert "Read 5 alerts and opened 1 incident;" in process.stderr
    assert "2 suppressed" in process.stderr
    (incident,) = parse_json_lines(capture_cli("lookup", *kafka, "--json").stdout)
    assert read_records(broker, "incidents")[-1]["finding_info"]["uid"] == incident["id"]
    assert "Marked 5 alerts" in capture_cli("feedback", "false", incident["id"], *kafka, cwd=tmp_path).stderr
