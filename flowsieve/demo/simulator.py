"""Simulated, labelled flows, drawn independently. Each attack's distribution overlaps that of a benign profile."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from flowsieve.demo.profiles import (
    BENIGN_LABEL,
    EPHEMERAL_PORT_RANGE,
    FlowProfile,
    draw_counters,
    format_addresses,
    tabulate_profiles,
)

_START_TIME = 1_767_225_600  # 2026-01-01
_FLOWS_PER_SECOND = 50
_BLOCK_FLOWS = 50_000
_SSH_PORT = 22
_SSH_SERVER_NUMBER = 22

_PROFILE_WEIGHTS = {
    FlowProfile(BENIGN_LABEL, "tcp", "http", 80, 10, 110, 700, 0.05, 0.99, 0.05): 0.22,
    FlowProfile(BENIGN_LABEL, "tcp", "ssl", 443, 16, 170, 800, 0.09, 0.99, 0.08): 0.15,
    FlowProfile(BENIGN_LABEL, "udp", "dns", 53, 1, 68, 130, 0.01, 0.97, 0): 0.17,
    FlowProfile(BENIGN_LABEL, "tcp", "ssh", 22, 60, 100, 240, 0.4, 0.99, 0.03): 0.04,
    FlowProfile(BENIGN_LABEL, "tcp", "ssl", 443, 70, 750, 70, 0.02, 0.99, 0.03): 0.04,
    FlowProfile(BENIGN_LABEL, "udp", "-", 123, 1, 76, 76, 0.02, 0.9, 0): 0.02,
    FlowProfile(BENIGN_LABEL, "tcp", "-", 0, 2, 58, 44, 0.6, 0.5, 0.9): 0.015,
    FlowProfile("Reconnaissance", "tcp", "-", 0, 1, 46, 42, 0.002, 0.5, 0.95): 0.08,
    FlowProfile("Reconnaissance", "udp", "dns", 53, 1, 48, 70, 0.003, 0.4, 0): 0.015,
    FlowProfile("DoS", "tcp", "http", 80, 6, 70, 160, 0.004, 0.65, 0.5): 0.09,
    FlowProfile("Exploits", "tcp", "http", 80, 12, 380, 260, 0.04, 0.98, 0.3): 0.06,
    FlowProfile("Brute force", "tcp", "ssh", 22, 16, 115, 160, 0.14, 0.98, 0.25): 0.045,
    FlowProfile("Backdoor", "tcp", "ssl", 443, 8, 150, 180, 0.7, 0.95, 0.08): 0.03,
    FlowProfile("Exfiltration", "tcp", "ssl", 443, 260, 1150, 56, 0.035, 0.99, 0.05): 0.025,
}
"""Each weight is proportional to the fraction of flows that have the profile."""


def simulate_flows(flow_count: int, seed: int = 0) -> pl.DataFrame:
    """Return `flow_count` labelled flows in time order, with UNSW-NB15's column names. `seed` determines them."""
    return pl.concat(generate_flow_blocks(flow_count, seed), rechunk=True)


def generate_flow_blocks(flow_count: int, seed: int = 0) -> Iterator[pl.DataFrame]:
    """Yield the result of `simulate_flows` in consecutive blocks, at least one."""
    rng = np.random.default_rng(seed)
    flows = _draw_flows(min(_BLOCK_FLOWS, flow_count), 1, _START_TIME, rng)
    yield flows
    for start in range(_BLOCK_FLOWS, flow_count, _BLOCK_FLOWS):
        flows = _draw_flows(min(_BLOCK_FLOWS, flow_count - start), start + 1, flows["stime"][-1], rng)
        yield flows


