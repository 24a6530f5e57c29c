"""The parser of typed dates and durations."""

from contextlib import suppress
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.common import InputError
from flowsieve.presentation import format_time, parse_duration, parse_future_time, parse_past_time, parse_time
from flowsieve.records import MAX_TIMESTAMP, format_timestamp

NOW = int(datetime(2030, 1, 31, 12, tzinfo=UTC).timestamp()) * 1_000_000


@pytest.mark.parametrize(
    ("text", "expected_time"),
    [
        ("7d", "2030-02-07 12:00:00"),
        (" 1.5 Hours ", "2030-01-31 13:30:00"),
        ("1d12h", "2030-02-02 00:00:00"),
        ("30m", "2030-01-31 12:30:00"),
        ("2w", "2030-02-14 12:00:00"),
        ("2030-02-01", "2030-02-01 00:00:00"),
        ("2030-02-01T17:00", "2030-02-01 17:00:00"),
        ("2030-02-01 17:00:05 UTC", "2030-02-01 17:00:05"),
        ("2030-02-01t17:00z", "2030-02-01 17:00:00"),
        ("2030-02-01T17:00+01:00", "2030-02-01 16:00:00"),
    ],
)
def test_future_time_is_parsed(text, expected_time):
    assert format_time(parse_future_time(text, NOW)) == expected_time


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("02/03/2030", "either the day or the month could be first"),
        ("2.3.30", "either the day or the month could be first"),
        ("31/03/2030", "does not begin with the year"),
        ("2030-02-30", "does not exist"),
        ("2030-02-01 25:00", "invalid time of day"),
        ("2030-02-01 17:00 CST", "ends in CST"),
        ("2030-02-01+01:00", "no T or space"),
        ("2030-01-31", "means 2030-01-31 00:00:00 UTC, which is in the past"),
        ("7", "has no unit"),
        ("3M", "minutes or months"),
        ("1 year", "unknown unit 'year'"),
        ("0d", "minimum of one second"),
        ("9999999w", "outside the years"),
        ("tomorrow", "is not a date"),
        ("", "is not a date"),
        ("1" * 100, "at most 64 characters"),
    ],
)
def test_error_names_the_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_future_time(text, NOW)


def test_past_time_counts_back_from_now():
    assert format_time(parse_past_time("24h", NOW)) == "2030-01-30 12:00:00"
    assert format_time(parse_past_time("2020-05-01", NOW)) == "2020-05-01 00:00:00"
    assert parse_past_time("9999999w", NOW) == 0


def test_date_is_not_a_duration():
    with pytest.raises(InputError, match="is not a duration"):
        parse_duration("2030-02-01")


@given(st.integers(0, MAX_TIMESTAMP))
def test_formatted_timestamp_round_trips(timestamp):
    assert parse_time(format_timestamp(timestamp)) == timestamp


@given(st.sampled_from(["", "2030-02-01", "9999-12-31T23:", "0001-01-01T"]), st.text("0123456789-+:./ TZdhMw\0٣\ud800"))
def test_any_text_gives_a_later_time_or_an_input_error(prefix, suffix):
    with suppress(InputError):
        assert NOW < parse_future_time(prefix + suffix, NOW) <= MAX_TIMESTAMP
