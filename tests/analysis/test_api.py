import gzip
import json
import struct

import pandas as pd
import polars as pl
import pytest

import flowsieve
from flowsieve.analysis import analyze_inputs, load_settings
from flowsieve.analysis.inputs import find_first_packet_time
from flowsieve.flows.sources import Source
from tests.analysis.samples import (
    BEACON_IP,
    HOUR,
    SCANNER_IP,
    SERVER_IP,
    list_behaviors,
    make_beacon,
    make_browsing,
    make_dns_record,
    make_scan,
    write_log,
)

EXPECTED_BEHAVIORS = {(SCANNER_IP, "Scan"), (BEACON_IP, "Beacon")}


def find_behaviors(inputs, **options):
    return set(list_behaviors(flowsieve.analyze(inputs, min_severity="medium", **options)))


def test_paths_and_frames_give_the_same_incidents(conn_log):
    expected = flowsieve.analyze(conn_log)
    assert set(list_behaviors(expected)) == EXPECTED_BEHAVIORS
    frame = pl.read_ndjson(conn_log)
    for inputs in (str(conn_log), [conn_log.parent], frame, frame.lazy(), pd.DataFrame(frame.to_dicts())):
        assert flowsieve.analyze(inputs) == expected
    assert flowsieve.analyze([frame[::2], frame[1::2]]) == expected


def test_options_change_the_incidents(conn_log, tmp_path):
    (tmp_path / "allow.csv").write_text(f"source,reason\n{SCANNER_IP},our scanner\n")
    (tmp_path / "thresholds.toml").write_text("[beacon]\nenabled = false\n")
    (tmp_path / "indicators.txt").write_text(f"{SERVER_IP}\n")
    assert find_behaviors(conn_log, allow=tmp_path / "allow.csv") == {(BEACON_IP, "Beacon")}
    assert find_behaviors(conn_log, thresholds=tmp_path / "thresholds.toml") == {(SCANNER_IP, "Scan")}
    assert (BEACON_IP, "Indicator") in find_behaviors(conn_log, indicators=str(tmp_path / "indicators.txt"))
    assert {incident.sensor for incident in flowsieve.analyze(conn_log, sensor="edge")} == {"edge"}


@pytest.mark.parametrize(
    ("inputs", "options", "expected_message"),
    [
        (42, {}, "Expected a path or a pandas or polars DataFrame, not int"),
        ([], {}, "There are no files"),
        ("absent.log", {}, "no such file"),
        ("absent.log", {"min_severity": "severe"}, "min_severity is 'severe'"),
        ("absent.log", {"home": "10.0.0.0/33"}, "--home takes"),
        (pl.DataFrame({"duration": [1.0], "bytes": [2]}), {}, "the frame has no times and no addresses"),
    ],
)
def test_invalid_input_raises_input_error(inputs, options, expected_message):
    with pytest.raises(flowsieve.InputError, match=expected_message):
        flowsieve.analyze(inputs, **options)


def test_unreadable_times_are_an_error_and_not_a_clean_result(conn_log):
    with pytest.raises(flowsieve.InputError, match="left out 1,040 flows with no time"):
        flowsieve.analyze(pl.read_ndjson(conn_log).with_columns(ts=pl.lit("yesterday")))


def test_zeek_directory_is_read_whole(tmp_path):
    log_directory = tmp_path / "logs"
    for hour in range(3):
        records = make_beacon(hour * HOUR, hours=1) + make_browsing(hour * HOUR, 50, hours=1)
        suffix = f"{9 + hour:02}:00:00-{10 + hour:02}:00:00.log.gz"
        write_log(log_directory / "2026-01-05" / f"conn.{suffix}", records)
        write_log(log_directory / "2026-01-05" / f"dns.{suffix}", [make_dns_record(hour * HOUR, "c2.example.net")])
        write_log(log_directory / "2026-01-05" / f"capture_loss.{suffix}", [{"ts": 1.0, "peer": "zeek", "gaps": 0}])
    write_log(tmp_path / "spool" / "conn.log", make_beacon(3 * HOUR, hours=1))
    (tmp_path / "spool" / "stderr.log").write_text("listening on eth0\n")
    (tmp_path / "spool" / "weird.log").touch()
    (log_directory / "current").symlink_to(tmp_path / "spool")
    (log_directory / "report.html").write_text("<!doctype html>\n<title>An earlier report</title>\n")

    result = analyze_inputs(log_directory, load_settings(), output_path=log_directory / "report.html")
    (beacon,) = result.incidents
    assert (beacon.source_flows, beacon.top_targets[0].names) == (240, ("c2.example.net",))
    assert result.summary.format_totals() == "390 flows and 3 name records (DNS) from 7 files"
    assert (result.summary.warnings, result.failures) == ([], [])


