"""The settings, the HTTP server and the `console` command."""

import json
import os
import re
import signal
import socket
import subprocess

import httpx
import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import update
from typer.testing import CliRunner

from flowsieve.cli import create_app
from flowsieve.common import InputError, errors
from flowsieve.console import ConsoleServer, ConsoleSettings, parse_listen_address, read_secret
from flowsieve.records import MAX_TIMESTAMP
from flowsieve.store import get_incident, open_store, schema, set_triage_state, write_records
from tests.console.support import PASSWORD, TOKEN, create_client, create_incident
from tests.support import FLOWSIEVE_COMMAND, wait_until_equal


@pytest.fixture
def sqlite_store(tmp_path):
    with open_store(tmp_path / "incidents.db", create=True) as store:
        yield store


def get_url(url, **options):
    return httpx.get(url, trust_env=False, verify=False, timeout=60, **options)  # loading certificates is slow


def get_command_error(*arguments):
    error = CliRunner().invoke(create_app(), ["console", *map(str, arguments)]).exception
    assert isinstance(error, InputError), error
    return str(error)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.0.0.0:80", ("0.0.0.0", 80)),
        ("[::1]:0", ("::1", 0)),
        ("localhost", ("localhost", 8080)),
        ("9000", ("127.0.0.1", 9000)),
        (":9000", ("127.0.0.1", 9000)),
    ],
)
def test_listen_address(text, expected):
    assert parse_listen_address(text) == expected


@pytest.mark.parametrize("text", ["::1:80", "127.0.0.1:65536", "127.0.0.1:http", "http://127.0.0.1:80", "²"])
def test_malformed_listen_address(text):
    with pytest.raises(InputError, match="HOST:PORT"):
        parse_listen_address(text)


@given(st.text() | st.text("[]:.019af"))
def test_any_listen_address_is_parsed_or_refused(text):
    try:
        host, port = parse_listen_address(text)
    except InputError:
        return
    assert host and 0 <= port <= 65535


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.1", "localhost.example.org"])
def test_address_beyond_loopback_needs_a_secret(host):
    with pytest.raises(InputError, match="FLOWSIEVE_CONSOLE_PASSWORD"):
        ConsoleSettings(host=host)
    assert TOKEN not in repr(ConsoleSettings(host=host, token=TOKEN))


@pytest.mark.parametrize("secret", ["", "too-short", " " * 20, "x" * 1025])
def test_secret_has_a_length_limit(secret):
    with pytest.raises(InputError, match="12 to 1,024 characters"):
        ConsoleSettings(password=secret)


@pytest.mark.parametrize("name", ["*", "https://example.org", "example.org/console"])
def test_malformed_allowed_host(name):
    with pytest.raises(InputError, match="--allow-host"):
        ConsoleSettings(allowed_hosts=(name,))


def test_secret_file_takes_precedence_over_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWSIEVE_CONSOLE_TOKEN", TOKEN)
    (tmp_path / "token").write_text(f"\ufeff{PASSWORD}\r\n")
    assert (read_secret("token", tmp_path / "token"), read_secret("token", None)) == (PASSWORD, TOKEN)


@pytest.mark.parametrize("content", [None, b"", b"\xff" * 20, b"first line of text\nsecond line"])
def test_unusable_secret_file_is_refused_without_its_name(tmp_path, content):
    path = tmp_path / "mistaken-secret"
    if content is not None:
        path.write_bytes(content)
    message = get_command_error("--store", tmp_path / "incidents.db", "--password-file", path)
    assert ("password" in message, "mistaken-secret" in message) == (True, False)


def test_missing_store_file_is_not_created(tmp_path):
    assert "--create-store" in get_command_error("--store", tmp_path / "typo.db")
    assert list(tmp_path.iterdir()) == []


def test_missing_extra(monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    assert 'pip install ".[console]"' in get_command_error("--store", "incidents.db")


def test_settings_output_has_no_secret(tmp_path):
    (tmp_path / "site.toml").write_text('[console]\nlisten = "[::1]:9000"\n')
    environment = {
        "FLOWSIEVE_STORE": f"postgresql://flowsieve:{TOKEN}@127.0.0.1/flowsieve",
        "FLOWSIEVE_CONSOLE_TOKEN": TOKEN,
        "FLOWSIEVE_ALLOW_HOST": "a.example.org b.example.org",
    }
    arguments = ["settings", "--", "console", "--config", str(tmp_path / "site.toml")]
    output = CliRunner().invoke(create_app(), arguments, env=environment).output
    settings = json.loads(output)
    assert (settings["listen"], settings["allow_host"]) == ("[::1]:9000", ["a.example.org", "b.example.org"])
    assert TOKEN not in output


def test_busy_port_is_refused(sqlite_store):
    with ConsoleServer(sqlite_store, ConsoleSettings(port=0)) as server:
        assert get_url(f"{server.url}/health").text == "ok\n"
        settings = ConsoleSettings(port=httpx.URL(server.url).port)
        with pytest.raises(InputError, match="already in use"):
            ConsoleServer(sqlite_store, settings).start()


def test_ipv6_loopback(sqlite_store):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with ConsoleServer(sqlite_store, ConsoleSettings(host="::1", port=0)) as server:
        assert server.url.startswith("http://[::1]:")
        assert get_url(f"{server.url}/api/incidents").json()["incidents"] == []


def test_server_ends_an_expired_silence(sqlite_store):
    write_records(sqlite_store, [create_incident("inc-1")])
    set_triage_state(sqlite_store, ["inc-1"], "silenced", None, "tester", MAX_TIMESTAMP)
    with sqlite_store.begin_write() as connection:
        connection.execute(update(schema.silences).values(until=1))
    with ConsoleServer(sqlite_store, ConsoleSettings(port=0)):
        wait_until_equal(lambda: get_incident(sqlite_store, "inc-1").state, "new")


def test_console_recovers_after_a_database_outage(postgres_server_url, postgres_url):
    database = postgres_url.rpartition("/")[2]
    with open_store(postgres_url) as store, psycopg.connect(postgres_server_url, autocommit=True) as connection:
        client = create_client(store)
        connection.execute(f"ALTER DATABASE {database} ALLOW_CONNECTIONS false")
        connection.execute(
            "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = %s", [database]
        )
        paths = ["/health", "/api/incidents", "/api/incidents.csv"]
        assert [client.get(path).status_code for path in paths] == [503, 503, 503]
        assert "store is unavailable" in client.get("/api/hosts").json()["error"]
        connection.execute(f"ALTER DATABASE {database} ALLOW_CONNECTIONS true")
        assert [client.get(path).status_code for path in paths] == [200, 200, 200]


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_command_serves_until_a_signal(tmp_path, stop_signal):
    command = [*FLOWSIEVE_COMMAND, "console", "--store", tmp_path / "new.db", "--create-store"]
    environment = os.environ | {"FLOWSIEVE_LISTEN": "127.0.0.1:0", "FLOWSIEVE_CONSOLE_TOKEN": TOKEN}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+", process.stderr.readline())[0]
            assert get_url(f"{url}/api/hosts").status_code == 401
            assert get_url(f"{url}/api/hosts", headers={"Authorization": f"Bearer {TOKEN}"}).json()["total"] == 0
            process.send_signal(stop_signal)
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()
