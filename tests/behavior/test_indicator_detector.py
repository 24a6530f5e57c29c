import polars as pl
import pytest

from flowsieve.behavior import BehaviorSettings, IndicatorList
from flowsieve.behavior.flow_rows import Outcome, Protocol
from tests.behavior.lookup_support import CLIENT_IP, START_TIME, ShardGroup, create_flow, create_lookup

LISTED_IP = "192.0.2.7"


@pytest.fixture(params=[1, 4], ids=["one shard", "four shards"])
def create_shards(request, tmp_path):
    def build_from_text(text):
        path = tmp_path / "feed.txt"
        path.write_text(text)
        indicators = IndicatorList([path], poll_interval=0, settle_time=0, in_background=False)
        return ShardGroup(BehaviorSettings(indicators=indicators), "Indicator", request.param)

    return build_from_text


def summarize_findings(findings):
    return sorted((finding.src_ip or "", finding.kind, finding.severity) for finding in findings)


@pytest.mark.parametrize(
    ("flow", "expected"),
    [
        (create_flow(CLIENT_IP, LISTED_IP, Outcome.ESTABLISHED), (CLIENT_IP, "exchange", "high")),
        (create_flow(CLIENT_IP, LISTED_IP, Outcome.ANSWERED, proto=Protocol.UDP), (CLIENT_IP, "exchange", "high")),
        (create_flow(CLIENT_IP, LISTED_IP, Outcome.ANSWERED, proto=Protocol.ICMP), (CLIENT_IP, "attempt", "medium")),
        (create_flow(CLIENT_IP, LISTED_IP, Outcome.REFUSED), (CLIENT_IP, "attempt", "medium")),
        (create_flow(CLIENT_IP, "2001:db8::", Outcome.UNANSWERED), (CLIENT_IP, "attempt", "medium")),
        (create_flow(CLIENT_IP, LISTED_IP, Outcome.STRAY), None),
        (create_flow(CLIENT_IP, "192.0.2.8", Outcome.ESTABLISHED), None),
        (create_flow(LISTED_IP, CLIENT_IP, Outcome.UNANSWERED), (LISTED_IP, "probe", "low")),
        (create_flow(LISTED_IP, CLIENT_IP, Outcome.ESTABLISHED, size=4000), (LISTED_IP, "probe", "low")),
        (create_flow(LISTED_IP, CLIENT_IP, Outcome.ESTABLISHED, size=50_000), (LISTED_IP, "inbound session", "high")),
    ],
)
def test_flow_severity_depends_on_direction_and_outcome(create_shards, flow, expected):
    findings = create_shards(f"{LISTED_IP}\n2001:db8::/32").add_records(flows=[flow]).evaluate_shards()
    assert summarize_findings(findings) == ([expected] if expected else [])
    assert all(finding.background == (finding.kind == "probe") for finding in findings)


def test_finding_states_list_entry_and_names(create_shards):
    address_names = pl.DataFrame({"address": LISTED_IP, "name": "c2.example", "time": float(START_TIME)})
    shards = create_shards("192.0.2.0/24 ; SBL1").add_records(flows=[create_flow(CLIENT_IP, LISTED_IP, Outcome.EMPTY)])
    assert shards.evaluate_shards()[0].names == ()
    (finding,) = shards.add_records(address_names=address_names).evaluate_shards()
    assert (finding.dst_ip, finding.names) == (LISTED_IP, ("c2.example",))
    assert finding.summary == (
        "10.0.0.1 made 1 attempt to reach 192.0.2.7 (c2.example), which is listed in feed.txt as 192.0.2.0/24 (SBL1)"
    )
    assert (finding.measurements["list"], finding.measurements["entry"]) == ("feed.txt", "192.0.2.0/24")


def test_new_flows_keep_the_hosts_other_findings(create_shards):
    shards = create_shards("192.0.2.0/24")
    for count, dst_ip in enumerate(("192.0.2.1", "192.0.2.2", "192.0.2.3"), 1):
        flows = [create_flow(CLIENT_IP, address, Outcome.REFUSED, count) for address in (dst_ip, "198.51.100.1")]
        assert len(shards.add_records(flows=flows).evaluate_shards()) == count


def test_reload_finds_past_flows_and_withdraws_removed_entries(create_shards, tmp_path):
    shards = create_shards("bad.example")
    shards.add_records([create_lookup(0, "bad.example")], [create_flow(CLIENT_IP, LISTED_IP, Outcome.ESTABLISHED)])
    assert [finding.kind for finding in shards.evaluate_shards()] == ["lookup"]
    (tmp_path / "feed.txt").write_text(LISTED_IP)
    assert [finding.kind for finding in shards.evaluate_shards()] == ["exchange"]
    (tmp_path / "feed.txt").write_text("# none")
    shards.restart_shards()
    assert shards.evaluate_shards() == []


def test_listed_home_address_does_not_implicate_many_clients(create_shards):
    shards = create_shards("10.0.0.254\n10.0.0.0/24")
    flows = [create_flow(f"10.0.0.{host}", "10.0.0.254", Outcome.ESTABLISHED) for host in range(1, 30)]
    assert summarize_findings(shards.add_records(flows=flows[:1]).evaluate_shards()) == [
        (CLIENT_IP, "exchange", "high")
    ]
    flows.append(create_flow("10.0.0.254", "198.51.100.1", Outcome.ESTABLISHED))
    assert summarize_findings(shards.add_records(flows=flows).evaluate_shards()) == [
        ("", "listed server", "low"),
        ("10.0.0.254", "listed host", "medium"),
    ]


def test_lookup_is_medium_until_the_host_connects(create_shards):
    shards = create_shards("bad.example")
    lookups = [create_lookup(0, "www.bad.example"), create_lookup(0.1, "www.bad.example", None)]
    (finding,) = shards.add_records([*lookups, *lookups, create_lookup(1, "notbad.example")]).evaluate_shards()
    assert (finding.severity, finding.names, finding.flows) == ("medium", ("www.bad.example",), 1)
    (finding,) = shards.add_records([create_lookup(1, "bad.example", None, "tls", dst_ip=LISTED_IP)]).evaluate_shards()
    assert (finding.severity, finding.flows) == ("high", 2)
    assert LISTED_IP in [target.ip for target in finding.top_targets]


def test_many_subdomains_of_listed_domain_are_one_finding(create_shards):
    lookups = [create_lookup(index, f"host-number-{index}.bad.example") for index in range(3000)]
    (finding,) = create_shards("bad.example").add_records(lookups).evaluate_shards()
    assert (finding.names, finding.flows) == (("bad.example",), 3000)


def test_shared_host_and_inbound_lookup_are_low(create_shards):
    shards = create_shards("\n".join(["bad.example", *(f"https://files.example/{index}" for index in range(5))]))
    lookups = [create_lookup(0, "files.example", None, "tls"), create_lookup(0, "bad.example", src_ip="198.51.100.1")]
    assert summarize_findings(shards.add_records(lookups).evaluate_shards()) == [
        (CLIENT_IP, "shared host", "low"),
        ("198.51.100.1", "probe", "low"),
    ]