def _draw_flows(flow_count: int, first_id: int, start_time: float, rng: np.random.Generator) -> pl.DataFrame:
    weights = np.array(list(_PROFILE_WEIGHTS.values()))
    profile_indices = rng.choice(len(weights), flow_count, p=weights / weights.sum())
    profiles = tabulate_profiles(list(_PROFILE_WEIGHTS))[profile_indices]
    is_attack = (profiles["label"] != BENIGN_LABEL).to_numpy()
    is_tcp = (profiles["proto"] == "tcp").to_numpy()

    def draw_bernoulli(probability: np.ndarray | float) -> np.ndarray:
        return rng.random(flow_count) < probability

    def draw_integers(low: int, high: int) -> np.ndarray:
        return rng.integers(low, high, flow_count)

    has_reply, is_reset, source_packets, reply_packets, source_bytes, reply_bytes, duration = draw_counters(
        profiles, rng
    )
    interval_count = source_packets + reply_packets - 1
    inverse_duration = np.divide(1, duration, out=np.zeros(flow_count), where=duration > 0)
    source_load = 8 * source_bytes * (source_packets - 1) / source_packets * inverse_duration
    reply_load = 8 * reply_bytes * np.maximum(reply_packets - 1, 0) / np.maximum(reply_packets, 1) * inverse_duration

    is_inbound = draw_bernoulli(np.where(is_attack, 0.75, 0.2))
    handshake_seconds = rng.lognormal(np.where(is_inbound, -3.4, -4.4), 0.8, (2, flow_count))
    syn_ack_seconds, ack_seconds = np.where(is_tcp & has_reply, handshake_seconds, 0).round(6)
    ports = profiles["port"].to_numpy()
    remote_clients = format_addresses(
        "203.0.113.", np.where(is_attack, 10 + profile_indices % 5, draw_integers(20, 250))
    )
    local_clients = format_addresses("10.0.1.", np.where(is_attack, 66 + profile_indices % 2, draw_integers(2, 200)))
    local_servers = format_addresses("10.0.0.", draw_integers(2, 12))
    start_times = start_time + rng.exponential(1 / _FLOWS_PER_SECOND, flow_count).cumsum()
    source_ports = draw_integers(*EPHEMERAL_PORT_RANGE)
    destination_numbers = draw_integers(1, 250)
    # Logins to hundreds of servers would be password spraying.
    destination_numbers[~is_attack & (ports == _SSH_PORT)] = _SSH_SERVER_NUMBER
    remote_servers = format_addresses("198.51.100.", destination_numbers)
    state_conditions = [~is_tcp & has_reply, ~is_tcp, ~has_reply, is_reset]
    return pl.DataFrame(
        {
            "id": first_id + np.arange(flow_count),
            "stime": start_times.round(3),
            "srcip": remote_clients.zip_with(pl.Series(is_inbound), local_clients),
            "sport": source_ports,
            "dstip": local_servers.zip_with(pl.Series(is_inbound), remote_servers),
            "dsport": np.where(ports > 0, ports, draw_integers(1, 10000)),
            "proto": profiles["proto"],
            "service": np.where(has_reply | ~is_tcp, profiles["service"].to_numpy().astype(str), "-"),
            "state": np.select(state_conditions, ["CON", "INT", "REQ", "RST"], "FIN"),
            "dur": duration,
            "spkts": source_packets,
            "dpkts": reply_packets,
            "sbytes": source_bytes,
            "dbytes": reply_bytes,
            "rate": (interval_count * inverse_duration).round(4),
            "sttl": np.where(draw_bernoulli(0.6), 64, 128) - np.where(is_inbound, draw_integers(6, 20), 1),
            "dttl": np.where(has_reply, 64 - np.where(is_inbound, 1, draw_integers(6, 20)), 0),
            "sload": source_load.round(2),
            "dload": reply_load.round(2),
            "tcprtt": (syn_ack_seconds + ack_seconds).round(6),
            "synack": syn_ack_seconds,
            "ackdat": ack_seconds,
            "smean": source_bytes // source_packets,
            "dmean": reply_bytes // np.maximum(reply_packets, 1),
            "attack_cat": profiles["label"],
            "label": is_attack.astype(int),
        }
    )
