"""Reducing a flow table to the fixed-size rows that the detectors need, in the same form for every source."""

from enum import IntEnum
from functools import lru_cache

import numpy as np
import polars as pl

from flowsieve.behavior.addresses import ADDRESS_DTYPE, NO_ADDRESS, is_ipv4, pack_address_spans
from flowsieve.features import ConnectionState
from flowsieve.flows import NULL_INTEGER, SAMPLED, FlowTable
from flowsieve.records import MAX_TIMESTAMP, MICROSECONDS_PER_SECOND, Timestamp

FLOW_DTYPE = np.dtype(
    [
        ("time", "<f8"),
        ("src", ADDRESS_DTYPE),
        ("dst", ADDRESS_DTYPE),
        ("src_bytes", "<f8"),
        ("dst_bytes", "<f8"),
        ("duration", "<f4"),
        ("src_packets", "<f4"),
        ("dst_packets", "<f4"),
        ("src_port", "<u2"),
        ("port", "<u2"),
        ("proto", "u1"),
        ("outcome", "u1"),
    ]
)
"""`time` is the start, in seconds since the epoch. A missing number is 0. Only TCP and UDP have a `port`."""


class Protocol(IntEnum):
    OTHER = 0
    TCP = 1
    UDP = 2
    ICMP = 3


class Outcome(IntEnum):
    """What became of a flow. The values up to EMPTY are those that a probe can have."""

    UNANSWERED = 0
    REFUSED = 1
    """The TCP connection was reset before it carried data."""
    EMPTY = 2
    """The TCP connection was accepted, and ended without data."""
    ANSWERED = 3
    """Any other flow that did not fail, including TCP data that was seen in one direction only."""
    ESTABLISHED = 4
    """The TCP server sent data, so the client's address is real."""
    STRAY = 5
    """A reply or an ICMP error whose request is not part of the flow."""


_MAX_HEADER_BYTES = 64
"""An IPv4 and a TCP header with the options of a SYN. A larger mean packet size shows a payload."""
_IPV6_EXTRA_HEADER_BYTES = 20
_MAX_HANDSHAKE_PACKETS = 8
_MAX_PROBE_PACKETS = 3
_MAX_SERVICE_PORT = 511
"""Some clients, such as NFS, use the privileged ports above this one."""
_HIGH_SERVICE_PORTS = (587, 636, 993, 995, 3389, 8080, 8443)
_ACTIVE_FTP_PORT = 20
_MIN_CLIENT_PORT = 1024
_ICMP_REQUEST_TYPES = (0, 8, 13, 15, 17, 128)
"""Type 0 is included because it cannot be told from a type that the source omits."""
_MAX_DURATION_SECONDS = 366 * 86400
_MAX_COUNTER = 2.0**50


def match_ports(ports: np.ndarray, selected_ports: tuple[int, ...]) -> np.ndarray:
    """Return a mask of the `ports` that are among `selected_ports`, many times faster than `np.isin`."""
    return _build_port_mask(selected_ports)[ports]


@lru_cache(maxsize=64)
def _build_port_mask(ports: tuple[int, ...]) -> np.ndarray:
    return np.isin(np.arange(1 << 16), ports)


def read_times(column: pl.Series) -> np.ndarray:
    """Return a time column in seconds since the epoch, with NaN for null.

    The duplicate filters hash the bits of the result, so it must not depend on the batch. A lazy Polars query rounds a
    division by a scalar differently for different row counts, and NumPy does not.
    """
    return column.to_physical().to_numpy() / MICROSECONDS_PER_SECOND


def to_timestamp(seconds: float) -> Timestamp:
    """Return the time `seconds`, limited to the range that a record can hold."""
    return Timestamp(min(max(round(float(seconds) * MICROSECONDS_PER_SECOND), 0), MAX_TIMESTAMP))


def build_flow_rows(table: FlowTable) -> tuple[np.ndarray, np.ndarray]:
    """Return a FLOW_DTYPE row for each flow in `table`, and a mask of those that have a time and both addresses.

    `table` must have been read with `features.select_activity`.
    """
    layout = table.layout

    def read_numbers(name: str) -> np.ndarray:
        index = layout.number_indices.get(name)
        return np.full(table.row_count, np.nan) if index is None else table.numbers[index]

    def read_integers(name: str) -> np.ndarray:
        return table.integers[layout.integer_indices[name]]

    flows = np.empty(table.row_count, FLOW_DTYPE)
    flows["time"] = read_integers("@time") / MICROSECONDS_PER_SECOND
    address_spans = np.concatenate([table.spans[layout.text_indices[name]] for name in ("@src_ip", "@dst_ip")])
    flows["src"], flows["dst"] = pack_address_spans(table.text.tobytes(), address_spans).reshape(2, -1)
    flows["proto"] = _read_protocols(table)
    flows["src_port"] = np.maximum(read_integers("@src_port"), 0)
    flows["port"] = np.maximum(read_integers("@dst_port"), 0)
    flows["duration"] = np.minimum(np.fmax(read_numbers("activity.duration"), 0), _MAX_DURATION_SECONDS)
    for name in ("src_bytes", "dst_bytes", "src_packets", "dst_packets"):
        flows[name] = np.minimum(np.fmax(read_numbers(f"activity.{name}"), 0), _MAX_COUNTER)
    has_counters = ~np.isnan(read_numbers("activity.dst_packets"))
    flows["outcome"] = _classify_outcomes(flows, read_numbers("activity.state"), has_counters)
    if SAMPLED in layout.schema:  # sampling drops most replies and payloads
        flows["outcome"][read_integers(SAMPLED) != NULL_INTEGER] = Outcome.ANSWERED
    _correct_directions(flows)
    return flows, (read_integers("@time") != NULL_INTEGER) & (flows["src"] != NO_ADDRESS) & (flows["dst"] != NO_ADDRESS)


