"""JSON over HTTP to an LLM server, with every failure turned into an LlmError."""

import json
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import httpx

from flowsieve.common import InputError
from flowsieve.common.http import (
    Backoff,
    BodyError,
    Deadline,
    DeadlineError,
    HttpClient,
    HttpError,
    StatusError,
    append_path,
    call_with_retries,
    get_origin,
    has_loopback_host,
    redact_secrets,
)
from flowsieve.llm.base import FailureCause, LlmError
from flowsieve.llm.concurrency import CallOutcome, ConcurrencyPolicy
from flowsieve.llm.slots import Slot, SlotPool

API_KEY_VARIABLE = "FLOWSIEVE_LLM_API_KEY"
_MAX_ATTEMPTS = 6
_MAX_BACKOFF = 30
_INVALID_REQUEST_STATUSES = (400, 413, 422)
ACCESS_DENIED_STATUSES = (401, 403)
_UNAVAILABLE_STATUSES = (429, 502, 503, 504)
_MAX_DETAIL_LENGTH = 300
_SHARED_CONTEXT_MESSAGE = b"Context size has been exceeded"
_CONTEXT_ERROR = re.compile(r"context.(size|length|window)|too long", re.IGNORECASE)


class RequestError(LlmError):
    """A request failed.

    Attributes:
        status: The HTTP status, or None if there was no response.
        server_message: The response body, without known secrets.
    """

    def __init__(
        self, cause: FailureCause, detail: str, status: int | None, server_message: str, retry_after: float
    ) -> None:
        super().__init__(cause, detail)
        self.status = status
        self.server_message = server_message
        self.retry_after = retry_after


@dataclass
class _Call:
    """The state of one `limit_call` block.

    Attributes:
        failure_count: The client's count of failures when the call last started to send.
    """

    slot: Slot
    deadline: Deadline
    failure_count: int = 0


