"""Exponential backoff and the Retry-After header."""

import logging
import time
from collections.abc import Callable, Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import TypeVar

from flowsieve.common.http.deadline import Deadline
from flowsieve.common.http.errors import HttpError

log = logging.getLogger(__name__)

MAX_RETRY_AFTER = 3600.0
"""Seconds. One mistaken header must not suspend a service for longer."""

_MIN_LOGGED_DELAY = 5

_Result = TypeVar("_Result")


class Backoff:
    """Delays, in seconds, that double from `initial_delay` up to `max_delay`."""

    def __init__(self, initial_delay: float = 0.25, max_delay: float = 60.0) -> None:
        self._initial_delay = initial_delay
        self._max_delay = max_delay
        self._delay = initial_delay

    def record_failure(self, retry_after: float = 0.0) -> float:
        """Return the delay before the next attempt, which is at least `retry_after`."""
        delay = self._delay
        self._delay = min(2 * delay, self._max_delay)
        return max(delay, retry_after)

    def reset(self) -> None:
        """Restore `initial_delay`, after a successful attempt."""
        self._delay = self._initial_delay


def call_with_retries(
    send: Callable[[], _Result],
    deadline: Deadline,
    *,
    max_attempts: int = 4,
    should_retry: Callable[[HttpError], bool] = lambda error: error.is_temporary,
    sleep: Callable[[float], object] = time.sleep,
) -> _Result:
    """Call `send` until it returns, with backoff between the attempts.

    Raises:
        HttpError: The last failure, once `should_retry` rejects it, `max_attempts` is reached, or the next attempt
            would start after `deadline`.
    """
    backoff = Backoff()
    for _ in range(max_attempts - 1):
        try:
            return send()
        except HttpError as error:
            delay = backoff.record_failure(error.retry_after)
            if not should_retry(error) or delay >= deadline.remaining_seconds:
                raise
            if delay >= _MIN_LOGGED_DELAY:
                log.info("A request failed (%s); retrying in %.0f s", error, delay)
        sleep(delay)
    return send()


def parse_retry_after(headers: Mapping[str, str], current_time: float) -> float:
    """Return the seconds that Retry-After asks for, or 0 if it is absent or malformed.

    The header holds seconds or an HTTP date (RFC 9110, section 10.2.3). A date is measured from the response's Date
    header, which cancels clock skew, or else from `current_time`.
    """
    value = headers.get("Retry-After", "")
    try:
        seconds = float(value)
    except ValueError:
        retry_time = _parse_http_date(value)
        if retry_time is None:
            return 0.0
        server_time = _parse_http_date(headers.get("Date", ""))
        seconds = retry_time - (current_time if server_time is None else server_time)
    return min(seconds, MAX_RETRY_AFTER) if seconds > 0 else 0.0


def _parse_http_date(value: str) -> float | None:
    try:
        date = parsedate_to_datetime(value)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()  # the asctime form names no zone and means GMT
    except (ValueError, OverflowError):
        return None
