"""What every behavior detector guarantees, tested on simulated traffic through the package's public interface."""

import random
import re
import zlib
from collections.abc import Iterable
from functools import cache
from operator import itemgetter

import msgspec
import polars as pl
import pytest

from flowsieve.behavior import (
    BehaviorEngine,
    BehaviorShard,
    decode_observations,
    encode_observations,
    extract_observations,
    split_observations,
)
from flowsieve.flows import FlowBatch
from flowsieve.records import FINDING_CATEGORIES, MAX_FINDING_SAMPLES, Finding, decode_finding, encode_record
from tests.behavior.attacks import ATTACKS, REPRESENTATIVE_ATTACKS
from tests.behavior.harness import (
    LOG_TIME,
    SensorLog,
    convert_traffic,
    create_settings,
    describe_findings,
    run_engine,
    select_current,
    select_matches,
    select_reported,
)
from tests.behavior.scenarios import DAY, HOUR, Expected, ScenarioRegistry, Traffic, merge_traffic
from tests.behavior.scenarios_benign import BENIGN
from tests.router.summaries.support import aggregate_findings, check_every_choice

TECHNIQUE_PREFIXES = {
    "Scan": ("T1046", "T1018", "T1595"),
    "Brute force": ("T1110",),
    "Flood": ("T1498", "T1499"),
    "Beacon": ("T1071", "T1095", "T1571", "T1008", "T1573"),
    "Long connection": ("T1071", "T1095", "T1571", "T1572", "T1573"),
    "Exfiltration": ("T1041", "T1048", "T1567", "T1030"),
    "DNS tunnel": ("T1071.004", "T1572", "T1048"),
    "Indicator": ("T1071", "T1595"),
}
"""The MITRE ATT&CK techniques that describe each category."""


def check_finding(finding: Finding, expected: Expected, traffic: Traffic) -> None:
    """Assert that the numbers in `finding` are those of the simulation."""
    for name in ("dst_port", "flows", "spoofable"):
        if (expected_value := getattr(expected, name)) is not None:
            assert getattr(finding, name) == expected_value, name
    for name, bounds in expected.measurements.items():
        minimum, maximum = bounds if isinstance(bounds, tuple) else (bounds, bounds)
        assert name in finding.measurements, finding.measurements
        assert minimum <= finding.measurements[name] <= maximum, name
    assert finding.technique.id.startswith(TECHNIQUE_PREFIXES[finding.category])
    assert re.fullmatch(r"TA\d{4}", finding.technique.tactic_id)
    assert finding.category == "Indicator" or re.search(r"\d", finding.summary)
    start_time, end_time = min(flow.time for flow in traffic.flows), traffic.flows[-1].end_time
    assert start_time - 60 <= finding.first_seen / 1e6 <= finding.last_seen / 1e6 <= end_time + 60
    assert any(finding.timeline.counts)
    assert decode_finding(encode_record(finding)) == finding
    check_samples(finding, traffic)


def check_samples(finding: Finding, traffic: Traffic) -> None:
    """Assert that each sample flow of `finding` is a distinct record of `traffic` between the finding's hosts."""
    samples = finding.sample_flows
    assert 1 <= len(samples) <= min(finding.flows, MAX_FINDING_SAMPLES)
    assert [sample.time for sample in samples] == sorted(sample.time for sample in samples)
    assert len(set(map(msgspec.structs.astuple, samples))) == len(samples)
    for sample in samples:
        assert finding.src_ip in (None, sample.src_ip) and finding.dst_ip in (None, sample.dst_ip)
        time = sample.time / 1e6
        records = [
            record
            for record in (traffic.queries if sample.name else traffic.flows)
            if abs(record.time - time) < 2e-6 and (record.src_ip, record.dst_ip) == (sample.src_ip, sample.dst_ip)
        ]
        if sample.name:
            assert sample.name in [query.name.lower() for query in records]
            continue
        numbers = (sample.duration_seconds or 0, sample.sent_bytes, sample.received_bytes)
        assert pytest.approx(numbers, rel=1e-6, abs=1e-6) in [
            (flow.duration, flow.src_bytes, flow.dst_bytes)
            for flow in records
            if flow.proto == "icmp" or (flow.src_port, flow.dst_port) == (sample.src_port, sample.dst_port)
        ]


