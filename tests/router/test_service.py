"""The router service, with borderline messages that the real detector wrote."""

import json
import threading

from flowsieve.router import (
    FeedbackSource,
    open_feedback,
)
from flowsieve.router.calibration import CALIBRATION_FILE
from flowsieve.router.service import BATCH_INTERVAL
from flowsieve.store import StoreUnavailableError, get_mark_number, open_store, set_triage_state
from tests.alerts.samples import make_burst
from tests.router.driver import (
    ALWAYS_ATTACK,
    PARTITION,
    RouterDriver,
    get_kafka_options,
    get_values,
    select_fields,
    write_calibration,
    write_llm_calibration,
)
from tests.store.support import store_records
from tests.support import read_records, run_cli, wait_until, wait_until_equal
from tests.tcp_proxy import proxy_database


def test_router_writes_advisory_judgments_without_a_calibration(bundle, messages):
    driver = RouterDriver(bundle).run_until_idle(messages)
    field_names = "id", "verdict", "score"
    assert select_fields(driver.judgments, *field_names) == select_fields(messages, *field_names)
    for judgment in driver.judgments:
        assert judgment["advisory"] and judgment["why_not"] == "no_llm" and len(judgment["precedents"]) == 4
    assert not driver.alerts


def test_router_buffers_messages_for_the_batch_interval(bundle, messages):
    driver = RouterDriver(bundle)
    driver.process_batch()
    driver.process_batch(messages, elapsed_seconds=BATCH_INTERVAL / 2)
    assert not driver.judgments and driver.router.get_commit_limits() == {PARTITION: 0}
    driver.process_batch()
    assert len(driver.judgments) == len(messages) and not driver.router.get_commit_limits()


def test_router_revises_alerts_after_reloading_a_calibration(model_directory, messages, benign_messages, ensemble):
    driver = RouterDriver(model_directory)
    write_calibration(model_directory, ensemble.model.id, ALWAYS_ATTACK)
    driver.run_until_idle(messages)
    assert select_fields(driver.alerts, "id", "flow", "score") == select_fields(benign_messages, "id", "flow", "score")
    for alert in driver.alerts:
        assert (alert["revision"], alert["verdict"]) == (1, "attack") and alert["reasons"] and "record" not in alert
        assert alert["category"] in set(ensemble.model.classes) - {"Normal"}
    assert sum(get_values(driver.judgments, "revised")) == len(benign_messages)
    assert driver.router.monitor.get_total("revisions_total") == len(benign_messages)


def test_revision_keeps_the_time_that_the_detector_read(model_directory, benign_messages, ensemble):
    write_calibration(model_directory, ensemble.model.id, ALWAYS_ATTACK)
    message = benign_messages[0] | {"time": "2026-01-05T10:00:00.250000Z"}
    assert get_values(RouterDriver(model_directory).run_until_idle([message]).alerts, "time") == [message["time"]]


def test_router_keeps_its_calibration_if_a_reload_fails(model_directory, benign_messages, ensemble, caplog):
    write_calibration(model_directory, ensemble.model.id, ALWAYS_ATTACK)
    driver = RouterDriver(model_directory)
    (model_directory / CALIBRATION_FILE).write_text("{")
    assert len(driver.run_until_idle(benign_messages).alerts) == len(benign_messages)
    assert caplog.text.count("Keeping model") == 1


def test_router_applies_the_allowlist_and_format_to_revisions(model_directory, benign_messages, ensemble, tmp_path):
    write_calibration(model_directory, ensemble.model.id, ALWAYS_ATTACK)
    allowed_ip = benign_messages[0]["src_ip"]
    (tmp_path / "allow.txt").write_text(allowed_ip)
    driver = RouterDriver(model_directory, output_format="ecs", allowlist_path=tmp_path / "allow.txt")
    driver.run_until_idle(benign_messages)
    endpoints = select_fields(benign_messages, "src_ip", "dst_ip")
    expected_ips = [src_ip for src_ip, dst_ip in endpoints if allowed_ip not in (src_ip, dst_ip)]
    assert expected_ips and [alert["source"]["ip"] for alert in driver.alerts] == expected_ips


def test_router_uses_new_feedback_as_the_nearest_precedent(bundle, attack_messages, tmp_path):
    message = attack_messages[0]
    feedback_path = tmp_path / "feedback.db"
    driver = RouterDriver(bundle, feedback=FeedbackSource(feedback_path))
    (tmp_path / "alerts.jsonl").write_text(json.dumps(message) + "\n")
    run_cli("feedback", "false", message["id"], "--alerts", tmp_path / "alerts.jsonl", "--store", feedback_path)
    (judgment,) = driver.run_until_idle([message]).judgments
    assert judgment["precedents"][0]["feedback"] and judgment["vote_verdict"] == "benign"


def test_router_reloads_for_marks_in_a_store_but_not_for_incidents(bundle, attack_messages, store, store_location):
    message = attack_messages[0]
    with open_feedback(store_location, watch=True, poll_interval=0.01) as feedback:
        driver = RouterDriver(bundle, feedback=feedback)

        def is_mark_nearest():
            return driver.run_until_idle([message]).judgments[-1]["precedents"][0]["feedback"]

        initial_version, initial_mark_number = feedback.get_version(), get_mark_number(store)
        (incident,) = store_records(store, [message])
        set_triage_state(store, [incident.id], "acknowledged", None, "analyst")
        assert (feedback.get_version(), get_mark_number(store)) == (initial_version, initial_mark_number)
        set_triage_state(store, [incident.id], "false_positive", None, "analyst")
        wait_until_equal(is_mark_nearest, True)
        set_triage_state(store, [incident.id], "new", None, "analyst")
        wait_until_equal(is_mark_nearest, False)


