"""A model scores sampled records only if it was trained on them."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest

import flowsieve
from flowsieve.detector import Detector, DetectorSettings, ModelLoader
from flowsieve.detector.model_reloader import ModelReloader
from flowsieve.evaluation import evaluate_files
from flowsieve.flows import JSON, ReadOptions
from flowsieve.flows.dataset import read_dataset
from flowsieve.flows.sources import MessageReader, read_batches, read_messages
from flowsieve.model import Bundle
from tests.detector.helpers import poll_until_loaded, process_batch
from tests.flows.samples import SERVER_IP, ZEEK_RECORD, make_goflow_record, to_json_lines
from tests.support import produce_messages, read_records, run_cli, run_service, wait_until_equal

RELEASED_SAMPLED_BUNDLE = Path(__file__).parents[1] / "model" / "formats" / "1-sampled"
NFDUMP_RECORD = {"first": "2026-01-01T00:00:00.000", "last": "2026-01-01T00:00:01.000", "in_packets": 1, "in_bytes": 60}
NFDUMP_RECORD |= {"proto": 6, "src4_addr": "10.1.0.1", "dst4_addr": SERVER_IP, "src_port": 50000, "dst_port": 443}


def make_records(count, first_port=1024, **fields):
    """Return unanswered GoFlow2 records, of which every second one is a labelled attack with a single packet."""
    return [
        make_goflow_record(
            "10.1.0.1",
            first_port + index,
            SERVER_IP,
            443,
            index,
            index,
            1 if index % 2 else 3 + index % 9,
            60 + index,
            label=index % 2,
            **fields,
        )
        for index in range(count)
    ]


def write_records(directory, flow_records):
    (directory / "flows.json").write_text(to_json_lines(*flow_records))
    return directory / "flows.json"


@pytest.fixture(scope="module")
def sampled_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sampled")
    path = write_records(directory, make_records(200, sampling_rate=1000))
    flowsieve.train(path, out=directory / "model", features="flow", trials=0, test=path)
    return directory / "model"


@pytest.mark.parametrize(
    ("record", "is_sampled"),
    [
        (make_records(1, sampling_rate=1000)[0], True),
        (make_records(1, sampling_rate="1000")[0], True),
        (make_records(1, sampling_rate=1000, reply_packets=1, reply_bytes=60)[0], True),
        (make_records(1, type="SFLOW_5", sampling_rate=0)[0], True),
        (make_records(1, type=1)[0], True),
        (NFDUMP_RECORD | {"sampled": 1}, True),
        (ZEEK_RECORD | {"SAMPLING_INTERVAL": 100}, True),
        (NFDUMP_RECORD | {"sampled": 0}, False),
        *((make_records(1, sampling_rate=rate)[0], False) for rate in (0, 1, None)),
    ],
)
def test_reader_rejects_only_sampled_records(record, is_sampled, probe_model):
    reader = MessageReader(flowsieve.load(probe_model).plan.column_selection)
    batch = reader.read_lines(to_json_lines(record, ZEEK_RECORD).encode())
    assert [rejection.cause for rejection in batch.rejections] == (["sampled"] if is_sampled else [])
    assert batch.frame.height == (1 if is_sampled else 2)


def test_detector_dead_letters_sampled_records_with_remedy(probe_model, broker):
    detector = Detector(DetectorSettings(probe_model))
    produce_messages(broker, "flows", to_json_lines(*make_records(400, sampling_rate=1000)).encode().splitlines())
    with run_service(detector, broker):
        wait_until_equal(lambda: detector.monitor.get_total("dead_letters_total", cause="sampled"), 400)
    letters = read_records(broker, "dead")
    assert len(letters) == 400 and "train a model on its sampled records" in letters[0]["detail"]
    assert not read_records(broker, "alerts") and not read_records(broker, "oneway")


def test_score_evaluate_and_api_reject_and_count_sampled_records(probe_model, tmp_path):
    flow_records = make_records(30, sampling_rate=1000) + make_records(10, first_port=5000, sampling_rate=1)
    path = write_records(tmp_path, flow_records)
    model = flowsieve.load(probe_model)
    result = run_cli("score", probe_model, path, "--all")
    assert len(result.stdout.splitlines()) == 10 and "30 rejected as sampled" in result.stderr
    evaluation = evaluate_files(model, [path], ReadOptions())
    assert (len(evaluation.true_labels), evaluation.skipped_count) == (10, 30)
    with pytest.raises(flowsieve.InputError, match=r"30 of 40 rows .* sampled traffic"):
        model.score(pl.DataFrame(flow_records))


@pytest.mark.parametrize(("request_rate", "reply_rate"), [(100, 100), (100, 1), (1, 100)])
def test_pair_is_sampled_if_either_direction_is_sampled(request_rate, reply_rate, probe_model, tmp_path):
    request = make_goflow_record("10.1.0.1", 50000, SERVER_IP, 443, sampling_rate=request_rate)
    reply = make_goflow_record(SERVER_IP, 443, "10.1.0.1", 50000, 0.01, 0.01, flags=18, sampling_rate=reply_rate)
    path = write_records(tmp_path, [request, reply, *make_records(1)])
    model = flowsieve.load(probe_model)
    replayed_lines = "\n".join(text for batch in read_messages([path]) for text in batch.frame[JSON])
    for batches in (
        read_batches([path], model.plan.column_selection),
        [MessageReader(model.plan.column_selection).read_lines(replayed_lines.encode())],
    ):
        assert [rejection.cause for batch in batches for rejection in batch.rejections] == ["sampled"]
    with pytest.raises(flowsieve.InputError, match="2 of 2 rows"):
        model.score(pl.DataFrame([request, reply]))


def test_sampled_model_scores_sampled_records(sampled_model):
    flow_records = make_records(20, sampling_rate=1000, reply_packets=0, reply_bytes=0)
    outputs = process_batch(
        Detector(DetectorSettings(sampled_model)), to_json_lines(*flow_records).encode().splitlines()
    )
    assert len(outputs["alerts"]) == 10 and not outputs["dead"]


def test_format_1_sampled_model_scores_sampled_records():
    expected = json.loads((RELEASED_SAMPLED_BUNDLE / "expected.json").read_text())
    model = flowsieve.load(RELEASED_SAMPLED_BUNDLE / "model")
    assert model.id == expected["model"]
    assert model.score(pl.DataFrame(make_records(4, sampling_rate=1000)))["verdict"].to_list() == expected["verdicts"]


@pytest.mark.parametrize(("sampled_count", "expected_row_count"), [(9, 91), (10, 100)])
def test_dataset_keeps_sampled_flows_at_10_percent_or_more(sampled_count, expected_row_count, tmp_path):
    unsampled_records = make_records(100 - sampled_count, first_port=5000, sampling_rate=1)
    dataset = read_dataset(
        [write_records(tmp_path, make_records(sampled_count, sampling_rate=1000) + unsampled_records)]
    )
    assert dataset.frame.height == expected_row_count
    assert dataset.has_sampled_flows == (expected_row_count == 100)


def test_reloader_refuses_unsampled_model_for_sampled_traffic(sampled_model, probe_model, tmp_path):
    directory = shutil.copytree(sampled_model, tmp_path / "live")
    reloader = ModelReloader(directory, ModelLoader(), poll_interval=0)
    Bundle.read(probe_model).publish(directory)
    recent_lines = to_json_lines(*make_records(2, sampling_rate=1000)).encode()
    assert poll_until_loaded(reloader, recent_lines) == "refused"
