"""The columns that behavior detection reads. Unlike a model's features, each is null where a source cannot give it."""

import math
import re
from collections.abc import Mapping
from enum import IntEnum

from flowsieve.features.portable import MAX_STATE_CHARACTERS, read_counter, read_tcp_flags
from flowsieve.flows import ColumnKind, ComputedColumns
from flowsieve.flows.expressions import NULL, Number, select_first, where
from flowsieve.flows.mapping import COUNTER_FIELDS, TCP_FIN, TCP_RST, Fields, FlowFormat

_TOTAL_FIELDS = ("total_packets", "total_bytes", "src_frame_bytes")
_SOURCE_FIELDS: Mapping[str, tuple[str, ...]] = {
    "activity.state": ("state",),
    **{f"activity.{name}": (name, *_TOTAL_FIELDS) for name in COUNTER_FIELDS},
}
ACTIVITY_KINDS: Mapping[str, ColumnKind] = dict.fromkeys(_SOURCE_FIELDS, "number")

_ETHERNET_HEADER_BYTES = 14
_MIN_FRAME_BYTES = 54


class ConnectionState(IntEnum):
    """The values of `activity.state`. The names, in lower case, are the keys of a mapping's states and failures."""

    OPEN = 0
    CLOSED = 1
    RESET = 2
    REFUSED = 3
    UNANSWERED = 4


def compute_activity_columns(fields: Fields, flow_format: FlowFormat) -> dict[str, Number]:
    """Return every activity column by name. The parameters are those of `compute_portable_features`."""
    if "src_ip" not in fields or "time" not in fields:
        return dict.fromkeys(_SOURCE_FIELDS, NULL)
    columns = {name: read_counter(fields, name) for name in COUNTER_FIELDS}
    if "src_packets" not in fields and all(name in fields for name in _TOTAL_FIELDS):
        columns |= _split_totals(*(read_counter(fields, name) for name in _TOTAL_FIELDS))
    columns["state"] = _read_states(fields, flow_format)
    return {f"activity.{name}": values for name, values in columns.items()}


ACTIVITY_COLUMNS = ComputedColumns(_SOURCE_FIELDS, compute_activity_columns)


def _split_totals(packets: Number, frame_bytes: Number, src_frame_bytes: Number) -> dict[str, Number]:
    """Estimate each direction's counters: the packets are split evenly, as far as each direction's bytes allow."""
    dst_frame_bytes = (frame_bytes - src_frame_bytes).clip_below(0)
    max_src_packets = (src_frame_bytes / _MIN_FRAME_BYTES).ceil()
    max_dst_packets = (dst_frame_bytes // _MIN_FRAME_BYTES).clip_below(dst_frame_bytes.sign())
    dst_packets = (packets // 2).clip_below(packets - max_src_packets).clip_above(max_dst_packets)
    src_packets = packets - dst_packets
    return {
        "src_packets": src_packets,
        "dst_packets": dst_packets,
        "src_bytes": (src_frame_bytes - _ETHERNET_HEADER_BYTES * src_packets).clip_below(0),
        "dst_bytes": (dst_frame_bytes - _ETHERNET_HEADER_BYTES * dst_packets).clip_below(0),
    }


def _read_states(fields: Fields, flow_format: FlowFormat) -> Number:
    """Return each record's `ConnectionState` from its `state` field or else its flags, and null without either."""
    if "state" in fields:
        texts = fields.categories["state"]
        states = texts.map_values(Number, _parse_state, flow_format)
        return where(texts.is_null(), _parse_state("", flow_format), states)
    if "src_flags" not in fields:
        return NULL
    src_flags, dst_flags = read_tcp_flags(fields, flow_format)
    cases: list[tuple[Number, float]] = [
        ((src_flags + dst_flags).equals(0), math.nan),
        (src_flags.has_bits(TCP_FIN) | dst_flags.has_bits(TCP_FIN), ConnectionState.CLOSED),
        (src_flags.has_bits(TCP_RST) | dst_flags.has_bits(TCP_RST), ConnectionState.RESET),
    ]
    return select_first(cases, ConnectionState.OPEN)


def _parse_state(text: str, flow_format: FlowFormat) -> float:
    for name, pattern in (flow_format.failure_patterns | flow_format.state_patterns).items():
        if re.fullmatch(pattern, text[:MAX_STATE_CHARACTERS], re.IGNORECASE):
            return ConnectionState[name.upper()]
    return math.nan
