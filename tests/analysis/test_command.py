import json
import os
import re
import signal
import subprocess
import sys

import polars as pl

from tests.analysis.samples import (
    BEACON_IP,
    SCANNER_IP,
    encode_records,
    list_behaviors,
    make_beacon,
    make_browsing,
    make_scan,
    write_log,
)
from tests.support import FLOWSIEVE_COMMAND, run_cli, wait_until, wait_until_contains


def parse_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_table_ranks_hosts_without_loading_unneeded_libraries(conn_log):
    command = [sys.executable, "-X", "importtime", *FLOWSIEVE_COMMAND[1:], "analyze", conn_log]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert set(re.findall(r"(?m)^ [12]  (\S+)", process.stdout)) == {SCANNER_IP, BEACON_IP}
    assert re.search(r"Scan \(ATT&CK T\d{4}", process.stdout)
    assert "1,040 flows from 1 file" in process.stdout
    assert re.search(r"Not run +DNS tunnel: ", process.stdout)
    assert max(map(len, process.stdout.splitlines())) <= 80
    assert not re.search(r"\| +(onnx|onnxruntime|pandas|pyarrow|jinja2|httpx)$", process.stderr, re.MULTILINE)


def test_json_has_the_incidents_of_score_and_incidents_plus_the_findings(probe_model, conn_log):
    incidents = parse_lines(run_cli("analyze", conn_log, "--json", "--model", probe_model).stdout)
    alerts = run_cli("score", probe_model, conn_log).stdout
    expected = parse_lines(run_cli("incidents", "-", input=alerts).stdout)
    assert expected
    assert [incident for incident in incidents if "evidence" not in incident] == expected
    assert {*list_behaviors(incidents)} >= {(SCANNER_IP, "Scan"), (BEACON_IP, "Beacon")}


def test_standard_input_on_public_addresses_gets_home_advice():
    process = run_cli("analyze", "-", "--format", "ecs", input=encode_records(make_browsing(network="192.0.2")))
    assert process.stdout == ""
    assert "--home 192.0.2.0/24" in " ".join(process.stderr.split())


def test_file_without_times_and_addresses_needs_a_model(bundle, simulated, tmp_path):
    path = tmp_path / "test.csv"
    pl.read_csv(simulated / "test.csv").drop("srcip", "dstip", "stime", "ltime", strict=False).write_csv(path)
    process = run_cli("analyze", path, expected_exit_code=2)
    assert (process.stdout, process.stderr.count("\n")) == ("", 1)
    assert "has no times and no addresses" in process.stderr
    process = run_cli("analyze", path, "--model", bundle, "--report", tmp_path / "report.html")
    assert "Incidents without a single host" in process.stdout
    assert "Warning: Behavior detection needs times and addresses" in process.stdout


def test_truncated_file_gives_results_and_a_failing_exit_code(tmp_path):
    path = write_log(tmp_path / "conn.log.gz", make_scan(port_count=2000))
    path.write_bytes(path.read_bytes()[:-4000])
    process = run_cli("analyze", path, "--json", expected_exit_code=2)
    assert list_behaviors(parse_lines(process.stdout)) == [(SCANNER_IP, "Scan")]
    assert "Not read completely" in process.stderr


def test_follow_reports_through_rotation_and_ranks_on_stop(tmp_path):
    log_path = write_log(tmp_path / "logs" / "conn.log", make_browsing(hours=1))
    report_path = log_path.with_name("report.html")
    output_path, state_directory = tmp_path / "out.jsonl", tmp_path / "state"
    environment = {**os.environ, "XDG_STATE_HOME": str(state_directory)}
    command = [*FLOWSIEVE_COMMAND, "analyze", log_path.parent, "--follow", "--json", "--report", report_path]
    with output_path.open("w") as output, subprocess.Popen(command, stdout=output, env=environment) as process:
        try:
            wait_until(report_path.exists)
            with log_path.open("a") as file:
                file.write(encode_records(make_scan(3600)))
            wait_until_contains(output_path.read_text, SCANNER_IP)
            log_path.rename(log_path.with_name("conn.log.1"))
            write_log(log_path, make_beacon(3700))
            wait_until_contains(output_path.read_text, BEACON_IP)
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    incidents = parse_lines(output_path.read_text())
    expected_behaviors = [(SCANNER_IP, "Scan"), (BEACON_IP, "Beacon")]
    assert list_behaviors(item for item in incidents if item.get("change") == "opened") == expected_behaviors
    assert {*list_behaviors(item for item in incidents if "change" not in item)} == {*expected_behaviors}
    assert "<dd>1,040 flows</dd>" in report_path.read_text()
    assert "<dd>0 records</dd>" in report_path.read_text()  # the report itself was not read and rejected
    assert not state_directory.exists()
