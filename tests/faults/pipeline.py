"""The three services as processes, with methods to inject faults and to account for every flow afterwards."""

import json
import os
import re
import signal
import subprocess
from collections import Counter
from urllib.request import urlopen

import polars as pl

from flowsieve.demo import simulate_flows
from flowsieve.incidents.storage.sampling import FULL_SAMPLE_SIZE
from flowsieve.kafka import fetch_topic_partitions, get_metadata_headers, open_consumer, read_topic
from flowsieve.replay import ReplayService, ReplaySettings
from flowsieve.store import get_judgment, list_alerts
from tests.incidents.support import list_stored_incidents
from tests.kafka_cluster import fetch_http_status
from tests.support import FLOWSIEVE_COMMAND, capture_cli, read_records, wait_until, wait_until_equal

IS_FULL_SUITE = os.environ.get("FLOWSIEVE_FAULTS") == "full"
INPUT_TOPICS = {
    "detector": ["flows"],
    "router": ["borderline"],
    "incidents": ["alerts", "findings", "judgments", "incidents-shards"],
}
SERVICE_NAMES = list(INPUT_TOPICS)
SHORT_SESSION_OPTIONS = ["-X", "session.timeout.ms=2000", "-X", "heartbeat.interval.ms=200"]
"""A killed member holds its partitions until its session times out."""

_ONE_YEAR_GAP_OPTIONS = ["--gap", "31622400"]
"""Gives each source a single incident, whatever the order of its alerts."""


class ServiceProcess(subprocess.Popen):
    """A running service, whose standard error goes to `log_path`."""

    def __init__(self, service_name, arguments, log_path):
        self.service_name = service_name
        self._log_path = log_path
        with log_path.open("w") as log_file:
            super().__init__([*FLOWSIEVE_COMMAND, *arguments], stderr=log_file)

    def read_log(self):
        return self._log_path.read_text()

    def wait_until_assigned(self):
        """Wait until the service has been assigned partitions, or has exited."""
        wait_until(lambda: "Reading" in self.read_log() or self.poll() is not None, 120)

    def fetch_health_status(self):
        return fetch_http_status(re.search(r"http://\S+/health", self.read_log())[0])

    def fetch_metric(self, name):
        """Return the value of the metric `name`, which has no labels."""
        with urlopen(re.search(r"(http://\S+)/health", self.read_log())[1] + "/metrics") as response:
            return float(re.search(rf"(?m)^{name} (\S+)", response.read().decode())[1])


