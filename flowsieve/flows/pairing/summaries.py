"""Reduces one-way records to the values that pairing needs."""

import operator
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from flowsieve.flows.expressions import Category, Text, where
from flowsieve.flows.mapping import (
    COUNTER_FIELDS,
    DESTINATION_FIELDS,
    ICMP_REPLY_TYPES,
    MISSING_MARKERS,
    NAT_FIELDS,
    TRAFFIC_FIELDS,
    Column,
    ColumnMapper,
    Fields,
    Projection,
    RawRecordBatch,
    find_sampled,
    parse_tcp_flags,
    read_fields,
    resolve_endpoints,
)
from flowsieve.flows.pairing.record_table import ORIGINAL_VIEW, RECORD_DTYPE, TRANSLATED_VIEW
from flowsieve.flows.pairing.table_columns import get_numbers, hash_column, map_categories
from flowsieve.flows.table import TIME_TYPE, FlowTable

ENDPOINT_FIELDS = ("src_ip", "src_port", "dst_ip", "dst_port")
TRANSPORT_PROTOCOLS = ("tcp", "udp", "sctp")

_PAIRING_FIELDS = frozenset(
    (*ENDPOINT_FIELDS, *NAT_FIELDS, *DESTINATION_FIELDS, *COUNTER_FIELDS, "proto", "src_flags", "interface", "sampled")
)
_COPIED_COLUMNS = ("duration", "packets", "bytes", "flags", "is_tcp", "is_sampled")
"""The columns of the projection that are fields of RECORD_DTYPE as they are."""
_MIN_GAP_SECONDS = 5.0
"""The time between the end of one direction and the start of the other that every format allows."""
_SOURCE_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_DESTINATION_MULTIPLIER = np.uint64(0xC2B2AE3D27D4EB4F)
_ICMP_TYPE_COUNT = 256
_ECHO_REQUEST_TYPES = (8, 128)
_NO_EXCHANGE = -1


class BatchSummary(NamedTuple):
    """What pairing needs of a raw batch.

    Attributes:
        records: A row of RECORD_DTYPE for each record.
        real_endpoints: ENDPOINT_FIELDS for each record, or None if no record is translated.
    """

    records: np.ndarray
    real_endpoints: pl.DataFrame | None


def summarize_records(raw_batch: RawRecordBatch) -> BatchSummary:
    """Return the summary of `raw_batch`, in which no record is matched yet."""
    flow_format = raw_batch.format
    table, is_dropped = _PAIRING_PROJECTION.read_all_records(raw_batch)
    records = np.zeros(table.row_count, RECORD_DTYPE)
    records["record"] = raw_batch.record_indices
    if raw_batch.line_numbers is not None:
        records["line"] = raw_batch.line_numbers
    records["start_microseconds"] = table.integers[table.layout.integer_indices["start"]]
    records["precision"] = flow_format.time_precision_seconds
    records["max_gap"] = max(flow_format.time_precision_seconds, _MIN_GAP_SECONDS)
    records["is_request_first"] = flow_format.is_request_first
    for name in _COPIED_COLUMNS:
        records[name] = get_numbers(table, name)
    for name in table.layout.schema.keys() & {"interface", "flow_id"}:
        records[name] = hash_column(table, name)

    key_hasher = _KeyHasher(table)
    records["port"] = key_hasher.get_ports("original_src_port")
    records["is_valid"] = is_valid = (get_numbers(table, "is_complete") > 0) & ~is_dropped
    records["is_pairable"] = is_valid & (get_numbers(table, "has_reply") == 0) & key_hasher.can_have_reply
    records["is_icmp_request"] = key_hasher.is_icmp_request

    keys, reverse_keys = records["keys"].T, records["reverse_keys"].T
    keys[:], reverse_keys[:] = key_hasher.hash_endpoints("real")
    if "translated_src_ip" not in table.layout.schema:
        return BatchSummary(records, None)
    keys[ORIGINAL_VIEW], reverse_keys[ORIGINAL_VIEW] = key_hasher.hash_endpoints("original")
    keys[TRANSLATED_VIEW], reverse_keys[TRANSLATED_VIEW] = key_hasher.hash_endpoints("translated")
    records["is_translated"] = keys[ORIGINAL_VIEW] != keys[TRANSLATED_VIEW]
    return BatchSummary(records, _select_real_endpoints(table) if records["is_translated"].any() else None)


def _build_columns(mapper: ColumnMapper) -> dict[str, Column]:
    """Return the columns of the summary. Those of ENDPOINT_FIELDS have the prefix of a view, such as `real_`."""
    flow_format = mapper.format
    field_names = _PAIRING_FIELDS | ({"flow_id"} if flow_format.has_shared_flow_ids else set())
    fields = read_fields(mapper, field_names, strict_fields=TRAFFIC_FIELDS)
    protocols = fields.categories.setdefault("proto", Category.create_null())
    for name in ("src_ip", "dst_ip"):  # an anonymized host has a code in place of an address
        addresses = fields.texts.get(name, Text.create_null())
        for column in sorted(flow_format.get_field_columns(name).intersection(mapper.column_names)):
            codes = mapper.read_text(column).keep_where(addresses.is_null())
            addresses = addresses.fill_null(codes.drop_values(sorted(MISSING_MARKERS)))
        fields.texts[name] = addresses
    packet_counts, byte_counts, durations = map(fields.get_numbers, ("src_packets", "src_bytes", "duration"))
    is_complete = (packet_counts > 0) | (byte_counts > 0)
    is_complete &= fields.texts["src_ip"].is_not_null() & fields.texts["dst_ip"].is_not_null()
    if not flow_format.has_zero_placeholders:
        is_complete &= (packet_counts + byte_counts).is_not_null()
    return {
        **fields.select_columns(["proto", "interface", "flow_id"]),
        **_build_endpoint_columns(mapper, fields),
        "start": (fields.get_numbers("time").fill_null(0), TIME_TYPE),  # without times, the record order decides
        "duration": where(durations > 0, durations, 0),
        "packets": packet_counts,
        "bytes": byte_counts,
        "flags": parse_tcp_flags(fields.categories.get("src_flags", Category.create_null()), flow_format),
        "is_tcp": protocols.is_in("tcp"),
        "has_ports": protocols.is_in(*TRANSPORT_PROTOCOLS),
        "is_sampled": find_sampled(mapper, fields),
        "is_complete": is_complete,
        "has_reply": (fields.get_numbers("dst_packets") > 0) | (fields.get_numbers("dst_bytes") > 0),
    }


