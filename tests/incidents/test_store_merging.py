"""What is stored when separate runs give one incident id."""

from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from flowsieve.incidents import AggregationLimits, aggregate_to_sinks
from flowsieve.incidents.sinks import Sink
from flowsieve.incidents.storage.merging import FileMerger, FollowMerger, ServiceMerger
from flowsieve.records import SEVERITIES
from tests.alerts.samples import make_alert, make_burst, make_finding, make_withdrawal
from tests.incidents.support import HOME_NETWORKS, convert_to_view

HOUR = 3600
MORNING = 3 * HOUR
"""The `second` argument that is shortly after the start of a UTC day."""


class IncidentCollector(Sink):
    requires_ranking = False
    requires_timelines = True

    def __init__(self):
        self.incidents = []

    def write_updates(self, updates, now):
        self.incidents += [
            replace(item.report, timeline=item.report.timeline or item.alert_timeline) for item in updates
        ]


def build_incident(records):
    """Return the only incident of `records`, as the store's sink would write it."""
    collector = IncidentCollector()
    aggregate_to_sinks(map(convert_to_view, records), AggregationLimits(), HOME_NETWORKS, None, [collector])
    (incident,) = collector.incidents
    return incident


def merge_runs(runs):
    """Return what is stored after a run over each list of records, and assert that no rerun changes it."""
    merger = FileMerger()
    stored, *later_incidents = incidents = list(map(build_incident, runs))
    assert len({incident.id for incident in incidents}) == 1
    for incident in later_incidents:
        merged = merger.merge_incidents(stored, incident)
        assert merged is None or merged.revision > stored.revision
        stored = merged or stored
    assert [merger.merge_incidents(stored, incident) for incident in incidents] == [None] * len(incidents)
    return stored


def omit_revision(incident):
    return replace(incident, revision=0)


def test_consecutive_logs_in_any_order_equal_one_run_over_all():
    runs = [
        [make_finding(1, MORNING, severity="critical"), make_finding(2, MORNING, dst_ip="10.0.0.2", severity="low")],
        [make_finding(3, MORNING + HOUR, severity="medium", dst_port=80)],
        [make_finding(1, MORNING + 2 * HOUR, severity="low", revision=2)],
    ]
    expected = build_incident([finding for run in runs for finding in run])
    for ordered_runs in permutations(runs):
        stored = merge_runs(ordered_runs)
        assert stored.severity == "critical"
        assert omit_revision(stored) == omit_revision(expected)


def test_pattern_that_straddles_two_logs_keeps_both_parts():
    stored = merge_runs([[make_finding(1, MORNING)], [make_finding(1, MORNING + 590, severity="low")]])
    assert [entry["severity"] for entry in stored.evidence] == ["high", "low"]


def test_grown_log_replaces_its_findings_and_can_lower_the_severity():
    grown_findings = [make_finding(1, MORNING, 1200, flows=120, severity="medium")]
    stored = merge_runs([[make_finding(1, MORNING)], grown_findings])
    assert omit_revision(stored) == omit_revision(build_incident(grown_findings))


def test_rerun_of_a_shorter_log_does_not_reopen_an_incident():
    open_incident = build_incident([make_finding(1, MORNING)])
    closed_incident = FileMerger().merge_incidents(open_incident, replace(open_incident, status="closed"))
    assert closed_incident.status == "closed"
    assert FileMerger().merge_incidents(closed_incident, open_incident) is None


def test_grown_log_after_an_earlier_log_counts_its_finding_once():
    runs = [
        [make_finding(1, MORNING)],
        [make_finding(2, MORNING + HOUR)],
        [make_finding(2, MORNING + HOUR, 900, flows=90)],
    ]
    stored = merge_runs(runs)
    assert (stored.alerts, stored.source_flows) == (2, 150)
    assert sum(stored.timeline.counts) <= stored.source_flows


def test_finding_that_grows_past_the_end_of_a_long_incident_counts_once():
    earlier_findings = [make_finding(1, MORNING, 10 * HOUR), make_finding(2, MORNING + 10 * HOUR, 60, dst_port=80)]
    stored = merge_runs([earlier_findings, [make_finding(2, MORNING + 10 * HOUR, HOUR, dst_port=80, flows=90)]])
    assert {port.port: port.flows for port in stored.top_ports} == {443: 60, 80: 90}


