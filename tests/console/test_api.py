"""The JSON API, on both databases."""

import re
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.console.parameters import IncidentFilters
from flowsieve.records import convert_to_json_object
from flowsieve.store import open_store, set_triage_state, write_records
from tests.console.support import create_alert, create_client, create_incident, create_judgment

API_PAGE = Path(__file__).parents[2] / "docs/api.md"
INCIDENTS = [
    create_incident("inc-a", severity="critical", day=4, src_ip="10.0.0.2", category="Scan", summary="50% of ports"),
    create_incident("inc-b"),
    create_incident("inc-c", severity="medium", day=6, src_ip="2001:db8::1", status="closed", sensor="edge"),
    create_incident("inc-d", severity="low", day=7, src_ip="host-7f3a", status="closed"),
]
ALERTS = [create_alert("flows/0:1", minute=10), create_alert("flows/0:2", minute=20)]


def fill_store(store):
    write_records(store, INCIDENTS, ALERTS, [create_judgment("flows/0:2")])
    set_triage_state(store, ["inc-c"], "false_positive", "a backup", "tester")
    set_triage_state(store, ["inc-d"], "acknowledged", None, "tester")


@pytest.fixture
def client(store):
    fill_store(store)
    return create_client(store)


@pytest.fixture(scope="module")
def shared_client(tmp_path_factory):
    """A SQLite store for the tests that change nothing and do not depend on the database."""
    with open_store(tmp_path_factory.mktemp("api") / "incidents.db", create=True) as store:
        fill_store(store)
        with create_client(store) as test_client:
            yield test_client


def list_id_letters(client, query):
    response = client.get(f"/api/incidents?{query}")
    assert response.status_code == 200, response.text
    return "".join(incident["id"][-1] for incident in response.json()["incidents"])


def test_incident_is_the_native_record_plus_state(client):
    page = client.get("/api/incidents").json()
    assert (page["total"], len(page["incidents"])) == (4, 4)
    first_incident = page["incidents"][0]
    assert first_incident.pop("updated_at")
    assert first_incident == convert_to_json_object(INCIDENTS[0]) | {"state": "new"}


def test_filters(client):
    expected_letters = {
        "": "abcd",
        "severity=&state=&host=&limit=&since=&category=": "abcd",
        "severity=high": "b",
        "severity=HIGH,low": "bd",
        "severity=high&severity=Critical": "ab",
        "min_severity=medium": "abc",
        "min_severity=high&severity=low,high": "b",
        "state=new": "ab",
        "state=false_positive": "c",
        "state=false-positive": "c",
        "state=False+Positive": "c",
        "state=active": "abd",
        "state=all": "abcd",
        "state=open": "ab",
        "state=closed,acknowledged": "d",
        "state=open,closed": "abcd",
        "status=closed": "cd",
        "host=10.0.0.1": "b",
        "host=::ffff:10.0.0.1": "b",
        "host=10.0.0.9/24": "ab",
        "host=192.0.2.1": "abcd",
        "host=2001:DB8:0::1": "c",
        "host=host-7f3a": "d",
        "host=10.9.9.9": "",
        "category=scan": "a",
        "sensor=edge": "c",
        "q=50%25+PORTS": "a",
        "q=%25": "a",
        "since=2026-01-06": "cd",
        "until=2026-01-05": "ab",
        "since=2026-01-05T11:30:00+02:00": "bcd",
        "since=2026-01-05T11:30:00%2B01:00": "cd",
        "since=1h": "",
        "order=recent": "dcba",
        "limit=2&offset=1": "bc",
    }
    assert {query: list_id_letters(client, query) for query in expected_letters} == expected_letters


@pytest.mark.parametrize("query", ["limit=0", "limit=1", "limit=4", "offset=3", "offset=4", "offset=99"])
def test_total_ignores_the_page(shared_client, query):
    assert shared_client.get(f"/api/incidents?{query}").json()["total"] == 4