def _read_protocols(table: FlowTable) -> np.ndarray:
    codes = table.codes[table.layout.category_indices["@proto"]]
    protocols = np.bincount(codes)
    for code in protocols.nonzero()[0].tolist():
        name = table.categories[code] or ""
        protocols[code] = Protocol.ICMP if "icmp" in name else Protocol.__members__.get(name.upper(), Protocol.OTHER)
    return protocols[codes]


def _classify_outcomes(flows: np.ndarray, states: np.ndarray, has_counters: np.ndarray) -> np.ndarray:
    """Return each flow's Outcome. The counters decide where they can, because few sources have an exact state."""
    src_packets = flows["src_packets"]
    dst_packets = flows["dst_packets"]
    header_bytes = np.where(is_ipv4(flows["dst"]), _MAX_HEADER_BYTES, _MAX_HEADER_BYTES + _IPV6_EXTRA_HEADER_BYTES)
    has_src_payload = flows["src_bytes"] > header_bytes * src_packets
    has_dst_payload = flows["dst_bytes"] > header_bytes * dst_packets
    is_tcp = flows["proto"] == Protocol.TCP
    is_silent = has_counters & (dst_packets == 0) & (flows["dst_bytes"] == 0)
    is_closed = states == ConnectionState.CLOSED
    is_handshake = has_counters & (src_packets + dst_packets <= _MAX_HANDSHAKE_PACKETS)
    # Without a state, a single empty reply to each packet is a reset.
    is_reset = (states == ConnectionState.RESET) | (np.isnan(states) & (dst_packets == src_packets))
    outcome_conditions = [
        (Outcome.UNANSWERED, states == ConnectionState.UNANSWERED),
        (Outcome.UNANSWERED, ~is_tcp & is_silent),
        (Outcome.ANSWERED, ~is_tcp),
        (Outcome.REFUSED, states == ConnectionState.REFUSED),
        (Outcome.ESTABLISHED, has_dst_payload),
        (Outcome.ANSWERED, has_src_payload),
        (Outcome.UNANSWERED, is_silent & (~is_closed | (src_packets <= _MAX_PROBE_PACKETS))),
        (Outcome.REFUSED, is_handshake & is_reset & (dst_packets >= src_packets)),
        (Outcome.EMPTY, is_handshake & (states != ConnectionState.OPEN)),
    ]
    outcomes, conditions = zip(*outcome_conditions, strict=True)
    return np.select(conditions, outcomes, Outcome.ANSWERED)


def _correct_directions(flows: np.ndarray) -> None:
    """Swap the endpoints of the flows that were recorded from the server's side, and mark stray replies."""
    src_ports = flows["src_port"]
    has_ports = (flows["proto"] == Protocol.TCP) | (flows["proto"] == Protocol.UDP)
    if not has_ports.all():
        # Zeek and Argus write the ICMP type as the source port, and NetFlow as the destination port's high byte.
        icmp_types = np.where(src_ports > 0, src_ports & 0xFF, flows["port"] >> 8)
        flows["outcome"][(flows["proto"] == Protocol.ICMP) & ~np.isin(icmp_types, _ICMP_REQUEST_TYPES)] = Outcome.STRAY
        flows["port"][~has_ports] = 0
    is_from_service = (src_ports <= _MAX_SERVICE_PORT) & (src_ports != _ACTIVE_FTP_PORT) & (src_ports > 0)
    is_reversed = (is_from_service | match_ports(src_ports, _HIGH_SERVICE_PORTS)) & (flows["port"] >= _MIN_CLIENT_PORT)
    if not is_reversed.any():
        return
    flows["outcome"][is_reversed & (flows["outcome"] <= Outcome.EMPTY)] = Outcome.STRAY
    rows = np.flatnonzero(is_reversed & (flows["outcome"] != Outcome.STRAY))
    for src_field, dst_field in (
        ("src", "dst"),
        ("src_port", "port"),
        ("src_bytes", "dst_bytes"),
        ("src_packets", "dst_packets"),
    ):
        flows[src_field][rows], flows[dst_field][rows] = flows[dst_field][rows], flows[src_field][rows]
