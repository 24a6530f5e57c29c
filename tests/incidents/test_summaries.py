"""The LLM's summaries in the incident service, in files and in the SIEM formats."""

import json
import math

import msgspec
import pytest

from flowsieve.alerts import decode_record, encode_incident, extract_native_record
from flowsieve.common import Monitor
from flowsieve.incidents import AggregationLimits, TopicArchive
from flowsieve.incidents.alert_summary import AlertLocation
from flowsieve.incidents.routing import route_summary
from flowsieve.incidents.shard import Shard
from flowsieve.incidents.shard_state import ShardState
from flowsieve.incidents.sinks import BlockListSink, SinkMetrics
from flowsieve.incidents.summaries import MAX_UNMATCHED_SUMMARIES, UNMATCHED_SUMMARY_TTL
from flowsieve.kafka.state import PartitionState
from flowsieve.records import (
    MAX_SUMMARY_BYTES,
    Finding,
    SummaryMessage,
    TriageSummary,
    convert_to_json_object,
    decode_incident,
    decode_timestamp,
    encode_record,
    encode_timestamp,
)
from tests.alerts.samples import aggregate_records, make_alert, make_burst, make_finding, make_withdrawal
from tests.incidents.support import (
    HOME_NETWORKS,
    add_shard_alert,
    aggregate_to_reports,
    convert_to_view,
    create_block_list,
    create_service,
    create_shard,
    omit_fields,
    send_records,
)
from tests.support import produce_messages, read_records, run_service, wait_until, wait_until_equal

NOW = 1_800_000_000
MEDIUM_RECORDS = {"alerts": make_burst(8), "findings": [make_finding(1, severity="medium")]}
ESCALATING_RECORDS = {"alerts": make_burst(40, second=10), "findings": [make_finding(1, revision=2)]}
WITHDRAWING_RECORDS = {
    "alerts": list(map(make_withdrawal, MEDIUM_RECORDS["alerts"])),
    "findings": [make_finding(1, revision=2, withdrawn=True)],
}
for_each_kind = pytest.mark.parametrize("kind", MEDIUM_RECORDS)


def make_summary(report, text="A host was scanned.", severity=None):
    triage = TriageSummary(
        what_happened=text,
        benign_explanation="An inventory tool.",
        next_steps=("Check the host.", "Ask its owner."),
        llm="mock",
        severity=severity or report.severity,
        alerts=report.alerts,
        last_seen=report.last_seen,
    )
    return SummaryMessage.from_incident(report, triage)


def add_records(shard, records, now=NOW):
    for record in map(convert_to_view, records):
        if isinstance(record, Finding):
            shard.add_finding(record, now)
        else:
            add_shard_alert(shard, record, AlertLocation(0, 0, 0), now)


def collect_reports(shard, now=NOW):
    return [update.report for update in shard.collect_updates(HOME_NETWORKS, now, force=False)]


def open_incident(records):
    """Return a shard with the one incident of `records`, and that incident's first report."""
    shard = create_shard()
    add_records(shard, records)
    (report,) = collect_reports(shard)
    return shard, report


def restore_shard(shard):
    checkpoint = msgspec.msgpack.encode(shard.state, enc_hook=encode_timestamp)
    return create_shard(msgspec.msgpack.decode(checkpoint, type=ShardState, dec_hook=decode_timestamp))


@for_each_kind
def test_summary_gives_one_revision_at_once_and_changes_nothing_else(kind):
    shard, opened = open_incident(MEDIUM_RECORDS[kind])
    summary = make_summary(opened)
    assert shard.add_summary(summary, NOW) == "attached"
    shard = restore_shard(shard)
    (update,) = shard.collect_updates(HOME_NETWORKS, NOW, force=False)
    changes = {"revision": opened.revision + 2, "change": "updated", "triage": summary.triage}
    assert update.report == msgspec.structs.replace(opened, **changes) and update.is_triage_only
    assert shard.add_summary(make_summary(opened, "A second answer."), NOW) == "repeat"
    assert collect_reports(shard, NOW + 100) == []


@for_each_kind
def test_later_revisions_keep_summary_until_one_of_higher_severity_arrives(kind):
    shard, opened = open_incident(MEDIUM_RECORDS[kind])
    first_summary = make_summary(opened)
    shard.add_summary(first_summary, NOW)
    add_records(shard, ESCALATING_RECORDS[kind])
    (update,) = shard.collect_updates(HOME_NETWORKS, NOW, force=False)
    assert (update.report.severity, update.report.triage) == ("high", first_summary.triage)
    assert not update.is_triage_only
    second_summary = make_summary(update.report, "It grew.")
    assert [shard.add_summary(item, NOW) for item in (second_summary, first_summary)] == ["attached", "repeat"]
    assert [report.triage for report in collect_reports(shard)] == [second_summary.triage]


