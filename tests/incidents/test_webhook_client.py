import threading
import time
from email.utils import formatdate

import pytest
from msgspec.structs import replace

from flowsieve.common import InputError
from flowsieve.incidents.sinks import WebhookClient
from tests.alerts.samples import make_burst
from tests.http_server import build_response, respond_in_order, serve_http, trickle_body, trickle_headers
from tests.incidents.support import aggregate_to_reports
from tests.support import wait_until, wait_until_at_least


def make_report(incident_id, revision=0):
    return replace(aggregate_to_reports(make_burst(40))[0], id=incident_id, revision=revision)


def post_reports(server, *incident_ids, **options):
    """Return a client that has a report of each of `incident_ids` in its queue."""
    reports = list(map(make_report, incident_ids))
    client = WebhookClient(f"{server.url}/hunter2", "Authorization: hunter2", "native", **options)
    for report in reports:
        client.enqueue_report(report)
    return client


@pytest.mark.parametrize("status", [302, 401, 403, 404, 405, 409, 500])
def test_client_retries_possibly_temporary_status(status, caplog):
    with serve_http(respond_in_order(build_response(status), build_response())) as server:
        client = post_reports(server, "a")
        assert client.wait_until_empty(30)
    assert client.outcome_counts == {"retried": 1, "delivered": 1}
    assert f"HTTP {status}" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("status", [403, 500])
def test_failing_incidents_do_not_delay_others(status):
    with serve_http(lambda request: build_response(200 if request.body["id"] == "valid" else status)) as server:
        failing_ids = [f"failing-{index}" for index in range(20)]
        client = post_reports(server, *failing_ids, "valid")
        wait_until_at_least(lambda: client.outcome_counts["delivered"], 1, timeout=20)
        assert not client.wait_until_empty(0.1)
        assert {report.id for report in client.get_queued_reports()} == set(failing_ids)
        client.cancel_reports(failing_ids)


def test_client_counts_and_logs_each_refused_report(caplog):
    with serve_http(lambda _: build_response(400)) as server:
        client = post_reports(server, "first", "second")
        assert client.wait_until_empty(30)
    assert client.outcome_counts == {"refused": 2}
    assert "incident first" in caplog.text
    assert "incident second" in caplog.text


def test_client_times_out_on_slow_headers_and_retries():
    with serve_http(respond_in_order(trickle_headers(), build_response())) as server:
        client = post_reports(server, "a", timeout=0.5)
        assert client.wait_until_empty(30)
    assert client.outcome_counts["delivered"] == 1
    assert client.outcome_counts["retried"] >= 1


def test_client_accepts_success_status_with_endless_body():
    with serve_http(trickle_body) as server:
        client = post_reports(server, "a", timeout=0.5)
        assert client.wait_until_empty(30)
    assert client.outcome_counts["delivered"] == 1


@pytest.mark.parametrize(
    "headers", [{"Retry-After": 1}, {"Date": formatdate(0, usegmt=True), "Retry-After": formatdate(1, usegmt=True)}]
)
def test_retry_after_delays_every_incident(headers):
    with serve_http(respond_in_order(build_response(429, headers=headers), build_response())) as server:
        assert post_reports(server, "a", "b").wait_until_empty(30)
    assert server.requests[1].arrival_time - server.requests[0].arrival_time >= 1


def test_idle_timeout_excludes_one_retry_after():
    with serve_http(lambda _: build_response(429, headers={"Retry-After": 1})) as server:
        client = post_reports(server, "a")
        wait_until_at_least(lambda: client.outcome_counts["retried"], 1)
        assert not client.wait_until_empty(0.1)
        assert time.monotonic() - server.requests[0].arrival_time >= 1
        client.cancel_reports(["a"])


def test_client_backs_off_from_unavailable_receiver():
    with serve_http(respond_in_order(*[build_response(503)] * 3, build_response())) as server:
        client = post_reports(server, *"abcdef")
        assert client.wait_until_empty(30)
    assert server.requests[3].arrival_time - server.requests[0].arrival_time >= 0.25 + 0.5
    assert client.outcome_counts["delivered"] == 6


def test_client_posts_revision_queued_during_post():
    revision_queued = threading.Event()
    with serve_http(lambda _: revision_queued.wait(30) and build_response()) as server:
        client = post_reports(server, "a")
        wait_until(lambda: server.requests)
        client.enqueue_report(make_report("a", revision=1))
        revision_queued.set()
        assert client.wait_until_empty(30)
    assert [request.headers["Idempotency-Key"] for request in server.requests] == ["a:0", "a:1"]


def test_full_queue_drops_least_severe_report(receiver, caplog):
    receiver.default_status = 500
    client = WebhookClient(receiver.url, None, "native", max_queue_size=2)
    for alert_count in (5, 3, 1, 40):
        client.enqueue_report(aggregate_to_reports(make_burst(alert_count, f"::{alert_count}"))[0])
    # After one more retry, no dropped report is still being posted.
    wait_until_at_least(lambda: client.outcome_counts["retried"], client.outcome_counts["retried"] + 1)
    receiver.default_status = 200
    assert client.wait_until_empty(30)
    assert client.outcome_counts["dropped"] == 2
    assert {report["alerts"] for report in receiver.accepted_reports} == {5, 40}
    assert "dropped incident" in caplog.text


@pytest.mark.parametrize(("url", "header"), [("example", None), ("http://", None), ("http://127.0.0.1", "A: b\nC: d")])
def test_constructor_rejects_malformed_url_or_header(url, header):
    with pytest.raises(InputError, match="--webhook"):
        WebhookClient(url, header, "native")