def test_marks_are_read_once_an_unavailable_store_returns(postgres_url, caplog):
    with open_store(postgres_url) as store, proxy_database(postgres_url) as (proxy, proxied_url):
        (incident,) = store_records(store, make_burst(3))
        set_triage_state(store, [incident.id], "false_positive", None, "analyst")
        proxy.drop_connections()
        with open_feedback(proxied_url, watch=True, poll_interval=0.01) as feedback:
            assert feedback.read_marks() == []
            proxy.resume_forwarding()
            wait_until_equal(lambda: len(feedback.read_marks()), 3)
    assert caplog.text.count("Cannot read new marks") == 1


def test_poll_that_fails_during_a_stop_logs_no_warning(postgres_url, caplog, monkeypatch):
    polling_threads = []

    def fail_after_stop(_store):
        polling_threads.append(threading.current_thread())
        feedback._is_stopped.wait()
        raise StoreUnavailableError("the server closed the connection")

    with open_feedback(postgres_url, watch=True, poll_interval=0.01) as feedback:
        monkeypatch.setattr("flowsieve.store.get_mark_number", fail_after_stop)
        wait_until(lambda: polling_threads)
    polling_threads[0].join()
    assert "Cannot read new marks" not in caplog.text


def test_calibration_applies_only_to_its_model_threshold_and_band(model_directory, benign_messages, ensemble):
    message = benign_messages[0]
    write_calibration(model_directory, "another", ALWAYS_ATTACK)
    assert not RouterDriver(model_directory).run_until_idle([message]).alerts
    write_calibration(model_directory, ensemble.model.id, ALWAYS_ATTACK)
    mismatched_messages = [message | {"model": "x"}, message | {"threshold": 0.999}, message | {"score": 0.0}]
    driver = RouterDriver(model_directory).run_until_idle(mismatched_messages)
    assert get_values(driver.judgments, "advisory") == [True] * 3 and not driver.alerts


def test_llm_decides_only_with_a_matching_calibration(model_directory, messages, attack_messages, scripted_llm):
    scripted_llm.get_attack_logit = lambda _: -3
    driver = RouterDriver(model_directory, scripted_llm).run_until_idle(messages)
    assert set(get_values(driver.judgments, "llm_verdict")) == {"benign"} and not driver.alerts

    write_llm_calibration(model_directory, scripted_llm)
    alerts = RouterDriver(model_directory, scripted_llm).run_until_idle(messages).alerts
    assert set(get_values(alerts, "id")) == set(get_values(attack_messages, "id"))
    assert set(select_fields(alerts, "verdict", "category")) == {("benign", "Normal")}

    scripted_llm.fingerprint = "other weights"
    assert not RouterDriver(model_directory, scripted_llm).run_until_idle(messages).alerts


def test_router_sends_only_invalid_messages_to_dead_letters(bundle, messages):
    valid_message = messages[0]

    def replace_record(record_json):
        return json.dumps(valid_message | {"record": "RECORD"}).encode().replace(b'"RECORD"', record_json)

    invalid_messages = [
        (b"\xff{", "not_json"),
        (replace_record(b'{"proto":"\xff"}'), "not_json"),
        ([1], "wrong_shape"),
        ({"id": "x"}, "missing_field"),
        (valid_message | {"score": "high"}, "bad_value"),
        (valid_message | {"record": {}}, "missing_field"),
        (valid_message | {"record": 3}, "wrong_shape"),
        (replace_record(b"[" * 500 + b"]" * 500), "too_deep"),
    ]
    values, expected_causes = zip(*invalid_messages, strict=True)
    driver = RouterDriver(bundle).run_until_idle([*values, valid_message])
    assert get_values(driver.judgments, "id") == [valid_message["id"]]
    assert sorted(select_fields(driver.dead_letters, "offset", "cause")) == list(enumerate(expected_causes))


def test_route_command_judges_every_flow_with_a_real_llm(bundle, detector_broker, messages, gguf):
    command = "route", bundle, *get_kafka_options(detector_broker), "--until-idle", 0
    stderr = run_cli(*command, "--llm", gguf, "--llm-threads", 1, "--notes", "--queue", 1, "--wait", 60).stderr
    records = read_records(detector_broker, "judgments")
    judgments = [judgment for judgment in records if not judgment.get("pending")]
    assert sorted(get_values(judgments, "id")) == sorted(get_values(messages, "id"))
    llm_judgments = [judgment for judgment in judgments if judgment["asked"]]
    assert llm_judgments
    for judgment in llm_judgments:
        assert 0 <= judgment["llm_probability"] <= 1 and judgment["llm_verdict"] in judgment["note"]
        assert ("dissents" in judgment["note"]) == (judgment["llm_verdict"] != judgment["verdict"])
    assert "advisory" in stderr and f"{len(messages)} judgments" in stderr

    second_stderr = run_cli(*command).stderr
    assert "\n0 judgments" in second_stderr and "vote alone" in second_stderr
