import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import polars as pl
import pytest

import flowsieve
from flowsieve.detector import Detector, DetectorSettings, ModelLoader
from flowsieve.detector.model_reloader import ModelReloader
from flowsieve.model import ONNX_FILE, Bundle
from flowsieve.router.calibration import Calibration
from tests.detector.helpers import encode_json_lines, poll_until_loaded, process_batch, process_until_reload
from tests.support import produce_messages, read_records, run_service, wait_until_at_least, wait_until_equal


@pytest.fixture
def live_directory(bundle, tmp_path):
    """A copy of the shared bundle, which the test may replace."""
    return shutil.copytree(bundle, tmp_path / "live")


@pytest.fixture
def strict_bundle(bundle):
    """The shared bundle with a false-alarm budget of 0, which gives it another model id."""
    decision = Bundle.read(bundle).manifest.decision.model_copy(update={"budget": 0.0})
    return read_modified_bundle(bundle, decision=decision)


@pytest.fixture
def reloader(live_directory):
    return ModelReloader(live_directory, ModelLoader(), poll_interval=0)


def read_modified_bundle(directory, **manifest_fields):
    original = Bundle.read(directory)
    return Bundle(original.manifest.model_copy(update=manifest_fields), original.files)


def create_detector(model_directory):
    return Detector(DetectorSettings(model_directory, reload_poll_interval=0))


def test_detector_swaps_model_under_load_without_losing_flows(live_directory, strict_bundle, flows, broker):
    detector = Detector(DetectorSettings(live_directory))
    get_flow_count = partial(detector.monitor.get_total, "flows_total")
    original_id = flowsieve.load(live_directory).id
    sent_count = 0
    with run_service(detector, broker):
        for batch_index in range(200):
            has_swapped = detector.monitor.get_total("model_info", model=strict_bundle.id)
            produce_messages(broker, "flows", encode_json_lines(flows.head(100)))
            sent_count += 100
            if batch_index == 0:
                wait_until_at_least(get_flow_count, 1)
                strict_bundle.publish(live_directory)
            wait_until_equal(get_flow_count, sent_count)
            if has_swapped:
                break
    alerts = read_records(broker, "alerts")
    assert {alert["model"] for alert in alerts} == {original_id, strict_bundle.id}
    assert len({alert["id"] for alert in alerts}) == len(alerts) == detector.monitor.get_total("attacks_total")


def test_detector_refuses_damaged_bundle_until_repaired(live_directory, strict_bundle, flows, caplog):
    detector = create_detector(live_directory)
    lines = encode_json_lines(flows.head(100))
    original_id = process_batch(detector, lines)["alerts"][0]["model"]

    (live_directory / ONNX_FILE).write_bytes(b"half")
    process_until_reload(detector, lines, "refused")
    assert process_batch(detector, lines)["alerts"][0]["model"] == original_id
    assert "does not match its checksum" in caplog.text
    assert detector.monitor.get_total("model_reload_failed") == 1

    strict_bundle.publish(live_directory)
    process_until_reload(detector, lines, "swapped")
    assert detector.monitor.get_total("model_reload_failed") == 0


def test_detector_refuses_model_with_input_missing_from_flows(live_directory, flows, simulated, caplog):
    detector = create_detector(live_directory)
    lines = encode_json_lines(flows.head(100))
    training_flows = pl.read_csv(simulated / "train.csv", infer_schema_length=None).head(1500)
    flowsieve.train(training_flows.rename({"sbytes": "volume"}), out=live_directory, trials=0)
    process_until_reload(detector, lines, "refused")
    assert "volume" in caplog.text
    assert not process_batch(detector, lines)["dead"]


def test_restored_model_clears_failure_and_keeps_drift_window(live_directory, flows):
    detector = create_detector(live_directory)
    lines = encode_json_lines(flows.with_columns(service=pl.lit("novel")))
    for _ in range(3):  # enough flows to fill the drift window
        process_batch(detector, lines)
    assert detector.monitor.get_total("unseen_category_ratio") == 1

    original_onnx = (live_directory / ONNX_FILE).read_bytes()
    (live_directory / ONNX_FILE).write_bytes(b"half")
    process_until_reload(detector, [], "refused")
    (live_directory / ONNX_FILE).write_bytes(original_onnx)
    process_until_reload(detector, [], "swapped")
    assert detector.monitor.get_total("model_reload_failed") == 0
    assert detector.monitor.get_total("unseen_category_ratio") == 1


