"""The CSV export."""

import codecs
import csv
import io

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from flowsieve.console.api.spreadsheet import encode_csv
from flowsieve.store import set_triage_state, write_records
from tests.console.support import create_client, create_incident
from tests.store.support import add_llm_summary


def read_rows(content, **options):
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""), **options))


def read_export(client, path):
    header, *rows = read_rows(client.get(path).content)
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_incident_export_takes_the_filters_of_the_list(store):
    write_records(store, [create_incident(f"inc-{day}", day) for day in range(1, 6)])
    set_triage_state(store, ["inc-4"], "resolved", None, "tester")
    client = create_client(store)
    for query in ("", "state=new&since=2026-01-02", "limit=2&offset=1", "offset=3", "severity=low"):
        expected_ids = [incident["id"] for incident in client.get(f"/api/incidents?{query}").json()["incidents"]]
        assert [row["id"] for row in read_export(client, f"/api/incidents.csv?{query}")] == expected_ids
    (row,) = read_export(client, "/api/incidents.csv?state=resolved")
    assert (row["state"], row["src_ip"], row["dst_ip"], row["top_ports"]) == ("resolved", "10.0.0.1", "", "443/tcp")


def test_export_and_api_mark_the_text_of_the_llm(store):
    incident = create_incident("inc-1", note="Looks benign.", note_verdict="benign")
    write_records(store, [add_llm_summary(incident, what_happened="=1+1", severity="medium")])
    write_records(store, [create_incident("inc-2", severity="low")])
    client = create_client(store)
    row, plain_row = read_export(client, "/api/incidents.csv")
    assert row["note"] == "Dissenting LLM note (unverified): Looks benign."
    assert "tiny-llm" in row["llm_notice"] and "predates the escalation" in row["llm_notice"]
    assert (row["llm_what_happened"], row["llm_next_steps"]) == ("'=1+1", "(1) Find the process. (2) Ask the owner.")
    assert plain_row["note"] == plain_row["llm_notice"] == plain_row["llm_what_happened"] == ""
    assert client.get("/api/incidents/inc-1").json()["triage"]["last_seen"].startswith("2026-01-05T10:00:00")
    schemas = client.get("/api/openapi.json").json()["components"]["schemas"]
    assert "LLM" in schemas["TriageSummary"]["description"]


def test_export_has_more_rows_than_a_page(store):
    write_records(store, [create_incident(f"inc-{index}", src_ip=f"2001:db8::{index}") for index in range(1, 1002)])
    client = create_client(store)
    assert len({row["id"] for row in read_export(client, "/api/incidents.csv")}) == 1001
    assert len({row["host"] for row in read_export(client, "/api/hosts.csv")}) == 1001


def test_text_from_traffic_is_escaped_in_both_exports(store):
    targets = [{"ip": "192.0.2.1", "alerts": 1, "names": ["@SUM(1)"]}]
    write_records(store, [create_incident("inc-1", summary='=1+1,"ü"\n', sensor="+a", top_targets=targets)])
    client = create_client(store)
    response = client.get("/api/incidents.csv")
    assert response.content.startswith(codecs.BOM_UTF8)
    assert response.headers["content-type"] == "text/csv; charset=utf-8"
    assert response.headers["content-disposition"].startswith("attachment")
    (row,) = read_export(client, "/api/incidents.csv")
    assert (row["summary"], row["names"]) == ('\'=1+1,"ü"\\n', "'@SUM(1)")
    assert read_export(client, "/api/hosts.csv")[0]["sensor"] == "'+a"


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@given(text=st.text("=+-@ \t\r\n\0;,\"'a\uff1d") | st.text())
@example(text="a;=1")
@example(text='a;"=1')
@example(text="\ud800")
def test_no_cell_is_a_formula_with_any_list_separator(delimiter, text):
    rows = read_rows(b"".join(encode_csv(["a", "b"], [["x", text], [text, "x"]])), delimiter=delimiter)
    if delimiter == ",":
        assert [len(row) for row in rows] == [2, 2, 2]
    assert [cell for row in rows for cell in row if cell.lstrip().startswith(tuple("=+-@\uff1d"))] == []


def test_ordinary_values_are_unchanged():
    rows = read_rows(b"".join(encode_csv(["a"] * 4, [["a-b; c, 日本", -1.5, None, "::1"]])))
    assert rows[1] == ["a-b; c, 日本", "-1.5", "", "::1"]