@for_each_kind
def test_summary_neither_restarts_idle_timeout_nor_reopens_incident(kind):
    shard, opened = open_incident(MEDIUM_RECORDS[kind])
    shard.add_summary(make_summary(opened), NOW + 3599)
    assert [report.status for report in collect_reports(shard, NOW + 3599)] == ["open"]
    (closed,) = collect_reports(shard, NOW + 3601)
    assert closed.status == "closed" and closed.triage
    shard.add_summary(make_summary(opened, severity="high"), NOW + 3602)
    (report,) = collect_reports(shard, NOW + 3602)
    assert (report.status, report.change, report.severity) == ("closed", "closed", "medium")
    assert report.revision > closed.revision and report.triage.severity == "high"


@for_each_kind
def test_withdrawn_incident_loses_its_summary_and_takes_no_other(kind):
    shard, opened = open_incident(MEDIUM_RECORDS[kind])
    shard.add_summary(make_summary(opened), NOW)
    add_records(shard, WITHDRAWING_RECORDS[kind])
    assert [(report.alerts, report.triage) for report in collect_reports(shard)] == [(0, None)]
    assert shard.add_summary(make_summary(opened, severity="high"), NOW) == "withdrawn"
    assert collect_reports(shard) == []
    add_records(shard, [make_alert("new") if kind == "alerts" else make_finding("new")])
    assert [(report.id, report.triage) for report in collect_reports(shard)] == [(opened.id, None)]


def test_merged_incident_passes_no_summary_to_its_successor():
    shard, earlier = open_incident(make_burst(8))
    add_records(shard, make_burst(8, second=5000))
    later = next(report for report in collect_reports(shard) if report.id != earlier.id)
    shard.add_summary(make_summary(later), NOW)
    (summarized,) = collect_reports(shard)
    add_records(shard, [make_alert("bridge", 2500)])
    assert shard.add_summary(make_summary(later, severity="high"), NOW) == "unmatched"
    tombstone, successor = collect_reports(shard)
    assert tombstone.merged_into == successor.id and tombstone.revision > summarized.revision
    assert tombstone.triage is successor.triage is None


@for_each_kind
def test_summaries_read_before_their_incident_give_the_same_revision(kind):
    records = MEDIUM_RECORDS[kind] + ESCALATING_RECORDS[kind]
    shard, opened = open_incident(records)
    summaries = [make_summary(opened, severity=severity) for severity in ("medium", "high", "medium")]
    recovering_shard = create_shard()
    for summary in summaries:
        shard.add_summary(summary, NOW)
        assert recovering_shard.add_summary(summary, NOW) == "unmatched"
    recovering_shard = restore_shard(recovering_shard)
    add_records(recovering_shard, records)
    (expected,) = collect_reports(shard)
    assert collect_reports(recovering_shard) == [msgspec.structs.replace(expected, change="opened")]


def test_unmatched_summaries_are_bounded_and_expire():
    _, opened = open_incident(make_burst(8))
    shard = create_shard()
    for index in range(MAX_UNMATCHED_SUMMARIES):
        shard.add_summary(msgspec.structs.replace(make_summary(opened), incident=str(index)), NOW)
    shard.add_summary(make_summary(opened), NOW)
    assert len(shard.state.unmatched_summaries) == MAX_UNMATCHED_SUMMARIES
    later = NOW + UNMATCHED_SUMMARY_TTL + 1
    add_records(shard, make_burst(8), later)
    assert [report.triage for report in collect_reports(shard, later)] == [None]
    assert not shard.state.unmatched_summaries


def test_summary_does_not_extend_block_of_incident_with_future_timestamps(tmp_path):
    block_list = create_block_list(tmp_path / "block.txt")
    sink = BlockListSink(block_list, SinkMetrics(Monitor("incidents")))
    shard = create_shard()
    add_records(shard, make_burst(40, second=10**9))
    (update,) = shard.collect_updates(HOME_NETWORKS, NOW, force=False)
    sink.write_updates([update], NOW)
    expected_blocks = dict(block_list.blocks)
    shard.add_summary(make_summary(update.report), NOW + 600)
    sink.write_updates(shard.collect_updates(HOME_NETWORKS, NOW + 600, force=False), NOW + 600)
    assert expected_blocks and block_list.blocks == expected_blocks


def test_summary_of_overflow_incident_goes_to_every_shard():
    shard = Shard(PartitionState(3, ShardState()), AggregationLimits(max_incidents=1))
    add_records(shard, [make_alert(host, src_ip=f"192.0.2.{host}") for host in range(12)])
    overflow = next(report for report in collect_reports(shard) if report.many_sources)
    assert list(route_summary(make_summary(overflow), 6)) == list(range(6))


