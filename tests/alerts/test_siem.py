import json
from datetime import datetime

import jsonschema
import numpy as np
import polars as pl
import pytest
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

from flowsieve.alerts import (
    AlertBatch,
    AlertWriter,
    Column,
    decode_all_fields,
    decode_record,
    encode_finding,
    encode_incident,
    extract_native_record,
)
from flowsieve.alerts.siem import OCSF_VERSION
from flowsieve.common import Monitor
from flowsieve.flows import CONTEXT_COLUMNS, FlowTable
from flowsieve.records import decode_incident
from tests.alerts.samples import (
    START_TIME,
    aggregate_records,
    make_alert,
    make_burst,
    make_finding,
    make_withdrawal,
    parse_json_lines,
)

NO_ENDPOINTS = dict.fromkeys(("src_ip", "src_port", "dst_ip", "dst_port", "proto"))
# The flow and id are a test vector of the Community ID specification.
COMPLETE_ALERT = make_alert("complete", src_ip="128.232.110.120", src_port=34855, dst_ip="66.35.250.204", dst_port=80)
COMMUNITY_ID = "1:LQU9qZlK+B5F3KDmev6m5PMibrg="
MINIMAL_ALERT = make_alert("minimal", None, category='"a"\n', replay=True, **NO_ENDPOINTS)
ALERTS = [COMPLETE_ALERT, MINIMAL_ALERT, make_withdrawal(COMPLETE_ALERT)]
FLOOD_TECHNIQUE = {"id": "T1498", "name": "Network Denial of Service", "tactic_id": "TA0040", "tactic": "Impact"}
LOOKUP_SAMPLE = {"time": "2023-11-14T22:13:20.000000Z", "src_ip": "203.0.113.9", "name": '"<a>".tunnel.example'}
FLOW_SAMPLE = {
    "time": "2023-11-14T22:13:20.250000Z",
    "src_ip": "203.0.113.9",
    "src_port": 50000,
    "dst_ip": "10.0.0.1",
    "dst_port": 443,
    "proto": "tcp",
    "duration_seconds": 0.5,
    "sent_bytes": 900,
    "received_bytes": 0,
    "outcome": "unanswered",
}
FINDINGS = [
    make_finding("beacon", revision=1_700_000_000_000, names=["c2.example"], sample_flows=[FLOW_SAMPLE]),
    make_finding("flood", category="Flood", severity="medium", src_ip=None, technique=FLOOD_TECHNIQUE),
    make_finding(
        "tunnel",
        category="DNS tunnel",
        severity="low",
        dst_ip=None,
        names=["tunnel.example"],
        sample_flows=[LOOKUP_SAMPLE],
    ),
    make_finding("withdrawn", withdrawn=True),
]


def build_batch(alerts):
    """Return the dicts `alerts` as an AlertBatch in which each row has the one input and reason `rate`."""
    fields = pl.DataFrame(alerts).drop("reasons", "flow", strict=False)
    fields = fields.with_columns(pl.col("time").str.to_datetime(time_unit="us", time_zone="UTC"))
    context = [column.alias(f"@{column.name}") for column in fields if f"@{column.name}" in CONTEXT_COLUMNS]
    return AlertBatch(
        flows=FlowTable.from_frame(pl.DataFrame(context).with_columns(rate=60.0)),
        rows=np.arange(len(alerts)),
        fields={
            column.name: Column(column.to_list())
            for column in fields
            if column.name == "sensor" or f"@{column.name}" not in CONTEXT_COLUMNS
        },
        input_names=("rate",),
        reason_indices=np.zeros((len(alerts), 1), int),
        contributions=np.full((len(alerts), 1), 1.5),
        is_explained=np.ones(len(alerts), bool),
    )


def render_sample_records(output_format):
    """Return the three ALERTS, two incidents, and the closing revision of the first incident, as dicts."""
    incidents = aggregate_records([*make_burst(40), MINIMAL_ALERT])
    incidents.append(incidents[0] | {"change": "closed"})
    incident_lines = [encode_incident(decode_incident(json.dumps(incident)), output_format) for incident in incidents]
    alert_lines = bytes(AlertWriter(output_format).encode_lines(build_batch(ALERTS)))
    return parse_json_lines(alert_lines + b"\n".join(incident_lines))


