"""`--notify` on the command line and on Kafka."""

import json

import pytest

from flowsieve.cli._notify import NotifyOptions
from flowsieve.common import FlowsieveError, InputError, Monitor
from flowsieve.incidents.checkpoints import create_checkpoint_storage
from flowsieve.incidents.sinks.notifications import sink as sink_module
from flowsieve.incidents.sinks.notifications.rate_limit import RateLimit
from flowsieve.incidents.sinks.notifications.worker import DeliverySettings
from tests.alerts.samples import aggregate_records, make_burst, write_json_lines
from tests.cli.support import invoke_command
from tests.incidents.notifications.support import SECRET, create_sink, make_report, write_reports
from tests.incidents.support import create_service, get_recent_second, send_records, wait_until_aggregated
from tests.support import run_service, wait_until, wait_until_at_least

ALERTS = make_burst(10)
(INCIDENT,) = aggregate_records(ALERTS)


@pytest.fixture
def alerts_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_json_lines(tmp_path / "alerts.jsonl", [*ALERTS, *make_burst(2, "203.0.113.10")]).name


def test_variable_selects_several_destinations_and_message_gives_lookup(chat, mailbox, alerts_path):
    urls = f"{chat.url} {mailbox.build_url('soc@example.org')}"
    invoke_command("incidents", alerts_path, "--gap", 60, env={"FLOWSIEVE_NOTIFY": urls})
    assert chat.list_titles() == [email["Subject"] for email in mailbox.messages] == ["Medium: Scan from 203.0.113.9"]
    lookup_arguments = chat.messages[0]["message"].partition("Details: flowsieve ")[2].split()
    assert lookup_arguments[2:] == ["--alerts", alerts_path, "--gap", "60"]
    assert "203.0.113.9" in invoke_command(*lookup_arguments).stdout


@pytest.mark.parametrize("template", ['notify = "{}"', '[incidents]\nnotify = ["{}"]'])
def test_config_file_with_store_links_to_console_and_rerun_is_silent(chat, alerts_path, tmp_path, template):
    (tmp_path / "site.toml").write_text(template.format(chat.url))
    for _ in range(2):
        invoke_command("incidents", alerts_path, "--config", "site.toml", "--store", "store.db")
    (message,) = chat.messages
    assert message["message"].endswith(f"http://127.0.0.1:8080/incidents/{INCIDENT['id']}")
    assert SECRET.encode() not in b"".join(path.read_bytes() for path in tmp_path.glob("store.db*"))


def test_run_over_files_fails_if_undelivered(chat, alerts_path, monkeypatch):
    monkeypatch.setattr(sink_module, "DeliverySettings", lambda: DeliverySettings(idle_timeout=0.05))
    chat.set_status(403)
    with pytest.raises(FlowsieveError, match="1-json was not notified of 1 incident"):
        invoke_command("incidents", alerts_path, "--notify", chat.url)


def test_notify_test_reports_each_destination(chat, second_chat, capsys):
    result = invoke_command(
        "incidents", "--notify-test", "--notify", chat.url, "--console-url", "https://a.example/i(d)s/"
    )
    assert (result.exit_code, result.stdout) == (0, "1-json: delivered\n")
    assert chat.messages[0]["message"].endswith("\nhttps://a.example/i%28d%29s/incidents")
    chat.set_status(401)
    with pytest.raises(FlowsieveError, match=r"did not reach 1-json$"):
        NotifyOptions(notify=[chat.url, second_chat.url]).send_test_messages(has_store=False)
    assert capsys.readouterr().out == "1-json: not delivered: HTTP 401\n2-json: delivered\n"


@pytest.mark.parametrize(
    "arguments",
    [
        ["--notify", f"slack://{SECRET}"],
        ["--console-url", f"https://ann:{SECRET}@a.example"],
        ["--console-url", "a.example"],
        [f"json://127.0.0.1:1/{SECRET}"],
    ],
)
def test_invalid_url_is_refused_before_any_message(chat, alerts_path, arguments):
    with pytest.raises(InputError, match=r"--notify|--console-url") as error:
        invoke_command("incidents", alerts_path, "--notify", chat.url, *arguments)
    assert SECRET not in str(error.value)
    assert chat.attempt_count == 0


def test_settings_masks_urls():
    result = invoke_command("settings", "--", "incidents", "--bootstrap", "127.0.0.1:1", "--notify", f"ntfy://{SECRET}")
    assert json.loads(result.stdout)["notify"] == ["********"]


def test_restarted_follow_without_store_repeats_nothing(chat, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for _ in range(2):
        sink = NotifyOptions(notify=[chat.url]).create_sink(Monitor("analyze"), None, "follow")
        write_reports(sink, make_report())
        sink.close()
    assert len(chat.messages) == 1
    assert "http" not in chat.messages[0]["message"]


def test_delivery_is_checkpointed_early_and_restart_resumes_queue(broker, chat, second_chat):
    def count_checkpointed_deliveries():
        states = create_checkpoint_storage(broker, f"{broker.prefix}.incidents").load_states(range(64), 64)
        return sum(len(record.destination_levels) for state in states.values() for record in state.notifications or ())

    alerts = make_burst(40, second=get_recent_second())
    second_chat.set_status(503)
    first_sink = create_sink(chat, second_chat, flush_timeout=0.1, retry_delay=3600)
    send_records(broker, alerts[:10])
    with run_service(create_service(extra_sinks=[first_sink], checkpoint_interval=3600), broker):
        wait_until(count_checkpointed_deliveries)
        wait_until(lambda: second_chat.attempt_count)
    second_chat.set_status(200)
    with run_service(create_service(extra_sinks=[create_sink(chat, second_chat)]), broker):
        wait_until(lambda: second_chat.messages)
        send_records(broker, alerts[10:12])
        wait_until_aggregated(broker, alerts[:12])
        send_records(broker, alerts[12:])
        wait_until_aggregated(broker, alerts)
    expected = ["Medium: Scan from 203.0.113.9", "Escalated to high: Scan from 203.0.113.9"]
    assert chat.list_titles() == second_chat.list_titles() == expected


def test_rebalance_repeats_nothing(broker, chat):
    def create_member():
        return create_service(extra_sinks=[create_sink(chat, rate_limit=RateLimit(100))])

    sources = [f"203.0.113.{number}" for number in range(12)]
    bursts = [make_burst(9, source, get_recent_second()) for source in sources]
    with run_service(create_member(), broker):
        send_records(broker, [alert for burst in bursts for alert in burst[:8]])
        wait_until_at_least(lambda: len(chat.messages), len(sources))
        with run_service(create_member(), broker):
            send_records(broker, [burst[8] for burst in bursts])
            wait_until_aggregated(broker, [alert for burst in bursts for alert in burst])
    assert sorted(chat.list_titles()) == sorted(f"Medium: Scan from {source}" for source in sources)
