"""The compiled parser of syslog headers, and of the other prefixes that shippers put before a line.

It accepts RFC 5424 and RFC 3164, each with or without an octet count and a priority, and with either kind of
timestamp. That grammar also covers container runtimes' `TIME stdout F`, Logstash's `TIME HOST`, Fluentd's
`TIME<tab>TAG<tab>` and Fluent Bit's `TAG:`. Throughout, `data` is a uint8 array in which the line ends with a newline.
No function reads past that newline.
"""

import string

import numpy as np

from flowsieve.common import get_element, jit_inline
from flowsieve.flows.parsers.scan import (
    BACKSLASH,
    CLOSE_BRACKET,
    COLON,
    COMMA,
    FNV_PRIME,
    MINUS,
    NEWLINE,
    OPEN_BRACE,
    OPEN_BRACKET,
    POINT,
    QUOTE,
    SPACE,
    TAB,
)
from flowsieve.flows.parsers.swar import skip_digits

NO_HEADER = -1

_PRIORITY_START = ord("<")
_PRIORITY_END = ord(">")
_MAX_PRIORITY_DIGITS = 3
_YEAR_DIGITS = 4
_MAX_HEADER_WORDS = 6
"""After the timestamp: a host, a facility or a tag, and RFC 5424's other fields where it lost its version."""
_HOST_AND_TAG_WORDS = 2
_MAX_PREFIX_BYTES = 256
_COMMENT_START = ord("#")
_BOM = np.frombuffer(b"\xef\xbb\xbf", np.uint8)
_CEE_COOKIE = np.frombuffer(b"@cee:", np.uint8)
_VERSION = np.frombuffer(b"1 ", np.uint8)
_MONTHS = np.frombuffer(b"Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec ", np.uint8).reshape(12, 4)
# In these patterns, 0 stands for any digit.
_ISO_START = np.frombuffer(b"0000-00-00T00:00:00", np.uint8)
_CLOCK_TIME = np.frombuffer(b"00:00:00", np.uint8)
_ANY_DIGIT = ord("0")
_IS_DIGIT = np.isin(np.arange(256), list(b"0123456789"))
_IS_TAG_START = np.isin(np.arange(256), list(string.ascii_letters.encode() + b"_/"))
_IS_PREFIX_END = np.isin(np.arange(256), list(b'\t\n,;|"{'))
_IS_TIME_SUFFIX = np.isin(np.arange(256), list(b"0123456789.:+-Z"))


@jit_inline
def parse_header(data: np.ndarray, start: int) -> tuple[int, int]:
    """Return the offset of the message in the line at `start`, or NO_HEADER, and a hash of its host and program."""
    offset = skip_spaces(data, _skip_pattern(data, start, _BOM))
    if _is_json_start(data, offset):
        return (offset if get_element(data, start) == _BOM[0] else NO_HEADER), 0
    priority_start = skip_octet_count(data, offset)
    offset = _skip_priority(data, priority_start)
    has_priority = offset > priority_start
    time_start = _skip_pattern(data, offset, _VERSION)
    has_version = time_start > offset
    if has_version and has_priority and get_element(data, time_start) == MINUS:
        time_end = time_start + 1
    else:
        time_end = _skip_timestamp(data, time_start)
    if time_end == time_start:
        message_start, stream_key = _parse_words(data, offset, _MAX_HEADER_WORDS if has_priority else 1)
        if message_start >= 0 and not has_priority and not _is_json_start(data, _skip_cookies(data, message_start)):
            return NO_HEADER, 0
    elif has_version:
        message_start, stream_key = _parse_rfc5424_fields(data, time_end)
    else:
        message_start, stream_key = _parse_words(data, time_end, _MAX_HEADER_WORDS)
    return (NO_HEADER if message_start < 0 else _skip_cookies(data, message_start)), stream_key


@jit_inline
def find_prefixed_object(data: np.ndarray, start: int) -> int:
    """Return the offset of the JSON object after a prefix of any other layout in the line at `start`, or NO_HEADER.

    The prefix has a digit, as any time does, ends with a space, and has no quote and no delimiter of a table.
    """
    offset = start
    has_digit = False
    while offset - start < _MAX_PREFIX_BYTES and not _IS_PREFIX_END[get_element(data, offset)]:
        has_digit |= _IS_DIGIT[get_element(data, offset)]
        offset += 1
    if not has_digit or get_element(data, start) == _COMMENT_START or get_element(data, offset - 1) != SPACE:
        return NO_HEADER
    return offset if _is_json_start(data, offset) else NO_HEADER


@jit_inline
def skip_octet_count(data: np.ndarray, start: int) -> int:
    """Return the offset of the priority after the count and the space at `start`, or `start` if there is none."""
    end = skip_digits(data, start)
    has_count = end > start and get_element(data, end) == SPACE and _skip_priority(data, end + 1) > end + 1
    return end + 1 if has_count else start


@jit_inline
def skip_spaces(data: np.ndarray, offset: int) -> int:
    """Return the offset of the first byte at or after `offset` that is not a space."""
    while get_element(data, offset) == SPACE:
        offset += 1
    return offset


@jit_inline
def _matches_pattern(data: np.ndarray, start: int, pattern: np.ndarray) -> bool:
    for index in range(len(pattern)):
        byte = get_element(data, start + index)
        if not (_IS_DIGIT[byte] if pattern[index] == _ANY_DIGIT else byte == pattern[index]):
            return False
    return True


@jit_inline
def _skip_pattern(data: np.ndarray, start: int, pattern: np.ndarray) -> int:
    return start + len(pattern) if _matches_pattern(data, start, pattern) else start


