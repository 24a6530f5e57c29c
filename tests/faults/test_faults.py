"""No flow is lost under faults, on Apache Kafka. FLOWSIEVE_FAULTS=full runs the long form."""

import json
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import pytest
from confluent_kafka.admin import AdminClient, ConfigResource

from flowsieve.common.health import DEFAULT_STALL_TIMEOUT
from flowsieve.kafka import TOPICS, Broker
from flowsieve.store import open_store
from tests.detector import netflow
from tests.faults.pipeline import IS_FULL_SUITE, SERVICE_NAMES, SHORT_SESSION_OPTIONS, Pipeline
from tests.kafka_cluster import KafkaCluster, delete_topic, expire_records
from tests.support import produce_messages, read_records, run_cli, wait_until, wait_until_equal, wait_until_matches
from tests.tcp_proxy import proxy_database

pytestmark = pytest.mark.usefixtures("apache_kafka")


@pytest.fixture
def cluster(tmp_path):
    with KafkaCluster(tmp_path, is_halted=True) as halted_cluster:
        yield halted_cluster


def send_for_duration(replay, seconds):
    deadline = time.monotonic() + seconds
    for _ in replay:
        if time.monotonic() >= deadline:
            return


def send_until_fraction(replay, fraction):
    while next(replay) < fraction:
        pass


def send_remainder(replay):
    for _ in replay:
        pass


def fetch_health_statuses(processes):
    return {process.fetch_health_status() for process in processes}


def test_pipeline_survives_kills_terminations_and_rebalances(bundle, broker, tmp_path):
    kill_count = 50 if IS_FULL_SUITE else 3
    rng = random.Random(0)
    with closing(Pipeline(bundle, broker, tmp_path, flow_count=kill_count * 8000)) as pipeline:
        replay = pipeline.replay_flows(rate=2000)
        members = {name: pipeline.start_service(name, *SHORT_SESSION_OPTIONS) for name in SERVICE_NAMES}
        for kill_index in range(kill_count):
            name = SERVICE_NAMES[kill_index % len(SERVICE_NAMES)]
            new_member = pipeline.start_service(name, *SHORT_SESSION_OPTIONS)
            new_member.wait_until_assigned()
            send_for_duration(replay, rng.uniform(0.3, 2))
            member_to_kill, members[name] = rng.sample([members[name], new_member], 2)
            pipeline.stop_service(member_to_kill, signal.SIGKILL)
            send_for_duration(replay, rng.uniform(0.3, 1))
            if kill_index % 4 == 0:
                pipeline.stop_service(members[name], signal.SIGTERM)
                members[name] = pipeline.start_service(name, *SHORT_SESSION_OPTIONS)
        send_remainder(replay)
        pipeline.drain_and_stop()
        duplicate_count = pipeline.verify_outputs()
        print(f"{kill_count} kills, {pipeline.flow_count:,} flows, {duplicate_count:,} alerts repeated")


def test_store_loses_nothing_in_outages_with_kills_and_terminations(bundle, broker, postgres_url, tmp_path):
    outage_count = 6 if IS_FULL_SUITE else 1
    stops = [(0.6, signal.SIGTERM), (0.9, signal.SIGKILL)] if IS_FULL_SUITE else [(0.9, signal.SIGKILL)]
    with (
        closing(Pipeline(bundle, broker, tmp_path, flow_count=outage_count * 4000)) as pipeline,
        proxy_database(postgres_url) as (proxy, url),
    ):
        replay = pipeline.replay_flows(rate=2000)
        options = [*SHORT_SESSION_OPTIONS, "--store", url]
        pipeline.start_service("detector")
        pipeline.start_service("router")
        member = pipeline.start_service("incidents", *options)
        for outage_index in range(outage_count):
            member.wait_until_assigned()
            send_until_fraction(replay, (outage_index + 0.3) / outage_count)
            start_outage = proxy.pause_forwarding if outage_index % 2 else proxy.drop_connections
            start_outage()
            for fraction, signal_number in stops:
                send_until_fraction(replay, (outage_index + fraction) / outage_count)
                wait_until(lambda member=member: member.fetch_metric("flowsieve_store_pending_records"))
                pipeline.stop_service(member, signal_number)
                member = pipeline.start_service("incidents", *options)
                member.wait_until_assigned()
            proxy.resume_forwarding()
        send_remainder(replay)
        pipeline.drain_and_stop(*options)
        pipeline.verify_outputs()
    with open_store(postgres_url) as store:
        pipeline.verify_store(store)


def test_one_way_pairing_survives_detector_kills_in_a_backlog(probe_model, broker, tmp_path):
    kill_count = 6 if IS_FULL_SUITE else 1
    rng = random.Random(0)
    flows = netflow.make_flows(kill_count * 60_000)
    netflow.produce_round_robin(broker, flows, partition_count=6)
    with closing(Pipeline(probe_model, broker, tmp_path, flow_count=100)) as pipeline:
        surviving_member = pipeline.start_service("detector", *SHORT_SESSION_OPTIONS, "--until-idle", "3")
        for _ in range(kill_count):
            member_to_kill = pipeline.start_service("detector", *SHORT_SESSION_OPTIONS)
            member_to_kill.wait_until_assigned()
            time.sleep(rng.uniform(1, 2.5))  # randomizes the moment of the kill
            pipeline.stop_service(member_to_kill, signal.SIGKILL)
        assert surviving_member.wait(600) == 0
    alerts = read_records(broker, "alerts")
    expected = netflow.score_as_file(probe_model, flows, tmp_path)
    assert netflow.count_alert_contents(alerts) == netflow.count_alert_contents(expected)
    print(f"{kill_count} kills, {len(flows):,} one-way flows, {len(alerts) - len(expected):,} alerts repeated")