def check_attack(name: str, ip_version: int, seed: int = 0) -> None:
    """Assert that the attack is reported in time, once, accurately and with true summaries, and nothing else is."""
    traffic, expected = ATTACKS.run_scenario(name, ip_version, seed=seed)
    log, engine = convert_traffic(traffic), BehaviorEngine(create_settings(traffic.indicators))
    *early_batches, last_batch = log.split_by_time(
        [expected.start_time + expected.deadline] if expected.deadline else []
    )
    revisions = run_engine(engine, early_batches)
    early_findings = select_current(revisions)
    findings = select_current(revisions + run_engine(engine, [last_batch]))

    matches = select_matches(findings, expected)
    assert matches, describe_findings(findings)
    assert len(matches) == 1 or expected.dst_ip is None, describe_findings(matches)
    check_finding(max(matches, key=lambda finding: finding.flows), expected, traffic)
    check_every_choice(aggregate_findings(matches)[0])
    other_findings = [finding for finding in select_reported(findings) if finding.category != expected.category]
    assert describe_findings(other_findings) == []
    if expected.deadline:
        assert select_matches(early_findings, expected), f"not reported within {expected.deadline} s"


def check_benign(name: str, ip_version: int, seed: int = 0) -> None:
    """Assert that nothing is reported, not even by a revision that is later withdrawn."""
    traffic, _ = BENIGN.run_scenario(name, ip_version, seed=seed)
    engine = BehaviorEngine(create_settings(traffic.indicators))
    revisions = run_engine(engine, convert_traffic(traffic).split_evenly(3), is_live=True)
    assert engine.coverage.flow_count == len(traffic.flows)
    assert describe_findings(select_reported(select_current(revisions))) == []
    assert describe_findings(select_reported(revisions)) == []


DUAL_STACK_SCENARIOS = (
    *REPRESENTATIVE_ATTACKS,
    "ping_sweep",
    "icmp_beacon",
    "contact_with_listed_range",
    "multicast_discovery",
    "push_service_behind_many_addresses",
)
"""Each category, and the scenarios whose addresses or protocols differ between the IP versions."""


def list_cases(registry: ScenarioRegistry) -> list[tuple[str, int]]:
    """Return the scenarios' names with IP versions: both for DUAL_STACK_SCENARIOS, and otherwise one of the two."""
    return [
        (name, ip_version)
        for name in registry
        for ip_version in (4, 6)
        if name in DUAL_STACK_SCENARIOS or ip_version == (4, 6)[zlib.crc32(name.encode()) % 2]
    ]


@pytest.mark.parametrize(("name", "ip_version"), list_cases(ATTACKS))
def test_attack_is_reported(name, ip_version):
    check_attack(name, ip_version)


@pytest.mark.parametrize(("name", "ip_version"), list_cases(BENIGN))
def test_benign_traffic_is_not_reported(name, ip_version):
    check_benign(name, ip_version)


# The findings depend on the traffic alone, not on how its records are delivered.


@cache
def simulate_all_categories() -> tuple[SensorLog, list[str], list[Expected]]:
    """Return a log with an attack of each category, in alternating IP versions; its indicators; and the findings."""
    runs = [
        ATTACKS.run_scenario(name, ip_version=(4, 6)[site % 2], site=site)
        for site, name in enumerate(REPRESENTATIVE_ATTACKS)
    ]
    traffic = merge_traffic(traffic for traffic, _ in runs)
    return convert_traffic(traffic), traffic.indicators, [expected for _, expected in runs]


