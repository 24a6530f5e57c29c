import io
import json
import os
import re
import shlex
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import httpx
import pytest
from rich.console import Console

from flowsieve.common import InputError, Monitor
from flowsieve.demo import simulate_office_day
from flowsieve.demo.llm_results import FlowOpinions, LlmWaitLimits, print_llm_results
from flowsieve.demo.view import ProgressView
from flowsieve.llm import open_llm
from flowsieve.records import JudgmentView
from flowsieve.router.summaries import IncidentSummarizer
from tests.llm.mock_hub import serve_hub
from tests.llm.mock_server import serve_mock_llm
from tests.support import FLOWSIEVE_COMMAND, FakeClock, call_cli, run_cli, wait_until, wait_until_equal

ROOT = Path(__file__).parents[2]


def extract_counts(pattern, text):
    """Return the numbers in `text` that each N of `pattern` matches."""
    match = re.search(pattern.replace("N", r"([\d,]+)"), text, re.DOTALL)
    assert match, text
    return [int(number.replace(",", "")) for number in match.groups()]


def check_summary_counts(summary):
    """Assert that the summary's counts are consistent, and return the count of replayed flows."""
    sent_count, attack_count, alert_count, benign_count, unusable_count = extract_counts(
        "Replayed N flows.* N attacks, and N alerts.* N benign\n *N unusable", summary
    )
    assert sent_count == attack_count + benign_count + unusable_count
    assert attack_count == alert_count > 0
    borderline_count, judgment_count = extract_counts("N borderline flows? went to the router: N judgment", summary)
    assert borderline_count == judgment_count > 0
    return sent_count


def test_demo_ranks_the_compromised_hosts_of_simulated_traffic():
    process = run_cli("demo")
    summary = process.stdout
    assert check_summary_counts(summary) == 100_000
    assert "simulated traffic" in summary
    assert "LLM=" in summary
    top_hosts = re.findall(r"(?m)^ [1-4]  (\S+) ", summary)
    assert set(top_hosts) == {behavior.host for behavior in simulate_office_day(100_000).planted_behaviors}
    assert "found without the model: 8 of 8" in summary
    assert "ranked by mistake: none" in summary
    # The embedded broker drops old messages, which would lower these counts.
    assert "1,200 queries" in " ".join(summary.split())
    assert "399 short sessions" in " ".join(summary.split())
    assert "Warning" not in process.stderr


