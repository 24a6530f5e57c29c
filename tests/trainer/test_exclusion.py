"""`train --exclude` and `--exclude-incidents`."""

import gzip
import ipaddress
import json
from collections import namedtuple

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flowsieve
from flowsieve.alerts import encode_incident
from flowsieve.common import InputError
from flowsieve.demo import simulate_flows, simulate_office_day
from flowsieve.records import MICROSECONDS_PER_SECOND, Incident, Timestamp
from flowsieve.trainer import TrainingSettings
from flowsieve.trainer.exclusion.matching import RuleMatcher
from flowsieve.trainer.exclusion.rules import ExclusionRules, FloodPeriod
from flowsieve.trainer.inputs import read_selected_flows
from tests.support import run_cli

START_SECONDS = 1_767_225_600
SUSPECT = "10.0.0.66"
VICTIM = "10.0.0.80"
NAMED_FLOWS = {
    "outbound": (SUSPECT, "192.0.2.1", 0),
    "inbound": ("192.0.2.1", SUSPECT, 0),
    "neighbor": ("10.0.0.67", "192.0.2.1", 0),
    "mapped": (f"::ffff:{SUSPECT}", "192.0.2.9", 0),
    "ipv6 outbound": ("2001:db8:1::5", "2001:db8:2::1", 0),
    "ipv6 inbound": ("2001:db8:2::1", "2001:DB8:1:0:0:0:0:6", 0),
    "before flood": ("203.0.113.1", VICTIM, 99),
    "flood start": ("203.0.113.1", VICTIM, 100),
    "flood end": ("203.0.113.2", VICTIM, 160),
    "after flood": ("203.0.113.2", VICTIM, 161),
    "from victim": (VICTIM, "192.0.2.7", 130),
}
SUSPECT_FLOWS = {"outbound", "inbound", "mapped"}
FLOOD_FLOWS = {"flood start", "flood end"}

ExclusionResult = namedtuple("ExclusionResult", ["dataset", "summary"])


def make_flows():
    """Return NAMED_FLOWS, and enough other flows for a baseline."""
    other_flows = {str(index): ("10.0.9.1", "198.51.100.1", index) for index in range(120)}
    rows = [(name, *flow) for name, flow in (NAMED_FLOWS | other_flows).items()]
    flows = pl.DataFrame(rows, ["flow_id", "src_ip", "dst_ip", "ts"], orient="row")
    return flows.with_columns(pl.col("ts") + START_SECONDS, sent=pl.int_range(pl.len()) * 37 % 11)


def make_incident(**fields):
    defaults = {"id": "a", "revision": 1, "status": "open", "severity": "high", "summary": "", "category": "Beacon"}
    defaults |= {"sensor": "default", "alerts": 1, "source_flows": 1, "expected_alerts": 0, "surprise": 0, "score": 1}
    defaults |= {
        "first_seen": Timestamp((START_SECONDS + 100) * MICROSECONDS_PER_SECOND),
        "last_seen": Timestamp((START_SECONDS + 160) * MICROSECONDS_PER_SECOND),
    }
    return Incident(**defaults | fields, top_targets=[], top_ports=[], reasons=[])


def exclude_flows(flows, baseline=True, **options):
    return ExclusionResult(*read_selected_flows(flows, TrainingSettings.from_options(baseline=baseline, **options)))


def find_excluded_ids(**options):
    flows = make_flows()
    return set(flows["flow_id"]) - set(exclude_flows(flows, **options).dataset.frame["@flow_id"])


@pytest.mark.parametrize(
    ("exclude", "expected_ids"),
    [
        (SUSPECT, SUSPECT_FLOWS),
        (ipaddress.ip_network("10.0.0.66/31"), {*SUSPECT_FLOWS, "neighbor"}),
        (["2001:db8:1::/48"], {"ipv6 outbound", "ipv6 inbound"}),
        (["2001:0db8:1::6", "10.0.0.67,192.0.2.7"], {"ipv6 inbound", "neighbor", "from victim"}),
    ],
)
def test_exclude_removes_both_directions(exclude, expected_ids):
    assert find_excluded_ids(exclude=exclude) == expected_ids


