"""A detector on the messages that shippers write."""

import json

import polars as pl
import pytest

from flowsieve.detector import Detector, DetectorSettings
from tests.detector.helpers import encode_json_lines, process_batch
from tests.flows.shippers import RECORD_WRAPPERS, wrap_filebeat, wrap_rfc3164

WRAPPERS = {
    "syslog-in-filebeat": lambda line: wrap_filebeat(wrap_rfc3164(line)),
    "logstash-merged": lambda line: RECORD_WRAPPERS["logstash-merged"](json.loads(line)),
}


@pytest.mark.parametrize("shipper", WRAPPERS)
def test_shipped_flows_give_the_same_alerts_and_borderline_messages(shipper, bundle, simulated):
    lines = encode_json_lines(pl.read_csv(simulated / "test.csv", infer_schema_length=None).drop("id"))
    expected = process_batch(Detector(DetectorSettings(bundle)), lines)
    values = [WRAPPERS[shipper](line.decode()).encode() for line in lines]
    outputs = process_batch(Detector(DetectorSettings(bundle)), [*values, wrap_filebeat("text").encode()])
    assert outputs["alerts"] == expected["alerts"] != []
    assert outputs["borderline"] == expected["borderline"] != []
    assert "attack_cat" not in json.dumps(outputs["borderline"])
    (letter,) = outputs["dead"]
    assert (letter["cause"], letter["offset"]) == ("unknown_columns", len(values))
