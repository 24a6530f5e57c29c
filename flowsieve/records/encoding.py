"""The native JSON encoding of records. `alerts.AlertBatch` encodes the alerts themselves, by column."""

from collections.abc import Iterable
from typing import Any

import msgspec
import orjson

from flowsieve.records.context import SourceContext
from flowsieve.records.finding import Finding
from flowsieve.records.host_risk import HostRisk
from flowsieve.records.incident import Incident
from flowsieve.records.judgment import Judgment
from flowsieve.records.summary_message import MAX_SUMMARY_BYTES, SummaryMessage
from flowsieve.records.timestamps import decode_timestamp, encode_timestamp

_INCIDENT_DECODER = msgspec.json.Decoder(Incident, dec_hook=decode_timestamp, strict=False)
# A round trip through pandas turns port 80 into 80.0.
_FINDING_DECODER = msgspec.json.Decoder(Finding, strict=False, dec_hook=decode_timestamp)
_SUMMARY_DECODER = msgspec.json.Decoder(SummaryMessage, dec_hook=decode_timestamp)
_ENCODER = msgspec.json.Encoder()


def convert_to_json_object(record: msgspec.Struct) -> dict[str, Any]:
    """Return the fields of the native form of `record`, in their order."""
    return msgspec.to_builtins(record, enc_hook=encode_timestamp)


def encode_record(record: Finding | HostRisk | Incident | Judgment | SummaryMessage) -> bytes:
    """Return `record` as one line of JSON.

    orjson formats the numbers, as it does in alerts: msgspec spells some exponents differently.
    """
    return orjson.dumps(convert_to_json_object(record))


def decode_incident(text: bytes | str) -> Incident:
    """Return the incident in the native JSON `text`, or raise `msgspec.DecodeError`."""
    return _INCIDENT_DECODER.decode(text)


def decode_finding(text: bytes | str) -> Finding:
    """Return the finding in the native JSON `text`, or raise `msgspec.DecodeError`."""
    return _FINDING_DECODER.decode(text)


def decode_summary_message(text: bytes | str) -> SummaryMessage:
    """Return the summary in the JSON `text`, or raise `msgspec.DecodeError` if it is invalid or too large."""
    if len(text) > MAX_SUMMARY_BYTES:
        raise msgspec.ValidationError(f"A summary has {len(text):,} bytes, above the limit of {MAX_SUMMARY_BYTES:,}")
    return _SUMMARY_DECODER.decode(text)


def encode_borderline_messages(
    alert_lines: Iterable[bytes],
    threshold: float,
    flow_lines: Iterable[bytes],
    contexts: Iterable[SourceContext | None],
) -> list[bytes]:
    """Return the JSON of a `BorderlineMessage` for each flow. Its own fields are appended to those of the alert.

    Args:
        alert_lines: Each flow's alert, in the native format.
        threshold: The score above which the detector reports an attack.
        flow_lines: The JSON of each complete flow, without its label.
        contexts: The recent behavior of each flow's source. None is omitted.
    """
    threshold_field = b',"threshold":%a' % threshold
    context_fields = (b',"context":' + _ENCODER.encode(context) if context else b"" for context in contexts)
    return [
        b"".join((alert_line[:-1], threshold_field, context_field, b',"record":', flow_line, b"}"))
        for alert_line, context_field, flow_line in zip(alert_lines, context_fields, flow_lines, strict=True)
    ]