@pytest.mark.parametrize(
    ("path", "expected_status", "expected_text"),
    [
        ("incidents?severity=urgent", 400, "severity: 'urgent' is not one of informational"),
        ("incidents?state=done", 400, "false_positive"),
        ("incidents?sevrity=high", 400, "sevrity: unknown name"),
        ("incidents?host=10.0.0.300", 400, "not an IP address"),
        ("incidents?host=10.0.0.0/33", 400, "not an IP address"),
        ("incidents?host=10.0.0.1&host=10.0.0.2", 400, "host: takes one value"),
        ("incidents?limit=-1", 400, "limit"),
        ("incidents?limit=ten", 400, "limit"),
        (f"incidents?offset={10**30}", 400, "offset"),
        ("incidents?q=a%00", 400, "NUL"),
        (f"incidents?q={'a' * 251}", 400, "250"),
        ("incidents?q=" + "+".join("abcdefghijk"), 400, "11 words"),
        ("incidents?since=2026-02-30", 400, "does not exist"),
        ("incidents?since=2026-02-01&until=2026-01-01", 400, "since is later than until"),
        ("incidents?severity=low&min_severity=high", 400, "min_severity"),
        ("incidents?state=open&status=closed", 400, "status"),
        ("incidents.csv?state=done", 400, "state"),
        ("summary?until=yesterday", 400, "until"),
        ("incidents/inc-x", 404, "inc-x"),
        ("incidents/%00/alerts", 404, "no incident"),
        ("hosts/10.9.9.9", 404, "10.9.9.9"),
        ("alerts/unknown", 404, "sample"),
        ("unknown", 404, "Nothing exists"),
        ("triage", 405, "method"),
    ],
)
def test_bad_request_gets_a_json_error(shared_client, path, expected_status, expected_text):
    response = shared_client.get(f"/api/{path}")
    assert response.status_code == expected_status
    assert expected_text in response.json()["error"]


@given(
    name=st.sampled_from(list(IncidentFilters.model_fields)),
    value=st.text() | st.text("0123456789-+:./TZdhw ") | st.integers().map(str) | st.datetimes().map(str),
    path=st.sampled_from(["incidents", "incidents.csv", "summary", "hosts"]),
)
def test_no_parameter_causes_a_server_error(shared_client, name, value, path):
    assert shared_client.get(f"/api/{path}", params={name: value}).status_code in (200, 400)


def test_incident_has_its_alerts_judgments_and_history(client):
    alerts = client.get("/api/incidents/inc-b").json()["sample_alerts"]
    assert [(alert["id"], "judgment" in alert) for alert in alerts] == [("flows/0:1", False), ("flows/0:2", True)]
    assert client.get("/api/incidents/inc-b/alerts").json() == {"alerts": alerts}
    assert len(client.get("/api/incidents/inc-b/alerts?limit=1").json()["alerts"]) == 1
    assert client.get("/api/alerts/flows/0:2").json() == alerts[1]
    (event,) = client.get("/api/incidents/inc-c").json()["history"]
    assert (event["state"], event["comment"], event["author"]) == ("false_positive", "a backup", "tester")


def test_alert_with_a_huge_integer_is_served(store):
    write_records(store, alerts=[create_alert("huge", flow={"bytes": 2**70})])
    assert create_client(store).get("/api/alerts/huge").json()["flow"] == {"bytes": 2**70}


def test_hosts(client):
    page = client.get("/api/hosts").json()
    assert ([host["host"] for host in page["hosts"]], page["total"]) == (["10.0.0.2", "10.0.0.1", "host-7f3a"], 3)
    page = client.get("/api/hosts?host=10.0.0.0/8&offset=1").json()
    assert ([host["host"] for host in page["hosts"]], page["total"]) == (["10.0.0.1"], 2)
    assert client.get("/api/hosts/10.0.0.1").json()["risks"] == page["hosts"]
    unranked_host = client.get("/api/hosts/2001:DB8::0:1").json()
    assert (unranked_host["host"], unranked_host["risks"], unranked_host["total"]) == ("2001:db8::1", [], 1)


def test_summary(client):
    summary = client.get("/api/summary?since=2026-01-05&until=2026-01-06").json()
    assert (summary["total"], summary["until"]) == (2, "2026-01-07T00:00:00.000000Z")
    assert summary["by_severity"] == {"critical": 0, "high": 1, "medium": 1, "low": 0, "informational": 0}
    assert summary["by_state"]["false_positive"] == 1
    assert [incident["id"] for incident in summary["top_incidents"]] == ["inc-b"]
    assert [host["host"] for host in summary["top_hosts"]] == ["10.0.0.1"]
    assert (summary["step_seconds"], len(summary["timeline"])) == (3600, 48)
    assert summary["timeline"][10] == {"start": "2026-01-05T10:00:00.000000Z", "by_severity": {"high": 1}}


@pytest.mark.parametrize(
    ("query", "expected_total"),
    [("since=2026-01-05T09:10&until=2026-01-05T09:20", 1), ("since=1970-01-01&until=9999-12-31", 4), ("", 0)],
)
def test_summary_timeline_has_every_incident(shared_client, query, expected_total):
    summary = shared_client.get(f"/api/summary?{query}").json()
    assert summary["total"] == expected_total
    assert sum(sum(interval["by_severity"].values()) for interval in summary["timeline"]) == expected_total
    assert len(summary["timeline"]) <= 101


