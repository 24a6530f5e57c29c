"""The encoding of records in the temporary database that sorts files: MessagePack, with integer timestamps."""

import msgspec

from flowsieve.records import Finding, Incident, Timestamp, TriageSummary


def _encode_timestamp(value: object) -> int:
    if not isinstance(value, Timestamp):
        raise TypeError(f"cannot encode a value of type {type(value).__name__}")
    return int(value)


def _decode_timestamp(_target_type: type, microseconds: int) -> Timestamp:
    return Timestamp(microseconds)


pack_value = msgspec.msgpack.Encoder(enc_hook=_encode_timestamp).encode
unpack_finding = msgspec.msgpack.Decoder(Finding, dec_hook=_decode_timestamp).decode
unpack_triage = msgspec.msgpack.Decoder(TriageSummary, dec_hook=_decode_timestamp).decode
unpack_report = msgspec.msgpack.Decoder(Incident, dec_hook=_decode_timestamp).decode