def normalize_findings(revisions: Iterable[Finding]) -> dict[str, dict]:
    """Return the fields of the current findings of medium severity or above, without `revision`, by id."""
    return {
        finding.id: msgspec.structs.asdict(finding) | {"revision": None}
        for finding in select_reported(select_current(revisions))
    }


@pytest.fixture(scope="module")
def log():
    return simulate_all_categories()[0]


@pytest.fixture(scope="module")
def settings():
    return create_settings(simulate_all_categories()[1])


@pytest.fixture(scope="module")
def expected_findings(log, settings):
    """The findings when all records arrive as one batch."""
    revisions = run_engine(BehaviorEngine(settings), [log.create_batch()])
    for expected in simulate_all_categories()[2]:
        assert select_matches(select_current(revisions), expected), expected
    return normalize_findings(revisions)


def test_every_category_is_covered(expected_findings):
    assert {finding["category"] for finding in expected_findings.values()} == set(FINDING_CATEGORIES)


def delay_records(log: SensorLog, sample_delay) -> SensorLog:
    """Return `log` with each record delivered `sample_delay()` seconds later."""
    frames = (
        frame.with_columns(pl.col(LOG_TIME) + pl.Series([sample_delay() for _ in range(frame.height)])).sort(LOG_TIME)
        for frame in (log.flows, log.names)
    )
    return SensorLog(*frames)


@pytest.mark.parametrize("batch_count", [2, 7, 40])
def test_batch_size_and_evaluation_times_do_not_matter(log, settings, expected_findings, batch_count):
    revisions = run_engine(BehaviorEngine(settings), log.split_evenly(batch_count), is_live=True)
    assert normalize_findings(revisions) == expected_findings


def test_order_within_a_batch_does_not_matter(log, settings, expected_findings):
    generator = random.Random(1)
    batch = delay_records(log, lambda: generator.uniform(0, 1e9)).create_batch()
    assert normalize_findings(run_engine(BehaviorEngine(settings), [batch])) == expected_findings


def test_shuffled_day_gives_the_same_findings(log, settings, expected_findings):
    """Only the figures about a host's past may differ, since parts of it expire before the attack is complete."""
    generator = random.Random(1)
    batches = delay_records(log, lambda: generator.uniform(0, 1e9)).split_evenly(8)
    findings = normalize_findings(run_engine(BehaviorEngine(settings), batches, is_live=True))
    get_key_fields = itemgetter("id", "severity", "flows", "first_seen", "last_seen")
    assert set(map(get_key_fields, findings.values())) == set(map(get_key_fields, expected_findings.values()))


def test_late_records_give_the_same_findings(log, settings, expected_findings):
    generator = random.Random(2)
    late_log = delay_records(log, lambda: generator.choices([0, 5, 120, 6 * HOUR], [50, 44, 5, 1])[0])
    revisions = run_engine(BehaviorEngine(settings), late_log.split_evenly(12), is_live=True)
    assert normalize_findings(revisions) == expected_findings


@pytest.mark.parametrize("order", ["names first", "flows first"])
def test_names_may_arrive_apart_from_flows(log, settings, expected_findings, order):
    batch = log.create_batch()
    batches = [FlowBatch(batch.frame.clear(), [], names=batch.names), FlowBatch(batch.frame, [])]
    revisions = run_engine(BehaviorEngine(settings), batches if order == "names first" else batches[::-1], is_live=True)
    assert normalize_findings(revisions) == expected_findings


def test_repeated_records_count_once(log, settings, expected_findings):
    batches = [*log.split_evenly(3), *log.split_evenly(4)]
    assert normalize_findings(run_engine(BehaviorEngine(settings), batches, is_live=True)) == expected_findings


@pytest.mark.parametrize("offset_days", [-20_000, -30, 2, 3650])
@pytest.mark.parametrize("batch_index", [0, 2])
def test_one_wrong_timestamp_changes_nothing(log, settings, expected_findings, offset_days, batch_index):
    stray_traffic = Traffic(site=200)
    stray_traffic.add_session(
        offset_days * DAY + 12 * HOUR, stray_traffic.get_home_ip(9), "203.0.113.9", 443, 900, 5000, 1
    )
    batches = list(log.split_evenly(4))
    batches.insert(batch_index, convert_traffic(stray_traffic).create_batch())
    assert normalize_findings(run_engine(BehaviorEngine(settings), batches, is_live=True)) == expected_findings


