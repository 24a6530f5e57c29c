"""The content of the pages and the effects of their forms, without a browser."""

import html
import re
from urllib.parse import urlencode

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from flowsieve.console.pages.history import find_undo_target
from flowsieve.records import Timestamp, TriageEvent
from flowsieve.store import get_incident, list_history, list_silences, open_store, set_triage_state, write_records
from tests.alerts.samples import make_alert, make_finding
from tests.console.page_samples import DOMAIN, INFECTED_HOST, NOTE, REPLAYED_IP, SERVER_IP, VICTIM_IP, fill_store
from tests.console.support import BASE_URL, create_client, read_forgery_token
from tests.store.support import build_incidents, get_future_timestamp, make_incident, store_records

SECTION_PATHS = ("/", "/hosts", "/incidents", "/silences", "/report")


@pytest.fixture
def sqlite_store(tmp_path):
    with open_store(str(tmp_path / "incidents.db"), create=True) as opened_store:
        yield opened_store


@pytest.fixture
def client(sqlite_store):
    with create_redirecting_client(sqlite_store) as test_client:
        yield test_client


@pytest.fixture
def ids(sqlite_store):
    return fill_store(sqlite_store)


def create_redirecting_client(store):
    client = create_client(store)
    client.follow_redirects = True
    return client


def extract_text(response, expected_status=200):
    assert response.status_code == expected_status
    content = response.text.partition("<main")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", content)).split())


def list_row_ids(response):
    return re.findall(r'<tr id="row-(inc-\w+)"', response.text)


def find_link(response, label):
    return html.unescape(re.search(rf'href="([^"]*)">(?:<svg.*?</svg>)?{label}<', response.text)[1])


def submit_form(client, path, **fields):
    token = read_forgery_token(client.get("/incidents"))
    return client.post(path, data={"csrf_token": token, "next": "/incidents"} | fields)


def test_pages_show_an_old_capture_in_each_database(store):
    ids = fill_store(store)
    expected_phrases_by_path = {
        "/": ["4 active incidents on 4 hosts", "399 short sessions", "critical: 1 incident", "Replay"],
        "/hosts": [f"1 {INFECTED_HOST}", "Brute force, Beacon", "target of Brute force", f"{REPLAYED_IP} Replay"],
        f"/hosts/{INFECTED_HOST}": ["of 100 critical", "2 active incidents", "Timeline", "Interval 10 s", "4.9 kB"],
        f"/hosts/{VICTIM_IP}": ["Brute force as target"],
        f"/hosts/{SERVER_IP}": ["Not ranked", f"Seen as {DOMAIN}", "Beacon as peer"],
        f"/hosts/{REPLAYED_IP}": ["The LLM's opinion", NOTE, "8 sample flows"],
        f"/incidents/{ids['beacon']}": ["T1071.001", "Interval 10 s", "Flows per 5 min", DOMAIN, "443 4.9 kB"],
        f"/incidents/{ids['alerts']}": ["Replay", "Alerts 10", "rate= 3", "From tiny.gguf", NOTE],
        f"/alerts/{REPLAYED_IP}/0/3": ["Scan alert", NOTE, "state open"],
        "/report": ["4 incidents from 2023-11-08 00:00 to 2023-11-15 00:00", "Beacon 2", "399 short sessions"],
    }
    for path in f"/hosts/{INFECTED_HOST}", f"/incidents/{ids['beacon']}", "/report":
        expected_phrases_by_path[path] += ["LLM summary Advice from tiny-llm", "from medium to high", "Ask the owner."]
    for path in f"/hosts/{REPLAYED_IP}", f"/incidents/{ids['alerts']}", f"/alerts/{REPLAYED_IP}/0/3":
        expected_phrases_by_path[path].append("Dissenting LLM note")
    with create_redirecting_client(store) as client:
        for path, expected_phrases in expected_phrases_by_path.items():
            text = extract_text(client.get(path))
            assert [phrase for phrase in expected_phrases if phrase not in text] == [], path


