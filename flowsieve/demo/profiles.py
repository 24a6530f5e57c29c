"""The distribution of one kind of simulated flow, and drawing packet counts, sizes and durations from it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

BENIGN_LABEL = "Normal"
EPHEMERAL_PORT_RANGE = (32768, 61000)
_PACKET_SIZE_RANGE = (40, 1500)


class FlowProfile(NamedTuple):
    """The distribution of one kind of flow. Counts, sizes and intervals are medians of log-normal distributions."""

    label: str
    proto: str
    service: str
    port: int
    """The destination port, or 0 if it varies."""
    source_packets: float
    source_packet_bytes: float
    reply_packet_bytes: float
    packet_interval_seconds: float
    reply_probability: float
    reset_probability: float
    spread: float = 1.0
    """Multiplies every standard deviation. Flows that a program repeats have a value below 1."""


class FlowCounters(NamedTuple):
    """Arrays with one element per flow. Bytes are IP bytes, and `duration` is in seconds."""

    has_reply: np.ndarray
    is_reset: np.ndarray
    source_packets: np.ndarray
    reply_packets: np.ndarray
    source_bytes: np.ndarray
    reply_bytes: np.ndarray
    duration: np.ndarray


def tabulate_profiles(profiles: Sequence[FlowProfile]) -> pl.DataFrame:
    """Return a row per profile, and a column per field of `FlowProfile`."""
    return pl.DataFrame(profiles, schema=FlowProfile.__annotations__, orient="row")


def draw_counters(profiles: pl.DataFrame, rng: np.random.Generator) -> FlowCounters:
    """Draw one flow from each row of `profiles`, which has the columns of `tabulate_profiles`."""
    spread = profiles["spread"].to_numpy()

    def draw_lognormal(median_column: str, sigma: float) -> np.ndarray:
        return profiles[median_column].to_numpy() * rng.lognormal(0, sigma * spread)

    has_reply = rng.random(profiles.height) < profiles["reply_probability"].to_numpy()
    is_reset = rng.random(profiles.height) < profiles["reset_probability"].to_numpy()
    source_packets = np.maximum(1, draw_lognormal("source_packets", 0.5).round()).astype(int)
    reply_ratio = rng.lognormal(-0.1, 0.25 * spread)
    reply_packets = np.where(has_reply, np.maximum(1, (source_packets * reply_ratio).round()).astype(int), 0)
    source_bytes = (source_packets * draw_lognormal("source_packet_bytes", 0.3).clip(*_PACKET_SIZE_RANGE)).astype(int)
    reply_bytes = (reply_packets * draw_lognormal("reply_packet_bytes", 0.45).clip(*_PACKET_SIZE_RANGE)).astype(int)
    duration = ((source_packets + reply_packets - 1) * draw_lognormal("packet_interval_seconds", 0.8)).round(6)
    return FlowCounters(has_reply, is_reset, source_packets, reply_packets, source_bytes, reply_bytes, duration)


def format_addresses(network_prefix: str, host_numbers: np.ndarray) -> pl.Series:
    """Return `network_prefix`, such as `10.0.0.`, followed by each of `host_numbers`."""
    return network_prefix + pl.Series(host_numbers).cast(pl.String)