@pytest.mark.parametrize(
    ("fields", "expected_ids"),
    [
        ({"src_ip": SUSPECT, "dst_ip": "192.0.2.1"}, SUSPECT_FLOWS),
        ({"src_ip": SUSPECT, "category": "Anomaly", "status": "closed", "severity": "medium"}, SUSPECT_FLOWS),
        ({"src_ip": SUSPECT, "severity": "low"}, set()),
        ({"src_ip": "203.0.113.1", "dst_ip": VICTIM, "category": "Brute force"}, {"before flood", "flood start"}),
        ({"dst_ip": VICTIM, "category": "Flood"}, FLOOD_FLOWS),
        ({"src_ip": "192.0.2.1", "dst_ip": VICTIM, "category": "Flood", "direction": "inbound"}, FLOOD_FLOWS),
        (
            {"src_ip": SUSPECT, "dst_ip": VICTIM, "category": "Flood", "direction": "internal"},
            FLOOD_FLOWS | SUSPECT_FLOWS,
        ),
        ({"dst_ip": VICTIM, "category": "Scan", "many_sources": True}, set()),
        ({"src_ip": "host-7"}, set()),
        ({}, set()),
    ],
)
def test_incident_implies_its_traffic(fields, expected_ids):
    assert find_excluded_ids(exclude_incidents=[make_incident(**fields)]) == expected_ids


def test_exclude_severity_sets_the_lowest_severity():
    incident = make_incident(src_ip=SUSPECT, severity="medium")
    assert find_excluded_ids(exclude_incidents=incident, exclude_severity="high") == set()
    assert find_excluded_ids(exclude_incidents=incident, exclude_severity="low") == SUSPECT_FLOWS


@pytest.mark.parametrize("output_format", ["native", "ecs", "ocsf", "eve"])
def test_incident_file_counts_at_latest_revision(output_format, tmp_path):
    incidents = [
        make_incident(id="withdrawn", revision=9, src_ip="10.0.0.67", severity="informational"),
        make_incident(id="withdrawn", revision=2, src_ip="10.0.0.67"),
        make_incident(id="escalated", revision=1, src_ip=SUSPECT, severity="low"),
        make_incident(id="escalated", revision=2, src_ip=SUSPECT),
    ]
    path = tmp_path / "incidents.jsonl.gz"
    path.write_bytes(gzip.compress(b"\n".join(encode_incident(incident, output_format) for incident in incidents)))
    assert find_excluded_ids(exclude_incidents=path) == SUSPECT_FLOWS


def test_incident_file_with_a_damaged_line_is_rejected(tmp_path):
    line = encode_incident(make_incident(src_ip=SUSPECT), "native")
    (tmp_path / "incidents.jsonl").write_bytes(line + b"\n" + line[:50])
    with pytest.raises(InputError, match="not incidents; the first is line 2"):
        find_excluded_ids(exclude_incidents=tmp_path / "incidents.jsonl")


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    flows=st.lists(st.tuples(st.sampled_from("abc"), st.none() | st.integers(0, 30)), min_size=1),
    periods=st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 30), st.integers(0, 15))),
)
def test_overlapping_flood_periods_match_like_a_nested_loop(flows, periods):
    flood_periods = [FloodPeriod(victim, start, start + length) for victim, start, length in periods]
    frame = pl.DataFrame(flows, {"@dst_ip": pl.String, "@time": pl.Int64}, orient="row")
    frame = frame.cast({"@time": pl.Datetime("us", "UTC")})
    expected = [
        time is not None and any(target == victim and first <= time <= last for victim, first, last in flood_periods)
        for target, time in flows
    ]
    assert RuleMatcher(ExclusionRules({}, flood_periods=flood_periods)).match_flows(frame).to_list() == expected


