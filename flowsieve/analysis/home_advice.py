"""Detecting that the home networks do not match the traffic, and inferring networks that would."""

import ipaddress
from collections import Counter
from dataclasses import dataclass

import polars as pl

from flowsieve.alerts import NetworkSet

_MAX_SAMPLE_ROWS = 4096
_MIN_HOME_SHARE = 0.2
"""The home networks are suspect if a smaller fraction of the flows has an endpoint in them."""
_MIN_NETWORK_SHARE = 0.1
"""A suggested network accounts for at least this fraction of the flows."""
_MAX_SUGGESTED_NETWORKS = 3
_MIN_SUBNET_SHARE = 0.99
"""A subnet is suggested in place of its site if it has this fraction of the site's endpoints."""
_SITE_PREFIX_LENGTHS = {4: 16, 6: 48}
_SUBNET_PREFIX_LENGTHS = {4: 24, 6: 64}
_ADDRESS_COLUMNS = ["@src_ip", "@dst_ip"]

_Network = ipaddress.IPv4Network | ipaddress.IPv6Network


@dataclass(frozen=True)
class HomeAdvice:
    """The estimated fraction of the flows with an endpoint in the home networks, and better values of `--home`."""

    home_share: float
    suggested_cidrs: list[str]

    def format_warning(self) -> str:
        """Return the warning for the user, including the remedy."""
        subject = f"Only {self.home_share:.0%} of the flows have" if self.home_share >= 0.01 else "Hardly any flow has"
        options = " ".join(f"--home {cidr}" for cidr in self.suggested_cidrs)
        remedy = f"The traffic suggests: {options}" if options else "Name your networks with --home CIDR."
        return (
            f"{subject} an endpoint in the home networks, so your own hosts are treated as strangers and threats "
            f"can be missed. {remedy}"
        )


class EndpointSample:
    """A systematic sample, of bounded size, of the source and destination addresses of all flows."""

    def __init__(self) -> None:
        self._endpoints: list[tuple[str, str]] = []
        self._stride = 1
        self._row_count = 0

    def add_flows(self, flows: pl.DataFrame) -> None:
        """Sample the rows of the flow table `flows` that have both addresses."""
        if not set(_ADDRESS_COLUMNS) <= set(flows.columns):
            return
        while len(self._endpoints) + flows.height // self._stride > _MAX_SAMPLE_ROWS:
            self._endpoints = self._endpoints[::3]  # an odd stride does not lock onto alternating directions
            self._stride *= 3
        sampled_rows = flows[_ADDRESS_COLUMNS].gather_every(self._stride, offset=-self._row_count % self._stride)
        self._endpoints += sampled_rows.drop_nulls().rows()
        self._row_count += flows.height

    def assess_home_networks(self, home_networks: NetworkSet) -> HomeAdvice | None:
        """Return advice if few of the sampled flows have an endpoint in `home_networks`, and otherwise None."""
        foreign_flows = [
            (source, destination)
            for source, destination in self._endpoints
            if source not in home_networks and destination not in home_networks
        ]
        if not foreign_flows:
            return None
        home_share = 1 - len(foreign_flows) / len(self._endpoints)
        return HomeAdvice(home_share, _infer_networks(foreign_flows)) if home_share < _MIN_HOME_SHARE else None


def _infer_networks(flows: list[tuple[str, str]]) -> list[str]:
    """Return a few networks that hold an endpoint of most of `flows`, by greedy set cover. A source wins a tie."""
    sites = {address: _get_network(address, _SITE_PREFIX_LENGTHS) for flow in flows for address in flow}
    min_flow_count = _MIN_NETWORK_SHARE * len(flows)
    cidrs: list[str] = []
    while len(cidrs) < _MAX_SUGGESTED_NETWORKS:
        flow_counts = Counter(sites[source] for source, _ in flows)
        flow_counts.update(sites[target] for source, target in flows if sites[target] != sites[source])
        del flow_counts[None]
        site, flow_count = max(flow_counts.items(), key=lambda item: item[1], default=(None, 0))
        if flow_count < min_flow_count:
            break
        addresses = Counter(address for flow in flows for address in flow if sites[address] == site)
        subnets: Counter[_Network | None] = Counter()
        for address, count in addresses.items():
            subnets[_get_network(address, _SUBNET_PREFIX_LENGTHS)] += count
        ((subnet, endpoint_count),) = subnets.most_common(1)
        cidrs.append(str(subnet if endpoint_count >= _MIN_SUBNET_SHARE * addresses.total() else site))
        flows = [(source, target) for source, target in flows if site not in (sites[source], sites[target])]
    return cidrs


def _get_network(text: str, prefix_lengths: dict[int, int]) -> _Network | None:
    """Return the network around the address `text`, or None unless it can be a host's address."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    if address.is_multicast or address.is_unspecified or address.is_reserved:
        return None
    return ipaddress.ip_network(f"{address}/{prefix_lengths[address.version]}", strict=False)
