"""Data stored by a release must open in every later one. Each directory of formats/ is frozen: add, never edit."""

import json
import shutil
from pathlib import Path

import pytest

from flowsieve.detector import ModelLoader
from flowsieve.model.storage import FORMAT_VERSION
from flowsieve.router import EnsembleConfig, FeedbackSource, VerdictEnsemble
from tests.support import run_cli


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def directory(request, tmp_path):
    """A copy of the fixture of one format version."""
    return shutil.copytree(Path(__file__).parent / "formats" / str(request.param), tmp_path / "stored")


@pytest.fixture
def expected_records(directory):
    """The output of `score --all` in the release that stored the fixture."""
    return parse_json_lines((directory / "scored.jsonl").read_text())


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_stored_bundle_scores_unchanged(directory, expected_records):
    records = parse_json_lines(run_cli("score", directory / "model", directory / "simulated.csv", "--all").stdout)
    for actual, expected in zip(records, expected_records, strict=True):
        assert actual["score"] == pytest.approx(expected["score"], abs=1e-6)
        for name in ("verdict", "category", "borderline", "model", "reasons"):
            assert actual[name] == expected[name]


def test_stored_bundle_loads_in_detector_and_router(directory, expected_records):
    expected_id = expected_records[0]["model"]
    assert ModelLoader().load_bundle(directory / "model").model.id == expected_id
    ensemble = VerdictEnsemble.load(directory / "model", EnsembleConfig(), FeedbackSource(directory / "marks.sqlite"))
    assert ensemble.model.id == expected_id


def test_stored_feedback_is_complete(directory, expected_records):
    (mark,) = parse_json_lines(run_cli("feedback", "list", "--store", directory / "marks.sqlite").stdout)
    (alert,) = [record for record in expected_records if record["verdict"] == "attack"]
    assert (mark["alert"], mark["attack"], mark["flow"]) == (alert["id"], False, alert["flow"])
