"""Reading alerts by column, compared with decoding each record."""

import json
import random
from functools import partial

import msgspec
import pytest

from flowsieve import incidents
from flowsieve.alerts import DECODE_ERRORS, decode_native_alert
from flowsieve.incidents import AggregationLimits, AggregationStatistics, RecordFiles, dispatcher, record_files
from flowsieve.incidents.alert_columns import AlertColumns
from flowsieve.incidents.alert_scanner import AlertScanner, ScannedAlerts
from flowsieve.records import convert_to_json_object
from tests.alerts.samples import (
    aggregate_records,
    make_alert,
    make_burst,
    make_judgment,
    make_withdrawal,
    write_json_lines,
)
from tests.incidents.support import HOME_NETWORKS, create_service, send_records, wait_until_aggregated
from tests.support import produce_messages, read_records, run_service, wait_until_equal

create_eager_scanner = partial(AlertScanner, min_loading_bytes=0, min_scanned_bytes=0)

JSON_VALUES = [
    *("null", "true", "0", "1", "-1", "80.0", "0.5", "1e400", "65536", "4611686018427387905", "01", "NaN", "-Infinity"),
    *('""', '"80"', '"true"', '"null"', '"benign"', '"a,b"', '" é\\n\\""', '"\\ud800"', '"\\ud83d\\ude00"', '"icmp"'),
    *(f'"{"x" * 1001}"', '"2023-11-14T22:13:20.5Z"', '"2023-11-14 22:13:20"', '"2023-02-30T00:00:00Z"', "1700000000.5"),
    *("[]", "{}", "[1]", "[{}]", '[{"feature":1}]', '[{"feature":"a"},{"feature":"b,c"}]', '{"feature":"a"}'),
    *('[{"feature":1,"feature":"a"}]', '[{"feature":["a"]}]', json.dumps([{"feature": "a"}] * 101)),
]
FIELD_NAMES = [*make_alert(1), "replay", "model_misfit", "hosts_over_budget", "hosts_assessed", "unknown", "\\u0069d"]


@pytest.fixture
def scanned_counts(monkeypatch):
    """Make files and the service scan every batch, and return the list of the sizes of the scanned batches."""
    counts = []
    initialize = ScannedAlerts.__init__

    def record_count(self, columns, *arguments):
        counts.append(columns.row_count)
        initialize(self, columns, *arguments)

    monkeypatch.setattr(ScannedAlerts, "__init__", record_count)
    monkeypatch.setattr(record_files, "AlertScanner", create_eager_scanner)
    monkeypatch.setattr(dispatcher, "AlertScanner", create_eager_scanner)
    return counts


def encode_lines(records):
    return [json.dumps(record).encode() for record in records]


def list_rows(columns):
    contexts = map(msgspec.structs.astuple, columns.contexts)
    return list(zip(contexts, columns.build_summaries(columns.list_keys()), strict=True))


def assert_scan_matches_decoding(scanner, texts):
    """Return whether `scanner` accepted `texts`, which it may do only with the result of decoding each."""
    scanned_alerts = scanner.scan_texts(texts)
    try:
        alerts = list(map(decode_native_alert, texts))
    except DECODE_ERRORS:
        assert scanned_alerts is None
    if scanned_alerts is None:
        return False
    assert list(scanned_alerts) == alerts
    assert list_rows(scanned_alerts.columns) == list_rows(AlertColumns.from_alerts(alerts))
    return True


def test_scanner_accepts_mixed_shapes_and_absent_fields():
    alerts = [
        make_alert(1),
        {"id": "minimal", "verdict": "attack", "category": "é", "score": 1},
        dict(reversed(make_alert('"3"', None, src_ip=None, dst_port=80.0, reasons=[], replay=True).items())),
        make_withdrawal(make_alert(4, 0.25, reasons=[{"feature": "a"}, {"value": [1], "feature": "b"}])),
    ]
    assert assert_scan_matches_decoding(create_eager_scanner(), encode_lines(alerts * 5))


def test_scanner_matches_decoding_for_any_value_of_any_field():
    scanner = create_eager_scanner()
    (valid_text,) = encode_lines([make_alert(0)])
    accepted_count = 0
    for name in FIELD_NAMES:
        prefix = json.dumps(make_alert(1) | {name: None}).replace(f'"{name}": null', '"other": 0')[:-1]
        for value in JSON_VALUES:
            text = f'{prefix}, "{name}": {value}}}'.encode()
            accepted_count += assert_scan_matches_decoding(scanner, [valid_text, text])
    assert accepted_count > 150


def test_scanner_matches_decoding_for_corrupt_text():
    rng = random.Random(0)
    scanner = create_eager_scanner()
    (valid_text,) = encode_lines([make_alert(0, 0.5)])
    accepted_count = 0
    for _ in range(2000):
        start = rng.randrange(len(valid_text) + 1)
        replacement = rng.choice([b"", valid_text, *(bytes([byte]) for byte in b'{}[]",:\\ \t\r\n\0\xff0e.-')])
        text = valid_text[:start] + replacement + valid_text[start + rng.choice([0, 1, 1, 9, 1000]) :]
        accepted_count += assert_scan_matches_decoding(scanner, [valid_text, text, valid_text])
    assert accepted_count > 100


def test_scanner_starts_after_enough_offered_or_announced_bytes():
    texts = encode_lines(make_burst(10))
    block = b"\n".join([*texts, b""])
    scanner = AlertScanner(min_loading_bytes=len(block) + 1, min_scanned_bytes=len(block) // 2)
    scanner.expect_bytes(len(block))
    assert [bool(scanner.scan_block(block)) for _ in range(2)] == [False, True]
    assert scanner.scan_texts(texts[:2]) is None
    scanner = AlertScanner(min_loading_bytes=10**9, min_scanned_bytes=0)
    scanner.expect_bytes(10**9)
    assert scanner.scan_block(block)


def test_scanned_files_give_same_incidents(tmp_path, scanned_counts, caplog):
    alerts = make_burst(20, model_misfit=True, hosts_over_budget=9, hosts_assessed=10)
    alerts += [make_withdrawal(alerts[0]), make_alert("benign", verdict="benign")]
    judgment = make_judgment(alerts[1], "A scan.")
    others = [make_alert("valid"), judgment, make_alert("invalid", score=2)]
    paths = [str(write_json_lines(tmp_path / name, records)) for name, records in (("a", alerts), ("b", others))]
    statistics = AggregationStatistics()
    reports = incidents.aggregate_records(RecordFiles(paths), AggregationLimits(), HOME_NETWORKS, None, statistics)
    assert json.loads(json.dumps(list(map(convert_to_json_object, reports)))) == aggregate_records(alerts + others[:2])
    assert scanned_counts[0] == len(alerts)
    assert "skipped 1 lines that are not alerts; the first is line 3" in caplog.text


def test_service_scans_alerts_and_rejects_invalid_ones(broker, scanned_counts):
    alerts = make_burst(20)
    records = [*alerts, alerts[1], make_withdrawal(alerts[0])]
    send_records(broker, records)
    with run_service(create_service(), broker):
        wait_until_aggregated(broker, records)
        produce_messages(broker, "alerts", [b"\n".join(encode_lines(make_burst(2, second=30)))])
        send_records(broker, [last_alert := make_alert("last", 40)])
        wait_until_aggregated(broker, [*records, last_alert])
        wait_until_equal(lambda: len(read_records(broker, "dead")), 1)
    assert scanned_counts