def _build_endpoint_columns(mapper: ColumnMapper, fields: Fields) -> dict[str, Column]:
    """Return the endpoints in the real view, and in the other two if the source has a NAT field."""
    real_fields = resolve_endpoints(mapper, fields)
    columns: dict[str, Column] = {"original_src_port": fields.get_numbers("src_port")}
    has_nat_fields = any(name in fields for name in NAT_FIELDS)
    for address, port in (("src_ip", "src_port"), ("dst_ip", "dst_port")):
        columns |= {f"real_{address}": real_fields.texts[address], f"real_{port}": real_fields.get_numbers(port)}
        if has_nat_fields:
            addresses, ports = fields.texts[address], fields.get_numbers(port)
            columns |= {
                f"original_{address}": addresses,
                f"original_{port}": ports,
                f"translated_{address}": fields.texts.get(f"nat_{address}", Text.create_null()).fill_null(addresses),
                f"translated_{port}": fields.get_numbers(f"nat_{port}").fill_null(ports),
            }
    return columns


_PAIRING_PROJECTION = Projection(_build_columns)


class _KeyHasher:
    """Hashes the five-tuples in a table of `_build_columns`. For ICMP, the kind of exchange replaces both ports.

    A `flow_id` that both directions share is part of the hash.
    """

    def __init__(self, table: FlowTable) -> None:
        self._table = table
        self._common_hashes = hash_column(table, "proto")
        if "flow_id" in table.layout.schema:
            self._common_hashes += hash_column(table, "flow_id")
        self._has_ports = get_numbers(table, "has_ports") > 0
        self._exchanges = np.zeros(table.row_count, np.int64)
        self.is_icmp_request = np.zeros(table.row_count, bool)
        self.can_have_reply = np.ones(table.row_count, bool)
        for protocol in () if self._has_ports.all() else ICMP_REPLY_TYPES:
            rows = np.flatnonzero(map_categories(table, "proto", partial(operator.eq, protocol), bool))
            ports = np.fmax(get_numbers(table, "real_src_port")[rows], 0).astype(np.int64)
            types = ports % _ICMP_TYPE_COUNT
            exchanges = _EXCHANGES_BY_PROTOCOL[protocol][types]
            self.is_icmp_request[rows] = np.isin(types, list(ICMP_REPLY_TYPES[protocol]))
            self.can_have_reply[rows] = exchanges != _NO_EXCHANGE
            # Errors keep their types, so that those of different types are not duplicates.
            self._exchanges[rows] = np.where(exchanges == _NO_EXCHANGE, ports, exchanges)

    def get_ports(self, name: str) -> np.ndarray:
        """Return the port column `name` as unsigned integers, with 0 where it is missing."""
        return np.where(self._has_ports, np.fmax(get_numbers(self._table, name), 0), self._exchanges).astype(np.uint64)

    def hash_endpoints(self, view_name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the keys of the endpoints in the view `view_name`, and those of the opposite direction."""
        source, destination = (
            hash_column(self._table, f"{view_name}_{side}_ip") + self.get_ports(f"{view_name}_{side}_port")
            for side in ("src", "dst")
        )
        return (
            source * _SOURCE_MULTIPLIER + destination * _DESTINATION_MULTIPLIER + self._common_hashes,
            destination * _SOURCE_MULTIPLIER + source * _DESTINATION_MULTIPLIER + self._common_hashes,
        )


def _build_exchange_table(reply_types: Mapping[int, int]) -> np.ndarray:
    """Return, by ICMP type, a number that a request and its reply share, or _NO_EXCHANGE.

    Echo has 0, like the type 0 that stands for an unknown one.
    """
    exchanges = np.full(_ICMP_TYPE_COUNT, _NO_EXCHANGE)
    exchanges[0] = 0
    for request_type, reply_type in reply_types.items():
        exchanges[[request_type, reply_type]] = 0 if request_type in _ECHO_REQUEST_TYPES else request_type
    return exchanges


_EXCHANGES_BY_PROTOCOL = {name: _build_exchange_table(reply_types) for name, reply_types in ICMP_REPLY_TYPES.items()}


def _select_real_endpoints(table: FlowTable) -> pl.DataFrame:
    """Return the ENDPOINT_FIELDS in the real view, with null ports for a protocol that has none."""
    frame = table.to_frame(["has_ports", *(f"real_{name}" for name in ENDPOINT_FIELDS)])
    ports = {name: pl.when(has_ports=1).then(f"real_{name}").cast(pl.Int32) for name in ("src_port", "dst_port")}
    return frame.select(src_ip="real_src_ip", dst_ip="real_dst_ip", **ports)
