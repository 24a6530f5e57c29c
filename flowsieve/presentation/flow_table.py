"""The text table of a finding's sample flows."""

from collections.abc import Sequence

from flowsieve.common import format_bytes, format_duration
from flowsieve.presentation.text_table import MISSING_VALUE, format_table, format_time_cell
from flowsieve.records import FlowSample

_HEADERS = ("TIME (UTC)", "SOURCE", "DESTINATION", "PROTO", "NAME", "DURATION", "SENT", "RECEIVED", "OUTCOME")


def format_flow_table(flows: Sequence[FlowSample]) -> list[str]:
    """Return a header line and one line for each of `flows`, without the columns that are empty in all of them."""
    columns = zip(_HEADERS, *map(_build_row, flows), strict=True)
    headers, *rows = zip(*(column for column in columns if set(column[1:]) != {MISSING_VALUE}), strict=True)
    return format_table(headers, rows)


def format_endpoint(address: str | None, port: object) -> str:
    """Return `address` with its `port`, if there is one, such as `10.0.0.1:22` or `[2001:db8::1]:22`."""
    address = address or MISSING_VALUE
    if port is None:
        return address
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _build_row(flow: FlowSample) -> tuple[str, ...]:
    return (
        format_time_cell(flow.time),
        format_endpoint(flow.src_ip, flow.src_port),
        format_endpoint(flow.dst_ip, flow.dst_port),
        flow.proto or MISSING_VALUE,
        flow.name or MISSING_VALUE,
        MISSING_VALUE if flow.duration_seconds is None else format_duration(flow.duration_seconds),
        MISSING_VALUE if flow.sent_bytes is None else format_bytes(flow.sent_bytes),
        MISSING_VALUE if flow.received_bytes is None else format_bytes(flow.received_bytes),
        flow.outcome or MISSING_VALUE,
    )
