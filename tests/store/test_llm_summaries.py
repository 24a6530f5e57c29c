"""An incident's LLM summary through the revisions and runs that a store receives."""

import pytest
from msgspec.structs import replace

from flowsieve.incidents.storage.merging import FileMerger, FollowMerger, ServiceMerger
from flowsieve.store import get_incident, list_history, set_triage_state, write_records
from tests.alerts.samples import make_finding
from tests.store.support import add_llm_summary, build_incidents, list_ids, make_incident

MERGER_TYPES = [FileMerger, FollowMerger, ServiceMerger]
FIRST_PEER, SECOND_PEER = "203.0.113.5", "203.0.113.50"


def build_beacon(*peers, revision=2, **finding_fields):
    findings = [
        make_finding(peer, dst_ip=peer, top_targets=[{"ip": peer, "flows": 60}], **finding_fields) for peer in peers
    ]
    (incident,) = build_incidents(findings)
    return replace(incident, revision=revision)


def merge_revisions(merger, stored, *revisions):
    merger.confirm_incidents([stored])
    for incident in revisions:
        stored = merger.merge_incidents(stored, incident) or stored
    return stored


@pytest.mark.parametrize("merger_type", MERGER_TYPES)
def test_summary_survives_revisions_without_one_until_a_newer_one_replaces_it(merger_type):
    merger = merger_type()
    summarized = add_llm_summary(build_beacon(FIRST_PEER, revision=4))
    escalated = build_beacon(FIRST_PEER, SECOND_PEER, revision=6, severity="critical", second=60)
    stored = merge_revisions(merger, build_beacon(FIRST_PEER), summarized, escalated)
    assert (stored.severity, stored.triage) == ("critical", summarized.triage)
    for revision, text in (8, "A second summary."), (10, "A third summary."):
        newer = add_llm_summary(replace(escalated, revision=revision), what_happened=text)
        stored = merge_revisions(merger, stored, newer)
        assert stored.triage == newer.triage
    assert merger.merge_incidents(stored, newer) in (None, stored)


def test_summary_of_the_strongest_evidence_outlasts_that_of_a_weaker_later_log():
    strong_run = add_llm_summary(build_beacon(FIRST_PEER, severity="critical"))
    weak_run = add_llm_summary(build_beacon(SECOND_PEER, severity="medium", second=3600))
    stored = merge_revisions(FileMerger(), strong_run, weak_run)
    assert (stored.alerts, stored.triage) == (2, strong_run.triage)


@pytest.mark.parametrize("merger_type", [FollowMerger, ServiceMerger])
def test_summary_is_dropped_with_the_evidence_that_it_cites(merger_type):
    summarized = add_llm_summary(build_beacon(FIRST_PEER, SECOND_PEER), what_happened=f"It called {SECOND_PEER}.")
    revisions = [
        build_beacon(SECOND_PEER, revision=4),
        build_beacon(FIRST_PEER, revision=4),
        build_beacon(FIRST_PEER, "203.0.113.9", revision=4),
        replace(summarized, revision=4, alerts=0, triage=None),
    ]
    summaries = [merge_revisions(merger_type(), summarized, revision).triage for revision in revisions]
    assert summaries == [summarized.triage, None, None, None]


def test_repeated_revision_adds_its_summary_but_not_its_counts():
    repeated = add_llm_summary(build_beacon(FIRST_PEER))
    stored = merge_revisions(ServiceMerger(), build_beacon(FIRST_PEER, SECOND_PEER, revision=8), repeated)
    assert (stored.revision, stored.alerts, stored.triage) == (8, 2, repeated.triage)


def test_summary_changes_neither_the_states_nor_the_order(store):
    incidents = [make_incident(src_ip=f"10.0.0.{number}") for number in range(1, 5)]
    write_records(store, incidents)
    states = ["acknowledged", "resolved", "false_positive"]
    for incident, state in zip(incidents, states, strict=False):
        set_triage_state(store, [incident.id], state, None, "ann")
    expected_orders = [list_ids(store, order=order) for order in ("severity", "recent")]
    summarized = [add_llm_summary(replace(incident, revision=2)) for incident in incidents]
    for incident in summarized:
        write_records(store, [incident])
    write_records(store, [replace(incident, revision=3) for incident in incidents])
    entries = [get_incident(store, incident.id) for incident in incidents]
    assert [entry.incident.triage for entry in entries] == [incident.triage for incident in summarized]
    assert [entry.state for entry in entries] == [*states, "new"]
    assert [len(list_history(store, incident.id)) for incident in incidents] == [1, 1, 1, 0]
    assert [list_ids(store, order=order) for order in ("severity", "recent")] == expected_orders