def test_rules_that_match_nothing_are_named_in_a_warning(caplog, tmp_path):
    flood = make_incident(category="Flood", dst_ip="10.0.0.81")
    assert find_excluded_ids(exclude=[SUSPECT, "172.16.0.0/12"], exclude_incidents=flood) == SUSPECT_FLOWS
    assert "no flow matches 172.16.0.0/12, the flood of 10.0.0.81" in caplog.text
    (tmp_path / "empty.jsonl").touch()
    assert find_excluded_ids(exclude_incidents=tmp_path / "empty.jsonl") == set()
    assert "it has 0 incidents" in caplog.text


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"exclude": "10.0.0.300"}, "--exclude takes addresses or CIDR ranges"),
        ({"exclude": "10.0.0.66/8"}, "host bits"),
        ({"exclude": ""}, "--exclude is empty"),
        ({"exclude": "10.0.9.0/24"}, "leaves 11 flows, and --baseline needs at least 100"),
        ({"exclude": "::/0"}, "leaves 0 flows"),
        ({"exclude_incidents": "missing.jsonl"}, "missing.jsonl"),
        ({"exclude_incidents": __file__}, "holds no incidents"),
        ({"exclude_incidents": 7}, "--exclude-incidents"),
        ({"exclude_severity": "low"}, "needs --exclude-incidents"),
    ],
)
def test_invalid_exclusion_is_rejected(options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        exclude_flows(make_flows(), **options)


def test_data_without_addresses_is_rejected():
    with pytest.raises(InputError, match="need addresses"):
        exclude_flows(make_flows().drop("src_ip", "dst_ip"), exclude=SUSPECT)


def test_labelled_flows_are_excluded_whatever_their_label():
    flows = simulate_flows(2000)
    excluded_flows = flows.filter(srcip="10.0.1.66")
    result = exclude_flows(flows, baseline=False, exclude="10.0.1.66")
    assert 0 < excluded_flows["label"].sum() < excluded_flows.height == flows.height - result.dataset.frame.height
    assert f"{excluded_flows['label'].sum()} of them had an attack label" in result.summary
    with pytest.raises(InputError, match="no attack to learn from"):
        exclude_flows(flows, baseline=False, exclude=flows.filter(label=1)["srcip"].unique())


def test_command_prints_addresses_and_stores_only_counts(tmp_path):
    make_flows().write_csv(tmp_path / "flows.csv")
    incidents_path = tmp_path / "found.jsonl"
    incidents_path.write_bytes(encode_incident(make_incident(src_ip=SUSPECT), "native"))
    options = ["--exclude", "2001:db8:1::5", "--exclude", "172.16.0.9", "--exclude-incidents", incidents_path]
    process = run_cli("train", tmp_path / "flows.csv", "--baseline", "--out", tmp_path / "model", *options)
    counts_note = "Excluded 4 of 131 flows (3.1%) for 2 --exclude values and 1 incident."
    assert counts_note in process.stdout
    assert f"2 from or to {SUSPECT} (Beacon)" in process.stdout
    assert "no flow matches 172.16.0.9" in process.stderr
    assert counts_note in (tmp_path / "model/report.html").read_text()
    assert json.loads((tmp_path / "model/manifest.json").read_text())["training"]["rows"] == 127
    for path in (tmp_path / "model").iterdir():
        text = pl.read_parquet(path).write_csv() if path.suffix == ".parquet" else path.read_text(errors="replace")
        assert not [word for word in (SUSPECT, "2001:db8", "172.16.0.9", "found.jsonl") if word in text], path.name


def test_baseline_flags_simulated_beacon_only_if_its_incident_is_excluded(tmp_path):
    day = simulate_office_day(20_000)
    benign_flows = day.flows.filter(attack_cat="Normal").gather_every(4)
    # The check-ins become large pings. Those that look like browsing would pass any baseline.
    ping = {"proto": "icmp", "id.orig_p": 8, "id.resp_p": 0, "conn_state": "OTH", "duration": 3.0}
    ping |= {"orig_pkts": 4, "orig_ip_bytes": 2000, "resp_pkts": 4, "resp_ip_bytes": 336}
    check_ins = day.flows.filter(pl.col("id.resp_h") == day.planted_behaviors[0].peer)
    beacon_flows = check_ins.with_columns(pl.lit(value).alias(name) for name, value in ping.items())
    flows = pl.concat([benign_flows, beacon_flows], how="vertical_relaxed").sort("ts").drop("attack_cat")

    def measure_alert_rates(**options):
        model = flowsieve.train(flows, out=tmp_path / "model", baseline=True, features="flow", **options).model
        return [(model.score(part)["verdict"] == "attack").mean() for part in (beacon_flows, benign_flows)]

    assert max(measure_alert_rates()) < 0.03
    beacon_rate, benign_rate = measure_alert_rates(exclude_incidents=flowsieve.analyze(flows))
    assert beacon_rate > 0.9
    assert benign_rate < 0.03
