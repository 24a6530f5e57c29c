"""The panels' queries on a real Prometheus that scrapes a real detector and incident service."""

import json
import socket
import subprocess
from contextlib import ExitStack, suppress

import httpx
import pytest

from flowsieve.demo import simulate_flows
from flowsieve.kafka.cluster import ClusterClient
from tests.dashboards.support import get_color, get_query
from tests.support import FLOWSIEVE_COMMAND, produce_messages, read_records, require_env_path, wait_until_equal

FLOW_COUNT = 300


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        return f"127.0.0.1:{free_socket.getsockname()[1]}"


@pytest.fixture
def start_process():
    """A function that starts a command, which is killed after the test."""
    with ExitStack() as stack:

        def start_command(*command):
            process = stack.enter_context(subprocess.Popen(list(map(str, command))))
            stack.callback(process.kill)
            return process

        yield start_command


@pytest.mark.usefixtures("apache_kafka")
def test_first_attack_is_counted_and_a_killed_detector_shows_its_lag(broker, kafka, bundle, start_process, tmp_path):
    program = require_env_path("FLOWSIEVE_TEST_PROMETHEUS", "the prometheus program")
    flows = [json.dumps(flow).encode() for flow in simulate_flows(FLOW_COUNT, seed=3).to_dicts()]
    produce_messages(broker, "flows", flows)
    detector_address, incidents_address, prometheus_address = (find_free_address() for _ in range(3))
    detector = start_process(
        *FLOWSIEVE_COMMAND, "detect", bundle, "--no-behavior", *kafka, "--metrics", detector_address
    )
    start_process(*FLOWSIEVE_COMMAND, "incidents", *kafka, "--metrics", incidents_address)

    cluster = ClusterClient(broker)

    def get_committed_count():
        return sum(cluster.fetch_group_offsets(broker.get_topic_name("detector")).values())

    wait_until_equal(get_committed_count, FLOW_COUNT, 180)  # so every counter is non-zero in its first scrape
    job = {"job_name": "any", "static_configs": [{"targets": [detector_address, incidents_address]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    options = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data", "--log.level=error"]
    start_process(program, *options, f"--web.listen-address={prometheus_address}")

    def query_panels(*titles):
        """Return the values of each panel, or None while Prometheus is starting."""
        with suppress(httpx.HTTPError):
            responses = (
                client.post("/api/v1/query", data={"query": get_query(title, __interval="1s")}).raise_for_status()
                for title in titles
            )
            return [[float(entry["value"][1]) for entry in reply.json()["data"]["result"]] for reply in responses]

    alert_count = len(read_records(broker, "alerts"))
    assert alert_count > 0
    with httpx.Client(base_url=f"http://{prometheus_address}") as client:
        wait_until_equal(lambda: query_panels("Flows", "Alerts"), [[FLOW_COUNT], [alert_count]])
        titles = ("Detector", "Incident service", "Router", "Unhealthy processes", "Consumer lag over limit")
        wait_until_equal(lambda: query_panels(*titles), [[0], [0], [], [0], [0]])

        detector.kill()
        detector.wait()
        produce_messages(broker, "flows", flows * 10)
        wait_until_equal(lambda: query_panels(*titles), [[3], [0], [], [1], [10 * FLOW_COUNT]])
        assert get_color("Detector", 3) == get_color("Consumer lag over limit", 10 * FLOW_COUNT) == "red"
        assert query_panels("Flows", "Alerts") == [[FLOW_COUNT], [alert_count]]
