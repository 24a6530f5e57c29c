"""Redacts the addresses and host names in free text, such as a class name that a bundle will store."""

import re

REDACTED = "[redacted]"

HEX_DIGIT = "[0-9a-f]"
_DOMAIN_SUFFIXES = "com|net|org|edu|gov|mil|io|info|biz|arpa|local|localdomain|lan|home|corp|internal|intranet|example"
# Python's `re` and polars must both accept these, so they have no lookaround.
IDENTIFIER_PATTERN = "(?i)" + "|".join(
    [
        r"\b[a-z][a-z0-9+]{0,15}://[^\s\"')]+",
        r"[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)*",
        r"(?:\d{1,3}\.){3}\d{1,3}",
        r"(?:\b|_)(?:\d{1,3}_){3}\d{1,3}",  # in a normalized column name
        rf"(?:{HEX_DIGIT}{{2}}[:-]){{5}}{HEX_DIGIT}{{2}}",
        rf"\b(?:{HEX_DIGIT}{{4}}\.){{2}}{HEX_DIGIT}{{4}}\b",
        rf"(?:{HEX_DIGIT}{{1,4}}:){{7}}{HEX_DIGIT}{{1,4}}",
        rf"\b(?:{HEX_DIGIT}{{1,4}}:){{1,7}}:(?:{HEX_DIGIT}{{1,4}}(?::{HEX_DIGIT}{{1,4}})*\b|\B)",
        rf"(?:[a-z0-9-]{{1,63}}\.){{1,10}}(?:{_DOMAIN_SUFFIXES})\b",
        r"\bip(?:-\d{1,3}){4}\b",
    ]
)


def redact_identifiers(text: str) -> str:
    """Replace the URLs, e-mail, IP and MAC addresses and domain names in `text` with REDACTED."""
    return re.sub(IDENTIFIER_PATTERN, REDACTED, text)
