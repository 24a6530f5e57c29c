import gzip
import json
import subprocess

from tests.flows.samples import EVE_ALERT, EVE_FLOW, to_json_lines, write_file
from tests.support import FLOWSIEVE_COMMAND, capture_cli


def test_inspect_reports_rejections_and_repairs_with_lines(tmp_path):
    path = write_file(tmp_path, "size,label\n1,Normal\n\n2,DoS\ninf,dos\n3\nbig,DoS\n4,DoS\n5,Normal\n")
    summary = json.loads(capture_cli("inspect", path, "--json").stdout)
    assert (summary["rows"], summary["rejected"], summary["classes"]) == (5, 2, {"DoS": 3, "Normal": 2})
    assert {(rejection["cause"], rejection["count"], rejection["line"]) for rejection in summary["rejections"]} == {
        ("wrong_shape", 1, 6),
        ("bad_value", 1, 7),
    }
    assert [(repair["count"], repair["line"]) for repair in summary["repairs"]] == [(1, 3), (1, 5)]


def test_inspect_reads_compressed_standard_input():
    compressed_data = gzip.compress(to_json_lines(EVE_FLOW, EVE_ALERT).encode())
    output = subprocess.run(
        [*FLOWSIEVE_COMMAND, "inspect", "-"], input=compressed_data, capture_output=True, check=True
    ).stdout.decode()
    assert "suricata" in output
    assert "1 event other than flows skipped" in output


def test_inspect_summarizes_model(bundle):
    summary = json.loads(capture_cli("inspect", bundle, "--json").stdout)
    assert "Normal" in summary["classes"]
    assert "sbytes" in summary["features"]
    assert "Normal (benign)" in capture_cli("inspect", bundle).stdout


def test_inspect_names_missing_file(tmp_path):
    assert "absent.csv: no such file" in capture_cli("inspect", tmp_path / "absent.csv", expected_exit_code=2).stderr
