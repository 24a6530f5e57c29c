"""Backoff, Retry-After, deadlines, body limits and redaction, without a network."""

import gzip
import time
from email.utils import formatdate

import httpx
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from flowsieve.common.http import (
    Backoff,
    BodyError,
    Deadline,
    StatusError,
    append_path,
    call_with_retries,
    redact_secrets,
)
from flowsieve.common.http.body import decode_body
from flowsieve.common.http.retry import MAX_RETRY_AFTER, parse_retry_after
from tests.support import FakeClock

NOW = 1_800_000_000
DATE_FORMATS = ["%a, %d %b %Y %H:%M:%S GMT", "%A, %d-%b-%y %H:%M:%S GMT", "%a %b %d %H:%M:%S %Y"]


@seed(1)
@settings(deadline=None)
@given(st.integers(-100, 10_000), st.sampled_from(DATE_FORMATS), st.integers(-10_000, 10_000))
def test_parse_retry_after_accepts_seconds_and_dates(delay, date_format, clock_skew):
    expected = min(max(delay, 0), MAX_RETRY_AFTER)
    date = time.strftime(date_format, time.gmtime(NOW + delay))
    assert parse_retry_after({"Retry-After": str(delay)}, NOW) == expected
    assert parse_retry_after({"Retry-After": date}, NOW) == expected
    assert parse_retry_after({"Retry-After": date, "Date": formatdate(NOW, usegmt=True)}, NOW + clock_skew) == expected


@seed(2)
@settings(deadline=None)
@given(st.text() | st.sampled_from(["nan", "inf", "9" * 5000, "Mon, 31 Feb 99999 25:00:00 GMT"]), st.text())
def test_parse_retry_after_is_bounded_for_any_input(value, date):
    assert 0 <= parse_retry_after({"Retry-After": value, "Date": date}, NOW) <= MAX_RETRY_AFTER


def test_backoff_is_exponential_capped_and_honors_retry_after():
    backoff = Backoff(1, 5)
    assert [backoff.record_failure(retry_after) for retry_after in (0, 0, 0, 0, 90, 0)] == [1, 2, 4, 5, 90, 5]
    backoff.reset()
    assert backoff.record_failure() == 1


@pytest.mark.parametrize(
    ("status", "retry_after", "expected_delays"), [(503, 0, [0.25, 0.5, 1]), (429, 4, [4, 4]), (404, 0, [])]
)
def test_retries_stop_at_attempt_limit_deadline_or_permanent_error(status, retry_after, expected_delays):
    def send_request():
        raise StatusError(status, retry_after, b"")

    delays = []
    with pytest.raises(StatusError):
        call_with_retries(send_request, Deadline(10, clock=lambda: sum(delays)), sleep=delays.append)
    assert delays == expected_delays


@pytest.mark.parametrize(("bytes_per_second", "expected_to_expire"), [(9, True), (11, False)])
def test_progress_deadline_expires_only_below_minimum_rate(bytes_per_second, expected_to_expire):
    clock = FakeClock(now=0)
    deadline = Deadline(10, progress_bytes=99, clock=clock)
    while clock.now < 1000 and deadline.remaining_seconds:
        clock.advance_time(1)
        deadline.record_progress(bytes_per_second)
    assert (clock.now < 1000) == expected_to_expire


@seed(3)
@settings(deadline=None, max_examples=50)
@given(st.binary(min_size=1, max_size=30), st.integers(200, 100_000), st.integers(1, 5000), st.booleans())
def test_decode_body_enforces_exact_size_limit(pattern, repeat_count, chunk_size, is_compressed):
    body = pattern * repeat_count
    encoded, encoding = (gzip.compress(body), "gzip") if is_compressed else (body, "")
    chunk_size = max(chunk_size, len(encoded) // 1000)
    chunks = [encoded[offset : offset + chunk_size] for offset in range(0, len(encoded), chunk_size)]
    assert b"".join(decode_body(chunks, encoding, len(body))) == body
    with pytest.raises(BodyError):
        list(decode_body(chunks, encoding, len(body) - 1))


def test_append_path_preserves_login_and_query():
    url = append_path(httpx.URL("https://user:pw@host/a%2Fb/?key=1#model"), "/c%2B")
    assert str(url) == "https://user:pw@host/a%2Fb/c%2B?key=1"


def test_redact_secrets_covers_login_path_query_and_token():
    url = httpx.URL("https://user:p%40ss@host/tenant-key/v1?key=a%2Bb%2Bcdef")
    text = "no\n/tenant-key/v1?key=a%2Bb%2Bcdef p@ss dXNlcjpwQHNz t0ken\x1b"
    assert redact_secrets(text, url, "t0ken") == "no /***/v1?key=*** *** *** ***"
