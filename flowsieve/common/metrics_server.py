"""The HTTP server for a service's /metrics and /health."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from flowsieve.common.errors import InputError
from flowsieve.common.health import HealthCheck

log = logging.getLogger(__name__)

_LOOPBACK_HOST = "127.0.0.1"
_HEALTH_PATHS = ("/health", "/healthz")
_REQUEST_TIMEOUT_SECONDS = 10
_SHUTDOWN_POLL_INTERVAL_SECONDS = 0.25


class _RequestHandler(MetricsHandler):
    """Answers the health paths, and every other path with the metrics."""

    server: "_MetricsServer"
    timeout = _REQUEST_TIMEOUT_SECONDS

    def do_GET(self) -> None:
        if self.path.partition("?")[0] in _HEALTH_PATHS:
            self._send_health()
        else:
            self.registry = self.server.registry
            super().do_GET()

    def _send_health(self) -> None:
        error = self.server.health.get_error()
        self.send_response(HTTPStatus.SERVICE_UNAVAILABLE if error else HTTPStatus.OK)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(f"{error or 'ok'}\n".encode())


class _MetricsServer(ThreadingHTTPServer):
    def __init__(self, host: str, port: int, registry: CollectorRegistry, health: HealthCheck) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.registry = registry
        self.health = health
        super().__init__((host, port), _RequestHandler)

    def handle_error(self, *_: Any) -> None:
        log.debug("A metrics request failed", exc_info=True)


@contextmanager
def serve_metrics(
    registry: CollectorRegistry, health: HealthCheck, address: str | None, default_port: int
) -> Iterator[str]:
    """Serve /metrics and /health from a background thread, and yield the server's base URL.

    Args:
        registry: The metrics to export.
        health: The source of the health status.
        address: HOST:PORT to listen on, or None for loopback.
        default_port: The port to use if `address` is None. If it is in use, any free port is used.

    Raises:
        InputError: `address` is malformed or cannot be bound.
    """
    try:
        server = _create_server(address or f"{_LOOPBACK_HOST}:{default_port}", registry, health)
    except InputError:
        if address:
            raise
        server = _create_server(f"{_LOOPBACK_HOST}:0", registry, health)  # another instance has the default port
    threading.Thread(target=server.serve_forever, args=(_SHUTDOWN_POLL_INTERVAL_SECONDS,), daemon=True).start()
    host, port = server.socket.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    log.info("Metrics at %s/metrics, health at %s/health", url, url)
    try:
        yield url
    finally:
        server.shutdown()
        server.server_close()


def _create_server(address: str, registry: CollectorRegistry, health: HealthCheck) -> _MetricsServer:
    host, _, port = address.rpartition(":")
    try:
        return _MetricsServer(host.strip("[]") or _LOOPBACK_HOST, int(port), registry, health)
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(f"Cannot serve metrics at {address} ({error}); --metrics takes a free HOST:PORT") from None
