"""Least-privilege ACLs and managed services' topic limits, on a dedicated Apache Kafka node."""

import json
import os
import re
import socket
import subprocess
from itertools import product
from pathlib import Path

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ConfigResource,
    ResourcePatternType,
    ResourceType,
)

from flowsieve.common import InputError, Monitor
from flowsieve.kafka import TOPICS, Broker
from flowsieve.kafka.consumer import ConsumerLoop, GroupLagExporter
from tests.detector.findings import make_scan_lines
from tests.kafka_cluster import KafkaCluster
from tests.llm.mock_server import serve_mock_llm
from tests.router.summary_support import RecordingSummarizer, create_summary_service
from tests.support import FakeClock, call_cli, produce_messages, read_records, run_cli, wait_until_equal

DEPLOYMENT_PAGE = Path(__file__).parents[2] / "docs/deployment.md"
USERS = ("topics", "replay", "detect", "route", "incidents", "lookup", "dead")
"""One Kafka user for each command."""
UNTIL_IDLE_OPTIONS = ("--until-idle", "0.5", "--metrics", "127.0.0.1:0")


@pytest.fixture(scope="module")
def listeners(tmp_path_factory, apache_kafka):
    """The address of a listener without restrictions, and of one that requires a login and ACLs."""
    directory = tmp_path_factory.mktemp("kafka")
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "flowsieve")
    classpath = ":".join(map(str, cache_directory.glob("kafka-*/kafka-clients-*.jar")))
    policy_source = Path(__file__).with_name("ManagedTopicPolicy.java")
    subprocess.run(["javac", "-cp", classpath, "-d", directory, policy_source], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        restricted_address = f"127.0.0.1:{free_socket.getsockname()[1]}"
    logins = " ".join(f'user_{user}="secret"' for user in USERS)
    properties = f"""
        listeners=PLAINTEXT://127.0.0.1:@PORT@,CONTROLLER://127.0.0.1:@CONTROLLER@,SASL_PLAINTEXT://{restricted_address}
        listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT
        sasl.enabled.mechanisms=PLAIN
        listener.name.sasl_plaintext.plain.sasl.jaas.config=\
            org.apache.kafka.common.security.plain.PlainLoginModule required {logins};
        authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
        super.users=User:ANONYMOUS
        create.topic.policy.class.name=ManagedTopicPolicy
    """
    with KafkaCluster(directory, properties=properties, classpath=directory) as cluster:
        yield cluster.bootstrap, restricted_address


@pytest.fixture
def broker(listeners, prefix):
    return Broker(listeners[0], prefix)


@pytest.fixture
def run_as(listeners, prefix):
    """A function that runs a command, logged in as the Kafka user with that command's name."""

    def run_command(command, *arguments, **options):
        login = {"security.protocol": "sasl_plaintext", "sasl.mechanism": "PLAIN", "sasl.password": "secret"}
        properties = [f"-X{name}={value}" for name, value in (login | {"sasl.username": command}).items()]
        return run_cli(command, *arguments, "--bootstrap", listeners[1], "--prefix", prefix, *properties, **options)

    return run_command


def grant_documented_acls(broker, omitted_grants=()):
    """Create the ACLs in the table of docs/deployment.md, except for the `(name, operation)` in `omitted_grants`."""
    section = DEPLOYMENT_PAGE.read_text().partition("## ACLs")[2].partition("\n## ")[0]
    rows = [
        [re.findall(r"`([\w-]+)`", cell) for cell in row.split("|")[1:-1]] for row in re.findall(r"\| `.*", section)
    ]
    grants = [
        ("topics", ResourceType.TOPIC, name, operation)
        for name in TOPICS
        for operation in (AclOperation.CREATE, AclOperation.DESCRIBE, AclOperation.DESCRIBE_CONFIGS)
    ]
    for (user, *_), read_topics, written_topics, groups in rows:
        grants += [(user, ResourceType.TOPIC, name, AclOperation.READ) for name in read_topics]
        grants += [(user, ResourceType.TOPIC, name, AclOperation.WRITE) for name in written_topics]
        grants += [(user, ResourceType.GROUP, name, AclOperation.READ) for name in groups]
    grant_acls(broker, [grant for grant in grants if grant[2:] not in omitted_grants])


def grant_acls(broker, grants):
    """Create an ACL for each `(user, resource_type, name, operation)` in `grants`."""
    bindings = [
        AclBinding(
            resource_type,
            broker.get_topic_name(name),
            ResourcePatternType.LITERAL,
            f"User:{user}",
            "*",
            operation,
            AclPermissionType.ALLOW,
        )
        for user, resource_type, name, operation in grants
    ]
    admin = broker.create_client(AdminClient, {})
    for future in admin.create_acls(bindings).values():
        future.result()
    # The broker applies its metadata log in order, so it has the ACLs once it lists a later topic.
    Broker(broker.bootstrap, f"after-{broker.prefix}").ensure_topics(["flows"], 1)


def fetch_topic_settings(broker, name):
    admin = broker.create_client(AdminClient, {})
    (future,) = admin.describe_configs([ConfigResource("topic", broker.get_topic_name(name))]).values()
    return {name: entry.value for name, entry in future.result().items()}


def create_small_topics(broker):
    options = ["--retention-mb", "4", "--partitions", "1"]
    call_cli("topics", "--bootstrap", broker.bootstrap, "--prefix", broker.prefix, *options)


def test_every_command_works_with_only_the_documented_acls(broker, run_as, bundle, simulated):
    grant_documented_acls(broker)
    assert "does not give its settings" not in run_as("topics", "--partitions", "2").stdout
    run_as("replay", simulated / "test.csv")
    produce_messages(broker, "flows", [b"junk"])
    assert "Scored 2,000 flows" in run_as("detect", bundle, *UNTIL_IDLE_OPTIONS).stderr
    produce_messages(broker, "flows", make_scan_lines(100, "10.9.9.9"))
    run_as("detect", *UNTIL_IDLE_OPTIONS)
    run_as("incidents", *UNTIL_IDLE_OPTIONS)
    with serve_mock_llm("openai") as llm_server:
        run_as("route", bundle, "--llm", llm_server.url, *UNTIL_IDLE_OPTIONS)
    assert "Summaries attached" in run_as("incidents", *UNTIL_IDLE_OPTIONS).stderr  # this run loads a checkpoint
    assert read_records(broker, "judgments")
    incidents = read_records(broker, "incidents")
    assert ("10.9.9.9", "Scan") in {(incident.get("src_ip"), incident["category"]) for incident in incidents}
    incident_id = next(incident["id"] for incident in incidents if "evidence" not in incident)
    assert json.loads(run_as("lookup", incident_id, "--json").stdout)["flows"]
    assert "Sent 1 dead letter" in run_as("dead", "replay").stderr
    assert "No dead letters" in run_as("dead", "summary").stdout


def test_group_lag_needs_describe_and_is_omitted_without_it(broker, listeners, caplog):
    grant_documented_acls(broker)
    broker.ensure_topics(TOPICS, 1)
    produce_messages(broker, "flows", [b"{}"] * 3)
    login = {"security.protocol": "sasl_plaintext", "sasl.mechanism": "PLAIN", "sasl.password": "secret"}
    restricted_broker = Broker(listeners[1], broker.prefix, login | {"sasl.username": "incidents"})
    monitor = Monitor("incidents")
    clock = FakeClock()
    exporter = GroupLagExporter(restricted_broker, monitor, None, clock)

    def poll_lag():
        clock.advance_time(600)
        exporter.update_metrics()
        return monitor.get_total("group_lag_messages", service="detector")

    with caplog.at_level("INFO", "flowsieve"):
        wait_until_equal(lambda: (poll_lag(), "lag of detector, which needs Describe" in caplog.text), (0, True))
        assert poll_lag() == 0
    assert caplog.text.count("lag of detector") == 1
    resources = [(ResourceType.GROUP, "detector"), (ResourceType.TOPIC, "flows"), (ResourceType.TOPIC, "oneway")]
    grant_acls(broker, [("incidents", *resource, AclOperation.DESCRIBE) for resource in resources])
    wait_until_equal(poll_lag, 3)


@pytest.mark.parametrize(
    ("omitted_operations", "expected_cause"),
    [
        ([AclOperation.READ, AclOperation.WRITE], "behavior-state does not exist and cannot be created"),
        ([AclOperation.WRITE], "lacks Write on {prefix}.behavior-state"),
    ],
)
def test_detector_scores_without_the_acls_for_behavior(broker, run_as, probe_model, omitted_operations, expected_cause):
    grant_documented_acls(broker, [("behavior-state", operation) for operation in omitted_operations])
    broker.ensure_topics(TOPICS, 1)
    produce_messages(broker, "flows", make_scan_lines(100))
    log = run_as("detect", probe_model, *UNTIL_IDLE_OPTIONS).stderr
    assert expected_cause.format(prefix=broker.prefix) in log
    assert "Scored 100 flows" in log and "Behavior detection was off" in log
    assert "Behavior detection cannot run" in run_as("detect", *UNTIL_IDLE_OPTIONS, expected_exit_code=2).stderr


@pytest.mark.parametrize("denied_names", [("incidents", "summaries", "router-summaries"), ("router-summaries",)])
def test_router_without_the_acls_for_summaries_names_the_remedy(broker, listeners, denied_names, caplog):
    grant_documented_acls(broker, list(product(denied_names, (AclOperation.READ, AclOperation.WRITE))))
    broker.ensure_topics(TOPICS, 1)
    login = {"security.protocol": "sasl_plaintext", "sasl.mechanism": "PLAIN", "sasl.password": "secret"}
    restricted_broker = Broker(listeners[1], broker.prefix, login | {"sasl.username": "route"})
    with create_summary_service(RecordingSummarizer(), is_secondary=True) as service:
        ConsumerLoop(service, restricted_broker).run()
    assert service.monitor.get_total("summaries_unavailable") == 1
    assert f"Read on the group {broker.prefix}.router-summaries" in caplog.text
    with create_summary_service(RecordingSummarizer()) as service, pytest.raises(InputError, match="flowsieve topics"):
        ConsumerLoop(service, restricted_broker).run()


def test_missing_acl_error_names_the_topic_or_group(broker, run_as, bundle):
    grant_documented_acls(broker)
    replay = run_as("replay", "-", input="a,b\n1,2\n", expected_exit_code=2)
    assert f"{broker.prefix}.flows does not exist and cannot be created" in replay.stderr
    broker.ensure_topics(TOPICS, 1)
    assert (
        "group other" in run_as("detect", bundle, "--group", "other", *UNTIL_IDLE_OPTIONS, expected_exit_code=1).stderr
    )


def test_topics_use_at_least_the_managed_minimum_segment_size(broker):
    create_small_topics(broker)
    assert {fetch_topic_settings(broker, name)["segment.bytes"] for name in TOPICS} == {"52428800"}


def test_topics_keep_retention_when_segment_settings_are_rejected(listeners):
    broker = Broker(listeners[0], "fixed-segments")
    create_small_topics(broker)
    assert fetch_topic_settings(broker, "flows")["retention.bytes"] == str(4 << 20)
    assert fetch_topic_settings(broker, "incidents-state")["cleanup.policy"] == "compact"
