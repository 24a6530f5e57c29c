import json

import msgspec
import polars as pl
import pytest

from flowsieve.detector import Detector, DetectorSettings
from flowsieve.detector.metrics import MAX_SENSORS
from flowsieve.records import ALERT_FIELDS, BorderlineMessage
from tests.alerts.samples import parse_json_lines
from tests.detector.helpers import encode_json_lines, process_batch
from tests.support import FakeClock, produce_messages, read_records, run_cli


def index_comparable_fields(alerts):
    """Return `alerts` by id, without the replay marker and the field that depends on the order of arrival."""
    return {
        alert["id"]: {name: value for name, value in alert.items() if name not in ("replay", "source_flows")}
        for alert in alerts
    }


def strip_incarnation(alert_id):
    return alert_id.rpartition(":")[0]


def assert_detect_matches_score(bundle, path, broker, kafka, *replay_options):
    """Replay `path`, assert that `detect` and `score` give the same alerts, and return the summary of `detect`."""
    run_cli("replay", path, *kafka, *replay_options)
    detect_process = run_cli("detect", bundle, *kafka, "--until-idle", "0.5")
    expected_alerts = parse_json_lines(run_cli("score", bundle, path).stdout)
    alerts = read_records(broker, "alerts")
    assert len(alerts) == len(expected_alerts) > 0
    assert index_comparable_fields(alerts) == index_comparable_fields(expected_alerts)
    assert all(alert["replay"] for alert in alerts)
    return detect_process.stderr


def test_detect_matches_score_and_uses_labels_only_for_metrics(bundle, simulated, broker, kafka):
    path = simulated / "test.csv"
    summary = assert_detect_matches_score(bundle, path, broker, kafka, "--lines", "7", "--shuffle")
    label_by_flow_id = dict(pl.read_csv(path).select(pl.col("id").cast(str), "label").rows())
    true_positive_count = sum(label_by_flow_id[alert["flow_id"]] for alert in read_records(broker, "alerts"))
    assert f"caught {true_positive_count:,} of {sum(label_by_flow_id.values()):,}" in summary
    borderline_messages = read_records(broker, "borderline")
    assert f"({len(borderline_messages)} borderline)" in summary
    assert {message["verdict"] for message in borderline_messages} == {"attack", "benign"}
    assert "attack_cat" not in json.dumps(borderline_messages)


@pytest.mark.usefixtures("apache_kafka")
def test_detect_scores_unsw_nb15_and_drifts_only_after_shift(data, broker, kafka, tmp_path):
    model_directory = tmp_path / "model"
    test_path = data / "unsw-nb15/test.csv"
    run_cli("train", data / "unsw-nb15/train.csv", "--out", model_directory, "--trials", "0")
    assert "Scored 20,532 flows" in assert_detect_matches_score(model_directory, test_path, broker, kafka)

    detector = Detector(DetectorSettings(model_directory))
    test_flows = pl.read_csv(test_path, infer_schema_length=None)
    for batch in test_flows.sample(fraction=1, shuffle=True, seed=0).iter_slices(1000):
        process_batch(detector, encode_json_lines(batch))
        assert detector.monitor.get_total("drifted_features") == 0
        assert detector.monitor.get_total("score_drift") < 0.1
    process_batch(detector, encode_json_lines(test_flows.filter(proto="udp").head(10_000)))
    assert detector.monitor.get_total("drifted_features") > 5


def test_detector_counts_inline_labels_and_omits_them_from_output(bundle, simulated, flows):
    detector = Detector(DetectorSettings(bundle))
    labelled_flows = pl.read_csv(simulated / "test.csv", infer_schema_length=None)
    outputs = process_batch(detector, encode_json_lines(labelled_flows))
    assert outputs == process_batch(Detector(DetectorSettings(bundle)), encode_json_lines(flows))
    assert detector.monitor.get_total("labelled_flows_total") == flows.height


def test_detector_output_conforms_to_record_definitions(bundle, flows):
    outputs = process_batch(Detector(DetectorSettings(bundle)), encode_json_lines(flows))
    assert outputs["alerts"] and outputs["borderline"]
    for alert in outputs["alerts"]:
        assert list(alert) == [name for name in ALERT_FIELDS if name in alert]
    for message in outputs["borderline"]:
        assert list(message) == [name for name in BorderlineMessage.__struct_fields__ if name in message]
        decoded_message = msgspec.json.decode(json.dumps(message), type=BorderlineMessage)
        assert json.loads(bytes(decoded_message.record)) == message["record"]


