"""The compose file's commands, run by scripts/stack on Apache Kafka, PostgreSQL, Prometheus and llama-server."""

import json
import math
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import psycopg
import pytest
import yaml

from flowsieve.dashboards import render_dashboards
from flowsieve.demo import simulate_office_day
from flowsieve.kafka import DEFAULT_PARTITION_COUNT, Broker
from tests.support import produce_messages, require_env_path, wait_until_at_least, wait_until_equal, wait_until_matches

ROOT = Path(__file__).parents[2]
SENSOR = "simulated-office"
HTTP = httpx.Client(timeout=30)
VARIABLES = {"$sensor": SENSOR, "$__rate_interval": "1m", "$__range": "15m"}
OPTIONAL_METRICS = {
    "flowsieve_allow_list_broken",
    "flowsieve_allow_list_entries",
    "flowsieve_notification_failing",
    "flowsieve_notification_incidents_total",
    "flowsieve_notification_messages_total",
    "flowsieve_notification_summaries_total",
    "flowsieve_notification_waiting",
}
"""These exist only with --allow or --notify."""


@pytest.fixture(scope="module")
def stack(gguf, llama_server_program, tmp_path_factory):
    """Each service's addresses."""
    require_env_path("FLOWSIEVE_TEST_KAFKA", "an Apache Kafka broker, which shows that Java and Maven are here")
    prometheus = require_env_path("FLOWSIEVE_TEST_PROMETHEUS", "the prometheus program")
    data = tmp_path_factory.mktemp("data")  # empty, which selects the simulated office
    path = os.pathsep.join([str(llama_server_program.parent), str(prometheus.parent), os.environ["PATH"]])
    settings = {"PATH": path, "DATA_FOLDER": str(data), "TRIALS": "0", "RATE": "1000", "LLM_THREADS": "1"}
    command = [sys.executable, ROOT / "scripts/stack", "--scale", "detector=2", "--profile", "llm", "--gguf", gguf]
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline())
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.terminate()
    assert process.returncode == 0
    assert not [child for child in children if child.is_running()]


def call_prometheus(stack, path, **parameters):
    reply = HTTP.get(f"http://{stack['prometheus'][0]}/api/v1/{path}", params=parameters).json()
    assert reply["status"] == "success", (reply, parameters)
    return reply["data"]


def query_values(stack, query):
    for name, value in (VARIABLES | {"$__interval": "5s"}).items():
        query = query.replace(name, value)
    samples = (float(series["value"][1]) for series in call_prometheus(stack, "query", query=query)["result"])
    return [value for value in samples if math.isfinite(value)]


def fetch_expositions(stack, services=("detector", "incidents", "router")):
    return [HTTP.get(f"http://{address}/metrics").text for name in services for address in stack[name]]


def test_prometheus_scrapes_every_replica_and_both_detectors_score(stack):
    wait_until_equal(lambda: query_values(stack, "sum(up)"), [4])
    wait_until_equal(lambda: len(query_values(stack, "rate(flowsieve_flows_total[1m]) > 0")), 2)
    wait_until_equal(
        lambda: query_values(stack, "flowsieve_assigned_partitions and on (instance) flowsieve_threshold"), [9, 9]
    )
    assert "20,000 flows to train on" in Path(stack["logs"], "traffic-0.log").read_text()


def read_password(stack, name):
    return Path(stack["logs"], f"{name}-secret/password").read_text()


def connect_to_postgres(stack, role, password):
    return psycopg.connect(f"postgresql://{role}@{stack['postgres'][0]}/flowsieve", password=password, autocommit=True)


def test_console_shows_every_planted_behavior_and_current_attacks(stack):
    url = f"http://{stack['console'][0]}/api/incidents"
    assert HTTP.get(url).status_code == 401
    headers = {"Authorization": f"Bearer {read_password(stack, 'console')}"}

    def fetch_behaviors():
        incidents = HTTP.get(url, params={"limit": 200}, headers=headers).json()["incidents"]
        time.sleep(1)
        return {(incident.get("src_ip"), incident["category"]) for incident in incidents if "evidence" in incident}

    planted = {(behavior.host, behavior.category) for behavior in simulate_office_day(100_000).planted_behaviors}

    def has_all_behaviors(behaviors):
        """The outside brute force is not part of the simulated day."""
        return planted <= behaviors and "Brute force" in {category for _, category in behaviors - planted}

    wait_until_matches(fetch_behaviors, has_all_behaviors, f"{planted} and another brute force", 240)