def render_behavior_records(output_format):
    """Return the four FINDINGS, the incidents of the first three, and an incident without findings, as dicts."""
    incidents = aggregate_records(FINDINGS)
    emptied = {name: value for name, value in incidents[0].items() if name != "technique"}
    incidents.append(emptied | {"evidence": [], "top_targets": [], "alerts": 0, "change": "closed"})
    lines = [encode_finding(decode_record(json.dumps(finding)), output_format) for finding in FINDINGS]
    lines += [encode_incident(decode_incident(json.dumps(incident)), output_format) for incident in incidents]
    return list(map(json.loads, lines))


def test_ecs_has_required_and_typed_fields():
    records = render_sample_records("ecs")
    for record in records:
        assert datetime.fromisoformat(record["@timestamp"]).tzinfo and record["ecs"]["version"]
        assert (record["event"]["category"], record["event"]["type"]) == (["intrusion_detection", "network"], ["info"])
        assert ": null" not in json.dumps(record)
    complete, minimal, withdrawal, incident, *_ = records
    assert (complete["event"]["kind"], complete["source"]) == ("alert", {"ip": "128.232.110.120", "port": 34855})
    assert (complete["network"]["community_id"], complete["message"]) == (COMMUNITY_ID, "Scan flow, by rate")
    assert not {"source", "destination", "network"} & minimal.keys() and minimal["tags"] == ["replay"]
    assert (withdrawal["event"]["kind"], withdrawal["event"]["action"]) == ("event", "withdrawn")
    assert (incident["event"]["duration"], incident["network"]["direction"]) == (39 * 10**9, "inbound")


@pytest.fixture(scope="module")
def validator():
    schema = OcsfJsonSchemaEmbedded(get_ocsf_schema(OCSF_VERSION)).get_class_schema("detection_finding", [])
    return jsonschema.Draft202012Validator(schema)


def test_ocsf_validates_against_published_schema(validator):
    records = render_sample_records("ocsf")
    for record in records:
        validator.validate(record)
    assert not validator.is_valid(records[0] | {"finding_info": {}})
    assert [record["type_uid"] for record in records] == [200401, 200401, 200403, 200401, 200401, 200403]
    assert records[0]["time"] == START_TIME * 1000
    assert records[0]["evidences"][0]["connection_info"]["community_uid"] == COMMUNITY_ID
    assert (records[3]["count"], records[3]["severity_id"]) == (40, 4)


def test_eve_has_suricata_alert_fields():
    records = render_sample_records("eve")
    alert = records[0]
    assert (alert["timestamp"], alert["proto"]) == ("2023-11-14T22:13:20.000000+0000", "TCP")
    assert (alert["dest_ip"], alert["dest_port"], alert["community_id"]) == ("66.35.250.204", 80, COMMUNITY_ID)
    assert alert["alert"].keys() >= {"action", "gid", "signature_id", "rev", "signature", "category", "severity"}
    expected_types = ["alert", "alert", "flowsieve_withdrawn", "alert", "alert", "flowsieve_closed"]
    assert [record["event_type"] for record in records] == expected_types


def test_ecs_has_technique_names_and_measurements_of_findings():
    records = render_behavior_records("ecs")
    assert ": null" not in json.dumps(records)
    finding, _, _, withdrawal, beacon, flood, tunnel, emptied = records
    for record in (finding, beacon):
        assert record["threat"]["tactic"]["id"] == ["TA0011"]
        assert record["threat"]["technique"] == {
            "id": ["T1071"],
            "reference": ["https://attack.mitre.org/techniques/T1071/"],
            "subtechnique": {
                "id": ["T1071.001"],
                "name": ["Web Protocols"],
                "reference": ["https://attack.mitre.org/techniques/T1071/001/"],
            },
        }
        assert record["destination"] == {"ip": "10.0.0.1", "port": 443, "domain": "c2.example"}
        assert record["labels"] == {"kind": "periodic", "flows": "60", "interval_seconds": "10.0", "connections": "60"}
        assert record["related"] == {"ip": ["203.0.113.9", "10.0.0.1"], "hosts": ["c2.example"]}
    assert (finding["event"]["dataset"], beacon["event"]["dataset"]) == ("flowsieve.finding", "flowsieve.incident")
    assert (withdrawal["event"]["kind"], withdrawal["event"]["action"]) == ("event", "withdrawn")
    assert "source" not in flood and flood["threat"]["technique"]["name"] == ["Network Denial of Service"]
    assert tunnel["destination"] == {"domain": "tunnel.example"}
    assert "threat" not in emptied