class ServerClient:
    """Requests to one server, from any thread, inside `limit_call`, which gives them a slot, a deadline and a backoff.

    Args:
        url: The base URL, to which request paths are appended.
        timeout: Maximum seconds for one `limit_call` block.
        slot_count: The maximum number of concurrent blocks, or None to adapt it to the server.

    Attributes:
        slot_pool: Admits the blocks.
        address: The scheme, host and port, which are safe to log.
    """

    def __init__(self, url: httpx.URL, timeout: float, slot_count: int | None = None) -> None:
        self.url = url
        self.address = get_origin(url)
        self._timeout = timeout
        self._api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise InputError(f"{API_KEY_VARIABLE} must contain only printable ASCII characters")
        self._http = HttpClient(
            {"Authorization": f"Bearer {self._api_key}"} if self._api_key else None,
            trust_env=not has_loopback_host(url),  # never reach a local server through a proxy
        )
        self._close_event = threading.Event()
        self.slot_pool = SlotPool(ConcurrencyPolicy(slot_count, timeout))
        self._thread_state = threading.local()  # `call` is the thread's current _Call
        self._backoff_lock = threading.Lock()  # guards the attributes below
        self._backoff = Backoff(max_delay=_MAX_BACKOFF)
        self._backoff_end = Deadline(0)
        self._backoff_cause: FailureCause = "crash"
        self._failure_count = 0

    @contextmanager
    def limit_call(self, max_tokens: int = 0) -> Iterator[None]:
        """Wait for a slot, give the block's requests one deadline, and delay later blocks if the server fails.

        Args:
            max_tokens: The reply's token limit. Calls whose limits have the same magnitude share a latency estimate.

        Raises:
            LlmError: The backoff after an earlier failure outlasts the deadline. No request is sent.
        """
        with self.slot_pool.hold_slot(kind=max_tokens.bit_length()) as slot:
            call = self._thread_state.call = _Call(slot, Deadline(self._timeout))
            self._wait_for_backoff(call)
            try:
                yield
            except RequestError as error:
                if error.status not in _INVALID_REQUEST_STATUSES:  # those do not predict the next request's result
                    slot.outcome = _classify_outcome(error)
                    error.retry_after = self._record_failure(call, error)
                raise
            slot.outcome = "success"
            with self._backoff_lock:
                self._backoff.reset()

    def get_object(self, path: str) -> dict[str, Any]:
        """Return the JSON object at `path`, or an empty one if this kind of server has none."""
        try:
            value = json.loads(self._send_request("GET", path, None))
        except RequestError as error:
            if error.status in (None, *ACCESS_DENIED_STATUSES, *_UNAVAILABLE_STATUSES):
                raise
            return {}
        except (ValueError, RecursionError):
            return {}
        return value if isinstance(value, dict) else {}

    @contextmanager
    def post_json(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        """Send `body` to `path` and yield the response's JSON.

        Inside the block, the exception for a missing or mistyped field becomes an LlmError.
        """
        content = self._send_request("POST", path, body)
        try:
            yield json.loads(content)
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            reason = redact_secrets(f"{type(error).__name__}: {error}", self.url, self._api_key)[:_MAX_DETAIL_LENGTH]
            raise LlmError("invalid", f"{path} at {self.address} gave an unexpected reply ({reason})") from None

    def close(self) -> None:
        self.slot_pool.close()
        self._close_event.set()
        self._http.close()

    def _wait_for_backoff(self, call: _Call) -> None:
        """Sleep until requests may be sent. Raise RequestError at once if that is after the deadline of `call`."""
        while (delay := self._backoff_end.remaining_seconds) and not self._close_event.is_set():
            if delay >= call.deadline.remaining_seconds:
                detail = f"no request goes to {self.address} for another {delay:.0f} s"
                raise RequestError(self._backoff_cause, detail, None, "", delay)
            self._close_event.wait(delay)
        call.failure_count = self._failure_count
        call.slot.start_time = time.monotonic()

    def _record_failure(self, call: _Call, error: RequestError) -> float:
        """Return the seconds until the next request. The calls that were in flight together count as one failure."""
        with self._backoff_lock:
            delay = error.retry_after
            if call.failure_count == self._failure_count:
                self._failure_count += 1
                delay = self._backoff.record_failure(delay)
            return self._extend_backoff(delay, error.cause)

    def _extend_backoff(self, delay: float, cause: FailureCause) -> float:
        """Send nothing for at least `delay` seconds, and return the resulting delay. The caller holds the lock."""
        if delay <= (remaining_seconds := self._backoff_end.remaining_seconds):
            return remaining_seconds
        self._backoff_end, self._backoff_cause = Deadline(delay), cause
        return delay

    def _wait_to_retry(self, call: _Call, delay: float) -> None:
        """After a rejection, pause all calls for `delay` seconds, and wait for a slot under the lowered limit."""
        with self._backoff_lock:
            self._extend_backoff(delay, "rate_limited")
        requeue_time = time.monotonic()
        self.slot_pool.requeue_rejected_slot(call.slot)
        call.deadline.postpone_expiry(time.monotonic() - requeue_time)
        self._wait_for_backoff(call)

    def _send_request(self, method: str, path: str, body: dict[str, Any] | None) -> bytes:
        url = append_path(self.url, path)
        call: _Call = self._thread_state.call
        try:
            return call_with_retries(
                lambda: self._http.fetch_body(method, url, call.deadline, json=body),
                call.deadline,
                max_attempts=_MAX_ATTEMPTS,
                should_retry=lambda error: error.is_throttled or _is_shared_context_full(error, call.slot),
                sleep=lambda delay: self._wait_to_retry(call, delay),
            )
        except StatusError as error:
            raise self._convert_status_error(error) from None
        except BodyError as error:
            raise RequestError("invalid", f"{self.address}: {error}", None, "", 0) from None
        except HttpError as error:
            cause: FailureCause = "timeout" if isinstance(error, DeadlineError) else "crash"
            raise RequestError(cause, f"no answer from {self.address} ({error})", None, "", 0) from None

    def _convert_status_error(self, error: StatusError) -> RequestError:
        message = redact_secrets(error.body.decode(errors="replace"), self.url, self._api_key)
        detail = f"{self.address} answered {error}: {message[:_MAX_DETAIL_LENGTH]}"
        cause: FailureCause = "crash" if error.status >= 500 else "refused"
        if error.status in ACCESS_DENIED_STATUSES:  # such responses tend to quote a part of the key
            detail = f"{self.address} answered {error}; set {API_KEY_VARIABLE} to the server's API key"
        elif error.status == 429:
            cause = "rate_limited"
        elif _CONTEXT_ERROR.search(message):
            cause = "context_full"
        return RequestError(cause, detail, error.status, message, error.retry_after)


def _is_shared_context_full(error: HttpError, slot: Slot) -> bool:
    """By default llama-server's slots share one context, and all their requests fail once they fill it together."""
    return isinstance(error, StatusError) and _SHARED_CONTEXT_MESSAGE in error.body and slot.has_overlapped


def _classify_outcome(error: RequestError) -> CallOutcome:
    if error.cause == "timeout":
        return "timeout"
    return "rejected" if error.cause == "rate_limited" else "failure"
