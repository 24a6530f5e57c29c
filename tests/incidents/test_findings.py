"""Incidents from findings: their content in files, and their life cycle in a stream."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowsieve import incidents
from flowsieve.alerts import encode_finding, encode_incident, extract_native_record, read_record_files
from flowsieve.alerts.allowlist import AllowList
from flowsieve.incidents import AggregationLimits, AggregationStatistics, LiveAggregator
from flowsieve.incidents.findings.aggregator import MAX_HELD_FINDINGS
from flowsieve.incidents.shard_state import ShardState
from flowsieve.incidents.timelines import MAX_TIMELINE_STEPS, merge_timelines
from flowsieve.ranking import sort_incidents
from flowsieve.records import (
    SEVERITIES,
    Timeline,
    Timestamp,
    convert_to_json_object,
    decode_incident,
    decode_timestamp,
    encode_timestamp,
)
from tests.alerts.samples import ATTACKER_IP, START_TIME, aggregate_records, make_burst, make_finding
from tests.incidents.support import HOME_NETWORKS, aggregate_to_reports, convert_to_view, create_shard, omit_fields
from tests.support import wait_until

HOUR = 3600
DAY = 24 * HOUR


def create_aggregator(allowlist=None, **limits):
    return LiveAggregator(AggregationLimits(**limits), HOME_NETWORKS, allowlist)


def advance_stream(aggregator, second, *records):
    """Add `records` at `second` after START_TIME on the wall clock, and return the reports of the changes."""
    aggregator.add_records(map(convert_to_view, records), START_TIME + second)
    return aggregator.pop_changed_incidents(START_TIME + second, force=True)


def get_changes(reports):
    return [(report.change, report.severity) for report in reports]


def make_samples(dst_ip, sample_count, time="2023-11-14T22:13:20.000000Z"):
    return [{"time": time, "src_ip": ATTACKER_IP, "src_port": index, "dst_ip": dst_ip} for index in range(sample_count)]


def test_incident_has_bounded_sample_flows_of_its_strongest_findings():
    findings = [
        make_finding(severity, severity=severity, sample_flows=make_samples(severity, sample_count))
        for severity, sample_count in (("low", 10), ("critical", 100), ("high", 4), ("informational", 10))
    ]
    (incident,) = aggregate_records(findings)
    assert incident["sample_flows"] == make_samples("critical", 10) + make_samples("high", 4) + make_samples("low", 6)
    (incident,) = aggregate_records([*findings, findings[1] | {"revision": 2, "withdrawn": True}])
    assert incident["sample_flows"][:5] == make_samples("high", 4) + make_samples("low", 1)


def test_sample_time_before_the_epoch_is_clamped():
    (incident,) = aggregate_records([make_finding(1, sample_flows=make_samples("a", 1, "0001-01-01T00:00:00+14:00"))])
    assert incident["sample_flows"] == make_samples("a", 1, "1970-01-01T00:00:00.000000Z")


def test_incident_leads_with_most_severe_findings():
    benign_beacons = [
        make_finding(index, severity="low", score=1, flows=9000, dst_ip=f"192.0.2.{index}") for index in range(50)
    ]
    implant = make_finding("implant", 100, severity="high", score=0.5, summary="Every 10 s.", names=["c2.example"])
    (incident,) = aggregate_records([*benign_beacons, implant])
    assert incident["summary"] == f"Beacon from {ATTACKER_IP}: Every 10 s (and 50 more findings)"
    assert (incident["severity"], incident["score"], incident["dst_ip"]) == ("high", 0.5, "10.0.0.1")
    assert incident["top_targets"][0] == {"ip": "10.0.0.1", "alerts": 1, "flows": 60, "names": ["c2.example"]}
    assert (incident["alerts"], incident["source_flows"]) == (51, 50 * 9000 + 60)
    assert (len(incident["evidence"]), incident["technique"]["id"]) == (MAX_HELD_FINDINGS, "T1071.001")
    expected = {"peer": "10.0.0.1", "port": 443, "names": ["c2.example"], "interval_seconds": 10, "connections": 60}
    assert incident["evidence"][0].items() >= expected.items()


def test_incident_has_no_main_target_among_equally_severe_ones():
    (incident,) = aggregate_records([make_finding(1), make_finding(2, dst_ip="10.0.0.2")])
    assert "dst_ip" not in incident and len(incident["top_targets"]) == 2


def test_measurement_cannot_replace_field_of_evidence():
    (incident,) = aggregate_records([make_finding(1, spoofable=True, measurements={"spoofable": 0, "size": 10**30})])
    assert (incident["evidence"][0]["spoofable"], incident["evidence"][0]["size"]) == (True, 2**63 - 1)


@pytest.mark.parametrize("fields", [{"sensor": "dmz"}, {"replay": True}, {"category": "Scan"}, {"src_ip": "10.0.0.9"}])
def test_key_separates_incidents(fields):
    assert len({incident["id"] for incident in aggregate_records([make_finding(1), make_finding(2, **fields)])}) == 2


def test_flood_is_grouped_by_target():
    sources = [{"ip": "192.0.2.1", "flows": 2}]
    spoofed = make_finding(1, category="Flood", src_ip=None, top_sources=sources)
    (incident,) = aggregate_records([spoofed, make_finding(2, category="Flood", severity="low")])
    assert (incident["dst_ip"], incident["direction"], "src_ip" in incident) == ("10.0.0.1", "inbound", False)
    assert [source["ip"] for source in incident["top_sources"]] == ["192.0.2.1", ATTACKER_IP]


def test_background_findings_share_one_incident_below_medium():
    scans = [
        make_finding(index, 60 * index, category="Scan", background=True, src_ip=f"192.0.2.{index % 200}", flows=index)
        for index in range(300)
    ]
    (incident,) = aggregate_records(scans)
    assert (incident["severity"], incident["many_sources"], "src_ip" in incident) == ("low", True, False)
    assert (incident["alerts"], incident["source_count"], incident["top_sources"][0]["ip"]) == (300, 200, "192.0.2.99")


def test_endless_background_gets_one_incident_a_week():
    scans = [make_finding(day, 0, day * DAY, background=True, src_ip=f"192.0.2.{day}") for day in range(20)]
    assert len(aggregate_records(scans)) == 3


def test_alerts_of_same_category_keep_their_own_incident():
    alerts = make_burst(5, category="Brute force")
    from_findings, from_alerts = aggregate_records([make_finding(1, category="Brute force"), *alerts])
    assert [from_alerts] == aggregate_records(alerts)
    assert from_findings["alerts"] == 1 and from_findings["id"] != from_alerts["id"]


def test_file_keeps_earlier_occurrence_and_drops_withdrawn_one():
    occurrences = [make_finding(1, week * 7 * DAY, revision=week + 1) for week in range(3)]
    reports = aggregate_records([*occurrences, occurrences[2] | {"revision": 9, "withdrawn": True}])
    assert sorted(report["first_seen"][:10] for report in reports) == ["2023-11-14", "2023-11-21"]


def test_files_in_any_format_are_read_and_pass_allowlist(tmp_path):
    findings = [make_finding(1, names=["updates.example"]), make_finding(2, src_ip="10.0.0.9")]
    lines = [encode_finding(convert_to_view(item), name) for item in findings for name in ("ecs", "ocsf", "eve")]
    (tmp_path / "records").write_bytes(b"\n".join([*lines, json.dumps(make_burst(1)[0]).encode()]))
    (tmp_path / "allow").write_text("domain\nupdates.example")
    records = (record for record, _ in read_record_files([str(tmp_path / "records")]))
    statistics = AggregationStatistics()
    allowlist = AllowList(tmp_path / "allow")
    reports = incidents.aggregate_records(records, AggregationLimits(), HOME_NETWORKS, allowlist, statistics)
    assert [(report.src_ip, report.category) for report in reports] == [("10.0.0.9", "Beacon"), (ATTACKER_IP, "Scan")]
    assert statistics.format_summary() == "Grouped 1 alert and 1 finding into 2 incidents; 1 more were suppressed"


def test_finding_accepts_whole_numbers_with_decimal_point():
    assert aggregate_records([make_finding(1, dst_port=443.0, flows=60.0)]) == aggregate_records([make_finding(1)])


def test_invalid_finding_error_names_its_field():
    with pytest.raises(msgspec.ValidationError, match="severity"):
        convert_to_view(make_finding(1, severity="grave"))


def test_revisions_update_and_withdrawal_closes():
    aggregator = create_aggregator()
    reports = advance_stream(aggregator, 600, make_finding(1))
    reports += advance_stream(aggregator, 700, make_finding(1, revision=3, severity="medium"))
    assert not advance_stream(aggregator, 710, make_finding(1, revision=3), make_finding(1, revision=2))
    reports += advance_stream(aggregator, 800, make_finding(1, revision=5, withdrawn=True))
    assert not advance_stream(aggregator, 810, make_finding(1, revision=4))
    assert get_changes(reports) == [("opened", "high"), ("updated", "medium"), ("closed", "informational")]
    assert (reports[-1].alerts, len({report.id for report in reports}), aggregator.list_incidents()) == (0, 1, [])
    assert [report.revision for report in reports] == sorted({report.revision for report in reports})


def test_hourly_beacon_stays_open_between_connections():
    aggregator = create_aggregator(gap=600)
    reports = []
    for hour in range(6, 12):
        beacon = make_finding(
            1, 0, hour * HOUR, revision=hour, flows=40 * hour, measurements={"interval_seconds": HOUR}
        )
        reports += advance_stream(aggregator, hour * HOUR, beacon) + advance_stream(aggregator, (hour + 0.99) * HOUR)
    assert {report.status for report in reports} == {"open"}
    assert get_changes(advance_stream(aggregator, 16 * HOUR)) == [("closed", "high")]


def test_incident_reopens_within_day_and_is_new_next_week():
    aggregator = create_aggregator()
    (opened,) = advance_stream(aggregator, 600, make_finding(1))
    assert get_changes(advance_stream(aggregator, 2 * HOUR)) == [("closed", "high")]
    (rescored,) = advance_stream(aggregator, 3 * HOUR, make_finding(1, revision=2, score=0.7))
    (reopened,) = advance_stream(aggregator, 9 * HOUR, make_finding(1, 8 * HOUR, revision=3, severity="low"))
    assert (rescored.status, reopened.status, reopened.id, reopened.severity) == ("closed", "open", opened.id, "high")
    closed, recurred = advance_stream(aggregator, 8 * DAY, make_finding(1, 7 * DAY, revision=4))
    assert (closed.id, closed.change, closed.alerts) == (opened.id, "closed", 2)
    assert (recurred.change, recurred.alerts) == ("opened", 1) and recurred.id != opened.id


def test_endless_weak_finding_does_not_keep_severe_incident_open():
    aggregator = create_aggregator()
    (severe,) = advance_stream(aggregator, 600, make_finding("implant"))
    for hour in range(1, 30):
        advance_stream(aggregator, hour * HOUR, make_finding("clock", 0, hour * HOUR, revision=hour, severity="low"))
    advance_stream(aggregator, 29 * HOUR, make_finding("implant", revision=2, score=0.9))
    reports = aggregator.list_incidents()
    assert [(report.severity, report.status) for report in reports] == [("high", "closed"), ("low", "open")]
    assert reports[0].id == severe.id != reports[1].id


def test_finding_with_future_time_closes_no_other_incident():
    aggregator = create_aggregator()
    reports = advance_stream(aggregator, 600, make_finding(1), make_finding(2, 1000 * DAY))
    assert [report.status for report in reports] == ["open", "open"]


def test_new_allowlist_entry_clears_finding_at_next_revision(tmp_path):
    (tmp_path / "allow").write_text("192.0.2.1")
    allowlist = AllowList(tmp_path / "allow")
    aggregator = create_aggregator(allowlist)
    advance_stream(aggregator, 600, make_finding(1))
    (tmp_path / "allow").write_text(ATTACKER_IP)
    wait_until(lambda: allowlist.reload_if_changed() or allowlist.match_findings([convert_to_view(make_finding(1))])[0])
    (report,) = advance_stream(aggregator, 700, make_finding(1, revision=2))
    assert (report.change, report.alerts, aggregator.suppressed_finding_count) == ("closed", 0, 1)


def test_state_is_bounded_and_keeps_severe_host_apart():
    aggregator = create_aggregator(max_incidents=10)
    weak_findings = [make_finding(index, severity="low", src_ip=f"192.0.2.{index % 100}") for index in range(1000)]
    advance_stream(aggregator, 600, *weak_findings, make_finding("severe"))
    reports = aggregator.list_incidents()
    assert (len(reports), reports[0].src_ip, sum(report.alerts for report in reports)) == (12, ATTACKER_IP, 1001)
    assert sum(len(report.evidence) for report in reports) <= 2 * 10 + 3 * 12


def test_live_alerts_match_file():
    alerts = [*make_burst(600), *make_burst(2, second=DAY)]
    aggregator = create_aggregator()
    advance_stream(aggregator, 2 * DAY, *alerts, alerts[0])
    reports = aggregator.list_incidents()
    assert reports == aggregate_to_reports(alerts)


@pytest.mark.parametrize(
    "fields",
    [
        {"first_seen": "0001-01-01T00:00:00+14:00", "last_seen": "9999-12-31T23:59:59-12:00"},
        {"first_seen": "2030-01-01", "last_seen": "1970-01-01"},
        {"flows": 2**62, "top_ports": [{"port": 0, "proto": "", "flows": 2**62}]},
        {"timeline": {"start": "9999-01-01", "step_seconds": 2**40, "counts": [0] * 500 + [2**62] * 500}},
        {"timeline": {"start": "0001-01-01", "step_seconds": 1, "counts": []}, "flows": 0},
        {"measurements": {"interval_seconds": "often"}, "src_ip": None, "dst_ip": None},
        {"measurements": {"interval_seconds": 1e308}, "src_ip": "not an address"},
    ],
)
def test_extreme_values_give_report_that_every_format_can_read_back(fields):
    findings = [make_finding(index, **fields) for index in range(5)]
    for report in (*aggregate_to_reports(findings), *advance_stream(create_aggregator(), 600, *findings)):
        for output_format in ("native", "ecs", "ocsf", "eve"):
            assert decode_incident(extract_native_record(encode_incident(report, output_format))) == report


_REVISIONS = st.lists(
    st.tuples(st.integers(0, 7), st.sampled_from(SEVERITIES), st.booleans(), st.booleans()), min_size=1, max_size=15
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(_REVISIONS, st.randoms())
def test_stream_equals_file_for_any_order_duplicates_and_restart(revisions, rng):
    findings = [
        make_finding(
            number, 100 * number, 1000 + revision, revision=revision, src_ip=f"10.0.0.{number % 3}", severity=severity
        )
        | {"withdrawn": is_withdrawn, "background": is_background}
        for revision, (number, severity, is_withdrawn, is_background) in enumerate(revisions)
    ]
    arrivals = rng.sample(findings * 2, 2 * len(findings))
    shard = create_shard()
    for finding in arrivals:
        shard.add_finding(convert_to_view(finding), START_TIME + 2000)
        if rng.random() < 0.2:
            checkpoint = msgspec.msgpack.encode(shard.state, enc_hook=encode_timestamp)
            shard = create_shard(msgspec.msgpack.decode(checkpoint, type=ShardState, dec_hook=decode_timestamp))
    reports = sort_incidents(report for report in shard.build_reports(HOME_NETWORKS) if report.alerts)
    expected = aggregate_records(findings)
    assert aggregate_records(arrivals) == expected
    actual = json.loads(json.dumps(list(map(convert_to_json_object, reports))))
    assert omit_fields(actual, "revision") == omit_fields(expected, "revision")


@settings(max_examples=60, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 10**15), st.integers(1, 10**6), st.lists(st.integers(0, 9))), min_size=1))
def test_merged_timeline_is_bounded_and_preserves_total(parts):
    timelines = [Timeline(Timestamp(start), step, tuple(counts)) for start, step, counts in parts]
    merged = merge_timelines(timelines)
    counts = merged.counts if merged else ()
    assert len(counts) <= MAX_TIMELINE_STEPS
    assert sum(counts) == sum(sum(timeline.counts) for timeline in timelines)


def test_merged_timeline_has_boundaries_of_coarsest():
    merged = merge_timelines(
        [Timeline(Timestamp(100_000_000), 10, (1, 0, 2)), Timeline(Timestamp(120_000_000), 60, (5, 7))]
    )
    assert merged == Timeline(Timestamp(60_000_000), 60, (1, 7, 7))