def test_detector_dead_letters_only_invalid_lines(bundle, flows):
    valid_lines = encode_json_lines(flows.head(300))
    flow = json.loads(valid_lines[0])
    cause_by_invalid_line = {
        b"\xff\xfe": "not_json",
        valid_lines[0][:-20]: "not_json",
        b"[1, 2]": "wrong_shape",
        b"[" * 100_000: "too_deep",
        b"{}": "missing_field",
        json.dumps(flow | {"sbytes": "many"}).encode(): "bad_value",
        json.dumps(flow | {"sbytes": {"a": 1}}).encode(): "bad_value",
    }
    invalid_lines = list(cause_by_invalid_line)
    mixed_message = b"\n".join([valid_lines[-1], *invalid_lines[:3]])
    outputs = process_batch(Detector(DetectorSettings(bundle)), [*valid_lines[:-1], mixed_message, *invalid_lines[3:]])
    assert outputs["alerts"] == process_batch(Detector(DetectorSettings(bundle)), valid_lines)["alerts"]
    assert [letter["cause"] for letter in outputs["dead"]] == list(cause_by_invalid_line.values())
    assert [strip_incarnation(letter["id"]) for letter in outputs["dead"]][2:4] == ["t:0:299:3", "t:0:300:0"]
    assert "sbytes" in outputs["dead"][-1]["detail"]


@pytest.mark.parametrize("value", ["null", "NaN", "1e999", "-1e308", pytest.param("1" + "0" * 400, id="401 digits")])
def test_detector_writes_valid_json_for_missing_and_huge_numbers(bundle, flows, value):
    template_lines = encode_json_lines(flows.with_columns(sbytes=pl.lit("@@")))
    detector = Detector(DetectorSettings(bundle))
    outputs = process_batch(detector, [line.replace(b'"@@"', value.encode()) for line in template_lines])
    assert detector.monitor.get_total("flows_total") == flows.height
    assert len(outputs["alerts"]) == detector.monitor.get_total("attacks_total") > 0


def test_borderline_message_escapes_flow_text(bundle, flows):
    text = 'x"},\\\n{\u2028\x1b'
    lines = encode_json_lines(flows.head(1).with_columns(service=pl.lit(text)))
    (message,) = process_batch(Detector(DetectorSettings(bundle)), lines)["borderline"]
    assert message["flow"]["service"] == message["record"]["service"] == text


def test_detector_limits_borderline_rate_and_counts_excess(bundle, flows):
    clock = FakeClock()
    detector = Detector(DetectorSettings(bundle, borderline_rate=1), clock)
    lines = encode_json_lines(flows.with_columns(service=pl.lit("novel")))
    assert len(process_batch(detector, lines)["borderline"]) == 60
    assert detector.monitor.get_total("borderline_over_cap_total") == flows.height - 60
    clock.advance_time(5)
    assert len(process_batch(detector, lines)["borderline"]) == 5
    clock.advance_time(3600)
    assert len(process_batch(detector, lines)["borderline"]) == 60


def test_detector_suppresses_and_counts_allowed_alerts(bundle, flows, tmp_path):
    lines = encode_json_lines(flows)
    all_alerts = process_batch(Detector(DetectorSettings(bundle)), lines)["alerts"]
    allowed_source = all_alerts[0]["src_ip"]
    (tmp_path / "allow.csv").write_text(f"source\n{allowed_source}\n")
    detector = Detector(DetectorSettings(bundle, allowlist_path=tmp_path / "allow.csv"))
    alerts = process_batch(detector, lines)["alerts"]
    assert alerts == [alert for alert in all_alerts if alert["src_ip"] != allowed_source]
    assert detector.monitor.get_total("suppressed_alerts_total") == len(all_alerts) - len(alerts)


def test_metrics_bound_sensor_and_label_cardinality(bundle, flows):
    detector = Detector(DetectorSettings(bundle))
    distinct_flows = flows.with_columns(sensor=pl.format("s{}", "id"), attack_cat=pl.format("a{}", "id"))
    process_batch(detector, encode_json_lines(distinct_flows))
    samples_by_metric = {metric.name: metric.samples for metric in detector.monitor.registry.collect()}
    assert len(samples_by_metric["flowsieve_flows"]) == MAX_SENSORS + 1
    assert {sample.labels["actual"] for sample in samples_by_metric["flowsieve_labelled_flows"]} == {"other"}


def test_dead_letters_are_summarized_and_replayed_with_original_ids(bundle, flows, broker, kafka, tmp_path):
    expected_alerts = process_batch(Detector(DetectorSettings(bundle)), encode_json_lines(flows.head(200)))["alerts"]
    renamed_lines = encode_json_lines(flows.head(200).rename({"sbytes": "sent"}))
    produce_messages(broker, "flows", [*renamed_lines, b"junk"], partition=0)
    detect_arguments = ["detect", bundle, *kafka, "--until-idle", "0.5"]

    def count_pending_letters():
        summary = json.loads(run_cli("dead", "summary", *kafka, "--json").stdout)
        return {row["cause"]: row["count"] for row in summary}

    run_cli(*detect_arguments)
    assert count_pending_letters() == {"missing_field": 200, "not_json": 1}

    (tmp_path / "mapping.toml").write_text('[rename]\nsent = "sbytes"\n')
    assert "Sent 200" in run_cli("dead", "replay", *kafka, "--cause", "missing_field").stderr
    run_cli(*detect_arguments, "--mapping", tmp_path / "mapping.toml")
    assert count_pending_letters() == {"not_json": 1}
    topic_prefix = f"{broker.get_topic_name('flows')}:"
    expected_ids = {strip_incarnation(alert["id"]).replace("t:", topic_prefix, 1) for alert in expected_alerts}
    assert {strip_incarnation(alert["id"]) for alert in read_records(broker, "alerts")} == expected_ids