def test_ocsf_of_findings_validates_and_has_attacks_and_evidence(validator):
    records = render_behavior_records("ocsf")
    for record in records:
        validator.validate(record)
    finding, _, _, withdrawal, beacon, flood, *_ = records
    for record in (finding, beacon):
        (attack,) = record["finding_info"]["attacks"]
        uids = {name: value["uid"] for name, value in attack.items()}
        assert uids == {"tactic": "TA0011", "technique": "T1071", "sub_technique": "T1071.001"}
        assert record["finding_info"]["analytic"]["type_id"] == 2
        connection, evidence = record["evidences"]
        assert connection["dst_endpoint"]["domain"] == "c2.example"
        assert (evidence["uid"], evidence["data"]["interval_seconds"]) == ("beacon", 10)
    assert "sequence" not in finding["metadata"] and "sequence" in beacon["metadata"]
    assert (withdrawal["activity_id"], withdrawal["is_alert"]) == (3, False)
    assert "sub_technique" not in flood["finding_info"]["attacks"][0]


def test_eve_of_findings_has_mitre_metadata():
    records = render_behavior_records("eve")
    expected_types = ["alert"] * 3 + ["flowsieve_withdrawn"] + ["alert"] * 3 + ["flowsieve_closed"]
    assert [record["event_type"] for record in records] == expected_types
    metadata = records[4]["alert"]["metadata"]
    assert (metadata["mitre_technique_id"], metadata["mitre_tactic_name"]) == (["T1071.001"], ["Command_and_Control"])
    assert (metadata["flowsieve_interval_seconds"], metadata["flowsieve_names"]) == (["10.0"], ["c2.example"])


def test_eve_signature_id_distinguishes_finding_from_alert_of_same_category():
    incidents = aggregate_records([make_finding(1, category="Scan"), make_alert(1, category="Scan")])
    records = [json.loads(encode_incident(decode_incident(json.dumps(incident)), "eve")) for incident in incidents]
    assert len({record["alert"]["signature_id"] for record in records}) == 2


@pytest.mark.parametrize("output_format", ["native", "ecs", "ocsf", "eve"])
def test_encoded_finding_decodes_to_same_finding(output_format):
    for finding in map(decode_record, map(json.dumps, FINDINGS)):
        assert decode_record(encode_finding(finding, output_format)) == finding


@pytest.mark.parametrize("output_format", ["native", "ecs", "ocsf", "eve"])
def test_encoded_incident_keeps_its_sample_flows(output_format):
    incidents = [decode_incident(json.dumps(incident)) for incident in aggregate_records(FINDINGS)]
    records = [extract_native_record(encode_incident(incident, output_format)) for incident in incidents]
    assert list(map(decode_incident, records)) == incidents
    samples = {record["category"]: record.get("sample_flows") for record in map(json.loads, records)}
    assert samples == {"Beacon": [FLOW_SAMPLE], "Flood": None, "DNS tunnel": [LOOKUP_SAMPLE]}


def test_siem_event_keeps_sensor_community_id():
    alerts = build_batch([make_alert(1, community_id="1:sensor")])
    (record,) = parse_json_lines(bytes(AlertWriter("eve").encode_lines(alerts)))
    assert record["community_id"] == "1:sensor"


@pytest.mark.parametrize("output_format", ["ecs", "ocsf", "eve"])
def test_siem_record_decodes_as_native_record(output_format):
    native_output = AlertWriter("native").build_filtered_output(build_batch(ALERTS))
    siem_output = AlertWriter(output_format).build_filtered_output(build_batch(ALERTS))
    assert list(map(decode_record, siem_output.values)) == list(map(decode_record, native_output.values))
    assert list(map(decode_all_fields, siem_output.values)) == list(map(json.loads, native_output.values))
    assert siem_output.keys == [b"128.232.110.120", b"default", b"128.232.110.120"]


def test_filtered_output_drops_and_counts_allowed_alerts(tmp_path):
    (tmp_path / "allow").write_text("128.232.0.0/16")
    monitor = Monitor("router")
    output = AlertWriter("ecs", tmp_path / "allow", monitor).build_filtered_output(build_batch(ALERTS))
    assert [decode_record(value).id for value in output.values] == ["minimal"]
    assert monitor.get_total("suppressed_alerts_total") == 1