def test_background_findings_of_consecutive_logs_add_up_beyond_the_listed_ones():
    runs = [
        [
            make_finding(f"{hour}/{index}", MORNING + hour * HOUR, src_ip=f"192.0.2.{index}", background=True)
            for index in range(15)
        ]
        for hour in range(3)
    ]
    stored = merge_runs(runs)
    assert (stored.alerts, stored.source_flows, stored.source_count, len(stored.evidence)) == (45, 2700, 15, 10)


@given(
    st.lists(
        st.lists(
            st.tuples(st.integers(0, 40), st.sampled_from(SEVERITIES)),
            min_size=1,
            max_size=20,
            unique_by=lambda item: item[0],
        ),
        min_size=2,
        max_size=4,
    )
)
def test_consecutive_logs_keep_every_finding_and_the_highest_severity(specifications):
    runs = [
        [make_finding(finding_id, MORNING + hour * HOUR, severity=severity) for finding_id, severity in specification]
        for hour, specification in enumerate(specifications)
    ]
    stored = merge_runs(runs)
    assert stored.severity == max((finding["severity"] for run in runs for finding in run), key=SEVERITIES.index)
    assert stored.alerts == sum(map(len, runs))


def test_alerts_of_consecutive_logs_in_any_order_add_up_and_escalate():
    runs = [make_burst(20, second=second) for second in (0, 300, 600)]
    expected = build_incident([alert for run in runs for alert in run])
    assert (build_incident(runs[0]).severity, expected.severity) == ("medium", "high")
    for ordered_runs in permutations(runs):
        assert omit_revision(merge_runs(ordered_runs)) == omit_revision(expected)


def test_overlapping_logs_count_their_common_alerts_once():
    alerts = make_burst(100)
    assert omit_revision(merge_runs([alerts[:60], alerts[40:]])) == omit_revision(build_incident(alerts))


def test_withdrawal_in_a_grown_log_lowers_the_count():
    alerts = make_burst(10)
    merged = FileMerger().merge_incidents(build_incident(alerts), build_incident([*alerts, make_withdrawal(alerts[5])]))
    assert merged.alerts == 9


def test_small_log_that_spans_a_large_one_does_not_replace_it():
    stored = merge_runs([[make_alert("first"), make_alert("last", 2000)], make_burst(400, second=500)])
    assert (stored.alerts, stored.severity) == (402, "critical")


def test_alerts_without_times_keep_the_larger_run():
    assert merge_runs([[make_alert(index, None) for index in range(count)] for count in (5, 40, 7)]).alerts == 40


@pytest.mark.parametrize("has_earlier_run", [False, True])
def test_follow_withdraws_only_its_own_findings(has_earlier_run):
    earlier_incident = build_incident([make_finding(1, MORNING, severity="medium")])
    incident = build_incident([make_finding(2, MORNING + HOUR)])
    emptied_incident = replace(incident, alerts=0, evidence=[], severity="informational", status="closed")
    merger = FollowMerger()
    stored = merger.merge_incidents(earlier_incident, incident) if has_earlier_run else incident
    merger.confirm_incidents([incident])
    assert (stored.alerts, stored.severity) == (1 + has_earlier_run, "high")
    stored = merger.merge_incidents(stored, emptied_incident)
    assert omit_revision(stored) == omit_revision(earlier_incident if has_earlier_run else emptied_incident)


def test_restarted_follow_changes_nothing_until_it_passes_the_earlier_run():
    stored = replace(build_incident([make_finding(1, MORNING, 1200, flows=120)]), revision=40)
    merger = FollowMerger()
    assert merger.merge_incidents(stored, build_incident([make_finding(1, MORNING, severity="low")])) is None
    merged = merger.merge_incidents(stored, build_incident([make_finding(1, MORNING, 1800, flows=180)]))
    assert (merged.source_flows, merged.revision) == (180, 42)


def test_service_ignores_a_repeated_revision_but_accepts_a_new_consumer_group():
    alerts = make_burst(30)
    stored = build_incident(alerts[:20])
    merge_incidents = ServiceMerger().merge_incidents
    assert merge_incidents(stored, build_incident(alerts[:10])) is None
    for accepted in build_incident(alerts), build_incident(alerts[25:]), replace(stored, status="closed", revision=3):
        assert merge_incidents(stored, accepted) == accepted
