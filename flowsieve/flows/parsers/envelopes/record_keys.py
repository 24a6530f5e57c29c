"""Finding the sensor's record among the keys of a JSON object, which may be a shipper's.

Only keys are examined, so this runs once per shape. In a tree, each scalar is replaced by its index, an integer.
"""

import re
import tomllib
from collections.abc import Collection, Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flowsieve.common import ImmutableModel
from flowsieve.flows.mapping import (
    COUNTER_FIELDS,
    FIELDS,
    FlowFormat,
    detect_format,
    get_other_log_format,
    get_snapshot_log_format,
)

Tree = dict[str, Any]

NESTED = -2
"""In place of the index of a value that is an object or an array."""
MAX_PREFIX_LENGTH = 200
"""Characters of a parent's key, and of the path above it, that the names of nested columns repeat."""

_COUNT_FIELDS = ("src_packets", "dst_packets", "src_bytes", "dst_bytes", "state")
"""A sensor's other logs have none of these."""
_FLOW_FIELDS = (*COUNTER_FIELDS, "dst_ip", "proto")
"""An envelope has none of these. It can have a source address: that of the shipper's client."""
_MAX_SEARCHED_OBJECTS = 32
"""How many of an envelope's objects are searched for a record."""
_MAX_TAGGED_KEYS = 8
"""A tag, and the constant values that zeek-kafka can add beside it."""
_MAX_EVENT_ELEMENTS = 3
"""Fluentd's longest event is `[tag, time, record]`."""


class _ShipperKeys(ImmutableModel):
    """The content of shippers.toml, which describes each key."""

    signatures: list[frozenset[str]]
    marker_keys: frozenset[str]
    payload_keys: list[str]
    other_payload_keys: list[str]
    stream_keys: list[str]
    metadata_keys: frozenset[str]
    scalar_metadata_keys: frozenset[str]
    time_keys: list[str]
    reserved_keys: frozenset[str]
    tagged_first_key: str
    flow_tags: re.Pattern[str]
    other_tags: re.Pattern[str]


class Payload(NamedTuple):
    """The scalars of an envelope that can hold the shipped line."""

    indices: np.ndarray
    """In order of preference."""
    stream_indices: np.ndarray
    """The scalars that identify the line's file."""
    may_be_text: bool
    """If False, the envelope could be a record itself, and only a string that holds a JSON object is a payload."""


class RecordKeys(NamedTuple):
    """Where the record is in one object."""

    format: FlowFormat
    tree: Tree
    """The record, unless `payload` has one. This is the object itself only if no key was removed."""
    payload: Payload | None = None