def test_shadow_model_counts_disagreement_and_changes_no_output(bundle, strict_bundle, flows, tmp_path):
    shadow_directory = tmp_path / "shadow"
    strict_bundle.publish(shadow_directory)
    lines = encode_json_lines(flows)
    detector = Detector(DetectorSettings(bundle, shadow_directory=shadow_directory))
    outputs = process_batch(detector, lines)
    assert outputs == process_batch(Detector(DetectorSettings(bundle)), lines)

    shadow_alert_count = len(process_batch(Detector(DetectorSettings(shadow_directory)), lines)["alerts"])
    get_flow_count = partial(detector.monitor.get_total, "shadow_flows_total")
    assert get_flow_count(live="attack", shadow="benign") == len(outputs["alerts"]) - shadow_alert_count > 0
    assert get_flow_count(live="attack", shadow="attack") == shadow_alert_count
    assert get_flow_count() == flows.height


def test_shadow_outcomes_equal_those_of_each_model_alone(bundle, strict_bundle, simulated, flows, tmp_path):
    shadow_directory = tmp_path / "shadow"
    strict_bundle.publish(shadow_directory)
    labelled_flows = pl.read_csv(simulated / "test.csv", infer_schema_length=None)
    lines = encode_json_lines(labelled_flows) + encode_json_lines(flows)
    detector = Detector(DetectorSettings(bundle, shadow_directory=shadow_directory))
    promoted_detector = Detector(DetectorSettings(shadow_directory))
    for role, reference in (("live", detector), ("shadow", promoted_detector)):
        process_batch(reference, lines)
        assert detector.monitor.get_total("shadow_outcomes_total", role=role) == flows.height
        for outcome in ("true_positive", "false_positive", "true_negative", "false_negative"):
            expected_count = reference.monitor.get_total("outcomes_total", outcome=outcome)
            assert detector.monitor.get_total("shadow_outcomes_total", role=role, outcome=outcome) == expected_count


def test_reloader_ignores_files_outside_bundle(reloader, live_directory):
    calibration = Calibration(model=reloader.current.model.id, source="", flags={}, results=(), vote=None, llm=None)
    calibration.write(live_directory)
    (live_directory / "detector.log").write_text("a line\n")
    assert reloader.poll_for_update(b"") is None
    assert not reloader.is_loading


def test_reloader_keeps_current_model_when_republished(reloader, live_directory):
    original = reloader.current
    read_modified_bundle(live_directory, training={"time": "later"}).publish(live_directory)
    assert poll_until_loaded(reloader) is None
    assert reloader.current is original


def test_reloader_retries_partly_copied_bundle(reloader, live_directory, strict_bundle, tmp_path):
    strict_bundle.publish(tmp_path / "new")
    shutil.copytree(tmp_path / "new", live_directory, dirs_exist_ok=True)
    (live_directory / "report.html").write_text("half")
    assert poll_until_loaded(reloader) == "refused"
    shutil.copy(tmp_path / "new" / "report.html", live_directory)
    assert poll_until_loaded(reloader) == "swapped"
    assert reloader.current.model.id == strict_bundle.id


def test_reloader_never_fails_during_continuous_publication(reloader, live_directory, strict_bundle):
    bundles = [Bundle.read(live_directory), strict_bundle] * 20
    results = []
    with ThreadPoolExecutor(1) as executor:
        publication = executor.submit(lambda: [bundle.publish(live_directory) for bundle in bundles])
        while not publication.done():
            results.append(poll_until_loaded(reloader))
        publication.result()
    results.append(poll_until_loaded(reloader))
    assert "refused" not in results
    assert reloader.current.model.id == strict_bundle.id