def test_make_demo_downloads_the_llm_and_waits_for_its_answers_on_a_real_file(data, gguf, tmp_path):
    """The Makefile's environment is a script that runs this one."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/flowsieve").write_text(f'#!/bin/sh\nexec {shlex.join(FLOWSIEVE_COMMAND)} "$@"\n')
    (tmp_path / "bin/flowsieve").chmod(0o755)
    (tmp_path / "installed-train+llm").touch()
    header, *rows = (data / "cicids2017/train.csv").read_bytes().splitlines(keepends=True)
    rows = [row for row in rows if re.search(b"BENIGN|Hulk", row)]  # each class of attack costs a summary
    (tmp_path / "real flows.csv").write_bytes(b"".join([header, *rows[::2]]))
    command = "make", "--silent", "demo", f"VENV={tmp_path}", f"DATA={tmp_path}/real flows.csv", "LLM=auto"
    options = "OPTIONS=--llm-timeout 600 --llm-wait 900"  # the model has a low priority, and the machine may be busy
    with serve_hub(gguf.read_bytes()) as hub:
        environment = hub.build_environment(tmp_path / "cache")
        process = subprocess.run([*command, options], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert re.search(f"(?s)145 MB, license Apache-2.0.*100%.*Verified the SHA-256 {hub.checksum}", process.stderr)
    summary = process.stdout
    assert 900 < check_summary_counts(summary) < 1200
    assert "simulated" not in summary.lower() and "Download" not in summary
    assert "no hosts to rank" in summary
    answered_count, borderline_count = extract_counts("opinion on N of N borderline", summary)
    assert answered_count == borderline_count > 0
    summary_count, incident_count = extract_counts("summarized N of N incident", summary)
    assert summary_count == incident_count == summary.count("What happened") > 0


@pytest.mark.parametrize(("timeout", "expected_warning"), [(30, "did not finish in time"), (3600, "stopped answering")])
def test_wait_for_the_llm_ends_while_flows_are_pending(timeout, expected_warning, caplog, capsys):
    opinions = FlowOpinions()
    first_judgment = partial(JudgmentView, tree_verdict="attack", pending=True)
    opinions.add_judgment(JudgmentView(id="late", revision=2, tree_verdict="attack", llm_verdict="benign"))
    opinions.add_judgment(first_judgment(id="late"))  # out of order
    opinions.add_judgment(first_judgment(id="pending"))
    assert opinions.pending_count == 1
    clock = FakeClock()
    limits = LlmWaitLimits(timeout, idle_timeout=120)
    with serve_mock_llm("openai") as mock, open_llm(mock.url) as llm:
        print_llm_results(IncidentSummarizer(llm), [], opinions, partial(clock.advance_time, 10), limits, clock)
    assert expected_warning in caplog.text
    assert "opinion on 1 of 2 borderline flows, and agrees with the model on 0" in capsys.readouterr().out


def test_console_demo_serves_ranked_hosts_opinions_and_summaries_until_interrupted(tmp_path):
    browser_path = tmp_path / "browser"
    browser_path.write_text('#!/bin/sh\necho "$1" >"$0.url"\n')
    browser_path.chmod(0o755)
    (tmp_path / "tmp").mkdir()
    environment = os.environ | {"BROWSER": str(browser_path), "TMPDIR": str(tmp_path / "tmp")}
    del environment["ORT_DISABLE_TELEMETRY"]  # flowsieve must set it, or ONNX Runtime leaves a session file in TMPDIR
    planted_hosts = {behavior.host for behavior in simulate_office_day(100_000).planted_behaviors}
    with (
        serve_mock_llm("openai", latency=0.1) as mock,
        subprocess.Popen(
            [*FLOWSIEVE_COMMAND, "demo", "--console", "--llm", mock.url],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits SIG_IGN
        ) as process,
        httpx.Client(timeout=60) as client,
    ):
        try:
            url = process.stdout.readline().removeprefix("The console is at ").strip()
            assert url.startswith("http://127.0.0.1:"), process.stderr.read()
            wait_until_equal(lambda: [path.read_text() for path in tmp_path.glob("*.url")], [f"{url}\n"])

            def fetch_items(path, key):
                return client.get(f"{url.rstrip('/')}/api/{path}").json()[key]

            def poll_items(path, key):
                time.sleep(1)  # the console shares its process with the services
                return fetch_items(path, key)

            def find_llm_verdict():
                incidents = [item for item in poll_items("incidents?limit=200", "incidents") if "evidence" not in item]
                alerts = (
                    alert
                    for incident in incidents
                    for alert in fetch_items(f"incidents/{incident['id']}/alerts", "alerts")
                )
                return any("llm_verdict" in alert.get("judgment", {}) for alert in alerts)

            wait_until_equal(
                lambda: {host["host"] for host in poll_items("hosts?limit=6", "hosts")} & planted_hosts,
                planted_hosts,
                240,
            )
            wait_until(find_llm_verdict, 120)
            wait_until(lambda: any("triage" in item for item in poll_items("incidents?limit=20", "incidents")), 120)
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 0
    assert errors.endswith("Stopped the demo\n") and "Traceback" not in errors, errors
    assert not list((tmp_path / "tmp").iterdir())


def test_demo_rejects_an_unlabelled_file(data):
    with pytest.raises(InputError, match="labelled"):
        call_cli("demo", "--data", data / "sensors/zeek-conn.log")


def test_progress_view_shows_rate_and_sanitized_reasons():
    monitor = Monitor("detector")
    clock = FakeClock()
    view = ProgressView("simulated traffic", 1000, monitor, clock)
    assert view.sample_status().startswith("Starting the detector")
    flow_counter = monitor.create_counter("flows", "Flows scored.")
    flow_counter.inc(5)
    assert view.sample_status().startswith("5 of 1,000 flows; ")  # one sample gives no rate
    flow_counter.inc(500)
    clock.advance_time(2)
    reasons = [{"feature": "service", "value": "[red]\x1b[2J"}]
    view.add_alert(json.dumps({"id": "f:0:7", "category": "DoS", "score": 0.9, "reasons": reasons}).encode())
    screen = io.StringIO()
    Console(file=screen, width=100, force_terminal=True).print(view.render_screen())
    assert "\n505 of 1,000 flows at 250 a second" in screen.getvalue()
    assert "service=[red]?[2J" in screen.getvalue()