def flatten_tree(tree: Tree, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Yield the dotted path of every key in `tree`, with its index or NESTED."""
    for key, value in tree.items():
        yield prefix + key, value if isinstance(value, int) else NESTED
        if isinstance(value, dict):
            yield from flatten_tree(value, f"{prefix[:MAX_PREFIX_LENGTH]}{key[:MAX_PREFIX_LENGTH]}.")


def find_event_object(root: Any) -> Tree | None:
    """Return `root` if it is an object, the record of Fluent's `[time, record]` and its variants, or else None."""
    while isinstance(root, list) and 0 < len(root) <= _MAX_EVENT_ELEMENTS:
        *other_elements, root = root
        if isinstance(root, list | dict) and any(type(element) is type(root) for element in other_elements):
            return None  # several events
    return root if isinstance(root, dict) else None


class RecordFinder:
    """Finds the record in objects of any of `formats`, the last of which matches any table."""

    def __init__(self, formats: tuple[FlowFormat, ...]) -> None:
        self._formats = formats
        self._keys = _load_shipper_keys()
        self._remaining_searches = 0

    def find_record(self, tree: Tree) -> RecordKeys:
        """Return the record in `tree`: the whole, a nested object, or what is left without a shipper's keys."""
        self._remaining_searches = _MAX_SEARCHED_OBJECTS
        return self._find_record(tree)

    def _find_record(self, tree: Tree) -> RecordKeys:
        if len(tree) == 1 and isinstance(child := next(iter(tree.values())), dict):
            return self._apply_tag(next(iter(tree)), self._find_record(child))
        keys = self._keys
        root_keys = {key.partition(".")[0] for key in tree}
        is_shipped = any(map(root_keys.issuperset, keys.signatures))
        is_marked = is_shipped or not keys.marker_keys.isdisjoint(root_keys)
        metadata = {key: value for key, value in tree.items() if self._is_metadata(key, value)}
        content = {key: value for key, value in tree.items() if key not in metadata}
        if flow_format := self._detect_sensor_format(tree, content if is_marked else tree, metadata):
            removable_keys = metadata if is_marked else keys.payload_keys  # a copy of the line repeats its labels
            return RecordKeys(flow_format, self._remove_keys(tree, removable_keys, flow_format))
        return self._find_enclosed_record(tree, content, is_shipped, is_marked)

    def _find_enclosed_record(self, tree: Tree, content: Tree, is_shipped: bool, is_marked: bool) -> RecordKeys:
        """Return the record in a `tree` that is of no sensor's format, and so is an envelope or any other table.

        Args:
            content: `tree` without the keys that a shipper may have written.
            is_shipped: Whether `tree` has a shipper's signature.
            is_marked: Whether it has a signature or one of the weaker `marker_keys`.
        """
        keys = self._keys
        flow_format = self._detect_format(content)
        has_flow_fields = _has_fields(content, flow_format, _FLOW_FIELDS)
        if has_flow_fields and not is_marked:
            return RecordKeys(flow_format, tree)
        has_payload_key = any(index != NESTED and key in keys.payload_keys for key, index in flatten_tree(tree))
        nested_records = self._list_nested_records(tree)
        for key, record in nested_records.items():
            if self._is_recognized(record.tree, record.format):
                return self._apply_tag(key, record)
        if not has_payload_key:
            if self._is_recognized(tree, whole_format := self._detect_format(tree)):
                return RecordKeys(whole_format, tree)
            if not has_flow_fields and (table_record := self._select_table(nested_records, content, is_marked)):
                return table_record
        payload = self._find_payload(
            tree,
            keys.payload_keys if has_flow_fields else [*keys.payload_keys, *keys.other_payload_keys],
            may_be_text=has_payload_key and not has_flow_fields and (is_shipped or not content),
        )
        removable_keys: Collection[str] = ()
        if is_shipped:
            removable_keys = tree.keys() - content.keys()
        elif is_marked:
            removable_keys = [*keys.payload_keys, *(keys.marker_keys & set(keys.time_keys))]
        return RecordKeys(flow_format, self._remove_keys(tree, removable_keys, flow_format), payload)

    def _is_metadata(self, key: str, value: Any) -> bool:
        keys = self._keys
        if key in keys.scalar_metadata_keys:
            return not isinstance(value, dict)
        return key.partition(".")[0] in keys.metadata_keys or key in keys.time_keys or key in keys.payload_keys

    def _detect_format(self, tree: Tree) -> FlowFormat:
        return detect_format(dict(flatten_tree(tree)), self._formats)

    def _is_recognized(self, tree: Tree, flow_format: FlowFormat) -> bool:
        """Return whether `tree` is of `flow_format` for a better reason than that the format matches anything."""
        if flow_format.signatures:
            return True
        return flow_format is not self._formats[-1] and _has_fields(tree, flow_format, _FLOW_FIELDS)

    def _detect_sensor_format(self, tree: Tree, content: Tree, metadata: Tree) -> FlowFormat | None:
        """Return the format of `content`, or else of `tree` with as little of `metadata` as a signature needs.

        Metadata alone never decides: `@timestamp` and `event.type` have the names of Suricata's signature.
        """
        if self._is_recognized(content, flow_format := self._detect_format(content)):
            return flow_format
        if len(content) == len(tree):
            return None
        scalars = {key: value for key, value in metadata.items() if isinstance(value, int)}
        for extra_keys in scalars, metadata:
            flow_format = self._detect_format(content | extra_keys)
            if (
                self._is_recognized(content | extra_keys, flow_format)
                and not self._detect_format(extra_keys).signatures
            ):
                return flow_format
        return None

    def _apply_tag(self, tag: str, record: RecordKeys) -> RecordKeys:
        """Return `record`, which is under the key `tag`, with the format of another log if the two suggest one."""
        if record.format.has_flows and tag in record.format.snapshots.log_names:
            return record._replace(format=get_snapshot_log_format(record.format))
        if record.format.has_flows and self._is_other_log(tag, record):
            return record._replace(format=get_other_log_format(record.format))
        return record

    def _is_other_log(self, tag: str, record: RecordKeys) -> bool:
        if self._keys.flow_tags.fullmatch(tag):
            return False
        if not record.format.signatures:
            return not _has_fields(record.tree, record.format, _FLOW_FIELDS)
        if not record.format.other_logs.flow_columns:
            return False
        return bool(self._keys.other_tags.fullmatch(tag)) or not _has_fields(record.tree, record.format, _COUNT_FIELDS)

    def _list_nested_records(self, tree: Tree) -> dict[str, RecordKeys]:
        """Return the record of each object in `tree` by its key, the largest object first."""
        records = {}
        child_keys = [key for key, value in tree.items() if isinstance(value, dict)]
        for key in sorted(child_keys, key=lambda key: -len(tree[key])):
            if self._remaining_searches > 0:
                self._remaining_searches -= 1
                records[key] = self._find_record(tree[key])
        return records

    def _select_table(self, records: dict[str, RecordKeys], content: Tree, is_marked: bool) -> RecordKeys | None:
        """Return the one of the nested `records`, none of which is of a known format, that an envelope carries."""
        for key, record in records.items():
            is_envelope = key in content and record.payload and record.payload.may_be_text
            if is_envelope or (is_marked and _has_fields(record.tree, record.format, _FLOW_FIELDS)):
                return record
        tags = records.keys() & content.keys()
        if len(tags) != 1:
            return None
        (tag,) = tags
        is_zeek_log = next(iter(content[tag]), None) == self._keys.tagged_first_key and len(content) <= _MAX_TAGGED_KEYS
        return self._apply_tag(tag, records[tag]) if is_zeek_log or (is_marked and len(content) == 1) else None

    def _find_payload(self, tree: Tree, payload_keys: list[str], may_be_text: bool) -> Payload | None:
        indices_by_key = {key: index for key, index in flatten_tree(tree) if index != NESTED}

        def list_indices(keys: list[str]) -> np.ndarray:
            return np.array([indices_by_key[key] for key in keys if key in indices_by_key], np.int64)

        indices = list_indices(payload_keys)
        return Payload(indices, list_indices(self._keys.stream_keys), may_be_text) if len(indices) else None

    def _remove_keys(self, tree: Tree, removable_keys: Collection[str], flow_format: FlowFormat) -> Tree:
        """Return `tree` without `removable_keys`, except for what the format reads and no other key provides."""
        content = {key: value for key, value in tree.items() if key not in removable_keys}
        if len(content) == len(tree):
            return tree
        own_columns = set(_list_mapped_columns(flow_format, self._formats[-1]))
        if not _has_fields(content, flow_format, _COUNT_FIELDS):
            own_columns.update(*(mapping.name_columns for mapping in flow_format.name_mappings.values()))
        own_columns -= {flow_format.get_column_name(key) for key, _ in flatten_tree(content)}
        # Where the two have one column name, `timestamp` hides `@timestamp`.
        hidden_keys = self._keys.reserved_keys | {f"@{key}" for key in tree}
        metadata = {key: value for key, value in tree.items() if key not in content and key not in hidden_keys}
        kept = content | _select_columns(metadata, own_columns, flow_format)
        if not _has_fields(kept, flow_format, ["time"]):
            kept |= next(({key: tree[key]} for key in self._keys.time_keys if key in tree), {})
        return tree if kept == tree else {key: kept[key] for key in tree if key in kept}


def _has_fields(tree: Tree, flow_format: FlowFormat, field_names: Collection[str]) -> bool:
    """Return whether `tree` has a column of any of the fields `field_names`."""
    columns = flow_format.get_field_columns(*field_names)
    return any(flow_format.get_column_name(key) in columns for key, _ in flatten_tree(tree))


def _select_columns(tree: Tree, column_names: set[str], flow_format: FlowFormat, prefix: str = "") -> Tree:
    """Return the part of `tree` whose scalars and arrays are among `column_names`."""
    selection = {}
    for key, value in tree.items():
        if not isinstance(value, dict):
            if flow_format.get_column_name(prefix + key) in column_names:
                selection[key] = value
        elif child := _select_columns(value, column_names, flow_format, f"{prefix}{key}."[:MAX_PREFIX_LENGTH]):
            selection[key] = child
    return selection


@lru_cache(maxsize=256)
def _list_mapped_columns(flow_format: FlowFormat, generic_format: FlowFormat) -> frozenset[str]:
    """Return the columns that a mapping names. The conventional names that every format inherits do not count."""
    signatures = [*flow_format.signatures, *flow_format.other_logs.signatures]
    return frozenset().union(
        flow_format.get_field_columns(*FIELDS) - generic_format.get_field_columns(*FIELDS),
        *signatures,
        *(formula.columns for formulas in flow_format.column_formulas.values() for formula in formulas),
        flow_format.skip_patterns,
        flow_format.sampling_patterns,
        flow_format.omissible_columns,
        flow_format.category_columns,
        flow_format.label_columns,
    )


@cache
def _load_shipper_keys() -> _ShipperKeys:
    path = Path(__file__).with_name("shippers.toml")
    return _ShipperKeys.model_validate(tomllib.loads(path.read_text(encoding="utf-8")))