def test_database_roles_need_their_passwords_and_grafana_reads_only_the_views(stack):
    with connect_to_postgres(stack, "flowsieve", read_password(stack, "store")) as connection:
        assert connection.execute("SHOW is_superuser").fetchone() == ("off",)
    with connect_to_postgres(stack, "grafana", read_password(stack, "grafana")) as connection:
        for view in ("ranked_hosts", "open_incidents"):
            wait_until_at_least(lambda view=view: connection.execute(f"SELECT count(*) FROM {view}").fetchone()[0], 1)
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            connection.execute("SELECT * FROM alerts")
    with pytest.raises(psycopg.OperationalError, match="password"):
        connect_to_postgres(stack, "flowsieve", read_password(stack, "grafana"))
    logs = "".join(path.read_text(errors="replace") for path in Path(stack["logs"]).glob("*.log"))
    assert not [name for name in ("postgres", "store", "grafana", "console") if read_password(stack, name) in logs]


def test_every_panel_query_returns_numbers(stack):
    panels = [panel for dashboard in render_dashboards().values() for panel in dashboard["panels"]]
    queries = {target["expr"] for panel in panels for target in panel.get("targets", []) if "expr" in target}
    empty_queries = {query for query in queries if not any(name in query for name in [*OPTIONAL_METRICS, "ALERTS"])}
    for query in queries - empty_queries:
        query_values(stack, query)  # asserts that the query is valid
    assert len(empty_queries) > 50

    def get_empty_queries():
        empty_queries.difference_update([query for query in empty_queries if query_values(stack, query)])
        return empty_queries

    wait_until_equal(get_empty_queries, set(), 300)
    assert call_prometheus(stack, "label/sensor/values", **{"match[]": "flowsieve_flows_total"}) == [SENSOR]


def test_rules_use_only_existing_metrics(stack):
    wait_until_equal(lambda: {rule["health"] for rule in call_prometheus(stack, "rules")["groups"][0]["rules"]}, {"ok"})
    (group,) = yaml.safe_load((ROOT / "deploy/prometheus/rules.yml").read_text())["groups"]
    used = {name for rule in group["rules"] for name in re.findall(r"flowsieve_\w+", rule["expr"])}
    assert not used - OPTIONAL_METRICS - set(call_prometheus(stack, "label/__name__/values"))


def test_metrics_pass_promtool_and_are_documented(stack):
    promtool = require_env_path("FLOWSIEVE_TEST_PROMTOOL", "the promtool program")
    served = set()
    for text in fetch_expositions(stack):
        checked = subprocess.run([promtool, "check", "metrics"], input=text, capture_output=True, text=True)
        assert checked.returncode == 0, checked.stderr
        served |= set(re.findall(r"(?m)^# TYPE (flowsieve_\w+)", text))
    first_cells = re.findall(r"(?m)^\| (`[a-z_`, ]+`) \|", (ROOT / "docs/monitoring.md").read_text())
    listed = re.findall(r"\w+", " ".join(first_cells))
    assert {f"flowsieve_{name}" for name in listed} == served | OPTIONAL_METRICS


def test_series_count_is_bounded_under_high_cardinality(stack):
    """Every flow has its own sensor, addresses, protocol and label, and every broken record its own text."""
    broker = Broker(stack["kafka"][0])
    messages = []
    for number, flow in enumerate(simulate_office_day(20_000, seed=5).flows.gather_every(2).to_dicts()):
        unique_fields = {name: f"{name}-{number}" for name in ("sensor", "proto", "attack_cat")}
        line = json.dumps(flow | unique_fields | {"id.orig_h": f"10.9.{number // 250}.{number % 250}"})
        messages.append(f"{line}\n{{unparsable {number}".encode())
    for partition in range(DEFAULT_PARTITION_COUNT):
        produce_messages(broker, "flows", messages[partition::DEFAULT_PARTITION_COUNT], partition=partition)

    def sum_series(service, series):
        return sum(
            map(float, re.findall(rf"(?m)^flowsieve_{series}\S* (\S+)", "".join(fetch_expositions(stack, [service]))))
        )

    wait_until_equal(lambda: sum_series("detector", f'flows_total{{sensor="(?!{SENSOR})'), len(messages))
    wait_until_equal(lambda: sum_series("detector", "dead_letters_total"), len(messages))
    wait_until_at_least(lambda: sum_series("incidents", 'incidents_opened_total\\S+sensor="other"'), 1001)
    for text in fetch_expositions(stack):
        assert len(set(re.findall(r'sensor="([^"]*)"', text))) <= 65
        assert not re.search(r"proto-\d|attack_cat-\d|10\.9\.\d+\.|unparsable \d", text)
        assert len(re.findall(r"(?m)^flowsieve_", text)) < 700