class Pipeline:
    """Writes `flow_count` simulated flows to `directory`, of which 1% are malformed, and runs services on them."""

    def __init__(self, bundle, broker, directory, flow_count):
        self._bundle = bundle
        self._broker = broker
        self._directory = directory
        self._flows_path = directory / "flows.csv"
        self._processes = []
        self._start_count = 0
        self.flow_count = flow_count
        is_malformed = pl.int_range(flow_count) % 100 == 7
        source_bytes = pl.when(is_malformed).then(pl.lit("many")).otherwise(pl.col("sbytes").cast(str))
        simulate_flows(flow_count, seed=5).with_columns(sbytes=source_bytes).write_csv(self._flows_path)

    def start_service(self, service_name, *options):
        command = {
            "detector": ["detect", self._bundle],
            "router": ["route", self._bundle],
            "incidents": ["incidents", *_ONE_YEAR_GAP_OPTIONS],
        }[service_name]
        kafka_options = ["--bootstrap", self._broker.bootstrap, "--prefix", self._broker.prefix]
        arguments = [*command, *kafka_options, "--metrics", "127.0.0.1:0", *options]
        self._start_count += 1
        process = ServiceProcess(service_name, arguments, self._directory / f"{service_name}-{self._start_count}.log")
        self._processes.append(process)
        return process

    def stop_service(self, process, signal_number):
        """Send `signal_number` to the running `process`, and assert its exit code."""
        assert process.poll() is None, process.read_log()
        process.send_signal(signal_number)
        expected_exit_code = 0 if signal_number == signal.SIGTERM else -signal_number
        assert process.wait(60) == expected_exit_code, process.read_log()
        self._processes.remove(process)

    def replay_flows(self, rate):
        """Return an iterator that sends `rate` flows a second as it is consumed, and yields the fraction sent."""
        return ReplayService(self._broker, ReplaySettings(rate=rate)).send_files([self._flows_path])

    def drain_and_stop(self, *incidents_options):
        """Wait until each service has no lag, and stop them all. The incidents service commits as it stops."""
        for service_name in ("detector", "router"):
            wait_until_equal(lambda service_name=service_name: self._fetch_lag(service_name), 0, 180)
        for process in list(self._processes):
            process.wait_until_assigned()
            self.stop_service(process, signal.SIGTERM)
        assert self.start_service("incidents", "--until-idle", "1", *incidents_options).wait(120) == 0
        assert self._fetch_lag("incidents") == 0

    def verify_outputs(self):
        """Assert that the topics agree with `score` on every flow, and return the number of duplicate alerts."""
        scored_path = self._directory / "scored"
        scored_path.write_text(capture_cli("score", self._bundle, self._flows_path, "--all").stdout)
        scored_flows = [json.loads(line) for line in scored_path.read_text().splitlines()]

        alerts = read_records(self._broker, "alerts")
        attacks = [flow for flow in scored_flows if flow["verdict"] == "attack"]
        assert set(map(_encode_alert_content, alerts)) == set(map(_encode_alert_content, attacks))

        headers = (header for batch in read_topic(self._broker, "flows") for header in get_metadata_headers(batch))
        sent_ids = {header.partition(b"\t")[0].decode() for header in headers}
        assert sorted(int(flow_id.rpartition(":")[2]) for flow_id in sent_ids) == list(range(self.flow_count))

        rejected_ids = sent_ids - {flow["id"] for flow in scored_flows}
        assert rejected_ids
        assert {letter["id"] for letter in read_records(self._broker, "dead")} == rejected_ids

        judged_ids = {judgment["id"] for judgment in read_records(self._broker, "judgments")}
        assert judged_ids == {flow["id"] for flow in scored_flows if flow["borderline"]}

        expected_lines = capture_cli("incidents", scored_path, *_ONE_YEAR_GAP_OPTIONS).stdout.splitlines()
        alert_incidents = (
            incident for incident in read_records(self._broker, "incidents") if "evidence" not in incident
        )
        latest_incidents = {incident["id"]: incident for incident in alert_incidents}
        assert _count_incidents(latest_incidents.values()) == _count_incidents(map(json.loads, expected_lines))
        return len(alerts) - len({alert["id"] for alert in alerts})

    def verify_store(self, store):
        """Assert that `store` has the topic's incidents, their first alerts, and the judgments on all alerts."""
        reports = {report["id"]: report for report in read_records(self._broker, "incidents")}
        stored_incidents = list_stored_incidents(store)
        assert {(item.id, item.alerts, item.severity) for item in stored_incidents} == {
            (report["id"], report["alerts"], report["severity"]) for report in reports.values() if report["alerts"]
        }
        for incident in stored_incidents:
            if incident.evidence is None:
                assert sum(incident.timeline.counts) == incident.alerts
                assert len(list_alerts(store, incident, FULL_SAMPLE_SIZE)) == min(incident.alerts, FULL_SAMPLE_SIZE)
        for judgment in read_records(self._broker, "judgments"):
            assert judgment["verdict"] != "attack" or get_judgment(store, judgment["id"])

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()

    def _fetch_lag(self, service_name):
        """Return the uncommitted messages of a service's group, and assert that no service has exited unexpectedly."""
        for process in self._processes:
            assert process.poll() is None or "--until-idle" in process.args, process.read_log()
        with open_consumer(self._broker, service_name) as consumer:
            partitions = [
                partition
                for topic_name in INPUT_TOPICS[service_name]
                for partition in fetch_topic_partitions(consumer, self._broker, topic_name)
            ]
            commits = consumer.committed(partitions, 30)
            return sum(consumer.get_watermark_offsets(commit, 30)[1] - max(0, commit.offset) for commit in commits)


def _encode_alert_content(alert):
    """Return `alert` as JSON, without the replay flag and the one field that depends on the order of arrival."""
    return json.dumps({name: value for name, value in alert.items() if name not in ("replay", "source_flows")})


def _count_incidents(incidents):
    return Counter((incident["src_ip"], incident["category"], incident["alerts"]) for incident in incidents)
