"""The endpoints of tunnels: which ones may be decapsulated, and how many packets each pair sent."""

from collections.abc import Sequence
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from typing import Any

import numpy as np

from flowsieve.common import InputError, jit_inline
from flowsieve.flows.schema import Networks, Repair
from flowsieve.flows.sources.capture.tunnels import TUNNEL_NAMES

MAX_LISTED_TUNNELS = 20
"""The packets of further tunnels are reported as one total."""

_NETWORK_DTYPE = np.dtype([(name, np.int64) for name in ("ip_version", "head", "tail", "head_mask", "tail_mask")])
_TUNNEL_DTYPE = np.dtype(
    [(name, np.int64) for name in ("kind", "ip_version", "src_head", "src_tail", "dst_head", "dst_tail", "count")]
)
_ALL_NETWORKS = (IPv4Network("0.0.0.0/0"), IPv6Network("::/0"))


def parse_tunnel_endpoints(values: str | Sequence[str] | None) -> Networks | None:
    """Return the networks in the `--tunnel-endpoint` `values`, or None if there are no values.

    Raises:
        InputError: A value is neither `none` nor a list of addresses and CIDR ranges, separated by commas or spaces.
    """
    if not values:
        return None
    texts = (values if isinstance(values, str) else " ".join(values)).replace(",", " ").split()
    try:
        return () if texts == ["none"] else tuple(map(ip_network, texts))
    except ValueError as error:
        raise InputError(f"--tunnel-endpoint takes addresses or CIDR ranges, or only none: {error}") from None


def encode_networks(networks: Networks | None) -> np.ndarray:
    """Return `networks` in the form that `are_endpoints_allowed` takes. None stands for all addresses."""
    rows = [
        (network.version, *_split_words(network.network_address.packed), *_split_words(network.netmask.packed))
        for network in (_ALL_NETWORKS if networks is None else networks)
    ]
    return np.array(rows, _NETWORK_DTYPE)


def _split_words(address: bytes) -> list[int]:
    return np.frombuffer(address.ljust(16, b"\0"), np.int64).tolist()


@jit_inline
def are_endpoints_allowed(networks: np.ndarray, packet: Any) -> bool:
    """Return whether both addresses of `packet` are in `networks`."""
    return _contains_address(networks, packet.ip_version, packet.src_head, packet.src_tail) and _contains_address(
        networks, packet.ip_version, packet.dst_head, packet.dst_tail
    )


@jit_inline
def _contains_address(networks: np.ndarray, ip_version: int, head: int, tail: int) -> bool:
    for index in range(len(networks)):
        network = networks[index]
        has_prefix = head & network.head_mask == network.head and tail & network.tail_mask == network.tail
        if has_prefix and network.ip_version == ip_version:
            return True
    return False


def create_tunnel_counts() -> np.ndarray:
    """Return an empty table for `count_tunnel_packet`. Its last row is for the tunnels that do not fit."""
    return np.zeros(MAX_LISTED_TUNNELS + 1, _TUNNEL_DTYPE)


@jit_inline
def count_tunnel_packet(tunnels: np.ndarray, kind: int, packet: Any) -> None:
    """Count the outer `packet` of a tunnel of `kind` in the table `tunnels`."""
    for index in range(MAX_LISTED_TUNNELS):
        tunnel = tunnels[index]
        if not tunnel.kind:
            tunnel.kind = kind
            tunnel.ip_version = packet.ip_version
            tunnel.src_head, tunnel.src_tail = packet.src_head, packet.src_tail
            tunnel.dst_head, tunnel.dst_tail = packet.dst_head, packet.dst_tail
        if (
            tunnel.kind == kind
            and tunnel.ip_version == packet.ip_version
            and tunnel.src_head == packet.src_head
            and tunnel.src_tail == packet.src_tail
            and tunnel.dst_head == packet.dst_head
            and tunnel.dst_tail == packet.dst_tail
        ):
            tunnel.count += 1
            return
    tunnels[MAX_LISTED_TUNNELS].count += 1


def take_tunnel_repairs(tunnels: np.ndarray) -> list[Repair]:
    """Return a repair for each tunnel with packets in the table `tunnels`, and reset the counts."""
    repairs = []
    for kind, ip_version, src_head, src_tail, dst_head, dst_tail, count in tunnels[tunnels["count"] > 0].tolist():
        if kind:
            src_ip = _format_address(ip_version, src_head, src_tail)
            dst_ip = _format_address(ip_version, dst_head, dst_tail)
            description = f"packets decapsulated from the {TUNNEL_NAMES[kind]} tunnel {src_ip} > {dst_ip}"
        else:
            description = f"packets decapsulated from tunnels other than the first {MAX_LISTED_TUNNELS}"
        repairs.append(Repair(description, count, has_addresses=bool(kind)))
    tunnels["count"] = 0
    return repairs


def _format_address(ip_version: int, head: int, tail: int) -> str:
    return str(ip_address(np.array([head, tail], np.int64).tobytes()[: 4 if ip_version == 4 else 16]))
