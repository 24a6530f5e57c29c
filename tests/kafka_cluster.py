"""A private Apache Kafka cluster, administration of its topics, and probing the services on it."""

import os
import subprocess
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient

from tests.support import wait_until

KAFKA_SCRIPT = Path(__file__).parents[1] / "scripts/kafka"


class KafkaCluster:
    """A context manager that starts the cluster, and deletes it on exit.

    Args:
        directory: Where the cluster keeps its files.
        broker_count: The number of brokers.
        properties: Additional lines for server.properties.
        classpath: Additional Java classes for the brokers.
        is_halted: Whether to leave the brokers down until `run_script("start")`.
    """

    def __init__(self, directory, broker_count=1, properties="", classpath="", is_halted=False):
        self._is_halted = is_halted
        (directory / "extra.properties").write_text(properties)
        self._environment = os.environ | {
            "KAFKA_STATE": str(directory / "cluster"),
            "KAFKA_BROKERS": str(broker_count),
            "KAFKA_PROPERTIES": str(directory / "extra.properties"),
            "KAFKA_CLASSPATH": str(classpath),
            "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1",  # the optimizing compiler does not pay off in a minute
        }

    def __enter__(self):
        try:
            self.bootstrap = self.run_script("create" if self._is_halted else "start").split()[-1]
        except subprocess.CalledProcessError:
            self.run_script("stop")
            raise
        return self

    def __exit__(self, *_):
        self.run_script("stop")

    def run_script(self, *arguments):
        """Run scripts/kafka on this cluster, and return its output."""
        return subprocess.check_output([KAFKA_SCRIPT, *map(str, arguments)], env=self._environment, text=True)


def delete_topic(broker, topic_name):
    """Delete a topic, and wait until the broker no longer lists it."""
    admin = broker.create_client(AdminClient, {})
    topic = broker.get_topic_name(topic_name)
    admin.delete_topics([topic])[topic].result()
    wait_until(lambda: topic not in admin.list_topics(timeout=10).topics)


def expire_records(broker, topic_name, offsets):
    """Delete the records before an offset in each partition of `offsets`, as retention does."""
    admin = broker.create_client(AdminClient, {})
    start_positions = [
        TopicPartition(broker.get_topic_name(topic_name), partition_number, offset)
        for partition_number, offset in offsets.items()
    ]
    for future in admin.delete_records(start_positions).values():
        future.result()


def fetch_http_status(url):
    """Return the status code of a GET request, even if it is an error."""
    try:
        return urlopen(url).status
    except HTTPError as error:
        return error.code
