"""The aggregator on a stream of alerts, compared with the aggregation of a sorted file."""

import json
import random
import time

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.incidents.aggregator import IncidentAggregator
from flowsieve.incidents.aggregator_state import AggregationLimits, AggregatorState
from flowsieve.incidents.alert_summary import AlertLocation, Note
from flowsieve.incidents.caches import DeduplicationFilter, GenerationalCache
from tests.alerts.samples import ATTACKER_IP, aggregate_records, make_alert, make_burst, make_withdrawal
from tests.incidents.support import build_columns, build_report_dict, omit_fields


def create_aggregator(max_incidents=10_000, shard_index=0, **state_fields):
    limits = AggregationLimits(max_incidents=max_incidents)
    return IncidentAggregator(limits, AggregatorState(**state_fields), shard_index)


def add_alerts(aggregator, alerts, first_arrival_index=0):
    """Add `alerts` to `aggregator`, and return all of its incidents."""
    aggregator.add_alerts(build_columns(alerts, first_arrival_index), time.time())
    aggregator.update_incidents(time.time())
    return list(map(build_report_dict, aggregator.state.incidents.values()))


def normalize_incidents(incidents):
    """Return the non-empty `incidents` in a fixed order, without the fields that depend on the order of arrival."""
    non_empty = [incident for incident in incidents if incident["alerts"]]
    return sorted(omit_fields(non_empty, "id", "revision", "status"), key=json.dumps)


def count_alerts(incidents):
    return sum(incident["alerts"] for incident in incidents)


@given(st.lists(st.tuples(st.integers(0, 30_000), st.integers(1, 2)), min_size=1, max_size=30), st.randoms())
def test_aggregator_ignores_order_duplicates_and_restart(events, rng):
    alerts = [
        make_alert(index, second, src_ip=f"10.0.0.{host}", dst_port=index % 4)
        for index, (second, host) in enumerate(events)
    ]
    arrivals = rng.sample(alerts * 2, 2 * len(alerts))
    assert aggregate_records(arrivals) == aggregate_records(alerts)
    without_restart = add_alerts(create_aggregator(), arrivals)
    assert normalize_incidents(without_restart) == normalize_incidents(aggregate_records(alerts))

    restart_index = rng.randrange(len(arrivals))
    aggregator = create_aggregator()
    add_alerts(aggregator, arrivals[:restart_index])
    state = msgspec.msgpack.decode(msgspec.msgpack.encode(aggregator.state), type=AggregatorState)
    restarted_aggregator = IncidentAggregator(AggregationLimits(), state)
    assert add_alerts(restarted_aggregator, arrivals[restart_index:], restart_index) == without_restart


@given(st.lists(st.tuples(st.integers(0, 3000), st.booleans()), min_size=1, max_size=30), st.randoms())
def test_withdrawal_removes_alert_in_any_order(events, rng):
    alerts = [make_alert(index, second, dst_ip=f"10.0.0.{index % 3}") for index, (second, _) in enumerate(events)]
    withdrawals = [make_withdrawal(alerts[index]) for index, (_, is_withdrawn) in enumerate(events) if is_withdrawn]
    expected = aggregate_records(alerts[index] for index, (_, is_withdrawn) in enumerate(events) if not is_withdrawn)
    arrivals = rng.sample(alerts * 2 + withdrawals, 2 * len(alerts) + len(withdrawals))
    assert aggregate_records(arrivals) == expected
    assert normalize_incidents(add_alerts(create_aggregator(), arrivals)) == normalize_incidents(expected)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("max_incidents", "revision_count"), [(60, 60), (1000, 3)])
def test_state_does_not_depend_on_batch_size(seed, max_incidents, revision_count):
    """With the second parameters, the larger batches are grouped by key."""
    rng = random.Random(seed)
    alerts = [
        make_alert(
            index,
            rng.randrange(40_000) if seed else 10 * index,
            src_ip=f"10.0.0.{min(rng.randrange(20), rng.randrange(20))}",
            dst_ip=f"::{rng.randrange(1000):x}",
            sensor=rng.choice("aaab"),
            model=rng.choice("mn"),
            borderline=rng.random() < 0.3,
        )
        for index in range(600)
    ]
    for alert in rng.sample(alerts, revision_count):
        alerts.insert(alerts.index(alert) + rng.randrange(1, 30), rng.choice([alert, make_withdrawal(alert)]))

    def aggregate_batches(batch_size):
        limits = AggregationLimits(max_incidents=max_incidents)
        state = AggregatorState(other_alerts=GenerationalCache(50), borderline_alerts=GenerationalCache(50))
        aggregator = IncidentAggregator(limits, state, has_timelines=True)
        is_added = []
        for start in range(0, len(alerts), batch_size):
            batch = build_columns(alerts[start : start + batch_size], start)
            is_added += aggregator.add_alerts(batch, 2e9, lambda index: AlertLocation(0, index, 1))
        return is_added, msgspec.to_builtins(state)

    assert aggregate_batches(1) == aggregate_batches(7) == aggregate_batches(150) == aggregate_batches(len(alerts))


def test_withdrawal_recomputes_last_seen_from_evicted_alerts():
    last_alert = make_alert("last", 500, borderline=True)
    alerts = [make_alert("old", 400), *make_burst(20), last_alert, make_withdrawal(last_alert)]
    incidents = add_alerts(create_aggregator(other_alerts=GenerationalCache(2)), alerts)
    assert normalize_incidents(incidents) == normalize_incidents(aggregate_records(alerts))


