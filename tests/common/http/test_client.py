"""The HTTP client, against loopback servers."""

import gzip
import logging
import socket
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from flowsieve.common.http import (
    MAX_RESPONSE_BYTES,
    BodyError,
    Deadline,
    DeadlineError,
    HttpClient,
    HttpError,
    StatusError,
    TransportError,
)
from tests.http_server import build_response, repeat_chunk, serve_http, trickle_body, trickle_headers
from tests.support import FakeClock, wait_until


def fetch_url(url, timeout=30, headers=None, **options):
    with HttpClient(headers) as client:
        return client.fetch_body("GET", httpx.URL(url), Deadline(timeout), **options)


@pytest.mark.parametrize("respond", [trickle_headers, trickle_body])
def test_deadline_cancels_slow_response(respond):
    with serve_http(respond) as server, pytest.raises(DeadlineError, match=r"within 0\.3 s"):
        fetch_url(server.url, 0.3)


def test_deadline_cancels_stalled_tls_handshake():
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(DeadlineError, match=r"within 0\.3 s"):
        fetch_url(f"https://127.0.0.1:{listener.getsockname()[1]}", 0.3)


def test_stalled_dns_lookup_delays_neither_deadline_nor_exit():
    program = """
import socket, threading, httpx
from flowsieve.common.http import Deadline, DeadlineError, HttpClient
lookup_started = threading.Event()
socket.getaddrinfo = lambda *arguments, **options: (lookup_started.set(), threading.Event().wait())
with HttpClient(trust_env=False) as client:
    while not lookup_started.is_set():
        try:
            client.fetch_body("GET", httpx.URL("http://stalled.invalid"), Deadline(0.3))
        except DeadlineError:
            pass
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_timeouts_do_not_exhaust_connection_pool():
    def handle_request(request):
        return build_response(body=b"ok") if request.path == "/ok" else trickle_headers()

    with serve_http(handle_request) as server, HttpClient() as client:
        for index in range(110):
            with pytest.raises(DeadlineError):
                client.fetch_body("GET", httpx.URL(server.url), Deadline(0.001 * (1 + index % 10)))
        assert client.fetch_body("GET", httpx.URL(f"{server.url}/ok"), Deadline(30)) == b"ok"


def test_close_cancels_request_in_another_thread():
    with serve_http(trickle_headers) as server, ThreadPoolExecutor(1) as pool:
        client = HttpClient()
        future = pool.submit(client.fetch_body, "GET", httpx.URL(server.url), Deadline(60))
        wait_until(lambda: server.requests)
        client.close()
        with pytest.raises(TransportError, match="closed"):
            future.result(30)


def test_size_limit_stops_unbounded_body():
    with (
        serve_http(lambda _: repeat_chunk(b"HTTP/1.1 200 OK\r\n\r\n", bytes(1 << 20), 0)) as server,
        pytest.raises(BodyError, match="limit"),
    ):
        fetch_url(server.url)


@pytest.mark.parametrize(("status", "expected_error"), [(200, BodyError), (500, StatusError), (302, HttpError)])
def test_size_limit_bounds_decompression(status, expected_error):
    body = gzip.compress(bytes(4 * MAX_RESPONSE_BYTES))
    response = build_response(status, body, {"Content-Encoding": "gzip", "Location": "/"})
    with serve_http(lambda _: response) as server, HttpClient() as client:
        tracemalloc.start()
        with pytest.raises(expected_error):
            client.fetch_body("GET", httpx.URL(server.url), Deadline(30), follow_redirects=True)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak_bytes < 2 * MAX_RESPONSE_BYTES


def test_cross_origin_redirect_omits_credentials():
    with (
        serve_http(lambda _: build_response(body=b"moved")) as target,
        serve_http(lambda _: build_response(302, headers={"Location": target.url})) as source,
    ):
        assert fetch_url(source.url.replace("//", "//user:hunter2@"), follow_redirects=True) == b"moved"
        assert fetch_url(source.url, headers={"Authorization": "Bearer hunter2"}, follow_redirects=True) == b"moved"
    assert all("Authorization" in request.headers for request in source.requests)
    assert not any("Authorization" in request.headers for request in target.requests)


@pytest.mark.parametrize(
    "respond",
    [
        lambda request: [f"{request.path} {request.headers['X-Token']}\r\n\r\n".encode()],
        lambda request: build_response(404, request.path),
        lambda _: build_response(302, headers={"Location": "http://127.0.0.1:hunter2/"}),
        lambda _: build_response(302, headers={"Location": "http://127.0.0.1:99999/hunter2"}),
        lambda _: build_response(body=b"hunter2", headers={"Content-Encoding": "gzip"}),
    ],
)
def test_errors_and_logs_contain_no_secret(respond, caplog):
    caplog.set_level(logging.DEBUG)
    with serve_http(respond) as server, pytest.raises(HttpError) as exception_info:
        fetch_url(f"{server.url}/hunter2?key=hunter2", headers={"X-Token": "hunter2"}, follow_redirects=True)
    assert "hunter2" not in f"{exception_info.value} {caplog.text}"


def test_transport_error_reports_refused_connection():
    with socket.socket() as closed_port, pytest.raises(TransportError, match="Connection refused"):
        closed_port.bind(("127.0.0.1", 0))
        fetch_url(f"http://127.0.0.1:{closed_port.getsockname()[1]}")


def test_progress_deadline_allows_download_longer_than_timeout():
    clock = FakeClock(now=0)
    deadline = Deadline(30, progress_bytes=1, clock=clock)
    with (
        serve_http(lambda _: build_response(body=bytes(1 << 20))) as server,
        HttpClient() as client,
        client.stream("GET", httpx.URL(server.url), deadline) as response,
    ):
        for _ in response.iter_body(1 << 20):
            clock.advance_time(20)
    assert clock.now > 60
