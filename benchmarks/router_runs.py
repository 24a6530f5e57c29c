"""What the router's benchmarks share: running `route`, building borderline messages, and reading the judgments back."""

import os
import subprocess
import sys
import threading
import uuid
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import orjson
import psutil
from confluent_kafka.admin import AdminClient
from reference import get_data_path

from flowsieve.flows import JSON
from flowsieve.flows.sources import read_messages
from flowsieve.kafka import Broker, read_topic

REPOSITORY = Path(__file__).resolve().parent.parent
TEST_FILE = "unsw-nb15/test.csv"
_SERVE_MOCK = """
import sys
from tests.llm.mock_server import serve_mock_llm
with serve_mock_llm("llama-server", int(sys.argv[1]), float(sys.argv[2])) as mock:
    print(mock.url, flush=True)
    sys.stdin.read()
"""


@dataclass
class JudgmentLog:
    """The `judgments` topic. Times are message timestamps in seconds, by flow id."""

    first_times: dict = field(default_factory=dict)
    answer_times: dict = field(default_factory=dict)
    outcome_counts: Counter = field(default_factory=Counter)
    """Of the judgments that are not pending."""

    def format_outcomes(self):
        return ", ".join(f"{count:,} {name}" for name, count in self.outcome_counts.most_common())


@contextmanager
def create_topic_prefix(bootstrap):
    """Yield a broker with a new prefix, and delete its topics afterwards."""
    broker = Broker(bootstrap, f"bench-{uuid.uuid4().hex[:8]}")
    try:
        yield broker
    finally:
        admin = broker.create_client(AdminClient, {})
        if topics := [topic for topic in admin.list_topics(timeout=30).topics if topic.startswith(broker.prefix)]:
            for future in admin.delete_topics(topics).values():
                future.exception()


@contextmanager
def serve_mock(slot_count, latency):
    """Yield the URL of a simulated llama-server, which runs in a process of its own."""
    command = [sys.executable, "-c", _SERVE_MOCK, str(slot_count), str(latency)]
    with subprocess.Popen(command, cwd=REPOSITORY, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()


def build_command(broker, *arguments):
    kafka_options = ["--bootstrap", broker.bootstrap, "--prefix", broker.prefix]
    return [sys.executable, "-m", "flowsieve", *map(str, arguments), *kafka_options]


@contextmanager
def run_service(broker, *arguments, checkout=REPOSITORY):
    """Yield the process of the flowsieve in `checkout` once it has partitions, and stop it afterwards."""
    environment = os.environ | {"PYTHONPATH": str(Path(checkout).resolve())}
    command = build_command(broker, *arguments, "--metrics", "127.0.0.1:0")
    process = psutil.Popen(command, cwd=checkout, env=environment, stderr=subprocess.PIPE, text=True)
    try:
        for line in process.stderr:
            sys.stderr.write(line)
            if "Reading" in line and "incidents" not in line:
                break
        else:
            sys.exit(f"`flowsieve {arguments[0]}` did not start")
        threading.Thread(target=lambda: sys.stderr.writelines(process.stderr), daemon=True).start()
        yield process
    finally:
        if process.poll() is None:
            process.terminate()
        process.wait()


def read_test_records():
    """Return the JSON of each flow in TEST_FILE."""
    return [text.encode() for batch in read_messages([get_data_path(TEST_FILE)]) for text in batch.frame[JSON]]


def generate_borderline_messages(bundle, records):
    """Yield a message for each JSON text of `records`, with its index as the id and a score drawn from the band."""
    model_id = bundle.id
    operating_point = bundle.manifest.decision.get_operating_point()
    rng = np.random.default_rng(0)
    for index, record in enumerate(records):
        score = rng.uniform(*operating_point.band)
        message = {
            "id": str(index),
            "verdict": "attack" if score > operating_point.threshold else "benign",
            "score": score,
            "threshold": operating_point.threshold,
            "model": model_id,
            "record": orjson.Fragment(record),
        }
        yield orjson.dumps(message)


def read_judgments(broker):
    """Return the `JudgmentLog` of `broker`."""
    judgment_log = JudgmentLog()
    for batch in read_topic(broker, "judgments"):
        for message in batch:
            judgment = orjson.loads(message.value())
            timestamp = message.timestamp()[1] / 1000
            if "revision" not in judgment:
                judgment_log.first_times[judgment["id"]] = timestamp
            if judgment.get("pending"):
                continue
            outcome = judgment.get("why_not") or judgment.get("failure")
            if not outcome:
                judgment_log.answer_times[judgment["id"]] = timestamp
                outcome = "grouped" if "answer_from" in judgment else "cached" if judgment["cached"] else "answered"
            judgment_log.outcome_counts[outcome] += 1
    return judgment_log
