"""The sink protocol, the webhook's selection of reports, and the command with several sinks."""

from flowsieve.common import Monitor
from flowsieve.incidents import AggregationLimits, aggregate_to_sinks
from flowsieve.incidents.sinks import Sink, SinkMetrics, WebhookClient, WebhookRules, WebhookSink
from flowsieve.incidents.sinks.base import IncidentUpdate
from flowsieve.records import SEVERITIES
from tests.alerts.samples import ATTACKER_IP, START_TIME, make_burst, parse_json_lines, write_json_lines
from tests.incidents.support import (
    HOME_NETWORKS,
    aggregate_to_reports,
    convert_to_view,
    create_service,
    get_recent_second,
    send_records,
)
from tests.support import run_cli, run_service, wait_until_equal


class RecordingSink(Sink):
    """A sink with only the required method."""

    def __init__(self):
        self.reports = []

    def write_updates(self, updates, now):
        self.reports += [update.report for update in updates]


def test_minimal_sink_receives_ranked_incidents_of_file():
    alerts = make_burst(2, "::2") + make_burst(40)
    sink = RecordingSink()
    aggregate_to_sinks(map(convert_to_view, alerts), AggregationLimits(), HOME_NETWORKS, None, [sink])
    sink.close()
    assert sink.reports == aggregate_to_reports(alerts)


def test_minimal_sink_receives_reports_of_service(broker):
    sink = RecordingSink()
    send_records(broker, make_burst(1))
    with run_service(create_service(extra_sinks=[sink]), broker):
        wait_until_equal(lambda: [(report.src_ip, report.change) for report in sink.reports], [(ATTACKER_IP, "opened")])


def test_command_writes_to_every_sink_and_retries_webhook(tmp_path, receiver):
    receiver.statuses = [503, 429]
    second = get_recent_second()
    alerts = make_burst(40, second=second) + make_burst(50, "8.8.8.8", second, replay=True) + make_burst(35, "8.8.4.4")
    process = run_cli(
        *("incidents", write_json_lines(tmp_path / "alerts", alerts)),
        *("--append-to", tmp_path / "log", "--block-list", tmp_path / "block.txt"),
        *("--webhook", receiver.url, "--webhook-header", "Authorization: t0ken"),
    )
    assert (tmp_path / "log").read_text() == process.stdout
    posted_reports = sorted(receiver.accepted_reports, key=lambda report: -report["alerts"])
    assert posted_reports == parse_json_lines(process.stdout)[1:]
    assert [headers["Authorization"] for headers in receiver.request_headers] == ["t0ken"] * 4
    assert (tmp_path / "block.txt").read_text() == f"{ATTACKER_IP}\n"
    assert "1 severe incidents ended longer ago" in process.stderr
    assert "secret-path" not in process.stderr
    assert "t0ken" not in process.stderr


def test_command_fails_without_retry_when_webhook_refuses(tmp_path, receiver):
    receiver.default_status = 422
    alerts_path = write_json_lines(tmp_path / "alerts", make_burst(1))
    process = run_cli("incidents", alerts_path, "--webhook", receiver.url, expected_exit_code=1)
    assert len(receiver.request_headers) == len(parse_json_lines(process.stdout)) == 1
    assert "HTTP 422" in process.stderr


def test_webhook_sink_posts_severe_and_downgraded_incidents(receiver):
    client = WebhookClient(receiver.url, None, "native")
    sink = WebhookSink(client, WebhookRules("high", include_replays=True), SinkMetrics(Monitor("incidents")))
    reports = aggregate_to_reports(make_burst(40, replay=True) + make_burst(5, "::2") + make_burst(4, "::3"))
    previous_levels = [None, SEVERITIES.index("medium"), SEVERITIES.index("high")]
    sink.write_updates(list(map(IncidentUpdate, reports, previous_levels)), START_TIME)
    assert client.wait_until_empty(30)
    assert [report["src_ip"] for report in receiver.accepted_reports] == [ATTACKER_IP, "::3"]
