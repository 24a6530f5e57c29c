"""`--interface` on the command line. nmap scans only the sensor's namespace, from the other end of its veth pair."""

import json
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest
import typer

from flowsieve.common import InputError, errors
from flowsieve.kafka import Broker, run_embedded_broker
from tests.analysis.samples import BEACON_IP, make_beacon, write_log
from tests.network_namespace import PEER_IP, SENSOR_INTERFACE, SENSOR_IP
from tests.support import FLOWSIEVE_COMMAND, call_cli, read_records, wait_until, wait_until_contains

PORT_COUNT = 300
START_TIMEOUT = 240
"""Seconds. The first start compiles the kernels."""


def build_command(namespace, capabilities, *arguments):
    return namespace.wrap_command("setpriv", f"--bounding-set={capabilities}", *FLOWSIEVE_COMMAND, *arguments)


@contextmanager
def run_sensor(veth_pair, tmp_path, stop_signal, *arguments):
    """Run a command with no capability but CAP_NET_RAW, and yield its process and the paths of its output and log."""
    output_path, log_path = tmp_path / "stdout", tmp_path / "stderr"
    command = build_command(veth_pair.sensor, "-all,+net_raw", *arguments)
    with (
        output_path.open("w") as output,
        log_path.open("w") as log,
        subprocess.Popen(command, stdout=output, stderr=log) as process,
    ):
        try:
            wait_until_contains(log_path.read_text, "Capturing on", START_TIMEOUT)
            sensor_process = psutil.Process(process.pid)
            yield sensor_process, output_path, log_path
            assert sensor_process.children() == []  # so kill -9 can leave nothing behind
        finally:
            process.send_signal(stop_signal)
    assert process.returncode == 0, log_path.read_text()


def scan_sensor(veth_pair):
    veth_pair.peer.run_command("nmap", "-n", "-Pn", "-sS", "--max-retries=0", f"-p1-{PORT_COUNT}", SENSOR_IP)


def test_analyze_finds_an_nmap_scan_on_a_silent_link_beside_a_followed_log(veth_pair, tmp_path):
    conn_log = write_log(tmp_path / "conn.log", make_beacon())
    report_path = tmp_path / "report.html"
    arguments = "analyze", conn_log, "--interface", SENSOR_INTERFACE, "--json", "--report", report_path
    with run_sensor(veth_pair, tmp_path, signal.SIGINT, *arguments) as (_, output_path, log_path):
        scan_sensor(veth_pair)
        wait_until_contains(output_path.read_text, PEER_IP, START_TIMEOUT)
    incidents = [json.loads(line) for line in output_path.read_text().splitlines()]
    final_incidents = {item["src_ip"]: item for item in incidents if "change" not in item}
    assert {address: item["category"] for address, item in final_incidents.items()} == {
        PEER_IP: "Scan",
        BEACON_IP: "Beacon",
    }
    assert f"{PORT_COUNT} ports" in final_incidents[PEER_IP]["summary"]
    for text in (log_path.read_text(), report_path.read_text()):
        assert f"frames captured on {SENSOR_INTERFACE}; none dropped" in text


def test_replay_sends_an_nmap_scan_that_the_detector_finds_as_live_traffic(veth_pair, tmp_path):
    with veth_pair.sensor.enter_thread(), run_embedded_broker() as address:
        arguments = "replay", "--interface", "any", "--sensor", "branch", "--bootstrap", address
        with run_sensor(veth_pair, tmp_path, signal.SIGTERM, *arguments) as (process, _, log_path):
            scan_sensor(veth_pair)
            wait_until(process.net_connections)  # the connection to the broker, which is captured and left out
        assert f"Sent {PORT_COUNT} flows" in log_path.read_text()
        detect_options = "--bootstrap", address, "--until-idle", "0", "--metrics", "127.0.0.1:0"
        veth_pair.sensor.run_command(*FLOWSIEVE_COMMAND, "detect", *detect_options)
        findings = read_records(Broker(address), "findings")
    outcomes = {(item["category"], item["src_ip"], item["sensor"], bool(item.get("replay"))) for item in findings}
    assert outcomes == {("Scan", PEER_IP, "branch", False)}


def test_missing_privilege_is_named(veth_pair):
    command = build_command(veth_pair.sensor, "-net_raw", "replay", "--interface", SENSOR_INTERFACE)
    process = subprocess.run([*command, "--bootstrap", "127.0.0.1:9092"], capture_output=True, text=True)
    assert process.returncode == 2
    assert process.stderr.startswith(f"Error: Capturing on {SENSOR_INTERFACE} needs the CAP_NET_RAW capability")


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(errors._MODULES_BY_EXTRA, "pcap", ("no_such_module",))
    with pytest.raises(InputError, match=r'pip install "\.\[pcap\]"'):
        call_cli("analyze", "--interface", "absent0")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("analyze", "Missing argument PATH"),
        ("analyze - --interface absent0", "standard input"),
        ("analyze --interface absent0 --interface absent1", "name one interface"),
        ("replay", "Missing argument FILE"),
        *(
            (f"replay --interface absent0 {option}", "cannot be combined with FILE")
            for option in ("conn.log", "--rate 5", "--speed 1", "--loop", "--shuffle")
        ),
    ],
)
def test_conflicting_options_are_usage_errors(arguments, expected_message, monkeypatch):
    monkeypatch.setenv("FLOWSIEVE_BOOTSTRAP", "unused")
    with pytest.raises((InputError, typer.BadParameter), match=expected_message):
        call_cli(*arguments.split())
