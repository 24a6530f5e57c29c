"""Converting native alerts to a SIEM format, by template.

Alerts have the same shape if they have the same fields, and the same values in those of TEMPLATE_FIELDS. The template
of a shape is what `siem` encodes for an event whose other values are placeholders, so a format is defined only there.
"""

import re
import secrets
from collections.abc import Sequence
from functools import lru_cache
from io import BytesIO
from itertools import accumulate
from typing import Any

import numpy as np
import orjson

from flowsieve.alerts import siem_renderer as renderer
from flowsieve.alerts.community_id import UNKNOWN_PROTOCOL, get_protocol_number
from flowsieve.alerts.siem import OutputFormat, build_alert_event, encode_siem_event
from flowsieve.alerts.siem_renderer import TemplateTable, render_alerts
from flowsieve.alerts.siem_scanner import TEMPLATE_FIELDS, VARIABLE_FIELDS, scan_alerts
from flowsieve.common import STRIDE_BYTES
from flowsieve.records import format_timestamp, get_current_timestamp

_CHUNK_SIZE = 256
"""The lines that are converted at once. Their records fit in the CPU's cache."""
_PADDING = bytes(STRIDE_BYTES)

# The placeholders are random, so that no category or sensor name can contain one.
_NUMBER = 10**12 + secrets.randbelow(10**12)
_TIMESTAMP = 1000 * (2 * 10**12 + secrets.randbelow(10**12)) + 1
_PREFIX = secrets.token_hex(8)
_FIELD_PLACEHOLDERS: dict[str, Any] = {
    **{name: f"{_PREFIX}<{name}>" for name in ("id", "src_ip", "dst_ip", "community_id")},
    "src_port": _NUMBER + 1,
    "dst_port": _NUMBER + 2,
}
_NATIVE_LINE, _FEATURES, _COMPUTED_ID = (f"{_PREFIX}<{name}>" for name in ("line", "features", "computed"))
_SLOTS = {
    **{orjson.dumps(value): VARIABLE_FIELDS.index(name) for name, value in _FIELD_PLACEHOLDERS.items()},
    _NATIVE_LINE.encode(): renderer.NATIVE_LINE,
    _FEATURES.encode(): renderer.FEATURES,
    _COMPUTED_ID.encode(): renderer.COMPUTED_COMMUNITY_ID,
    b"%d" % _NUMBER: renderer.PERCENT,
    b"%d" % (_TIMESTAMP // 1000): renderer.EPOCH_MILLISECONDS,
    format_timestamp(_TIMESTAMP, zone_suffix="").encode(): renderer.TIME_TEXT,
}
"""By the encoded placeholder."""
_PLACEHOLDER_PATTERN = re.compile(b"(%b)" % b"|".join(map(re.escape, _SLOTS)))

_Segment = tuple[bytes, int]
"""A literal, and the slot that follows it."""


def convert_alert_lines(native_lines: Sequence[bytes], output_format: OutputFormat) -> list[bytes]:
    """Return `native_lines`, from `AlertBatch.encode_json`, in `output_format`.

    A flow without a time gets the current time.
    """
    if output_format == "native":
        return list(native_lines)
    current_time = b'"%b"' % format_timestamp(get_current_timestamp()).encode()
    records: list[bytes] = []
    for start in range(0, len(native_lines), _CHUNK_SIZE):
        parts = [current_time, *native_lines[start : start + _CHUNK_SIZE]]
        line_offsets = np.fromiter(accumulate(map(len, parts)), np.int64, len(parts))
        text = np.frombuffer(b"".join([*parts, _PADDING]), np.uint8)
        spans, shape_text = scan_alerts(text, line_offsets)
        shape_indexes: dict[bytes, int] = {}
        indexes = [shape_indexes.setdefault(shape, len(shape_indexes)) for shape in shape_text.tobytes().splitlines()]
        table = _build_table(tuple(shape_indexes), output_format)
        output, sizes = render_alerts(text, line_offsets, spans, np.array(indexes), *table)
        records += map(BytesIO(output.data).read, sizes.tolist())
    return records


@lru_cache(maxsize=256)
def _build_table(shapes: tuple[bytes, ...], output_format: OutputFormat) -> TemplateTable:
    """Return the templates of `shapes`, which are lines from `scan_alerts`."""
    segments: list[_Segment] = []
    templates = []
    for shape in shapes:
        protocol, without_id, with_id = _build_templates(shape, output_format)
        templates.append((protocol, *accumulate((len(segments), len(without_id), len(with_id)))))
        segments += without_id + with_id
    literals, slots = zip(*segments, strict=True)
    offsets = [0, *accumulate(map(len, literals))]
    return TemplateTable(
        np.frombuffer(b"".join([*literals, _PADDING]), np.uint8),
        np.column_stack((offsets[:-1], offsets[1:], slots)),
        np.array(templates),
    )


@lru_cache(maxsize=4096)
def _build_templates(shape: bytes, output_format: OutputFormat) -> tuple[int, list[_Segment], list[_Segment]]:
    """Return the protocol number for computing the Community ID, and the templates without and with that id."""
    presence, *values = shape.split(b"\t")
    fields = {name: orjson.loads(value) for name, value in zip(TEMPLATE_FIELDS, values, strict=True) if value}
    for name, digit in zip(VARIABLE_FIELDS, presence.decode(), strict=True):
        if digit == "1" and name in _FIELD_PLACEHOLDERS:
            fields[name] = _FIELD_PLACEHOLDERS[name]
    fields["score"] = _NUMBER / 100
    without_id = _split_template(fields, output_format)
    # The sensor's Community ID takes precedence, since the sensor's other records carry the same value.
    if "community_id" in fields or (protocol := get_protocol_number(fields.get("proto"))) == UNKNOWN_PROTOCOL:
        return UNKNOWN_PROTOCOL, without_id, []
    return protocol, without_id, _split_template(fields | {"community_id": _COMPUTED_ID}, output_format)


def _split_template(fields: dict[str, Any], output_format: OutputFormat) -> list[_Segment]:
    event = build_alert_event(fields, _FEATURES, _TIMESTAMP, _NATIVE_LINE)
    parts = _PLACEHOLDER_PATTERN.split(encode_siem_event(event, output_format))
    return list(zip(parts[::2], [*map(_SLOTS.__getitem__, parts[1::2]), renderer.NO_SLOT], strict=True))