def test_files_take_the_summary_of_highest_severity_in_any_order():
    records = [*make_burst(40), make_finding(1), *make_burst(8, "192.0.2.1")]
    summarized_reports = [report for report in aggregate_to_reports(records) if report.severity == "high"]
    summaries = [
        convert_to_json_object(make_summary(report, text, severity))
        for report in summarized_reports
        for text, severity in [("Outdated.", "medium"), ("Current.", "high"), ("Also current.", "high")]
    ]
    incidents = aggregate_records(summaries + records)
    assert incidents == aggregate_records(records + summaries[::-1])
    assert [incident.get("triage", {}).get("what_happened") for incident in incidents] == [*["Also current."] * 2, None]
    assert omit_fields(incidents, "triage", "revision") == omit_fields(aggregate_records(records), "revision")


def test_invalid_summary_line_has_an_error_about_summaries():
    with pytest.raises(msgspec.ValidationError, match="`revision`"):
        decode_record(b'{"incident": "inc-1"}')


@for_each_kind
@pytest.mark.parametrize("output_format", ["ecs", "ocsf", "eve"])
def test_siem_formats_carry_summary_as_text_beside_unchanged_fields(kind, output_format):
    (report,) = aggregate_to_reports(MEDIUM_RECORDS[kind])
    text = 'A name was "x"}\n<script>'
    summarized = msgspec.structs.replace(report, triage=make_summary(report, text).triage)
    line = encode_incident(summarized, output_format)
    assert b"\n" not in line and decode_incident(extract_native_record(line)) == summarized
    document, plain_document = json.loads(line), json.loads(encode_incident(report, output_format))
    assert document.get("message") == plain_document.get("message")
    if output_format == "eve":
        assert document["alert"]["metadata"]["flowsieve_llm_what_happened"] == [text]
        assert document["alert"]["metadata"].items() > plain_document["alert"]["metadata"].items()
    else:
        field_name = "labels" if output_format == "ecs" else "unmapped"
        assert document[field_name]["llm_what_happened"] == text
        assert document[field_name].items() > plain_document.get(field_name, {}).items()


def test_summaries_reach_their_shards_and_survive_takeover_and_crash(broker, receiver):
    def read_reports():
        return list(TopicArchive(broker).incidents.values())

    def send_summaries_and_wait(reports, severity):
        values = [encode_record(make_summary(report, report.id, severity)) for report in reports]
        produce_messages(broker, "summaries", values, partition=0)
        expected = {report.id: make_summary(report, report.id, severity).triage for report in reports}
        wait_until_equal(lambda: {report.id: report.triage for report in read_reports()}, expected)

    alerts = [alert for source in ("192.0.2.1", "192.0.2.2", "192.0.2.3") for alert in make_burst(8, source)]
    send_records(broker, alerts + [make_alert(index, src_ip=None, sensor="edge") for index in range(8)])
    floods = [make_finding(host, category="Flood", dst_ip=f"10.0.0.{host}") for host in range(3)]
    send_records(broker, [*floods, make_finding("beacon")], "findings")
    valid_summary = convert_to_json_object(make_summary(aggregate_to_reports(alerts)[0]))
    invalid_fields = [{"severity": "low"}, {"alerts": 2**70}, {"what_happened": "x" * MAX_SUMMARY_BYTES}]
    invalid_summaries = [valid_summary | {"triage": valid_summary["triage"] | fields} for fields in invalid_fields]
    produce_messages(broker, "summaries", [b"junk", *map(json.dumps, invalid_summaries)], partition=0)
    crashing_service = create_service(checkpoint_interval=math.inf)
    with pytest.raises(ZeroDivisionError), run_service(crashing_service, broker) as future:
        wait_until_equal(lambda: len(read_reports()), 8)
        with run_service(create_service(), broker):
            send_summaries_and_wait(read_reports(), "medium")
        send_summaries_and_wait(read_reports(), "high")
        crashing_service.process_batch = lambda _: 1 / 0
        wait_until(future.done)
    with run_service(create_service(webhook_url=receiver.url), broker):
        send_records(broker, make_burst(1, "192.0.2.1", second=100))
        wait_until(
            lambda: any(
                report["alerts"] == 9 and report["triage"]["severity"] == "high" for report in receiver.accepted_reports
            )
        )
    causes = [letter["cause"] for letter in read_records(broker, "dead")]
    assert sorted(causes) == ["not_json", "too_large", "wrong_shape", "wrong_shape"]
