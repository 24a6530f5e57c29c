"""The Security dashboard's SQL and the role that runs it, on PostgreSQL."""

import subprocess

import psycopg
import pytest
import yaml
from psycopg.rows import dict_row

from flowsieve.store import list_hosts, open_store, set_triage_state, write_records
from tests.dashboards.support import GRAFANA, get_overrides, get_panel
from tests.store.postgres import create_postgres_database
from tests.store.support import make_incident

PASSWORD = "it's a :password \\ $$"
TABLE_TITLES = ("Hosts by risk", "Who attacked whom")
ROLE_LOCK_KEY = 1


@pytest.fixture
def database_url(postgres_server_url):
    """An empty database on a server without the role `grafana`. Roles are global, so the tests hold a lock."""
    with psycopg.connect(postgres_server_url, autocommit=True) as connection:
        connection.execute("SELECT pg_advisory_lock(%s)", [ROLE_LOCK_KEY])
        with create_postgres_database(postgres_server_url) as url:
            yield url
        connection.execute("DROP ROLE IF EXISTS grafana")


def run_role_script(url):
    command = ["psql", "--no-psqlrc", url, "-v", f"password={PASSWORD}", "-f", GRAFANA / "read-only-role.sql"]
    return subprocess.run(command, capture_output=True, text=True)


def connect_as_grafana(url, password=PASSWORD):
    return psycopg.connect(url, user="grafana", password=password, autocommit=True, row_factory=dict_row)


def get_sql(title):
    return get_panel(title)["targets"][0]["rawSql"]


@pytest.mark.parametrize("is_script_first", [True, False])
def test_role_runs_the_panel_queries_and_nothing_else(database_url, is_script_first):
    scan = make_incident(src_ip="10.0.0.1", severity="low")
    beacon = make_incident(src_ip="10.0.0.2", dst_ip="203.0.113.9", category="Beacon", severity="critical")
    false_positive = make_incident(src_ip="10.0.0.3", severity="critical")
    if is_script_first:
        assert run_role_script(database_url).returncode == 0
    with open_store(database_url, create=True) as store:
        write_records(store, [scan, beacon, false_positive])
        set_triage_state(store, [false_positive.id], "false_positive", "", "test")
        expected_hosts = [(host.host, round(host.risk)) for host in list_hosts(store)]
    for _ in range(0 if is_script_first else 2):
        assert run_role_script(database_url).returncode == 0

    with connect_as_grafana(database_url) as connection:
        hosts, incidents = (connection.execute(get_sql(title)).fetchall() for title in TABLE_TITLES)
        assert [(row["Host"], row["Risk"]) for row in hosts] == expected_hosts
        assert hosts[0]["Host"] == "10.0.0.2"
        assert [row["Incident"] for row in incidents] == [beacon.id, scan.id]
        assert (incidents[0]["Source"], incidents[0]["Target"]) == ("10.0.0.2", "203.0.113.9")
        for title, rows in zip(TABLE_TITLES, (hosts, incidents), strict=True):
            assert get_overrides(get_panel(title)).keys() <= rows[0].keys()

        connection.execute("SET default_transaction_read_only = off")  # so that only the privileges refuse a write
        tables = connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'").fetchall()
        assert {"tablename": "alerts"} in tables
        statements = [f"{verb} FROM {table['tablename']}" for table in tables for verb in ("SELECT", "DELETE")]
        statements += ["DELETE FROM ranked_hosts", "UPDATE ranked_hosts SET risk = 0", "DROP VIEW open_incidents"]
        for statement in [*statements, "CREATE TABLE notes ()"]:
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                connection.execute(statement)


def test_unrelated_role_of_the_same_name_is_unchanged_and_gets_no_access(database_url):
    with psycopg.connect(database_url) as connection:
        connection.execute("CREATE ROLE grafana LOGIN PASSWORD 'original'")
    process = run_role_script(database_url)
    assert process.returncode != 0 and "already exists" in process.stderr
    open_store(database_url, create=True).close()
    with (
        connect_as_grafana(database_url, "original") as connection,
        pytest.raises(psycopg.errors.InsufficientPrivilege),
    ):
        connection.execute(get_sql("Hosts by risk"))


def test_sql_has_no_variables_and_links_encode_their_values():
    (source,) = yaml.safe_load((GRAFANA / "provisioning/datasources/postgres.yml").read_text())["datasources"]
    for title, column, path in zip(TABLE_TITLES, ("Host", "Incident"), ("hosts", "incidents"), strict=True):
        assert "$" not in get_sql(title) and "[[" not in get_sql(title)
        assert get_panel(title)["datasource"] == {"type": source["type"], "uid": source["uid"]}
        (link,) = get_overrides(get_panel(title))[column]["links"]
        assert link["url"] == f"http://127.0.0.1:8080/{path}/${{__value.raw:percentencode}}"