def test_empty_states_say_what_to_do(client, sqlite_store):
    for path in ("/", "/hosts", "/incidents"):
        assert "--store" in extract_text(client.get(path))
    assert "Nothing is silenced" in extract_text(client.get("/silences"))
    assert "No incidents in this period" in extract_text(client.get("/report"))
    set_triage_state(sqlite_store, list(fill_store(sqlite_store).values()), "resolved", None, "analyst")
    for path, expected_phrase in [
        ("/", "Everything is triaged"),
        ("/incidents", "Everything is triaged"),
        ("/hosts", "No host is at risk"),
        ("/hosts?host=192.0.2.0/24", "No ranked host matches"),
        ("/incidents?q=absent", "Try fewer words"),
        (f"/incidents?q={DOMAIN}", "Other triage states have 1 matching incident"),
    ]:
        assert expected_phrase in extract_text(client.get(path)), path


def test_incidents_without_a_time_or_a_host_render(client, sqlite_store):
    incidents = store_records(sqlite_store, [make_alert("bare", None, src_ip=None, dst_ip=None, dst_port=None)])
    incidents += store_records(sqlite_store, [make_alert("untimed", None, src_ip="2001:DB8:0::1")])
    incidents += store_records(sqlite_store, [make_finding(1, category="Scan", severity="low", background=True)])
    incidents += store_records(sqlite_store, [make_finding(2, category="Flood", src_ip=None)])
    for path in (*SECTION_PATHS, "/hosts/2001:db8::1", "/hosts/10.0.0.1", "/alerts/bare"):
        assert "None" not in extract_text(client.get(path)).replace("None of", ""), path
    for incident in incidents:
        assert incident.summary in extract_text(client.get(f"/incidents/{incident.id}"))


def test_search_recognizes_addresses_ranges_names_and_ids(client, ids):
    for text, expected_names in [
        (f" {INFECTED_HOST} ", ["brute_force", "beacon"]),
        ("10.0.0.16/28", ["weak_beacon"]),
        ("SYNC.example[.]org", ["beacon"]),
        ("short sessions", ["brute_force"]),
        ("%", []),
    ]:
        response = client.get("/search", params={"q": text})
        assert list_row_ids(response) == [ids[name] for name in expected_names], text
    assert client.get("/search", params={"q": ids["beacon"]}).url.path == f"/incidents/{ids['beacon']}"
    assert "Scan alert" in extract_text(client.get("/search", params={"q": f"{REPLAYED_IP}/0/3"}))


def test_csv_link_exports_the_listed_incidents(client, sqlite_store, ids):
    set_triage_state(sqlite_store, [ids["beacon"]], "resolved", None, "analyst")
    for query in ("", "state=all&order=recent", f"q={INFECTED_HOST}&state=resolved", "severity=low,medium&category="):
        response = client.get(f"/incidents?{query}")
        exported_ids = re.findall(r"inc-\w+", client.get(find_link(response, "Export CSV")).text)
        assert exported_ids == list_row_ids(response) != [], query


def test_pagination_keeps_the_filters_and_ends_on_the_last_page(client, sqlite_store, ids):
    findings = [make_finding(index, second=index, src_ip=f"10.1.0.{index}") for index in range(60)]
    write_records(sqlite_store, build_incidents(findings))
    first_page = client.get("/incidents?q=10.1.0.0/16")
    second_page = client.get(find_link(first_page, "Next"))
    assert "51\N{EN DASH}60 of 60 incidents" in extract_text(second_page)
    assert len({*list_row_ids(first_page), *list_row_ids(second_page)}) == 60
    assert list_row_ids(client.get("/incidents?q=10.1.0.0/16&offset=500")) == list_row_ids(second_page)


def test_errors_name_their_cause(client, ids):
    for path, expected_status, expected_phrase in [
        ("/incidents?q=10.0.0.0/33", 400, "10.0.0.0/33"),
        ("/incidents?since=02/03/2030", 400, "ambiguous"),
        ("/hosts?host=10.0.0.300", 400, "10.0.0.300"),
        ("/report?since=2030-01-02&until=2020-01-01", 400, "since"),
        ("/?window=1y", 400, "window"),
        ("/incidents/inc-absent", 404, "inc-absent"),
        ("/hosts/192.0.2.1", 404, "192.0.2.1"),
        ("/alerts/absent", 404, "only a sample"),
    ]:
        assert expected_phrase in extract_text(client.get(path), expected_status), path
    assert 'value="02/03/2030"' in client.get("/incidents?since=02/03/2030").text


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from([*SECTION_PATHS, "/search", f"/hosts/{INFECTED_HOST}"]),
    st.dictionaries(
        st.sampled_from(["q", "host", "state", "severity", "since", "until", "offset", "limit", "order", "sensor"]),
        st.text(max_size=8) | st.sampled_from(["\0", "-1", "9" * 30, "9999-12-31", "1970-01-01", "999999d", "::/0"]),
        max_size=2,
    ),
)
def test_no_query_causes_a_server_error(client, ids, path, parameters):
    assert client.get(f"{path}?{urlencode(parameters)}").status_code in (200, 400)


