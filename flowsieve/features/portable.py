"""The portable features, which every sensor can provide, so that one model scores flows of any format."""

import re
from collections.abc import Mapping

from flowsieve.flows import ColumnKind, ComputedColumns
from flowsieve.flows.expressions import Category, Expression, Number, select_first, to_number, where
from flowsieve.flows.mapping import COUNTER_FIELDS, TCP_FIN, TCP_RST, Fields, FlowFormat, parse_tcp_flags

_DESTINATION_PORT = "flow.dst_port"
_CATEGORY_FEATURES = ("flow.proto", "flow.state")
_PACKET_FIELDS = ("src_packets", "dst_packets")
_BYTE_FIELDS = ("src_bytes", "dst_bytes")
_SOURCE_FIELDS: Mapping[str, tuple[str, ...]] = {
    "flow.proto": ("proto",),
    "flow.state": ("proto", "state", "dst_packets"),
    **{f"flow.{name}": (name,) for name in COUNTER_FIELDS},
    "flow.src_mean_bytes": ("src_bytes", "src_packets"),
    "flow.dst_mean_bytes": ("dst_bytes", "dst_packets"),
    "flow.packets_per_second": ("duration", *_PACKET_FIELDS),
    "flow.bytes_per_second": ("duration", *_BYTE_FIELDS),
    "flow.src_packet_share": _PACKET_FIELDS,
    "flow.src_byte_share": _BYTE_FIELDS,
    _DESTINATION_PORT: ("proto", "dst_port"),
}
"""The fields that each feature is computed from."""

_DURATION_STEPS_PER_SECOND = 1000
"""NetFlow and nfstream have millisecond resolution, so no feature depends on anything finer."""
_MIN_DURATION_SECONDS = 0.001
_PADDED_PACKET_BYTES = 46
"""Ethernet pads a shorter IP packet to this size."""
_TCP_IP_HEADER_BYTES = 40
_SYN_OPTION_BYTES = 4
_MIN_CLOSED_REPLY_PACKETS = 3
"""The reply packets from which a connection without flags is assumed to have closed."""

_STATE_NAMES = ("open", "closed", "reset", "unanswered")
_OPEN, _CLOSED, _RESET, _UNANSWERED = range(len(_STATE_NAMES))
MAX_STATE_CHARACTERS = 32


def get_portable_kinds(destination_port: bool = False) -> dict[str, ColumnKind]:
    """Return the kind of each portable feature. `flow.dst_port` is included only if `destination_port` is true."""
    return {
        name: "category" if name in _CATEGORY_FEATURES else "number"
        for name in _SOURCE_FIELDS
        if destination_port or name != _DESTINATION_PORT
    }


def compute_portable_features(fields: Fields, flow_format: FlowFormat) -> dict[str, Expression]:
    """Return every portable feature by name. A feature is null where one of its source fields is.

    Args:
        fields: The common fields that the source has.
        flow_format: Says how the source writes states and flags, and whether it counts Ethernet padding.
    """
    protocols = fields.categories.get("proto", Category.create_null())
    is_tcp = protocols.is_in("tcp")
    src_packets, dst_packets = (read_counter(fields, name) for name in _PACKET_FIELDS)
    src_bytes, dst_bytes = (read_counter(fields, name) for name in _BYTE_FIELDS)
    estimated_states = _estimate_tcp_states(src_packets, dst_packets, dst_bytes)
    states = where(is_tcp, _read_tcp_states(fields, estimated_states, flow_format), _OPEN)
    states = where(states.equals(_OPEN) & dst_packets.equals(0), _UNANSWERED, states)
    if flow_format.is_padded:
        src_bytes = _remove_padding(src_bytes, src_packets, is_tcp, has_syn=True)
        dst_bytes = _remove_padding(dst_bytes, dst_packets, is_tcp, has_syn=~states.equals(_RESET))
    duration = (read_counter(fields, "duration") * _DURATION_STEPS_PER_SECOND).round() / _DURATION_STEPS_PER_SECOND
    rate_seconds = duration.clip_below(_MIN_DURATION_SECONDS)
    numeric_features = {
        "flow.duration": duration,
        "flow.src_packets": src_packets,
        "flow.dst_packets": dst_packets,
        "flow.src_bytes": src_bytes,
        "flow.dst_bytes": dst_bytes,
        "flow.src_mean_bytes": _compute_ratio(src_bytes, src_packets),
        "flow.dst_mean_bytes": _compute_ratio(dst_bytes, dst_packets),
        "flow.packets_per_second": (src_packets + dst_packets) / rate_seconds,
        "flow.bytes_per_second": (src_bytes + dst_bytes) / rate_seconds,
        "flow.src_packet_share": _compute_ratio(src_packets, src_packets + dst_packets),
        "flow.src_byte_share": _compute_ratio(src_bytes, src_bytes + dst_bytes),
        # For ICMP, the port fields hold a type and a code, which are not services.
        _DESTINATION_PORT: read_counter(fields, "dst_port").keep_where(protocols.is_in("tcp", "udp")),
    }
    return {
        **{name: numbers.keep_finite() for name, numbers in numeric_features.items()},
        "flow.proto": protocols.map_values(Category, _get_protocol_group),
        "flow.state": states.map_values(Category, _get_state_name),
    }


