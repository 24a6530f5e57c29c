"""A blocking HTTP client that cancels a request at its deadline.

httpx's blocking client limits single socket operations only. Its asynchronous client can be cancelled in any phase,
so each HttpClient runs one on a private event loop, in a thread that does not delay the process's exit.
"""

import asyncio
import importlib.util
import logging
import os
import socket
import ssl
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import httpx

from flowsieve.common.http.body import decode_body
from flowsieve.common.http.deadline import Deadline
from flowsieve.common.http.errors import DeadlineError, HttpError, StatusError, TransportError
from flowsieve.common.http.retry import parse_retry_after

for _logger_name in ("httpx", "httpcore"):  # they log URLs and headers
    logging.getLogger(_logger_name).setLevel(logging.WARNING)
if importlib.util.find_spec("sniffio") is None:
    # httpcore tries to import it several times per request. Searching sys.path each time is a quarter of its CPU time.
    sys.modules["sniffio"] = None  # type: ignore[assignment]

MAX_RESPONSE_BYTES = 16 << 20
_MAX_ERROR_BYTES = 64 << 10
_MAX_REDIRECTS = 10
_CONNECT_TIMEOUT = 10.0
_CLOSED_MESSAGE = "the HTTP client is closed"

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Response:
    """A response whose body has not been read. `raw_chunks` raises HttpError at the request's deadline."""

    status: int
    headers: httpx.Headers
    raw_chunks: Iterator[bytes]

    def iter_body(self, max_bytes: int) -> Iterator[bytes]:
        """Yield the decompressed body. Raise BodyError once it exceeds `max_bytes`."""
        return decode_body(self.raw_chunks, self.headers.get("Content-Encoding", ""), max_bytes)

    def raise_for_status(self) -> None:
        """Raise StatusError unless the status is 2xx."""
        if httpx.codes.is_success(self.status):
            return
        body = b""
        with suppress(HttpError):  # the status is the more useful error
            body = b"".join(self.iter_body(_MAX_ERROR_BYTES))
        raise StatusError(self.status, parse_retry_after(self.headers, time.time()), body)


class HttpClient:
    """A thread-safe connection pool. `close` cancels the requests in progress.

    Args:
        headers: Sent with every request.
        trust_env: Whether to use the environment's proxy and certificate settings.
    """

    def __init__(self, headers: Mapping[str, str] | None = None, *, trust_env: bool = True) -> None:
        self._client = httpx.AsyncClient(
            headers={"Accept-Encoding": "gzip", **(headers or {})},
            timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),  # one per calling thread
            trust_env=trust_env,
        )
        self._is_closed = False
        self._close_lock = threading.Lock()
        self._loop = _EventLoop()
        self._thread = threading.Thread(target=self._run_loop, name="http", daemon=True)
        self._thread.start()

    @contextmanager
    def stream(
        self, method: str, url: httpx.URL, deadline: Deadline, *, follow_redirects: bool = False, **options: Any
    ) -> Iterator[Response]:
        """Send a request, and yield the response once its headers have arrived.

        Args:
            deadline: Covers name resolution, the connection, redirects, and the response's headers and body.
            options: `headers`, `content` or `json`, as in httpx.

        Raises:
            TransportError: There is no response. Any status is a response.
        """
        request = self._client.build_request(method, url, **options)
        response = self._run_operation(lambda: self._send_request(request, follow_redirects), deadline)
        try:
            yield Response(response.status_code, response.headers, self._iter_raw_chunks(response, deadline))
        finally:
            if not response.is_closed:
                with suppress(HttpError):
                    self._run_operation(response.aclose, Deadline(_CONNECT_TIMEOUT))

    def fetch_body(self, method: str, url: httpx.URL, deadline: Deadline, **options: Any) -> bytes:
        """Return the body of a 2xx response, of at most MAX_RESPONSE_BYTES. Raise HttpError otherwise."""
        with self.stream(method, url, deadline, **options) as response:
            response.raise_for_status()
            return b"".join(response.iter_body(MAX_RESPONSE_BYTES))

    def close(self) -> None:
        """Cancel the requests in progress, and close the connections. Later calls have no effect."""
        with self._close_lock:
            if self._is_closed:
                return
            self._is_closed = True
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _send_request(self, request: httpx.Request, follow_redirects: bool) -> httpx.Response:
        """Follow redirects here, because httpx would read each redirect's body without a size limit."""
        for _ in range(_MAX_REDIRECTS + 1):
            response = await self._client.send(request, stream=True)
            if not follow_redirects or response.next_request is None:
                return response
            await response.aclose()
            request = response.next_request
        raise HttpError(f"more than {_MAX_REDIRECTS} redirects")

    def _iter_raw_chunks(self, response: httpx.Response, deadline: Deadline) -> Iterator[bytes]:
        chunks = response.aiter_raw()
        while chunk := self._run_operation(lambda: anext(chunks, b""), deadline):
            deadline.record_progress(len(chunk))
            yield chunk

    def _run_operation(self, operation: Callable[[], Awaitable[_Result]], deadline: Deadline) -> _Result:
        """Run `operation` on the event loop and return its result."""
        with self._close_lock:
            if self._is_closed:
                raise TransportError(_CLOSED_MESSAGE)
            future = asyncio.run_coroutine_threadsafe(_await_before_deadline(operation, deadline), self._loop)
        try:
            return future.result()
        except CancelledError:
            raise TransportError(_CLOSED_MESSAGE) from None
        finally:
            future.cancel()  # takes effect only after KeyboardInterrupt

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # cancels the remaining tasks on exit
            self._loop.run_forever()
            runner.run(self._client.aclose())


async def _await_before_deadline(operation: Callable[[], Awaitable[_Result]], deadline: Deadline) -> _Result:
    if not deadline.remaining_seconds:
        raise DeadlineError(deadline.describe_expiry())
    try:
        async with asyncio.timeout(deadline.remaining_seconds):
            return await operation()
    except TimeoutError:
        raise DeadlineError(deadline.describe_expiry()) from None
    except httpx.ConnectTimeout:
        raise DeadlineError(f"no connection within {_CONNECT_TIMEOUT:g} s") from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError, ExceptionGroup) as error:
        raise TransportError(_describe_failure(error)) from None


def _describe_failure(error: BaseException) -> str:
    """Return the operating system's reason, or else the type of `error`. httpx's messages can quote headers."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ssl.SSLError | socket.gaierror) and cause.strerror:
            return cause.strerror
        if isinstance(cause, OSError) and cause.errno:
            return os.strerror(cause.errno)
        cause = cause.exceptions[0] if isinstance(cause, ExceptionGroup) else cause.__cause__ or cause.__context__
    return type(error).__name__


class _EventLoop(asyncio.SelectorEventLoop):
    """Resolves names in daemon threads. The default executor would delay exit until a stalled lookup returned."""

    async def getaddrinfo(self, *arguments: Any, **options: Any) -> Any:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def resolve_name() -> None:
            try:
                future.set_result(socket.getaddrinfo(*arguments, **options))
            except (OSError, UnicodeError) as error:
                future.set_exception(error)

        threading.Thread(target=resolve_name, name="dns", daemon=True).start()
        return await asyncio.wrap_future(future)
