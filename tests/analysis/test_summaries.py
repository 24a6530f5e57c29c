import json
import logging
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from msgspec.structs import replace

import flowsieve
from flowsieve.analysis import LiveAnalysis, load_settings
from flowsieve.analysis.summaries import BatchSummaries, LiveSummaries, LlmConnection, LlmSettings
from flowsieve.analysis.summaries import connection as connection_module
from flowsieve.store import open_store
from tests.analysis.samples import SCANNER_IP, build_result, encode_records, make_scan, write_log
from tests.analysis.test_live import FAST_SCHEDULE
from tests.http_server import build_response, serve_http
from tests.incidents.support import list_stored_incidents
from tests.llm.mock_server import MockLlmServer, serve_mock_llm
from tests.router.summaries.support import make_beacon_finding
from tests.support import call_cli, wait_until, wait_until_equal


@pytest.fixture(autouse=True)
def restore_signal_handlers():
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def mock():
    with serve_mock_llm("openai") as mock:
        yield mock


@pytest.fixture(scope="module")
def scan_log(tmp_path_factory):
    return write_log(tmp_path_factory.mktemp("scan") / "conn.log", make_scan(port_count=60))


def list_warnings(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


def test_summaries_change_nothing_else(conn_log, mock, tmp_path, capfd):
    notes_path = tmp_path / "notes.txt"
    notes_path.write_text(f"{SCANNER_IP} is our scanner\n")
    incidents = flowsieve.analyze(conn_log, llm=mock.url, site_notes=notes_path)
    assert [replace(incident, triage=None) for incident in incidents] == flowsieve.analyze(conn_log)
    assert len(mock.prompts) == len(incidents) == 2
    assert f'"{SCANNER_IP} is our scanner"' in incidents[0].triage.benign_explanation
    call_cli("analyze", conn_log, "--json", "--llm", mock.url, "--min-severity", "high")
    (line,) = capfd.readouterr().out.splitlines()
    assert json.loads(line)["triage"]["what_happened"] == incidents[0].triage.what_happened
    assert len(mock.prompts) == 3


def test_table_report_and_store_have_the_incident_before_its_summary(scan_log, mock, tmp_path, capfd):
    report_path, store_path = tmp_path / "report.html", tmp_path / "store.db"
    generate_text = mock.generate_text
    early_outputs = []

    def record_outputs(prompt, schema):
        with open_store(store_path) as store:
            (incident,) = wait_until(lambda: list_stored_incidents(store))
        early_outputs.extend([capfd.readouterr().out, report_path.read_text(), incident.summary])
        return generate_text(prompt, schema)

    mock.generate_text = record_outputs
    call_cli("analyze", scan_log, "--llm", mock.url, "--report", report_path, "--store", store_path)
    assert [f"{SCANNER_IP} probed 60 ports on" in output for output in early_outputs] == [True] * 3
    with open_store(store_path) as store:
        (incident,) = list_stored_incidents(store)
    for output in capfd.readouterr().out, report_path.read_text(), incident.triage.benign_explanation:
        assert "authorized vulnerability scan" in " ".join(output.split())


@pytest.mark.parametrize(
    ("fault", "options", "expected_message"),
    [
        ("lying", [], "0 of 1 incident, 1 rejected. The LLM failed (invalid)"),
        ("hanging", ["--llm-wait", "0"], "--llm-wait raises it"),
        ("interrupted", [], "0 of 1 incident. Interrupted."),
    ],
)
def test_faulty_llm_loses_no_incident(scan_log, mock, capfd, caplog, fault, options, expected_message):
    def interrupt_process(_prompt, _schema):
        mock.unblocked.clear()
        os.kill(os.getpid(), signal.SIGINT)
        mock.unblocked.wait()
        return "{}"

    mock.generate_text = lambda *_: '{"what_happened": "198.51.100.7 stole 5 GB"}'
    if fault == "hanging":
        mock.unblocked.clear()
    elif fault == "interrupted":
        mock.generate_text = interrupt_process
    call_cli("analyze", scan_log, "--json", "--llm", mock.url, *options)
    incident = json.loads(capfd.readouterr().out)
    assert (incident["src_ip"], "triage" in incident) == (SCANNER_IP, False)
    (message,) = list_warnings(caplog)
    assert expected_message in message


def test_unreachable_server_gives_one_warning(scan_log, caplog):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        (incident,) = flowsieve.analyze(scan_log, llm=f"http://127.0.0.1:{closed_socket.getsockname()[1]}")
    assert incident.triage is None
    (message,) = list_warnings(caplog)
    assert message.startswith("Warning: Cannot use the LLM server")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"llm": "missing.gguf"}, "There is no LLM at missing.gguf"),
        ({"llm": "http://127.0.0.1:port"}, "invalid host or port"),
        ({"llm": "missing.gguf", "site_notes": "missing.txt"}, "Cannot read the site notes"),
        ({"site_notes": "notes.txt"}, "name one with llm"),
    ],
)
def test_invalid_option_fails_before_the_input_is_opened(options, message, monkeypatch):
    monkeypatch.setattr(connection_module, "_START_TIMEOUT", 60)
    with pytest.raises(flowsieve.InputError, match=message):
        flowsieve.analyze("missing.log", **options)


def test_lasting_outage_ends_the_wait(mock, caplog):
    mock.error_response = build_response(500)
    with LlmConnection(LlmSettings(mock.url, timeout=60)) as connection:
        summaries = BatchSummaries(connection, build_result([make_beacon_finding()]), clock=count(step=5).__next__)
        summaries.summarize_incidents("medium")
    assert summaries.build_result().incidents[0].triage is None
    (message,) = list_warnings(caplog)
    assert "(crash)" in message


def test_follow_announces_first_and_summarizes_again_after_an_escalation(tmp_path, monkeypatch):
    monkeypatch.setattr(connection_module, "_START_TIMEOUT", 0)
    log_path = write_log(tmp_path / "conn.log", make_scan(port_count=60))
    mock = MockLlmServer("openai", slot_count=1, latency=0)
    is_available = threading.Event()
    announcements = []

    def respond_when_available(request):
        is_available.wait()
        return mock.handle_request(request)

    def list_changes():
        return [(change, incident.triage and incident.triage.severity) for incident, change in announcements]

    with (
        serve_http(respond_when_available) as server,
        LlmConnection(LlmSettings(f"{server.url}/v1", timeout=60), is_live=True) as connection,
        ThreadPoolExecutor(1) as executor,
    ):
        summaries = LiveSummaries(connection, "medium")
        analysis = LiveAnalysis([log_path], load_settings(), "medium", FAST_SCHEDULE, summaries=summaries)
        future = executor.submit(analysis.run_until_stopped, lambda *announcement: announcements.append(announcement))
        try:
            wait_until_equal(list_changes, [("new", None)])
            is_available.set()
            wait_until_equal(list_changes, [("new", None), ("summarized", "medium")])
            with log_path.open("a") as file:
                file.write(encode_records(make_scan(second=10, dst_ip="10.0.0.21")))
            wait_until_equal(lambda: list_changes()[2:], [("escalated", "medium"), ("summarized", "high")])
        finally:
            is_available.set()
            analysis.request_stop()
    revisions = [incident.revision for incident, _ in announcements]
    assert revisions == sorted(set(revisions))
    assert future.result().incidents[0].triage.severity == "high"
    assert len(mock.prompts) == 2