def test_sensors_are_evaluated_separately(log, settings, expected_findings):
    """Two sites may use the same private addresses."""
    batches = (
        SensorLog(
            *(frame.with_columns(pl.lit(sensor).alias("@sensor")) for frame in (log.flows, log.names))
        ).create_batch()
        for sensor in ("east", "west")
    )
    findings = select_reported(select_current(run_engine(BehaviorEngine(settings), batches)))
    assert sorted((finding.sensor, finding.summary) for finding in findings) == sorted(
        (sensor, finding["summary"]) for sensor in ("east", "west") for finding in expected_findings.values()
    )


def test_revisions_increase_and_stop_without_new_records(log, settings):
    engine = BehaviorEngine(settings, clock=lambda: 1.8e9)
    last_revisions: dict[str, int] = {}
    for finding in run_engine(engine, log.split_evenly(6), is_live=True):
        assert finding.revision > last_revisions.get(finding.id, -1)
        last_revisions[finding.id] = finding.revision
    assert last_revisions
    assert engine.evaluate() == []


class ShardGroup:
    """The shards of a deployment, with messages between them encoded as on Kafka."""

    def __init__(self, settings, shard_count: int) -> None:
        self._settings = settings
        self._now = 1.8e9
        self.shards = [BehaviorShard(settings, index, shard_count) for index in range(shard_count)]
        self.revisions: list[Finding] = []

    def process_batch(self, batch: FlowBatch) -> None:
        for observations in extract_observations(batch.table, batch.names, "default", replay=False):
            for index, part in split_observations(observations, len(self.shards)).items():
                self.shards[index].add_observations(decode_observations(encode_observations(part)))
        for message in [
            encode_observations(profiles) for shard in self.shards for profiles in shard.collect_profiles()
        ]:
            for shard in self.shards:
                shard.add_observations(decode_observations(message))
        self._now += 1
        self.revisions += [finding for shard in self.shards for finding in shard.evaluate(self._now)]

    def create_checkpoint(self) -> list[tuple[bytes, bytes]]:
        return [(shard.encode_windows(), shard.encode_registry()) for shard in self.shards]

    def restore_checkpoint(self, checkpoint: list[tuple[bytes, bytes]]) -> None:
        self.shards = [BehaviorShard(self._settings, index, len(checkpoint)) for index in range(len(checkpoint))]
        for shard, state in zip(self.shards, checkpoint, strict=True):
            shard.restore(*state)


@pytest.mark.parametrize("shard_count", [1, 2, 5])
def test_shard_count_does_not_matter(log, settings, expected_findings, shard_count):
    group = ShardGroup(settings, shard_count)
    for batch in log.split_evenly(4):
        group.process_batch(batch)
    assert normalize_findings(group.revisions) == expected_findings


@pytest.mark.parametrize("shard_count", [1, 3])
def test_restored_shards_give_the_same_findings(log, settings, expected_findings, shard_count):
    """Each batch is processed, lost in a crash, and redelivered to shards restored from the checkpoint before it."""
    group = ShardGroup(settings, shard_count)
    for batch in log.split_evenly(4):
        checkpoint = group.create_checkpoint()
        group.process_batch(batch)
        group.restore_checkpoint(checkpoint)
        group.process_batch(batch)
    assert normalize_findings(group.revisions) == expected_findings


def test_restored_shard_ignores_records_that_its_checkpoint_covers(log, settings, expected_findings):
    group = ShardGroup(settings, 1)
    group.process_batch(log.create_batch())
    group.restore_checkpoint(group.create_checkpoint())
    group.process_batch(log.create_batch())
    assert normalize_findings(group.revisions) == expected_findings