def test_triage_changes_the_ranking_and_the_change_number(client):
    change_number = client.get("/api/changes").json()["change_number"]
    body = {"state": "False positive", "comment": "our scanner", "author": "script"}
    incident = client.post("/api/incidents/inc-a/triage", json=body).json()
    assert (incident["state"], incident["history"][-1]["author"]) == ("false_positive", "script")
    assert client.get("/api/hosts?host=10.0.0.2").json()["hosts"] == []
    assert client.get("/api/changes").json()["change_number"] > change_number


def test_silence_and_its_undoing(client):
    incident = client.post("/api/incidents/inc-b/triage", json={"state": "silenced", "until": "7d"}).json()
    (silence,) = client.get("/api/silences").json()["silences"]
    assert (silence["host"], silence["until"], silence["author"]) == ("10.0.0.1", incident["silenced_until"], "api")
    client.post("/api/incidents/inc-b/triage", json={"state": "new"})
    assert client.get("/api/silences").json() == {"silences": []}


def test_comment_keeps_the_state(client):
    incident = client.post("/api/incidents/inc-d/comments", json={"comment": "one\r\ntwo"}).json()
    assert (incident["state"], incident["history"][-1]["comment"]) == ("acknowledged", "one\ntwo")


def test_bulk_triage_changes_all_or_none(client):
    assert client.post("/api/triage", json={"ids": ["inc-a", "inc-x"], "state": "resolved"}).status_code == 404
    assert list_id_letters(client, "state=resolved") == ""
    response = client.post("/api/triage", json={"ids": ["inc-a", "inc-b"], "state": "resolved"})
    assert [incident["state"] for incident in response.json()["incidents"]] == ["resolved", "resolved"]


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        ("", "JSON object"),
        ("{", "JSON object"),
        ("[]", "JSON object"),
        pytest.param("[" * 100_000, "body", id="deep nesting"),
        ("{}", "state: a value is required"),
        ('{"state": 1}', "state: must be a string"),
        ('{"state": "closed"}', "not one of"),
        ('{"state": "silenced"}', "needs an end"),
        ('{"state": "silenced", "until": "2020-01-01"}', "in the past"),
        ('{"state": "silenced", "until": "999999999999d"}', "9999"),
        ('{"state": "resolved", "until": "7d"}', "Only a silence"),
        ('{"state": "resolved", "comment": "\\u0000"}', "NUL"),
        ('{"state": "resolved", "comment": "\\ud800"}', "comment"),
        ('{"state": "resolved", "author": "a\\nb"}', "author"),
        ('{"state": "resolved", "coment": "x"}', "coment: unknown name"),
        pytest.param(f'{{"state": "resolved", "comment": "{"a" * 10_001}"}}', "10000", id="long comment"),
    ],
)
def test_bad_triage_body_changes_nothing(shared_client, body, expected_text):
    headers = {"Content-Type": "application/json"}
    response = shared_client.post("/api/incidents/inc-a/triage", content=body, headers=headers)
    assert response.status_code == 400
    assert expected_text in response.json()["error"]
    assert list_id_letters(shared_client, "state=new") == "ab"


def test_responses_match_the_openapi_document(shared_client):
    document = shared_client.get("/api/openapi.json").json()
    values = {"incident_id": "inc-b", "address": "10.0.0.1", "alert_id": "flows/0:2"}
    json_paths = [path for path, methods in document["paths"].items() if "get" in methods and ".csv" not in path]
    assert len(json_paths) == 9
    for path in json_paths:
        schema = document["paths"][path]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
        body = shared_client.get(path.format(**values), params={"since": "2026-01-01"} if "summary" in path else {})
        jsonschema.Draft202012Validator(schema | {"components": document["components"]}).validate(body.json())
        declared_fields = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"]
        assert body.json().keys() <= declared_fields.keys(), path


def test_manual_lists_every_route_and_parameter(shared_client):
    document, manual = shared_client.get("/api/openapi.json").json(), API_PAGE.read_text()
    operations = {
        f"{method.upper()} {path}": operation
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }
    assert set(re.findall(r"(?m)^\| `((?:GET|POST) /api/\S+)`", manual)) == {*operations, "GET /api/openapi.json"}
    names = {
        parameter["name"]
        for operation in operations.values()
        for parameter in operation.get("parameters", ())
        if parameter["in"] == "query"
    }
    for schema_name in ("BulkTriageRequest", "CommentRequest"):
        names |= document["components"]["schemas"][schema_name]["properties"].keys()
    assert [name for name in names if f"`{name}`" not in manual] == []