@pytest.mark.parametrize("is_confirmed_before_arrival", [False, True])
def test_confirmed_alerts_do_not_evict_unjudged_alerts(is_confirmed_before_arrival):
    aggregator = create_aggregator(borderline_alerts=GenerationalCache(3), judged_alerts=GenerationalCache(3))
    alerts = [make_alert(index, index, borderline=True) for index in range(20)]
    unjudged_alert, *confirmed_alerts = alerts
    add_alerts(aggregator, [unjudged_alert])
    for index, alert in enumerate(confirmed_alerts, 1):
        if is_confirmed_before_arrival:
            aggregator.confirm_alert(alert["id"])
        add_alerts(aggregator, [alert], index)
        if not is_confirmed_before_arrival:
            aggregator.confirm_alert(alert["id"])
    # After a crash, the router may withdraw an alert that it has confirmed.
    withdrawals = [make_withdrawal(unjudged_alert), make_withdrawal(confirmed_alerts[-1])]
    incidents = add_alerts(aggregator, withdrawals, 20)
    assert normalize_incidents(incidents) == normalize_incidents(aggregate_records(alerts[1:-1]))


@pytest.mark.parametrize("tree_verdict", ["attack", "benign"])
def test_late_revision_restores_the_tree_verdict_with_its_note(tree_verdict):
    aggregator = create_aggregator(judged_alerts=GenerationalCache(3))
    alerts = [make_alert(index, index, borderline=True) for index in range(20)]
    if tree_verdict == "attack":
        add_alerts(aggregator, [*alerts, *map(make_withdrawal, alerts)])
        late_revision, expected_count = alerts[0] | {"revision": 2}, 1
    else:
        add_alerts(aggregator, [alert | {"revision": 1} for alert in alerts])
        late_revision, expected_count = make_withdrawal(alerts[0]) | {"revision": 2}, 19
    aggregator.add_note(alerts[0]["id"], Note("A note.", tree_verdict), time.time())
    add_alerts(aggregator, [late_revision], 40)
    (incident,) = (incident for incident in aggregator.state.incidents.values() if incident.alert_count)
    assert incident.alert_count == expected_count and bool(incident.notes) == (tree_verdict == "attack")


def test_deduplication_filter_retains_125_000_ids_in_3_mb():
    seen_ids = DeduplicationFilter()
    alert_ids = [f"conn.log:0:{index}" for index in range(400_000)]
    assert all(seen_ids.add_ids(alert_ids))
    assert not any(seen_ids.add_ids(alert_ids[-125_000:]))
    assert len(msgspec.msgpack.encode(seen_ids)) < 3e6


def test_late_alert_merges_later_incident_into_earlier():
    aggregator = create_aggregator()
    earlier, later = add_alerts(aggregator, [make_alert(1, 0), make_alert(2, 6000)])
    (merged,) = add_alerts(aggregator, [make_alert(3, 3000)], 2)
    (tombstone,) = aggregator.pop_retired_incidents()
    assert (merged["id"], merged["alerts"]) == (earlier["id"], 3)
    assert (tombstone.id, tombstone.merged_into) == (later["id"], earlier["id"])
    assert (tombstone.alert_count, tombstone.is_closed) == (0, True)
    assert merged["revision"] > earlier["revision"]
    assert tombstone.revision > later["revision"]


def test_note_may_precede_its_alert_and_is_withdrawn_with_it():
    aggregator = create_aggregator()
    aggregator.add_note("1", Note("A scan.", "attack"), time.time())
    assert add_alerts(aggregator, [make_alert(1), make_alert(2)])[0]["note"] == "A scan."
    assert "note" not in add_alerts(aggregator, [make_withdrawal(make_alert(1))], 2)[0]


def test_far_future_timestamp_closes_no_incident():
    incidents = add_alerts(create_aggregator(), [make_alert(1), make_alert(2, 10**10, src_ip="::2")])
    assert [incident["status"] for incident in incidents] == ["open", "open"]


def test_source_flood_is_bounded_and_hides_no_persistent_source():
    aggregator = create_aggregator(
        max_incidents=50,
        seen_ids=DeduplicationFilter([b""] * 8),
        other_alerts=GenerationalCache(100),
        overflow_counts=GenerationalCache(100),
    )
    alerts = [
        make_alert(
            index,
            src_ip=ATTACKER_IP if index > 999 and index % 50 == 0 else f"11.0.{index >> 8}.{index & 255}",
            dst_ip=f"::{index:x}",
        )
        for index in range(12_000)
    ]
    add_alerts(aggregator, alerts[:4000])
    initial_size = len(msgspec.msgpack.encode(aggregator.state))
    incidents = add_alerts(aggregator, alerts[4000:], 4000)
    assert len(msgspec.msgpack.encode(aggregator.state)) < 1.5 * initial_size
    assert (len(incidents), count_alerts(incidents)) == (52, 12_000)
    assert [incident["alerts"] for incident in incidents if incident.get("src_ip") == ATTACKER_IP] == [220 - 9]
    overflow_summaries = [incident["summary"] for incident in incidents if incident.get("many_sources")]
    assert overflow_summaries == ["Scan from many sources: 11,739 alerts"]


def test_overflow_incident_ids_differ_between_shards():
    alerts = [make_alert(1), make_alert(2, src_ip="::2")]
    first_incident, first_overflow = add_alerts(create_aggregator(max_incidents=1, shard_index=0), alerts)
    second_incident, second_overflow = add_alerts(create_aggregator(max_incidents=1, shard_index=1), alerts)
    assert first_incident["id"] == second_incident["id"]
    assert first_overflow["id"] != second_overflow["id"]


def test_category_flood_is_bounded():
    alerts = [make_alert(index, category=str(index)) for index in range(1500)]
    incidents = add_alerts(create_aggregator(max_incidents=5), alerts)
    assert (len(incidents), count_alerts(incidents)) == (1011, 1500)
