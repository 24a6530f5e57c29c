"""The small commands that a deployment uses."""

import json

import polars as pl
import pytest

from flowsieve.demo import simulate_flows
from flowsieve.kafka import TOPICS
from tests.support import capture_cli, require_env_path


def test_topics_sets_retention_and_keeps_existing_topics(kafka, prefix):
    require_env_path("FLOWSIEVE_TEST_KAFKA", "an Apache Kafka broker, since the embedded one has no retention")
    created = capture_cli("topics", *kafka, "--partitions", "2", "--retention-hours", "3", "--retention-mb", "4").stdout
    assert f"{prefix}.dead: 2 partitions up to 4 MB each, kept 3 h" in created.splitlines()
    assert len(created.splitlines()) == len(TOPICS)
    assert capture_cli("topics", *kafka, "--partitions", "5").stdout == created


def test_simulate_prints_one_table(tmp_path):
    (tmp_path / "flows.csv").write_text(capture_cli("simulate", "--flows", "12000", "--seed", "3").stdout)
    assert pl.read_csv(tmp_path / "flows.csv")["sbytes"].equals(simulate_flows(12_000, 3)["sbytes"])


def test_traffic_splits_a_directory_into_disjoint_labelled_parts(tmp_path):
    (tmp_path / "data").mkdir()
    flows = simulate_flows(2000).select(
        pl.exclude("attack_cat", "label"), kind=pl.col("attack_cat").replace("Normal", "ok")
    )
    flows[:700].write_csv(tmp_path / "data/monday.csv", separator=";")
    flows[700:].write_parquet(tmp_path / "data/tuesday.parquet")
    capture_cli("traffic", tmp_path / "data", "--out", tmp_path / "out", "--label", "kind", "--benign", "ok")
    parts = [pl.read_ndjson(tmp_path / f"out/{name}.jsonl") for name in ("training", "replayed")]
    combined = pl.concat(parts, how="vertical_relaxed").sort("id")
    assert min(map(len, parts)) >= 900
    assert combined["attack_cat"].equals(simulate_flows(2000)["attack_cat"])
    assert "kind" not in combined.columns


def test_traffic_keeps_an_indicator_list_that_it_did_not_write(tmp_path):
    for name in ("data", "out"):
        (tmp_path / name).mkdir()
    (tmp_path / "out/indicators.txt").write_text("192.0.2.1\n")
    process = capture_cli("traffic", tmp_path / "data", "--out", tmp_path / "out", expected_exit_code=2)
    assert "not from this command" in process.stderr
    assert (tmp_path / "out/indicators.txt").read_text() == "192.0.2.1\n"


def test_traffic_rejects_too_few_flows(tmp_path):
    (tmp_path / "data").mkdir()
    simulate_flows(100).write_csv(tmp_path / "data/few.csv")
    assert (
        "100 labelled flows, too few"
        in capture_cli("traffic", tmp_path / "data", "--out", tmp_path / "out", expected_exit_code=2).stderr
    )


def test_traffic_rejects_output_inside_its_input(tmp_path):
    assert (
        "must lie outside" in capture_cli("traffic", tmp_path, "--out", tmp_path / "out", expected_exit_code=2).stderr
    )


def test_settings_merges_file_environment_and_options(tmp_path):
    (tmp_path / "site.toml").write_text(
        'bootstrap = "file:1"\nprefix = "file"\nsensor = "file"\n[detect]\nmodel = "m"\n[kafka]\nlinger.ms = 9'
    )
    arguments = "settings", "--", "detect", "--config", tmp_path / "site.toml", "--sensor", "option"
    actual = json.loads(capture_cli(*arguments, env={"FLOWSIEVE_PREFIX": "variable", "FLOWSIEVE_SENSOR": "x"}).stdout)
    expected = {"bootstrap": "file:1", "prefix": "variable", "sensor": "option", "kafka": {"linger.ms": "9"}}
    assert expected.items() <= actual.items()


@pytest.mark.parametrize(
    "arguments",
    [
        "incidents --webhook https://hooks.example.com/T1/hunter2 --webhook-header X-Auth:hunter2",
        "incidents --webhook hooks.example.com/hunter2",
        "route model --llm http://user:hunter2@llm.example.com:8080",
        "route model --llm http://llm.example.com?key=hunter2",
        "dead summary -X sasl.pasword=hunter2 -X ssl.key.pem=hunter2 -X sasl.oauthbearer.client.secret=hunter2",
    ],
)
def test_settings_masks_each_kind_of_secret(arguments):
    output = capture_cli("settings", "--", *arguments.split(), "--bootstrap", "127.0.0.1:1").stdout
    assert "********" in output and "hunter2" not in output


def test_settings_rejects_a_command_without_config():
    assert "takes --config" in capture_cli("settings", "--", "score", expected_exit_code=2).stderr