PORTABLE_FEATURES = ComputedColumns(_SOURCE_FIELDS, compute_portable_features)


def read_counter(fields: Fields, name: str) -> Number:
    """Return the field `name`, with null where it is missing.

    It is clipped at 0, because clocks step back and counters overflow.
    """
    return fields.get_numbers(name).clip_below(0)


def read_tcp_flags(fields: Fields, flow_format: FlowFormat) -> tuple[Number, Number]:
    """Return the source's and the destination's flags as bit masks, with 0 where they are missing."""
    src_flags, dst_flags = (
        parse_tcp_flags(fields.categories[name], flow_format) if name in fields else to_number(0)
        for name in ("src_flags", "dst_flags")
    )
    return src_flags, dst_flags


def _get_protocol_group(protocol: str) -> str:
    """Return `tcp`, `udp`, `icmp` or `other`. Zeek calls both ICMP versions `icmp`, and cannot name every protocol."""
    if "icmp" in protocol:
        return "icmp"
    return protocol if protocol in ("tcp", "udp") else "other"


def _get_state_name(state: float) -> str:
    return _STATE_NAMES[int(state)]


def _compute_ratio(numerators: Number, denominators: Number) -> Number:
    """Return the quotients, with 0 for a zero denominator. A null numerator stays null."""
    return where(denominators.equals(0), 0 * numerators, numerators / denominators)


def _remove_padding(byte_counts: Number, packet_counts: Number, is_tcp: Number, has_syn: Number | bool) -> Number:
    """Return one direction's `byte_counts` without Ethernet padding, where every TCP packet is padded.

    Such a direction is a probe or its answer: 44 bytes for a SYN, and 40 for each other packet.
    """
    is_all_padded = is_tcp & (packet_counts > 0) & byte_counts.equals(_PADDED_PACKET_BYTES * packet_counts)
    return where(is_all_padded, _TCP_IP_HEADER_BYTES * packet_counts + _SYN_OPTION_BYTES * has_syn, byte_counts)


def _estimate_tcp_states(src_packets: Number, dst_packets: Number, dst_bytes: Number) -> Number:
    """Return states from the counters, for exporters that omit flags. An empty reply to each packet is a reset."""
    has_empty_replies = dst_packets.equals(src_packets) & (dst_bytes <= _PADDED_PACKET_BYTES * dst_packets)
    return select_first([(has_empty_replies, _RESET), (dst_packets >= _MIN_CLOSED_REPLY_PACKETS, _CLOSED)], _OPEN)


def _read_tcp_states(fields: Fields, estimated_states: Number, flow_format: FlowFormat) -> Number:
    """Return how each TCP connection ended: from the `state` field, else the flags, else `estimated_states`.

    An unknown `state` gives null. As in Zeek, a reset after both sides have closed does not count.
    """
    if "state" in fields:
        return fields.categories["state"].map_values(Number, _parse_state, flow_format)
    if "src_flags" not in fields:
        return estimated_states
    src_flags, dst_flags = read_tcp_flags(fields, flow_format)
    cases: list[tuple[Number, Number | float]] = [
        ((src_flags + dst_flags).equals(0), estimated_states),
        (src_flags.has_bits(TCP_FIN) & dst_flags.has_bits(TCP_FIN), _CLOSED),
        (src_flags.has_bits(TCP_RST) | dst_flags.has_bits(TCP_RST), _RESET),
        (src_flags.has_bits(TCP_FIN) | dst_flags.has_bits(TCP_FIN), _CLOSED),
    ]
    return select_first(cases, _OPEN)


def _parse_state(text: str, flow_format: FlowFormat) -> int | None:
    """Return the index in _STATE_NAMES of the first state whose pattern matches `text`."""
    for name, pattern in flow_format.state_patterns.items():
        if re.fullmatch(pattern, text[:MAX_STATE_CHARACTERS], re.IGNORECASE):
            return _STATE_NAMES.index(name)
    return None
