import json
import os
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from flowsieve.detector import Detector, DetectorSettings
from tests.support import produce_messages, read_records, require_env_path, run_cli, run_service, wait_until_at_least

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def real_kafka():
    require_env_path("FLOWSIEVE_TEST_KAFKA", "an Apache Kafka broker, since these clients cannot use the embedded one")


@pytest.fixture(scope="module")
def expected_categories(bundle, simulated):
    """The category that `score` gives each attack, by the flow's own id."""
    lines = run_cli("score", bundle, simulated / "test.csv").stdout.splitlines()
    assert len(lines) > 100
    return {alert["flow_id"]: alert["category"] for alert in map(json.loads, lines)}


def test_kafka_python_example_matches_score(broker, kafka, bundle, simulated, expected_categories):
    with run_service(Detector(DetectorSettings(bundle)), broker):
        example = [sys.executable, EXAMPLES / "feed_with_kafka_python.py", simulated / "test.csv", *kafka]
        process = subprocess.run([*example, "--wait", "3"], capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    assert dict(line.split("\t")[:2] for line in process.stdout.splitlines()) == expected_categories


def test_faust_example_matches_score_and_skips_bad_messages(broker, bundle, simulated, expected_categories, tmp_path):
    (packages,) = require_env_path("FLOWSIEVE_TEST_FAUST", "an environment with Faust").glob(
        "lib/python*/site-packages"
    )
    flows = pl.read_csv(simulated / "test.csv").write_ndjson().encode().splitlines()
    produce_messages(broker, "flows", [b"{broken", *flows[:900], b'{"dur": "long"}', b"[1]", *flows[900:]])
    broker.ensure_topics(["faust-alerts"], 1)
    variables = {"PYTHONPATH": packages, "MODEL": bundle, "BOOTSTRAP": broker.bootstrap, "PREFIX": broker.prefix}
    command = [sys.executable, EXAMPLES / "score_in_faust.py", "worker", "--without-web", "--web-bind", "127.0.0.1"]
    with (tmp_path / "log").open("w") as log:
        worker = subprocess.Popen(command, env=os.environ | variables, cwd=tmp_path, stdout=log, stderr=log)

    def count_alerts():
        assert worker.poll() is None, (tmp_path / "log").read_text()
        return len(read_records(broker, "faust-alerts"))

    try:
        wait_until_at_least(count_alerts, len(expected_categories), 120)
    finally:
        worker.kill()
        worker.wait()
    actual_categories = {str(alert["flow"]["id"]): alert["category"] for alert in read_records(broker, "faust-alerts")}
    assert actual_categories == expected_categories, (tmp_path / "log").read_text()
