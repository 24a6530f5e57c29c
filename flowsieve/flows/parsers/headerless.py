"""Detecting the format of a table without a header, from the `headerless` columns of the formats."""

import ipaddress
import re
from collections.abc import Mapping, Sequence

from flowsieve.flows.mapping import COUNTER_FIELDS, FlowFormat

_OPTIONAL_LABEL_COUNT = 2
"""The last columns of a headerless format hold labels, and may be absent."""

_Record = dict[str, str]
"""The cells of a row by column name."""


def detect_headerless_format(
    rows: Sequence[list[str]], column_count: int, formats: tuple[FlowFormat, ...], is_strict: bool = False
) -> FlowFormat | None:
    """Return the first of `formats` whose first `column_count` headerless columns fit `rows`, or None.

    Args:
        is_strict: Require all of a format's columns, and addresses where it has them. Any text has spaces, so for
            space-delimited rows an equal width and a word in the protocol's column prove nothing.
    """
    for flow_format in list_headerless_formats(formats, column_count, is_strict):
        records = [dict(zip(flow_format.headerless_columns[:column_count], row, strict=False)) for row in rows]
        records = [record for record in records if _matches_patterns(record, flow_format.headerless_patterns)]
        if (records or not flow_format.headerless_patterns) and _matches_records(flow_format, records, is_strict):
            return flow_format
    return None


def list_headerless_formats(formats: tuple[FlowFormat, ...], column_count: int, is_strict: bool) -> list[FlowFormat]:
    """Return those of `formats` whose rows can have `column_count` cells. If `is_strict`, no column is optional."""
    max_count = column_count + (0 if is_strict else _OPTIONAL_LABEL_COUNT)
    return [flow_format for flow_format in formats if column_count <= len(flow_format.headerless_columns) <= max_count]


def _matches_patterns(record: _Record, patterns: Mapping[str, str]) -> bool:
    return all(re.fullmatch(patterns[name], record[name], re.IGNORECASE) for name in patterns.keys() & record.keys())


def _matches_records(flow_format: FlowFormat, records: list[_Record], is_strict: bool) -> bool:
    def get_columns(*field_names: str) -> set[str]:
        return flow_format.get_field_columns(*field_names).intersection(flow_format.headerless_columns)

    address_columns = get_columns("src_ip", "dst_ip")
    protocol_columns = get_columns("proto")
    counter_columns = get_columns(*COUNTER_FIELDS) - protocol_columns
    if not (is_strict and address_columns) and not (flow_format.signatures and protocol_columns):
        return True  # a user's mapping that has nothing to check
    for record in records:
        has_no_address = not any(char.isalnum() for name in address_columns for char in record.get(name, ""))
        if has_no_address and _is_other_event(flow_format, record):
            return True
        if any(record.get(name, "")[:1].isalpha() for name in counter_columns):
            continue
        if address_columns and all(_is_address(record.get(name, "")) for name in address_columns):
            return True
        if not (is_strict and address_columns) and any(record.get(name, "")[:1].isalpha() for name in protocol_columns):
            return True
    return False


def _is_other_event(flow_format: FlowFormat, record: _Record) -> bool:
    return any(
        re.fullmatch(pattern, record[name]) for name, pattern in flow_format.skip_patterns.items() if name in record
    )


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
