"""The rules that infer a source column's kind, and that exclude a column from the features.

A model that sees addresses or timestamps learns the lab that produced its data, and nothing about attacks.
"""

import re

import polars as pl

from flowsieve.flows.dataset.identifiers import find_identifiers, is_integer_identifier, is_traffic_category
from flowsieve.flows.dataset.label_copies import is_label_copy
from flowsieve.flows.mapping import (
    MISSING_MARKERS,
    RESOLVED_TIME_COLUMNS,
    FlowFormat,
    parse_numbers,
    redact_identifiers,
)
from flowsieve.flows.schema import MAX_CATEGORIES, ColumnKind

UNRECOGNIZED_TEXT = "text that may name a user or a host"

_MAX_INSPECTED_VALUES = 20_000
_MIN_ROWS_FOR_STATISTICS = 50
"""With fewer values than this, the rules that depend on a column's distribution do not apply."""
_MAX_INVALID_NUMBER_RATIO = 0.25
"""The most non-numeric cells that a numeric column may have for each numeric one."""
_MAX_UNIQUE_SHARE = 0.9
_MAX_INCREASING_SHARE = 0.99
_MIN_EPOCH_SECONDS = 9.4e8  # about the year 2000
_MAX_EPOCH_SECONDS = 2.2e9  # about the year 2040
_MAX_TIME_SPAN_SECONDS = 1e8  # about three years

_COUNTER_PREFIXES = ("is_", "ct_", "num_")
_SOURCE_ROLE = "(src|source|orig|origin|originator|initiator|client|cli|from)"
_PORT_LAYER = "(l4|transport|tcp|udp|nat|napt|xlt|xlate)"
_SOURCE_PORT_PATTERN = (
    rf"(.*_|(post)?{_PORT_LAYER})?"
    rf"({_SOURCE_ROLE}_?({_PORT_LAYER}_?)?(port|prt|pt)|port_?{_SOURCE_ROLE}|[sc]_port|sport|spt|(id)?orig_?p)"
    r"(_?(num|number|no|zeek|int|hex|tcp|udp))?|sp"
)
_ANY_ROLE = "(src|source|orig|client|dst|dest|destination|resp|server|peer|remote|local|target)"
_ADDRESS_SUFFIX = r"(src|dst|source|dest|destination|int|integer|long|num|numeric|dec|hex|hash|u?int\d+|(octet_?)?\d)"
_FIELDS_BY_REASON = {
    "an identifier": ("flow_id", "community_id", "sensor", "interface"),
    "a timestamp": ("time", "end"),
    "an address": ("src_ip", "dst_ip", "nat_src_ip", "nat_dst_ip"),
    "the source port": ("src_port", "nat_src_port"),
    "a translated port": ("nat_dst_port",),
}
_NAME_PATTERNS_BY_REASON = {
    "an identifier": r"(.*_)?(id|uid|uuid|guid)|(flow|pkseq|session|record|row)id|index|idx|no|row(_?num(ber)?)?"
    r"|unnamed(_\d+)?|index_level_\d+|seq"
    rf"|({_ANY_ROLE}_)?(account|workstation|computer|machine|device|owner|employee|customer|subscriber|imsi|imei|msisdn"
    r"|phone)(_?(name|number|num|no))?",
    "a timestamp": r"((.*_)?(timestamp|datetime|date|ts|(first|last)_?seen)|(start|end|first|last)_?(time|seen)"
    r"|[sl]time|frame_time)(_[mun]s)?",
    "an address": r"(.*_)?(ip|ipv[46]|addr|address|mac|oui|host|hostname)|(src|dst)(ip|addr|mac)"
    rf"|(.*_)?(src|dst)?(ip|ipv[46]|addr|address|mac)(_{_ADDRESS_SUFFIX})+|(.*_)?(next_?hop|gateway)",
    "a difficulty score": r"difficulty(_.*)?",
    "the source port": _SOURCE_PORT_PATTERN,
    "identifying text": r"(.*_)?(query|qry_name|domain|fqdn|ur[il]|user_?agent|subject|issuer|sni|server_name|referr?er"
    r"|user(_?name)?|email|payload|ja[34]s?|fingerprint|comments?|notes?|remarks?|description)",
}
_CONTENT_PATTERNS_BY_REASON = {
    "an address": r"^(\d{1,3}(\.\d{1,3}){3}([:/]\d+)?|[0-9a-fA-F]*(:[0-9a-fA-F]*){2,}|(\w\w-){5}\w\w)$",
    "a timestamp": r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d\d?:\d\d)\b",
    "identifying text": r"^(\w+://|/|CN=|Mozilla/)|^([\w-]+\.)+[a-z]{2,}\.?$|@|(\S+\s+){5}",
}


