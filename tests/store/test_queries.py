"""Filtering, ordering and counting stored incidents."""

import pytest

from flowsieve.common import InputError
from flowsieve.store import (
    IncidentQuery,
    count_incident_facets,
    count_incidents,
    count_incidents_over_time,
    get_time_range,
    incident_queries,
    iterate_incidents,
    resolve_search,
    set_triage_state,
    write_records,
)
from tests.alerts.samples import START_TIME, make_alert
from tests.store.support import HOUR, list_ids, make_incident, store_records

START = START_TIME * 1_000_000


@pytest.fixture
def incidents(store):
    """Stored incidents by name, most severe first."""
    incidents = {
        "flood": make_incident(category="Flood", severity="critical", src_ip=None, dst_ip="10.0.1.80"),
        "scan": make_incident(category="Scan", second=7200, src_ip="2001:db8::1", dst_port=22, sensor="branch"),
        "beacon": make_incident(src_ip="10.0.0.10", dst_ip="198.51.100.7", names=["c2_100%.Example"]),
        "tunnel": make_incident(category="DNS tunnel", severity="low", second=3600, src_ip="10.0.0.100"),
    }
    write_records(store, incidents.values())
    set_triage_state(store, [incidents["tunnel"].id], "acknowledged", None, "analyst")
    return incidents


def test_filters_and_orders(store, incidents):
    names_by_id = {incident.id: name for name, incident in incidents.items()}
    for filters, expected in [
        ({}, "flood scan beacon tunnel"),
        ({"host": "10.0.0.10"}, "beacon"),
        ({"host": "::ffff:10.0.0.10"}, "beacon"),
        ({"host": "198.51.100.7"}, "beacon"),
        ({"host": "2001:DB8:0::1"}, "scan"),
        ({"host": "10.0.1.0/24"}, "flood"),
        ({"host": "10.0.0.0/24"}, "scan beacon tunnel"),
        ({"host": "10.0.0"}, ""),
        ({"text": "EXAMPLE beacon"}, "beacon"),
        ({"text": "example flood"}, ""),
        ({"text": "2_100%"}, "beacon"),
        ({"text": "c_"}, ""),
        ({"text": "22/tcp"}, "scan"),
        ({"text": incidents["flood"].id}, "flood"),
        ({"severities": ["high", "low"]}, "scan beacon tunnel"),
        ({"states": ["acknowledged"]}, "tunnel"),
        ({"categories": ["Flood", "Scan"], "sensor": "default"}, "flood"),
        ({"since": START + HOUR, "until": START + 2 * HOUR}, "tunnel"),
        ({"since": START + HOUR // 10, "until": START + HOUR // 9}, "flood beacon"),
    ]:
        assert [names_by_id[item] for item in list_ids(store, **filters)] == expected.split(), filters
        resolved_query = resolve_search(store, IncidentQuery(**filters))
        assert (resolved_query.text, list_ids(store, **vars(resolved_query))) == (None, list_ids(store, **filters))
        assert count_incidents(store, IncidentQuery(**filters)) == len(expected.split()), filters
    assert list_ids(store, order="recent", limit=2) == [incidents["scan"].id, incidents["tunnel"].id]
    assert list_ids(store, limit=1, offset=2) == [incidents["beacon"].id]
    with pytest.raises(InputError, match="11 words"):
        list_ids(store, text=" ".join("abcdefghijk"))


def test_search_with_many_matches_is_not_resolved(store, incidents, monkeypatch):
    monkeypatch.setattr(incident_queries, "MAX_RESOLVED_IDS", 3)
    query = IncidentQuery(text="connections")
    assert resolve_search(store, query) == query


def test_counts_and_streaming(store, incidents, monkeypatch):
    query = IncidentQuery(limit=1)
    facets = count_incident_facets(store, query)
    assert facets["severity"] == {"critical": 1, "high": 2, "low": 1}
    assert facets["state"] == {"new": 3, "acknowledged": 1}
    assert facets["sensor"] == {"default": 3, "branch": 1}
    first_hour = START // HOUR * HOUR
    assert count_incidents_over_time(store, query, 3600) == {
        first_hour: {"critical": 1, "high": 1},
        first_hour + HOUR: {"low": 1},
        first_hour + 2 * HOUR: {"high": 1},
    }
    assert get_time_range(store, query) == (incidents["flood"].last_seen, incidents["scan"].last_seen)
    assert get_time_range(store, IncidentQuery(host="192.0.2.1")) is None
    monkeypatch.setattr(incident_queries, "_STREAMED_INCIDENTS", 3)
    assert [stored.incident for stored in iterate_incidents(store, query)] == list(incidents.values())


def test_incident_without_times_counts_as_seen_when_stored(store):
    (incident,) = store_records(store, [make_alert("untimed", second=None)])
    assert list_ids(store, since=START + 1000 * HOUR) == [incident.id]
