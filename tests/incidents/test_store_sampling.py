"""The sample of alerts, and the timeline of an incident from alerts."""

import math
import random
from collections import Counter

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.incidents import AggregationLimits, LiveAggregator
from flowsieve.incidents.alert_columns import AlertColumns
from flowsieve.incidents.alert_histogram import AlertHistogram
from flowsieve.incidents.alert_summary import AlertLocation
from flowsieve.incidents.shard import Shard
from flowsieve.incidents.shard_state import ShardState
from flowsieve.incidents.storage.sampling import FULL_SAMPLE_SIZE, AlertSampler, should_store_judgment
from flowsieve.incidents.timelines import MAX_TIMELINE_STEPS
from flowsieve.kafka.state import PartitionState
from flowsieve.records import MICROSECONDS_PER_SECOND, AlertView, JudgmentView
from tests.alerts.samples import ATTACKER_IP, START_TIME, make_alert, make_burst, make_judgment, make_withdrawal
from tests.incidents.support import HOME_NETWORKS, add_shard_alert, convert_to_view, create_shard


def select_records(records, **options):
    views = list(map(convert_to_view, records))
    alert_indexes = [index for index, view in enumerate(views) if isinstance(view, AlertView)]
    alerts = AlertColumns.from_alerts([views[index] for index in alert_indexes])
    selection = AlertSampler(3600, **options).select_alerts(alerts, alerts.timestamps.tolist())
    indexes = [alert_indexes[index] for index in selection]
    indexes += [
        index for index, view in enumerate(views) if isinstance(view, JudgmentView) and should_store_judgment(view)
    ]
    return [records[index] for index in sorted(indexes)]


def test_sample_has_first_alerts_and_grows_logarithmically():
    alerts = make_burst(10_000)
    sample = select_records(alerts)
    assert sample[:FULL_SAMPLE_SIZE] == alerts[:FULL_SAMPLE_SIZE]
    expected_size = FULL_SAMPLE_SIZE * (1 + math.log(len(alerts) / FULL_SAMPLE_SIZE))
    assert 0.8 * expected_size < len(sample) < 1.2 * expected_size
    assert alerts.index(sample[-1]) > 9000
    assert select_records(alerts) == sample


def test_each_session_category_sensor_and_replay_has_its_own_sample():
    variants = [{"second": 90_000}, {"second": -90_000}, {"category": "DoS"}, {"sensor": "dmz"}, {"replay": True}]
    for fields in variants:
        alerts = make_burst(FULL_SAMPLE_SIZE, **fields)
        assert select_records([*make_burst(300), *alerts])[-FULL_SAMPLE_SIZE:] == alerts


def test_spoofed_sources_are_rate_limited_and_do_not_displace_a_persistent_source():
    spoofed_alerts = [make_alert(index, src_ip=f"10.1.{index // 256}.{index % 256}") for index in range(1000)]
    persistent_alerts = [make_alert(f"persistent/{index}") for index in range(30)]
    next_minute_alert = make_alert("next minute", 60, src_ip="10.2.0.1")
    sample = select_records([*spoofed_alerts, *persistent_alerts, next_minute_alert], max_alerts_per_minute=100)
    assert sample == [*spoofed_alerts[:100], *persistent_alerts[9:], next_minute_alert]


def test_revisions_and_judgments_of_alerts_bypass_the_limit():
    alert = make_alert(1)
    selected = [make_withdrawal(alert), make_judgment(alert, None), make_judgment(alert, None) | {"verdict": "benign"}]
    omitted = [alert, make_judgment(alert, None) | {"verdict": "benign", "tree_verdict": "benign"}]
    selected.append(omitted[1] | {"revision": 2, "decided_by": "tree+vote+llm"})  # it may undo the vote's alert
    assert select_records([*selected, *omitted], max_alerts_per_minute=0) == selected
    assert select_records([make_alert(2, verdict="benign")]) == []


@given(st.lists(st.integers(1, 10**7), min_size=1, max_size=400), st.integers(0, 400))
def test_histogram_counts_each_time_in_its_interval(seconds, split_index):
    histograms = AlertHistogram(), AlertHistogram()
    for index, second in enumerate(seconds):
        histograms[index < split_index].add_timestamps([second * MICROSECONDS_PER_SECOND])
    histograms[0].add_histogram(histograms[1])
    timeline = histograms[0].build_timeline()
    start_second = timeline.start // MICROSECONDS_PER_SECOND
    expected = Counter((second - start_second) // timeline.step_seconds for second in seconds)
    assert Counter(dict(enumerate(timeline.counts))) == expected
    assert len(timeline.counts) <= MAX_TIMELINE_STEPS
    assert AlertHistogram.from_timeline(timeline).build_timeline() == timeline


def test_timeline_follows_duplicates_withdrawals_and_merges():
    alerts = [*make_burst(600), *make_burst(5, second=7000), make_alert("bridge", 3500)]
    records = [*alerts, *random.Random(0).sample(alerts, 50), make_withdrawal(alerts[0]), make_alert("later", 90_000)]
    aggregator = LiveAggregator(AggregationLimits(), HOME_NETWORKS, has_timelines=True)
    aggregator.add_records(map(convert_to_view, records))
    updates = [update for update in aggregator.pop_updates() if update.report.alerts]
    assert {(update.report.alerts, sum(update.alert_timeline.counts)) for update in updates} == {(605, 605), (1, 1)}
    assert not any(update.report.timeline for update in updates)


def test_timeline_survives_a_checkpoint_and_omits_alerts_from_before_the_store():
    def add_alerts(shard, alerts):
        """Add `alerts`, and return the state after a round trip through a checkpoint's encoding."""
        for alert in alerts:
            add_shard_alert(shard, convert_to_view(alert), AlertLocation(0, 0, 0), START_TIME)
        return msgspec.msgpack.decode(msgspec.msgpack.encode(shard.state), type=ShardState)

    state = add_alerts(create_shard(), make_burst(4))
    state = add_alerts(Shard(PartitionState(0, state), AggregationLimits(), True), make_burst(2, ATTACKER_IP, 10))
    state = add_alerts(create_shard(state), make_burst(1, ATTACKER_IP, 13))
    (incident,) = state.aggregator.incidents.values()
    timeline = incident.build_timeline()
    assert (incident.alert_count, timeline.counts) == (7, (1, 1, 0, 1))
    assert timeline.start == (START_TIME + 10) * MICROSECONDS_PER_SECOND
