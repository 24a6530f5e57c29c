"""`dashboards push`, against a mock of Grafana's HTTP API."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from flowsieve.common import FlowsieveError, InputError
from flowsieve.dashboards import push_dashboards, render_dashboards
from tests.dashboards.support import get_data_source_uids, run_dashboards_command
from tests.http_server import build_response, respond_in_order, serve_http, trickle_body, trickle_headers
from tests.support import run_cli

TOKEN = "glsa_0123456789"
DATA_SOURCES = build_response(body=[{"uid": "p", "name": "Main", "type": "prometheus"}])


@pytest.mark.parametrize("respond", [trickle_headers, trickle_body])
def test_push_times_out_on_a_trickled_response(respond):
    with serve_http(respond) as server, pytest.raises(FlowsieveError, match=r"Cannot reach Grafana.*within 0\.2 s"):
        list(push_dashboards(server.url, "token", None, "flowsieve", timeout=0.2))


def test_push_retries_a_throttled_call_after_retry_after():
    throttled = build_response(429, headers={"Retry-After": 1})
    responses = DATA_SOURCES, build_response(body=[]), throttled, build_response(body={"uid": "f", "url": "/d"})
    with serve_http(respond_in_order(*responses)) as server:
        assert set(push_dashboards(server.url, "token", None, "flowsieve")) == {f"{server.url}/d"}
    assert server.requests[3].arrival_time - server.requests[2].arrival_time >= 1


def test_push_does_not_repeat_a_failed_post_and_redacts_the_token():
    responses = DATA_SOURCES, build_response(body=[]), build_response(500, {"message": "bad token hunter2"})
    with serve_http(respond_in_order(*responses)) as server, pytest.raises(FlowsieveError, match=r"bad token \*\*\*"):
        list(push_dashboards(server.url, "hunter2", None, "flowsieve"))
    assert len(server.requests) == 3


@pytest.fixture
def grafana():
    """A mock of the four calls of Grafana's HTTP API that `push` makes, served under /grafana."""

    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            status = 200
            reply = None
            match self.command, self.path.removeprefix("/grafana/api"):
                case _ if self.headers["Authorization"] != f"Bearer {TOKEN}":
                    status, reply = 401, {"message": "Invalid API key"}
                case "GET", "/datasources":
                    reply = server.sources
                case "GET", "/folders":
                    reply = server.folders
                case "POST", "/folders":
                    server.folders.append(reply := {"uid": f"f{len(server.folders)}", **body})
                case "POST", "/dashboards/db" if server.is_provisioned:
                    status, reply = 400, {"message": "Cannot save provisioned dashboard"}
                case "POST", "/dashboards/db" if body["dashboard"]["uid"] in server.saved and not body["overwrite"]:
                    status, reply = 412, {"message": "A dashboard with the same uid already exists"}
                case "POST", "/dashboards/db":
                    server.saved[body["dashboard"]["uid"]] = body
                    reply = {"url": f"/grafana/d/{body['dashboard']['uid']}"}
            self.send_response(status)
            self.send_header("Content-Type", "application/json" if reply is not None else "text/html")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode() if reply is not None else b"<html>Welcome</html>")

        do_GET = do_POST = handle_request

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/grafana"
        server.folders = []
        server.saved = {}
        server.is_provisioned = False
        server.sources = [
            {"uid": "l1", "name": "Logs", "type": "loki"},
            {"uid": "p1", "name": "Main", "type": "prometheus"},
        ]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def run_push(*arguments, token=TOKEN, expected_exit_code=0):
    return run_cli(
        "dashboards",
        "push",
        *arguments,
        expected_exit_code=expected_exit_code,
        env=os.environ | {"GRAFANA_TOKEN": token},
    )


def test_push_detects_prometheus_and_is_idempotent(grafana):
    for _ in range(2):
        assert run_push(grafana.url).stdout.split() == [
            f"{grafana.url}/d/flowsieve-{name}" for name in render_dashboards()
        ]
    assert grafana.folders == [{"uid": "f0", "title": "flowsieve"}]
    assert [(saved["folderUid"], get_data_source_uids(saved["dashboard"])) for saved in grafana.saved.values()] == [
        ("f0", {"p1"})
    ] * 3


def test_push_requires_a_choice_between_two_data_sources(grafana):
    grafana.sources.append({"uid": "p2", "name": "Edge", "type": "prometheus"})
    assert "['Edge', 'Main']" in run_push(grafana.url, expected_exit_code=2).stderr
    assert not grafana.saved
    run_push(grafana.url, "--data-source", "Edge")
    assert get_data_source_uids(grafana.saved["flowsieve-model"]["dashboard"]) == {"p2"}


def test_push_reports_refused_login_without_the_password(grafana):
    message = run_push(grafana.url.replace("//", "//admin:hunter2@"), token="", expected_exit_code=2).stderr
    assert "GRAFANA_TOKEN" in message and "hunter2" not in message


def test_push_reports_a_wrong_or_unreachable_server(grafana):
    assert "does not answer as Grafana" in run_push(f"{grafana.url}/d/home", expected_exit_code=2).stderr
    assert "http://HOST:PORT" in run_push(grafana.url.removeprefix("http://"), expected_exit_code=2).stderr
    grafana.shutdown()
    grafana.server_close()
    assert "Cannot reach Grafana" in run_push(grafana.url, expected_exit_code=1).stderr


def test_push_explains_a_provisioned_dashboard(grafana):
    grafana.is_provisioned = True
    with pytest.raises(
        InputError, match=r"loads these dashboards from files.*`flowsieve dashboards write DIR`"
    ) as error:
        list(push_dashboards(grafana.url, TOKEN, None, "flowsieve"))
    assert "{" not in str(error.value)


def make_postgres_source(uid, database):
    return {
        "uid": uid,
        "name": uid.upper(),
        "type": "grafana-postgresql-datasource",
        "jsonData": {"database": database},
    }


@pytest.mark.parametrize(
    ("databases_by_uid", "options", "expected_uids"),
    [
        ({"billing": "billing"}, [], set()),
        ({"billing": "billing", "store": "flowsieve"}, [], {"store"}),
        ({"store": "flowsieve", "flowsieve-postgres": "ids"}, [], {"flowsieve-postgres"}),
        ({"store": "flowsieve", "other": "ids"}, ["--store-data-source", "OTHER"], {"other"}),
        ({"store": "flowsieve"}, ["--store-data-source", "none"], set()),
    ],
)
def test_push_selects_the_store_data_source(grafana, caplog, databases_by_uid, options, expected_uids):
    grafana.sources += [make_postgres_source(*entry) for entry in databases_by_uid.items()]
    run_dashboards_command("push", grafana.url, *options, "--console-url", "https://c.example", GRAFANA_TOKEN=TOKEN)
    dashboard = grafana.saved["flowsieve-security"]["dashboard"]
    assert get_data_source_uids(dashboard) == {"p1", *expected_uids}
    assert dashboard["links"][1]["url"] == "https://c.example/"
    assert ("omits hosts and incidents" in caplog.text) == (not expected_uids and not options)


@pytest.mark.parametrize("requested", [None, "Main"])
def test_push_refuses_an_ambiguous_or_unknown_store_data_source(grafana, requested):
    grafana.sources += [make_postgres_source("a", "flowsieve"), make_postgres_source("b", "flowsieve")]
    with pytest.raises(InputError, match=r"--store-data-source .*\['A', 'B'\]"):
        list(push_dashboards(grafana.url, TOKEN, None, "flowsieve", store_source=requested))
    assert not grafana.saved and not grafana.folders
