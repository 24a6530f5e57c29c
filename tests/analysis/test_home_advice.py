import polars as pl
import pytest

from flowsieve.alerts import parse_home_networks
from flowsieve.analysis.home_advice import EndpointSample


def assess_flows(flows, home_cidrs=None):
    sample = EndpointSample()
    for frame in pl.DataFrame(flows, schema=["@src_ip", "@dst_ip"], orient="row").iter_slices(700):
        sample.add_flows(frame)
    return sample.assess_home_networks(parse_home_networks(home_cidrs))


def list_strangers(count):
    return [f"{20 + index % 70}.{index % 251}.3.4" for index in range(count)]


@pytest.mark.parametrize(
    ("hosts", "expected_cidrs"),
    [
        (["198.51.100.7", "198.51.100.8"], ["198.51.100.0/24"]),
        (["198.18.1.7", "198.18.200.8"], ["198.18.0.0/16"]),
        (["2001:db8:1:2::5", "2001:db8:1:3::5"], ["2001:db8:1::/48"]),
        (["198.51.100.7", "198.51.100.7", "203.0.113.1", "198.51.100.7"], ["198.51.100.0/24", "203.0.113.0/24"]),
    ],
)
def test_advice_names_the_networks_common_to_the_flows(hosts, expected_cidrs):
    flows = [(hosts[index % len(hosts)], stranger) for index, stranger in enumerate(list_strangers(20_000))]
    flows += [(stranger, host) for host, stranger in flows[:5000]]
    assert assess_flows(flows).suggested_cidrs == expected_cidrs
    assert assess_flows(flows, expected_cidrs) is None


def test_sample_covers_the_whole_input():
    private_flows = [("10.0.0.1", stranger) for stranger in list_strangers(5000)]
    public_flows = [("198.51.100.7", stranger) for stranger in list_strangers(45_000)]
    assert assess_flows(private_flows + public_flows).home_share == pytest.approx(0.1, abs=0.01)


def test_advice_without_a_common_network_suggests_none():
    strangers = list_strangers(1000)
    advice = assess_flows([*zip(strangers, reversed(strangers), strict=True), *[("0.0.0.0", "224.0.0.1")] * 500])
    assert advice.suggested_cidrs == []
    assert "--home CIDR" in advice.format_warning()