def infer_column_kind(name: str, column: pl.Series, flow_format: FlowFormat) -> ColumnKind | None:
    """Return the kind of the column `name`, or None if every cell of `column` is missing.

    A column is a number if most of its values are, unless `flow_format` declares it a category. Its other values are
    then invalid.
    """
    numbers, is_invalid = parse_numbers(column)
    number_count = numbers.count()
    text_count = 0 if is_invalid is None else is_invalid.sum()
    if not number_count + text_count:
        return None
    is_category = name in flow_format.category_columns or text_count > _MAX_INVALID_NUMBER_RATIO * number_count
    return "category" if is_category else "number"


def find_exclusion_by_name(name: str, flow_format: FlowFormat) -> str | None:
    """Return the reason to exclude the column `name` of `flow_format`, or None if its name gives none."""
    if name in flow_format.excluded_columns:
        return flow_format.excluded_columns[name]
    if name in RESOLVED_TIME_COLUMNS.values():
        return "a timestamp"
    for reason, fields in _FIELDS_BY_REASON.items():
        if name in flow_format.get_field_columns(*fields):
            return reason
    if flow_format.feature_columns is not None and name not in flow_format.feature_columns:
        return "metadata that the sensor did not measure"
    if redact_identifiers(name) != name:
        return "named after an address"
    if name.startswith(_COUNTER_PREFIXES) or name in flow_format.category_columns:
        return None
    return next((reason for reason, pattern in _NAME_PATTERNS_BY_REASON.items() if re.fullmatch(pattern, name)), None)


def find_exclusion_by_content(
    column: pl.Series, labels: pl.DataFrame | None, is_declared: bool = False, omitted_count: int = 0
) -> str | None:
    """Return the reason to exclude a column, or None if its values give none.

    Args:
        column: The values, read as the column's kind.
        labels: The columns LABEL and ATTACK, if the column could be a copy of them.
        is_declared: Whether a mapping lists the column under `categories`.
        omitted_count: The number of the source's rows that `column` lacks, if it is a sample.
    """
    values = column.drop_nulls()
    if values.is_empty():
        return "empty"
    if labels is not None and len(column) >= _MIN_ROWS_FOR_STATISTICS and is_label_copy(column, labels):
        return "a copy of the label"
    if column.dtype == pl.String:
        return _find_text_exclusion(values) or _find_identifier_exclusion(column.name, values.unique(), is_declared)
    if reason := _find_numeric_exclusion(values, omitted_count):
        return reason
    return "an address or id stored as an integer" if is_integer_identifier(column.name, values.to_numpy()) else None


def _find_text_exclusion(values: pl.Series) -> str | None:
    """Return the reason to exclude a text column for the syntax of most of its `values`, or for their cardinality."""
    unique_values = values.unique()
    sample = unique_values.filter(~unique_values.is_in(MISSING_MARKERS)).sort().head(_MAX_INSPECTED_VALUES)
    for reason, pattern in _CONTENT_PATTERNS_BY_REASON.items():
        if 2 * sample.str.contains(pattern).sum() > len(sample):
            return reason
    if len(unique_values) > MAX_CATEGORIES:
        return f"text with more than {MAX_CATEGORIES:,} different values"
    if len(values) >= _MIN_ROWS_FOR_STATISTICS and len(unique_values) > _MAX_UNIQUE_SHARE * len(values):
        return "an identifier"
    return None


def _find_identifier_exclusion(name: str, unique_values: pl.Series, is_declared: bool) -> str | None:
    """Return the reason to exclude a text column. One with few identifiers is kept, and those cells are removed."""
    unique_values = unique_values.filter(~unique_values.is_in(MISSING_MARKERS))
    is_identifier = find_identifiers(unique_values)
    if 2 * is_identifier.sum() > len(unique_values):
        return "identifying text"
    return None if is_declared or is_traffic_category(name, unique_values.filter(~is_identifier)) else UNRECOGNIZED_TEXT


def _find_numeric_exclusion(values: pl.Series, omitted_count: int) -> str | None:
    """Return the reason to exclude a numeric column whose `values` are epoch times or row numbers."""
    if len(values) < _MIN_ROWS_FOR_STATISTICS:
        return None
    numbers = values.to_numpy()
    minimum = numbers.min()
    maximum = numbers.max()
    for units_per_second in (1, 1e3, 1e6, 1e9):
        if (
            minimum > _MIN_EPOCH_SECONDS * units_per_second
            and maximum < _MAX_EPOCH_SECONDS * units_per_second
            and 0 < maximum - minimum < _MAX_TIME_SPAN_SECONDS * units_per_second
        ):
            return "a timestamp"
    is_within_row_count = maximum - minimum < len(numbers) + omitted_count
    is_permuted_range = is_within_row_count and (numbers % 1 == 0).all() and values.n_unique() == len(numbers)
    is_increasing = (numbers[1:] > numbers[:-1]).mean() > _MAX_INCREASING_SHARE
    return "a row number" if is_permuted_range or is_increasing else None