@jit_inline
def _skip_cookies(data: np.ndarray, offset: int) -> int:
    """Skip the spaces, the byte order mark and the `@cee:` that can precede a message."""
    offset = _skip_pattern(data, skip_spaces(data, offset), _BOM)
    return skip_spaces(data, _skip_pattern(data, offset, _CEE_COOKIE))


@jit_inline
def _is_json_start(data: np.ndarray, offset: int) -> bool:
    """Return whether an object with a key starts at `offset`, or an array such as Fluent's `[time, record]`."""
    byte = get_element(data, offset)
    if byte == OPEN_BRACE:
        return bool(get_element(data, skip_spaces(data, offset + 1)) == QUOTE)
    if byte != OPEN_BRACKET:
        return False
    digits_end = skip_digits(data, offset + 1)
    next_byte = get_element(data, digits_end)
    return next_byte in (POINT, COMMA) if digits_end > offset + 1 else next_byte in (OPEN_BRACE, OPEN_BRACKET)


@jit_inline
def _skip_priority(data: np.ndarray, start: int) -> int:
    if get_element(data, start) != _PRIORITY_START:
        return start
    end = skip_digits(data, start + 1)
    is_valid = 0 < end - start - 1 <= _MAX_PRIORITY_DIGITS and get_element(data, end) == _PRIORITY_END
    return end + 1 if is_valid else start


@jit_inline
def _skip_timestamp(data: np.ndarray, start: int) -> int:
    """Return the offset of the space or tab after an ISO 8601 or RFC 3164 timestamp, or `start` if there is none."""
    offset = _skip_pattern(data, start, _ISO_START)
    if offset == start:
        for month in range(len(_MONTHS)):
            offset = _skip_pattern(data, start, _MONTHS[month])
            if offset > start:
                break
        if offset == start:
            return start
        offset = skip_spaces(data, skip_digits(data, skip_spaces(data, offset)))
        if skip_digits(data, offset) == offset + _YEAR_DIGITS:
            offset = skip_spaces(data, offset + _YEAR_DIGITS)
        if not _matches_pattern(data, offset, _CLOCK_TIME):
            return start
    while _IS_TIME_SUFFIX[get_element(data, offset)]:
        offset += 1
    return offset if get_element(data, offset) in (SPACE, TAB) else start


@jit_inline
def _parse_rfc5424_fields(data: np.ndarray, offset: int) -> tuple[int, int]:
    """Parse HOSTNAME, APP-NAME, PROCID, MSGID and STRUCTURED-DATA, from the space before them."""
    stream_key = 0
    for field_index in range(4):
        if get_element(data, offset) != SPACE:
            return NO_HEADER, 0
        offset += 1
        while get_element(data, offset) > SPACE:
            if field_index < _HOST_AND_TAG_WORDS:
                stream_key = (stream_key ^ get_element(data, offset)) * FNV_PRIME
            offset += 1
    offset = skip_spaces(data, offset)
    if get_element(data, offset) == MINUS:
        return offset + 1, stream_key
    while get_element(data, offset) == OPEN_BRACKET:
        is_quoted = False
        while is_quoted or get_element(data, offset) != CLOSE_BRACKET:
            byte = get_element(data, offset)
            if byte == NEWLINE:
                return NO_HEADER, 0
            is_quoted ^= byte == QUOTE
            offset += 2 if byte == BACKSLASH and get_element(data, offset + 1) != NEWLINE else 1
        offset += 1
    return offset, stream_key


@jit_inline
def _parse_words(data: np.ndarray, offset: int, max_words: int) -> tuple[int, int]:
    """Parse the words between a timestamp and the message, whose number RFC 3164 leaves open.

    They end with a colon or before JSON. If neither comes, they are a host and a tag, or fewer before a delimited row.
    """
    has_tabs = get_element(data, offset) == TAB  # as in a table whose first column is a time, so JSON must follow
    stream_key = fallback_key = 0
    fallback_offset = NO_HEADER
    may_be_header = not has_tabs and max_words > 1 and not _is_integer(data, skip_spaces(data, offset))
    for word_count in range(max_words + 1):
        offset = skip_spaces(data, offset + (has_tabs and get_element(data, offset) == TAB))
        if _is_json_start(data, _skip_cookies(data, offset)):
            return offset, stream_key
        if may_be_header:
            fallback_offset, fallback_key = offset, stream_key
            may_be_header = word_count == 0 or (word_count == 1 and _IS_TAG_START[get_element(data, offset)])
        is_process_id = False
        while get_element(data, offset) > SPACE and get_element(data, offset) not in (COMMA, QUOTE):
            byte = get_element(data, offset)
            offset += 1
            is_process_id |= byte == OPEN_BRACKET
            if not is_process_id:
                stream_key = (stream_key ^ byte) * FNV_PRIME
            if byte == COLON and word_count < max_words and _is_tag_end(data, offset):
                return (NO_HEADER if has_tabs else offset), stream_key
        if get_element(data, offset) != (TAB if has_tabs else SPACE):
            break
    return fallback_offset, fallback_key


@jit_inline
def _is_integer(data: np.ndarray, start: int) -> bool:
    """Return whether the word at `start` has only digits, which makes it a table's cell rather than a host."""
    return bool(get_element(data, skip_digits(data, start)) == SPACE)


@jit_inline
def _is_tag_end(data: np.ndarray, offset: int) -> bool:
    """Return whether the colon before `offset` ends a tag, rather than being part of an IPv6 address."""
    if get_element(data, offset) in (SPACE, NEWLINE):
        return offset < 2 or bool(get_element(data, offset - 2) != COLON)
    return _is_json_start(data, _skip_cookies(data, offset))
