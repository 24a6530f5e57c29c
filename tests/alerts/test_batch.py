import json
from datetime import UTC
from operator import itemgetter

import msgspec
import numpy as np
import polars as pl
from hypothesis import given
from hypothesis import strategies as st

import flowsieve
from flowsieve.alerts import AlertBatch, Column, build_alert_batch
from flowsieve.alerts.json_writer import INTEGER, ROW_PADDING, LineTemplate, Segment
from flowsieve.flows import FlowTable
from flowsieve.flows.sources import read_batches
from flowsieve.records import ALERT_FIELDS, Alert, Reason

TEXTS = st.text(st.sampled_from('a,]["\\\n\x01\x7f é😀'), max_size=80)
NUMBERS = st.floats(allow_nan=False, allow_infinity=False) | st.integers(-9, 10**16).map(float)
TIMES = st.datetimes(timezones=st.just(UTC))
SCHEMA = {
    "@flow_id": pl.String,
    "@time": pl.Datetime("us", "UTC"),
    "@dst_port": pl.Int32,
    "@proto": pl.String,
    'si"ze': pl.Float64,
    "state": pl.String,
}
FLOWS = st.tuples(
    *(st.none() | values for values in (TEXTS.filter(bool), TIMES, st.integers(0, 65535), TEXTS, NUMBERS, TEXTS))
)


@given(st.lists(st.tuples(TEXTS, st.none() | TEXTS, FLOWS, st.booleans()), min_size=1, max_size=20))
def test_encode_json_matches_standard_library(rows):
    alert_ids, sensors, flows, is_explained = map(list, zip(*rows, strict=True))
    reversed_rows = np.arange(len(rows))[::-1].copy()
    alerts = AlertBatch(
        flows=FlowTable.from_frame(pl.DataFrame(flows[::-1], SCHEMA, orient="row")),
        rows=reversed_rows,
        fields={"sensor": Column(sensors[::-1], reversed_rows), "id": Column(alert_ids), "model": Column(["m"])},
        input_names=('si"ze', "state"),
        reason_indices=np.tile([1, 0], (len(rows), 1)),
        contributions=np.tile([2.0, -0.25], (len(rows), 1)),
        is_explained=np.array(is_explained[::-1]),
    )
    for line, (alert_id, sensor, flow, has_reasons) in zip(alerts.encode_json(), rows, strict=True):
        flow_id, time, port, proto, size, state = flow
        reasons = [
            {"feature": "state", "value": state, "contribution": 2.0},
            {"feature": 'si"ze', "value": size, "contribution": -0.25},
        ]
        time_text = time and time.isoformat(timespec="microseconds").replace("+00:00", "Z")
        fields = {"id": alert_id, "model": "m", "sensor": sensor, "flow_id": flow_id, "time": time_text}
        fields |= {"dst_port": port, "proto": proto}
        expected = {name: value for name, value in fields.items() if value is not None}
        expected |= {"reasons": reasons if has_reasons else [], "flow": {'si"ze': size, "state": state}}
        assert json.dumps(json.loads(line)) == json.dumps(expected)
    assert alerts.encode_json_lines() == b"\n".join([*alerts.encode_json(), b""])
    assert [line for part in alerts.split_alerts(3) for line in part.encode_json()] == alerts.encode_json()
    assert alerts.get_values("sensor") == sensors
    for name, values in {"id": alert_ids, "model": ["m"], "sensor": sensors}.items():
        assert alerts.get_values(name, np.array([len(rows) - 1])) == values[-1:]
    for name, values in zip(
        ("flow_id", "dst_port", "proto"), zip(*map(itemgetter(0, 2, 3), flows), strict=True), strict=True
    ):
        assert alerts.get_values(name) == list(values)


def test_integers_of_every_length_are_written_exactly():
    values = [*range(10_000), *range(0, 10**8, 10_001)]
    values += [10**exponent + offset for exponent in range(19) for offset in (-1, 0, 1)]
    tokens = np.array([[*values, *[0] * ROW_PADDING]])
    lines = LineTemplate([Segment(b"", INTEGER)]).build_lines(tokens, [[0]], np.zeros(0, np.uint8))
    assert lines == [b"%d" % value for value in values]


def test_batch_without_rows_has_no_lines(bundle, simulated):
    model = flowsieve.load(bundle)
    flows = next(iter(read_batches([simulated / "test.csv"], model.plan.column_selection))).table
    fields = {"id": Column([]), "sensor": Column(["lab"])}
    alerts = build_alert_batch(model, flows, model.assess_flows(flows), np.arange(0), fields)
    assert alerts.encode_json() == alerts.message_keys == alerts.get_values("sensor") == []


def test_batch_writes_every_alert_field_in_definition_order(bundle, simulated):
    model = flowsieve.load(bundle)
    frame = next(iter(read_batches([simulated / "test.csv"], model.plan.column_selection))).frame
    flows = FlowTable.from_frame(frame.with_columns(pl.lit("1:abc").alias("@community_id")))
    assessment = model.assess_flows(flows, explain=True)
    rows = np.flatnonzero(assessment.is_attack)[:1]
    values = {"hosts_assessed": 9, "hosts_over_budget": 6, "model_misfit": True, "source_flows": 3, "replay": True}
    values |= {"id": "a", "sensor": "lab", "decided_by": "tree+vote", "suppressed": True}
    alerts = build_alert_batch(
        model, flows, assessment, rows, {name: Column([value]) for name, value in values.items()}
    )

    (line,) = alerts.encode_json()
    fields = json.loads(line)
    assert tuple(fields) == ALERT_FIELDS
    assert tuple(fields["reasons"][0]) == Reason.__struct_fields__
    round_trip_fields = json.loads(msgspec.json.encode(msgspec.json.decode(line, type=Alert)))
    assert round_trip_fields | {"time": fields["time"]} == fields  # msgspec omits a zero fraction of a second