def test_files_are_read_in_time_order_whatever_their_names(tmp_path):
    """Read by name, the beacon would arrive after flows that are over a week newer, and have expired."""
    for day in range(1, 10):
        write_log(tmp_path / f"conn.log.{10 - day}", make_browsing(day * 24 * HOUR, hours=24))
    for hour in range(4):
        write_log(tmp_path / f"conn.log.{99 - hour}", make_beacon(hour * HOUR, hours=1))
    (beacon,) = flowsieve.analyze(tmp_path, min_severity="medium")
    assert (beacon.src_ip, beacon.source_flows) == (BEACON_IP, 240)


def test_copy_of_a_log_is_counted_once_and_noted(conn_log, tmp_path):
    copy_path = tmp_path / "conn.log.1.gz"
    copy_path.write_bytes(gzip.compress(conn_log.read_bytes()))
    result = analyze_inputs([conn_log, copy_path], load_settings())
    assert sorted(incident.source_flows for incident in result.incidents) == [240, 600]
    assert result.summary.notes == ["1,040 repeated flows counted once"]


def test_start_of_a_capture_is_the_time_of_its_first_packet(conn_log, tmp_path):
    capture = struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 65535, 1) + struct.pack("<IIII", 7, 5, 14, 14) + bytes(14)
    (tmp_path / "capture.pcap.gz").write_bytes(gzip.compress(capture))
    assert find_first_packet_time(Source(tmp_path / "capture.pcap.gz")) == 7_000_005
    assert find_first_packet_time(Source(conn_log)) is None


def test_damaged_files_are_reported_and_the_rest_is_kept(tmp_path, caplog):
    write_log(tmp_path / "conn.1.log", make_beacon())
    truncated_path = write_log(tmp_path / "conn.2.log.gz", make_scan(port_count=2000))
    truncated_path.write_bytes(truncated_path.read_bytes()[:-4000])
    (tmp_path / "conn.3.log.gz").write_bytes(gzip.compress(b"")[:10] + b"\xff" * 50)
    assert find_behaviors(tmp_path) == EXPECTED_BEHAVIORS
    assert [("conn.2" in message, "conn.3" in message) for message in caplog.messages] == [(True, False), (False, True)]


def test_flows_that_the_model_rejects_reach_the_behavior_detectors(probe_model, tmp_path):
    beacon = [{key: value for key, value in flow.items() if key != "resp_ip_bytes"} for flow in make_beacon()]
    path = write_log(tmp_path / "conn.log", beacon + make_scan() + make_browsing())
    with path.open("a") as file:
        file.write(json.dumps(beacon[0])[:40] + "\n")
    result = analyze_inputs(path, load_settings(model=probe_model))
    assert {*list_behaviors(result.incidents)} >= EXPECTED_BEHAVIORS
    assert (result.summary.flow_count, result.summary.rejected_count) == (1040, 1)
    assert any("could not score 240 flows" in note for note in result.summary.notes)
    (model_incident,) = [item for item in result.incidents if item.evidence is None and item.src_ip == SCANNER_IP]
    assert sum(result.get_timeline(model_incident).counts) == model_incident.alerts == 600


def test_model_for_other_columns_gives_a_warning_and_the_findings(bundle, conn_log, caplog):
    assert find_behaviors(conn_log, model=flowsieve.load(bundle)) == EXPECTED_BEHAVIORS
    assert "The model could not score 1,040 flows" in caplog.text
