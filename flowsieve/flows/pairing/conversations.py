"""Marks the messages that need pairing, and gives both directions of a flow one key to be repartitioned by."""

from functools import cache

import numpy as np
import polars as pl

from flowsieve.flows.expressions import TRUE, to_number
from flowsieve.flows.mapping import NAT_FIELDS, REPLY_COLUMNS, Column, ColumnMapper, read_fields
from flowsieve.flows.pairing.summaries import TRANSPORT_PROTOCOLS
from flowsieve.flows.pairing.table_columns import get_spans, map_categories
from flowsieve.flows.schema import ONE_WAY, SHARED_ID
from flowsieve.flows.table import BOOLEAN_TYPE, NULL_INTEGER, FlowTable

_OTHER_COLUMNS = {
    "nat_src_ip": "@other_src_ip",
    "nat_src_port": "@other_src_port",
    "dst_ip": "@other_dst_ip",
    "dst_port": "@other_dst_port",
}
"""By field, the columns for a translated record's endpoints other than the real ones in the flow table."""
_PORT_COUNT = 1 << 16
_PRIVATE_ADDRESS_PATTERN = r"^(10\.|192\.168\.|172\.(1[6-9]|2\d|3[01])\.|100\.(6[4-9]|[7-9]\d|1[01]\d|12[0-7])\.|f[cd])"


def build_pairing_columns(mapper: ColumnMapper) -> dict[str, Column]:
    """Return ONE_WAY, SHARED_ID and what `get_conversation_keys` needs, as they apply, for a table of messages."""
    flow_format = mapper.format
    if not flow_format.is_one_way:
        return {SHARED_ID: (TRUE, BOOLEAN_TYPE)} if flow_format.has_shared_flow_ids else {}
    if (is_unpaired := mapper.find_absent(REPLY_COLUMNS["dst_packets"])) is False:
        return {}
    columns: dict[str, Column] = {ONE_WAY: (to_number(is_unpaired), BOOLEAN_TYPE)}
    if flow_format.has_shared_flow_ids:
        columns[SHARED_ID] = columns[ONE_WAY]  # a pair must not suppress records, nor be forwarded again
    if not flow_format.get_field_columns(*NAT_FIELDS).isdisjoint(mapper.column_names):
        fields = read_fields(mapper.copy_without_checks(), _OTHER_COLUMNS)
        columns |= {_OTHER_COLUMNS[name]: fields.get_column(name) for name in sorted(_OTHER_COLUMNS) if name in fields}
    return columns


def get_conversation_keys(table: FlowTable) -> np.ndarray:
    """Return the sorted endpoints of each row of `table` as a byte string. Both directions have the same key."""
    has_ports = map_categories(table, "@proto", TRANSPORT_PROTOCOLS.__contains__, bool)
    source, destination = (_select_endpoints(table, side, has_ports) for side in ("src", "dst"))
    is_sorted = source < destination
    return np.where(is_sorted, source, destination) + b" " + np.where(is_sorted, destination, source)


def _select_endpoints(table: FlowTable, side: str, has_ports: np.ndarray) -> np.ndarray:
    """Return the endpoint of `side`, `src` or `dst`, for each row.

    Exporters differ in which of a reply's endpoints they call translated. Of a side's two endpoints, this therefore
    takes the private one, or else the lesser.
    """
    layout = table.layout
    spans, ports = get_spans(table, f"@{side}_ip"), table.integers[layout.integer_indices[f"@{side}_port"]]
    real = _format_endpoints(table.text, spans, np.where(has_ports, ports, 0))
    if layout.schema.keys().isdisjoint(_OTHER_COLUMNS.values()):
        return real
    if (name := f"@other_{side}_ip") in layout.schema:
        other_spans = get_spans(table, name)
        spans = np.where(other_spans[:, 1:] > other_spans[:, :1], other_spans, spans)
    if (name := f"@other_{side}_port") in layout.schema:
        other_ports = table.integers[layout.integer_indices[name]]
        ports = np.where(other_ports == NULL_INTEGER, ports, other_ports)
    other = _format_endpoints(table.text, spans, np.where(has_ports, ports, 0))
    is_private, is_other_private = (
        pl.Series(endpoints.tolist(), dtype=pl.Binary).cast(pl.String).str.contains(_PRIVATE_ADDRESS_PATTERN).to_numpy()
        for endpoints in (real, other)
    )
    return np.where(np.where(is_private != is_other_private, is_private, real < other), real, other)


def _format_endpoints(text: np.ndarray, spans: np.ndarray, ports: np.ndarray) -> np.ndarray:
    """Return `ADDRESS:PORT` for each of the `spans` in `text` and of `ports`, or an empty string if either is null."""
    sizes = spans[:, 1] - spans[:, 0]
    width = int(sizes.max(initial=1))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(text, (0, width)), width)
    address_bytes = windows[spans[:, 0]] * (np.arange(width) < sizes[:, np.newaxis])
    endpoints = address_bytes.view(f"S{width}")[:, 0] + _get_port_suffixes().take(ports, mode="clip")
    endpoints[(sizes == 0) | (ports == NULL_INTEGER)] = b""
    return endpoints


@cache
def _get_port_suffixes() -> np.ndarray:
    """Return `:PORT` by port. Looking one up is many times faster than formatting it."""
    return np.array([b":%d" % port for port in range(_PORT_COUNT)])
