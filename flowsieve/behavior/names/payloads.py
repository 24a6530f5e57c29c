"""Measuring how much data a set of subdomains could carry."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

_TOKEN_PATTERN = re.compile(r"[^.-]{24,}|(?=[^.-]*\d)[^.-]{6,}")
"""A part of a label that is unlike a word: it is long, or contains a digit."""
_UUID_PATTERN = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}")
_DIGEST_PATTERN = re.compile(r"(?<![^.])(?:[\da-f]{32}(?:\.[\da-f]{32})?|[\da-f]{40}|[\da-z]{26}|[\da-z]{52})(?![^.])")
"""MD5, SHA-256 or SHA-1 in hexadecimal, or MD5 or SHA-256 in Base32."""
_MAX_IDENTIFIER_EXTRA_LENGTH = 24
_MAIL_POLICY_PATTERN = re.compile(r"(?<![^.])_?(?:dkim|dmarc|domainkey|spf)(?![^.])")
_DEFLATE_RAW_WINDOW_BITS = -15


class Payload(NamedTuple):
    """The part of a subdomain that looks encoded.

    Attributes:
        text: Its tokens, separated by dots. It is empty for a subdomain that consists of words.
        is_identifier: It is little more than one digest or UUID, as in a reputation lookup or a tracking name.
        is_mail_policy: The subdomain has a label of DKIM, DMARC or SPF, which explains a TXT query.
    """

    text: str
    is_identifier: bool
    is_mail_policy: bool


def extract_payload(subdomain: str) -> Payload:
    text = ".".join(_TOKEN_PATTERN.findall(_UUID_PATTERN.sub(lambda match: match[0].replace("-", ""), subdomain)))
    digest = _DIGEST_PATTERN.search(text)
    is_identifier = digest is not None and len(text) - len(digest[0]) <= _MAX_IDENTIFIER_EXTRA_LENGTH
    return Payload(text, is_identifier, _MAIL_POLICY_PATTERN.search(subdomain) is not None)


def estimate_information(texts: Sequence[str]) -> float:
    """Return the mean compressed size of `texts` in bytes, to which the parts that they share add almost nothing."""
    if not texts:
        return 0.0
    return len(zlib.compress("\n".join(sorted(texts)).encode(), wbits=_DEFLATE_RAW_WINDOW_BITS)) / len(texts)


def compute_entropy(text: str) -> float:
    """Return the Shannon entropy of the characters of `text`, in bits for each character."""
    return sum(count / len(text) * math.log2(len(text) / count) for count in Counter(text).values())


def is_next_in_sequence(previous_subdomain: str, subdomain: str) -> bool:
    """Return whether a decimal or hexadecimal field of `subdomain` is one more than in `previous_subdomain`."""
    for previous_field, field in zip(
        re.split(r"[._-]", previous_subdomain), re.split(r"[._-]", subdomain), strict=False
    ):
        for base, pattern in ((10, r"[a-z]{0,5}([0-9]{1,9})"), (16, r"([0-9a-f]{1,8})")):
            previous_match = re.fullmatch(pattern, previous_field)
            match = re.fullmatch(pattern, field)
            if previous_match and match and int(match[1], base) - int(previous_match[1], base) == 1:
                return True
    return False