def test_merged_incident_redirects(client, sqlite_store, ids):
    merged = replace(make_incident(src_ip="10.0.0.5"), alerts=0, merged_into=ids["beacon"])
    write_records(sqlite_store, [merged])
    assert client.get(f"/incidents/{merged.id}").url.path == f"/incidents/{ids['beacon']}"


def test_refused_action_keeps_the_comment(client, sqlite_store, ids):
    fields = {"incident": ids["beacon"], "state": "silenced", "until": "2001-01-01", "comment": "one\r\n<two>"}
    response = submit_form(client, "/triage", **fields)
    assert "in the past" in extract_text(response, 400)
    assert ">one\r\n&lt;two&gt;</textarea>" in response.text
    assert "at least one" in extract_text(submit_form(client, "/triage", state="resolved"), 400)
    assert list_history(sqlite_store, ids["beacon"]) == []


def test_comment_keeps_the_state(client, sqlite_store, ids):
    set_triage_state(sqlite_store, [ids["beacon"]], "resolved", None, "analyst")
    path = f"/incidents/{ids['beacon']}"
    response = submit_form(client, "/triage/comment", incident=ids["beacon"], comment="reimaged", next=path)
    assert "console commented" in extract_text(response)
    assert get_incident(sqlite_store, ids["beacon"]).state == "resolved"


def test_undo_restores_only_what_the_action_changed(client, sqlite_store, ids):
    incident_ids = [ids["beacon"], ids["brute_force"], ids["alerts"]]
    set_triage_state(sqlite_store, [ids["beacon"]], "acknowledged", None, "analyst")
    set_triage_state(sqlite_store, [ids["brute_force"]], "resolved", None, "analyst")
    response = submit_form(client, "/triage", incident=incident_ids, state="resolved")
    undo_ids = re.findall(r'type="hidden" name="incident" value="([^"]*)"', response.text)
    for expected_status in (200, 400):
        assert submit_form(client, "/triage/undo", incident=undo_ids, state="resolved").status_code == expected_status
        states = [get_incident(sqlite_store, incident_id).state for incident_id in incident_ids]
        assert states == ["acknowledged", "resolved", "new"]


def test_silence_is_listed_and_can_be_ended(client, sqlite_store, ids):
    set_triage_state(sqlite_store, [ids["beacon"]], "silenced", "vendor agent", "analyst", get_future_timestamp())
    for path in ("/silences", f"/hosts/{INFECTED_HOST}"):
        assert f"Beacon {INFECTED_HOST} vendor agent" in extract_text(client.get(path))
    response = submit_form(client, "/silences/end", incident=ids["beacon"], next="//example.org")
    assert response.url == f"{BASE_URL}/"
    assert list_silences(sqlite_store) == []


@pytest.mark.parametrize(
    ("changes", "expected_state"),
    [
        ([], None),
        ([("new", "analyst", None)], None),
        ([("acknowledged", "analyst", None), ("resolved", "analyst", None)], "acknowledged"),
        ([("acknowledged", "analyst", None), ("resolved", "analyst", None), ("acknowledged", "analyst", None)], "new"),
        ([("resolved", "analyst", None), ("new", None, None)], None),
        ([("silenced", "analyst", 200), ("resolved", "analyst", None)], "silenced"),
        ([("silenced", "analyst", 50), ("resolved", "analyst", None)], "new"),
    ],
)
def test_undo_target(changes, expected_state):
    events = [
        TriageEvent(time=Timestamp(1), state=state, author=author, until=until) for state, author, until in changes
    ]
    target = find_undo_target(events, now=100)
    assert (target and target.state) == expected_state
