"""The ranking of hosts, and the order of incidents that agrees with it."""

from hypothesis import given, settings
from hypothesis import strategies as st

from flowsieve.ranking import rank_hosts, sort_incidents
from flowsieve.records import FINDING_CATEGORIES, SEVERITIES
from tests.alerts.samples import ATTACKER_IP, make_burst, make_finding
from tests.incidents.support import aggregate_to_reports

MISFIT_FIELDS = {"model": "foreign", "model_misfit": True, "hosts_over_budget": 9, "hosts_assessed": 10}


def make_host_finding(host, category="Beacon", **fields):
    return make_finding(f"{host}/{category}", src_ip=host, category=category, **fields)


def get_ranked_addresses(records):
    return [host.host for host in rank_hosts(aggregate_to_reports(records))]


def test_independent_categories_add_up_and_repetitions_do_not():
    two_categories = [make_host_finding("10.0.0.2", category, score=0.1) for category in ("Beacon", "Exfiltration")]
    weekly_scans = [make_finding(week, week * 7 * 86400, src_ip="10.0.0.3", score=0.8) for week in range(5)]
    records = [make_host_finding("10.0.0.4", score=0.9), *weekly_scans, *two_categories]
    assert get_ranked_addresses(records) == ["10.0.0.2", "10.0.0.4", "10.0.0.3"]


def test_many_weaker_incidents_never_outrank_one_stronger():
    weak = [make_host_finding("10.0.0.2", category, severity="medium", score=1) for category in FINDING_CATEGORIES]
    records = [*weak, *make_burst(30, "10.0.0.2"), make_host_finding("10.0.0.3", score=0)]
    assert get_ranked_addresses(records)[:2] == ["10.0.0.3", "10.0.0.2"]


def test_alerts_add_to_findings_unless_model_does_not_fit():
    findings = [make_host_finding(f"10.0.0.{number}", severity="low") for number in (2, 3, 4)]
    records = [*findings, *make_burst(3, "10.0.0.2"), *make_burst(500, "10.0.0.3", **MISFIT_FIELDS)]
    with_alerts, with_misfit, without = (host.risk for host in rank_hosts(aggregate_to_reports(records)))
    assert with_alerts - without > 5 * (with_misfit - without) > 0
    assert get_ranked_addresses(records)[0] == "10.0.0.2"


def test_spellings_of_address_are_one_host_and_sensors_are_not():
    records = [
        make_host_finding("2001:db8::1"),
        *make_burst(9, "2001:DB8:0::1"),
        *make_burst(1, "2001:db8::1", sensor="b"),
    ]
    hosts = rank_hosts(aggregate_to_reports(records))
    assert [(host.sensor, host.categories) for host in hosts] == [("default", ["Beacon", "Scan"]), ("b", ["Scan"])]


def test_background_is_no_host_and_comes_last():
    records = [make_finding(1, category="Brute force", background=True, score=1), *make_burst(2, "10.0.0.2")]
    assert get_ranked_addresses(records) == ["10.0.0.2"]
    assert [(report.severity, report.background) for report in aggregate_to_reports(records)] == [
        ("low", False),
        ("low", True),
    ]


def test_victims_are_targets_and_only_success_raises_victim_of_brute_force():
    records = [
        make_finding(1, category="Brute force", kind="success", dst_ip="10.0.0.2", score=0.7),
        make_finding(2, category="Brute force", kind="guessing", dst_ip="10.0.0.3"),
        make_finding(3, category="Flood", src_ip=None, dst_ip="10.0.0.4", severity="medium"),
    ]
    hosts = rank_hosts(aggregate_to_reports(records))
    assert [(host.host, host.role, host.severity, host.targeted_by) for host in hosts] == [
        (ATTACKER_IP, "source", "high", []),
        ("10.0.0.2", "target", "high", ["Brute force"]),
        ("10.0.0.4", "target", "medium", ["Flood"]),
        ("10.0.0.3", "target", "low", ["Brute force"]),
    ]


_FINDINGS = st.tuples(
    st.integers(2, 6), st.sampled_from(("Beacon", "Scan", "Indicator")), st.sampled_from(SEVERITIES), st.floats(0, 1)
)
_BURSTS = st.tuples(st.integers(2, 6), st.sampled_from(("Scan", "Backdoor")), st.integers(1, 40))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(_FINDINGS, max_size=8), st.lists(_BURSTS, max_size=6))
def test_hosts_first_appear_in_order_of_their_ranks(findings, bursts):
    records = [
        make_finding(index, src_ip=f"10.0.0.{host}", category=category, severity=severity, score=score)
        for index, (host, category, severity, score) in enumerate(findings)
    ]
    for index, (host, category, count) in enumerate(bursts):
        records += make_burst(count, f"10.0.0.{host}", index, category=category)
    reports = aggregate_to_reports(records)
    levels = [SEVERITIES.index(report.severity) for report in reports]
    assert levels == sorted(levels, reverse=True)
    assert list(dict.fromkeys(report.src_ip for report in reports)) == [host.host for host in rank_hosts(reports[::-1])]
    assert sort_incidents(reports[::-1]) == reports
