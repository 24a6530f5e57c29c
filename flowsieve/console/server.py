"""The console's HTTP server."""

import asyncio
import errno
import logging
import socket
import threading
from typing import Self

import uvicorn

from flowsieve.common import FlowsieveError, InputError
from flowsieve.console.app import create_app
from flowsieve.console.settings import ConsoleSettings
from flowsieve.console.silence_expiry import run_silence_expiry
from flowsieve.store import Store

_SHUTDOWN_TIMEOUT_SECONDS = 5
_STARTUP_POLL_INTERVAL_SECONDS = 0.005
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class ConsoleServer:
    """Serves the console from a background thread, between `start` and `stop` or as a context manager.

    It installs no signal handler, and does not close `store`.

    Attributes:
        url: The base URL on this machine, with the actual port. `start` sets it.
    """

    url: str

    def __init__(self, store: Store, settings: ConsoleSettings) -> None:
        self._store = store
        self._settings = settings
        config = uvicorn.Config(
            create_app(store, settings),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,  # a client could choose its own address, and evade the limit on failed attempts
            server_header=False,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Return once the server accepts connections, or raise InputError if its address cannot be bound."""
        logging.getLogger("uvicorn.error").addFilter(_filter_cancelled_requests)
        listener = _bind_socket(self._settings.host, self._settings.port)
        host, port = listener.getsockname()[:2]
        self.url = f"http://{_format_address(_LOOPBACK_BY_WILDCARD.get(host, host), port)}"
        self._thread = threading.Thread(target=self._serve, args=(listener,), name="console", daemon=True)
        self._thread.start()
        while not self._server.started:
            self._thread.join(_STARTUP_POLL_INTERVAL_SECONDS)
            if not self._thread.is_alive():
                listener.close()
                raise FlowsieveError("The console's HTTP server failed to start")

    def request_stop(self) -> None:
        """Begin to stop, without waiting. A signal handler may call this."""
        self._server.should_exit = True

    def wait_until_stopped(self) -> None:
        if self._thread:
            self._thread.join()

    def stop(self) -> None:
        """Close the listener, and give the requests in progress a few seconds to finish."""
        self.request_stop()
        self.wait_until_stopped()

    def _serve(self, listener: socket.socket) -> None:
        stop_event = threading.Event()
        expiry_thread = threading.Thread(target=run_silence_expiry, args=(self._store, stop_event), daemon=True)
        expiry_thread.start()
        try:
            self._server.run([listener])
        finally:
            stop_event.set()
            expiry_thread.join(_SHUTDOWN_TIMEOUT_SECONDS)


def _filter_cancelled_requests(record: logging.LogRecord) -> bool:
    """Omit the traceback of a request that the shutdown timeout cancels. uvicorn logs that timeout separately."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def _bind_socket(host: str, port: int) -> socket.socket:
    try:
        # The name `localhost` needs no secret, so it must not depend on the resolver.
        addresses = socket.getaddrinfo("127.0.0.1" if host == "localhost" else host, port, type=socket.SOCK_STREAM)
        family, _, _, _, socket_address = addresses[0]
        listener = socket.create_server(socket_address[:2], family=family, dualstack_ipv6=socket_address[0] == "::")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot listen on {_format_address(host, port)}: {_describe_bind_error(error)}") from None
    # Connections inherit this. Without it, a response's body waits 40 ms for the acknowledgment of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def _describe_bind_error(error: Exception) -> str:
    causes_by_number: dict[int | None, str] = {
        errno.EADDRINUSE: "the port is already in use; choose another with --listen, where port 0 selects a free one",
        errno.EADDRNOTAVAIL: "this machine does not have that address; choose another with --listen",
        errno.EACCES: "permission denied; choose a port above 1023 with --listen",
    }
    return causes_by_number.get(getattr(error, "errno", None), f"{error}; --listen takes an address of this machine")


def _format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
