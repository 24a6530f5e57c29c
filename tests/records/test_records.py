import json

import msgspec
import pytest

from flowsieve.records import (
    ALERT_FIELDS,
    Alert,
    AlertView,
    BorderlineMessage,
    BorderlineView,
    Judgment,
    JudgmentView,
    SourceContext,
    Timestamp,
    decode_incident,
    decode_timestamp,
    encode_borderline_messages,
    encode_record,
    encode_timestamp,
)
from tests.alerts.samples import make_alert

INCIDENT_JSON = (
    b'{"id":"inc-1","revision":3,"status":"open","severity":"low","summary":"Scan","category":"Scan",'
    b'"sensor":"default","alerts":2,"source_flows":2,"expected_alerts":0.02,"surprise":3.14,"score":0.9,'
    b'"first_seen":"2023-11-14T22:13:20.000000Z","last_seen":"2023-11-14T22:13:21.500000Z","top_targets":[],'
    b'"top_ports":[{"port":22,"proto":"tcp","alerts":1},{"port":23,"alerts":1}],"reasons":[],"change":"opened"}'
)


def test_alert_view_has_values_of_complete_alert():
    text = json.dumps(make_alert("a", replay=True))
    alert = msgspec.json.decode(text, type=Alert)
    view = msgspec.json.decode(text, type=AlertView)
    for name in set(AlertView.__struct_fields__) - {"reasons"}:
        assert getattr(view, name) == getattr(alert, name)
    assert [reason.feature for reason in view.reasons] == [reason.feature for reason in alert.reasons]
    assert view.get_timestamp(0) == alert.get_timestamp(0) > 0


def test_alert_at_the_epoch_keeps_its_time():
    text = json.dumps(make_alert("a") | {"time": "1970-01-01T00:00:00.000000Z"})
    assert msgspec.json.decode(text, type=AlertView).get_timestamp(fallback=10**15) == 1


def test_alert_view_ignores_fields_that_it_does_not_declare():
    text = json.dumps(make_alert("a", src_port="http", flow=[], reasons=[{"feature": "rate"}]))
    assert msgspec.json.decode(text, type=AlertView).id == "a"


@pytest.mark.parametrize("view_type", [AlertView, BorderlineView])
@pytest.mark.parametrize(
    ("name", "limit", "invalid_value"),
    [("revision", 0, -1), ("revision", 2**30, 2**30 + 1), ("source_flows", 1, 0), ("source_flows", 2**62, 2**62 + 1)],
)
def test_views_share_bounds_of_alert(view_type, name, limit, invalid_value):
    message = make_alert("a", threshold=0.5)
    assert getattr(msgspec.json.decode(json.dumps(message | {name: limit}), type=view_type), name) == limit
    with pytest.raises(msgspec.ValidationError, match=name):
        msgspec.json.decode(json.dumps(message | {name: invalid_value}), type=view_type)


def test_borderline_message_preserves_spelling_of_values():
    alert_json = b'{"id":"a","score":0.9730305,"time":"2026-01-01T00:00:00.000000Z","flow":{"rate":1e-7}}'
    assert encode_borderline_messages([alert_json], 1e-05, [b'{"rate": 1E-7}'], [None]) == [
        b'{"id":"a","score":0.9730305,"time":"2026-01-01T00:00:00.000000Z","flow":{"rate":1e-7},'
        b'"threshold":1e-05,"record":{"rate": 1E-7}}'
    ]


def test_borderline_message_with_context_equals_its_definition():
    context = SourceContext(
        window_seconds=120, flows=3, peers=2, ports=1, unanswered_share=0.333, flagged_share=0.0, complete=True
    )
    alert_json = json.dumps(make_alert("a", model="m")).encode()
    (line,) = encode_borderline_messages([alert_json], 0.5, [b'{"rate":1}'], [context])
    message = msgspec.json.decode(line, type=BorderlineMessage)
    assert (message.id, message.threshold, message.context, bytes(message.record)) == ("a", 0.5, context, b'{"rate":1}')
    assert tuple(json.loads(line))[-3:] == BorderlineMessage.__struct_fields__[len(ALERT_FIELDS) :]


def test_incident_round_trip_preserves_bytes():
    assert encode_record(decode_incident(INCIDENT_JSON)) == INCIDENT_JSON


def test_judgment_omits_only_null_fields():
    fields = {"id": "a", "verdict": "attack", "decided_by": "tree", "advisory": True, "revised": False, "model": "abc"}
    fields |= {
        "tree_verdict": "attack",
        "score": 0.6,
        "threshold": 0.5,
        "flags": [],
        "text": "",
        "vote_verdict": "benign",
    }
    fields |= {"vote": 0.0, "precedents": [], "asked": True, "cached": False, "seconds": 0.1}
    text = encode_record(Judgment(**fields, sensor=None))
    assert list(json.loads(text).items()) == list(fields.items())
    assert msgspec.json.decode(text, type=JudgmentView).tree_verdict == "attack"


@pytest.mark.parametrize("microseconds", [0, 1_700_000_000_000_001, 253_402_300_798_999_999])
def test_timestamp_round_trip_is_exact(microseconds):
    assert decode_timestamp(Timestamp, encode_timestamp(Timestamp(microseconds))) == microseconds
