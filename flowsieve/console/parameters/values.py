"""Parsing single values. Each function raises InputError."""

import ipaddress
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pydantic import BeforeValidator

from flowsieve.alerts import normalize_address
from flowsieve.common import InputError
from flowsieve.presentation import parse_future_time, parse_past_time
from flowsieve.records import MAX_TIMESTAMP, MICROSECONDS_PER_SECOND, SECONDS_PER_DAY, get_current_timestamp

_MAX_QUOTED_LENGTH = 60
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_DECODED_OFFSET = re.compile(r"(?<=:[0-9]{2})(\.[0-9]+)? (?=[0-9]{2}:?[0-9]{2}$)")
"""The space that a query string makes of the unescaped `+` of a zone offset."""
_ADDRESS_LIKE = re.compile(r"[0-9]*\.[0-9.:*]*|.*(?:/|,|::).*")
_WORD_SEPARATORS = re.compile(r"[\s_-]")


class InvalidValueError(InputError, ValueError):
    """An InputError that pydantic reports with the name of the field."""


def create_validator(parse: Callable[[str], Any]) -> BeforeValidator:
    """Return a pydantic validator that passes None through, and text to `parse`."""

    def validate_value(value: object) -> Any:
        if value is None:
            return None
        if not isinstance(value, str):
            raise ValueError("must be a string")
        try:
            return parse(value.strip())
        except InputError as error:
            raise ValueError(str(error)) from None

    return BeforeValidator(validate_value)


def parse_text(text: str) -> str:
    """Return `text` with the line ends of a form normalized. PostgreSQL cannot store or compare a NUL."""
    if "\0" in text:
        raise InvalidValueError("must not contain a NUL character")
    return text.replace("\r\n", "\n")


def parse_line(text: str) -> str:
    if not text.isprintable():
        raise InvalidValueError("must be one line of printable text")
    return text


def parse_host(text: str) -> str:
    """Return the canonical form of the IP address or CIDR range `text`.

    Text that resembles neither is returned unchanged, because a sensor may report a pseudonym in place of an address.
    """
    text = parse_text(text.strip())
    try:
        return normalize_address(text) or str(ipaddress.ip_network(text, strict=False))
    except ValueError:
        if not _ADDRESS_LIKE.fullmatch(text):
            return text
        raise InvalidValueError(
            f"{_quote_text(text)} is not an IP address or a CIDR range, such as 192.0.2.7 or 192.0.2.0/24"
        ) from None


def parse_choice(text: str, choices: Sequence[str]) -> str:
    """Return the item of `choices` that `text` spells, in any letter case and with any separator between words."""
    for choice in choices:
        if _WORD_SEPARATORS.sub("", text.lower()) == _WORD_SEPARATORS.sub("", choice):
            return choice
    raise InvalidValueError(f"{_quote_text(text)} is not one of {', '.join(choices)}")


def split_values(texts: Iterable[str]) -> list[str]:
    """Return the distinct, non-blank items of the comma-separated `texts`."""
    return list(dict.fromkeys(item.strip() for text in texts for item in text.split(",") if item.strip()))


def parse_start_time(text: str) -> int:
    """Return the time, date or age `text` in microseconds since the epoch."""
    return parse_past_time(_DECODED_OFFSET.sub(r"\1+", text), get_current_timestamp())


def parse_end_time(text: str) -> int:
    """Like `parse_start_time`, but a date means the end of that day."""
    day_length = SECONDS_PER_DAY * MICROSECONDS_PER_SECOND if _DATE.fullmatch(text) else 0
    return min(parse_start_time(text) + day_length, MAX_TIMESTAMP)


def parse_expiry_time(text: str) -> int:
    """Return the future time `text`, or the end of the duration `text`, in microseconds since the epoch."""
    return parse_future_time(text, get_current_timestamp())


def _quote_text(text: str) -> str:
    return repr(text if len(text) <= _MAX_QUOTED_LENGTH else f"{text[:_MAX_QUOTED_LENGTH]}...")