def test_pipeline_survives_broker_outages_at_startup_and_under_load(bundle, cluster, tmp_path):
    broker = Broker(cluster.bootstrap)
    outage_seconds = 60 if IS_FULL_SUITE else 2
    with closing(Pipeline(bundle, broker, tmp_path, flow_count=30_000)) as pipeline, ThreadPoolExecutor(1) as executor:
        processes = [pipeline.start_service(name, "--connect-timeout", "120") for name in SERVICE_NAMES]
        wait_until(lambda: all("/health" in process.read_log() for process in processes))
        assert fetch_health_statuses(processes) == {503}
        cluster.run_script("start")
        wait_until_equal(lambda: fetch_health_statuses(processes), {200})

        replay = pipeline.replay_flows(rate=3000)
        send_until_fraction(replay, 0.2)
        replay_future = executor.submit(send_remainder, replay)
        cluster.run_script("halt")
        time.sleep(outage_seconds)
        if outage_seconds > DEFAULT_STALL_TIMEOUT:
            assert fetch_health_statuses(processes) == {503}
        cluster.run_script("start")
        replay_future.result()
        wait_until_equal(lambda: fetch_health_statuses(processes), {200})
        pipeline.drain_and_stop()
        print(f"{outage_seconds} s outage, {pipeline.verify_outputs():,} alerts repeated")


def test_pipeline_survives_leader_kills_on_three_brokers(bundle, tmp_path):
    kill_count = 3 if IS_FULL_SUITE else 1
    # The controller moves a killed broker's partitions when its session times out.
    with KafkaCluster(tmp_path, 3, "broker.session.timeout.ms=4000\nbroker.heartbeat.interval.ms=500") as cluster:
        broker = Broker(cluster.bootstrap, connect_timeout=60)
        admin = broker.create_client(AdminClient, {})
        flows_topic = broker.get_topic_name("flows")

        def fetch_flow_partitions():
            return list(admin.list_topics(flows_topic, 30).topics[flows_topic].partitions.values())

        def fetch_leaders():
            return [partition.leader for partition in fetch_flow_partitions()]

        wait_until_equal(lambda: len(admin.list_topics(timeout=60).brokers), 3)
        listing = run_cli("topics", "--bootstrap", cluster.bootstrap, "--partitions", "3").stdout.splitlines()
        assert [line.endswith(", 3 replicas") for line in listing] == [True] * len(TOPICS)
        (settings,) = admin.describe_configs([ConfigResource("topic", broker.get_topic_name("alerts"))]).values()
        assert settings.result()["min.insync.replicas"].value == "2"

        pipeline = Pipeline(bundle, broker, tmp_path, flow_count=kill_count * 20_000)
        with closing(pipeline), ThreadPoolExecutor(1) as executor:
            processes = [pipeline.start_service(name) for name in SERVICE_NAMES]
            for process in processes:
                process.wait_until_assigned()
            replay = pipeline.replay_flows(rate=2000)
            node_id = None
            for kill_index in range(kill_count):
                if node_id is not None:
                    cluster.run_script("start", node_id)
                    wait_until_equal(lambda: {len(partition.isrs) for partition in fetch_flow_partitions()}, {3}, 120)
                send_until_fraction(replay, (kill_index + 0.3) / kill_count)
                node_id = fetch_leaders()[kill_index]
                replay_future = executor.submit(send_remainder, islice(replay, 200))
                cluster.run_script("kill", node_id)
                replay_future.result()
                wait_until_matches(
                    fetch_leaders, lambda leaders, node_id=node_id: node_id not in leaders, f"no leader {node_id}"
                )
            send_remainder(replay)
            wait_until_equal(lambda: fetch_health_statuses(processes), {200})
            pipeline.drain_and_stop()
            assert not [process.service_name for process in processes if "Error: lost" in process.read_log()]
            duplicate_count = pipeline.verify_outputs()
            print(f"{kill_count} leader kills, {pipeline.flow_count:,} flows, {duplicate_count:,} alerts repeated")


def test_pipeline_reports_lost_input_and_counts_the_remaining_attacks(probe_model, broker, kafka):
    options = [*kafka, "--until-idle", "0.5", "--metrics", "127.0.0.1:0"]

    def produce_attacks(source_ip, flow_count):
        flow = {"ts": time.time(), "uid": "C1", "id.orig_h": source_ip, "id.orig_p": 40000, "id.resp_h": "10.0.0.1"}
        flow |= {"id.resp_p": 22, "proto": "tcp", "conn_state": "S0", "history": "S", "orig_pkts": 1, "resp_pkts": 0}
        flow |= {"orig_ip_bytes": 60, "resp_ip_bytes": 0}
        produce_messages(broker, "flows", [json.dumps(flow)] * flow_count, partition=0)

    produce_attacks("203.0.113.1", 500)
    run_cli("detect", probe_model, *options)
    produce_attacks("203.0.113.2", 1000)
    expire_records(broker, "flows", {0: 1400})
    assert "Lost 900 messages" in run_cli("detect", probe_model, *options).stderr.splitlines()[-1]

    delete_topic(broker, "flows")
    produce_attacks("203.0.113.3", 400)
    assert "recreated" in run_cli("detect", probe_model, *options).stderr.splitlines()[-1]
    run_cli("incidents", *options)
    alert_counts = {incident["src_ip"]: incident["alerts"] for incident in read_records(broker, "incidents")}
    assert alert_counts == {"203.0.113.1": 500, "203.0.113.2": 100, "203.0.113.3": 400}
