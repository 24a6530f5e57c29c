"""Checking a summary's text against the incident's record, without regard to how the text was made."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from flowsieve.records import Incident, convert_to_json_object
from flowsieve.router.summaries.evidence import MAX_NUMBER, format_quantity
from flowsieve.router.summaries.mentions import NO_ADDRESSES, find_mentions, replace_mentions

_IGNORED_FIELDS = frozenset(("id", "revision", "score", "surprise", "timeline", "triage", "merged_into", "note"))
"""The incident's fields that are no evidence: bookkeeping, and what an LLM wrote."""
_NUMBER_WORDS = (
    "two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen"
    "|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|twice|(?:dozen|hundred|thousand|million|billion)s?"
)
_UNITS = r"%|/[a-z][a-z0-9-]*| (?:s|min|h|seconds?|minutes?|hours?|days?|bytes|[kKMGT]i?B)\b"
_QUANTITY = re.compile(
    rf"""
    (?P<date>\d{{4}}-\d\d-\d\d)[T\ ](?P<time>\d\d:\d\d:\d\d)(?:\.\d+)?
    | \d+(?:,\d{{3}})*(?:\.\d+)?(?:e[+-]\d+)?(?:{_UNITS.replace(" ", "[ ]")})?
    | \b(?i:{_NUMBER_WORDS})\b
    """,
    re.VERBOSE,
)


def find_unsupported_claims(text: str, incident: Incident, notes: Iterable[str] = ()) -> list[str]:
    """Return the addresses, names, times and numbers in `text` that are in neither `incident` nor `notes`.

    A number must have the unit that it has in the evidence, and may be rounded as the incident's own text rounds it.
    """
    record = {name: value for name, value in convert_to_json_object(incident).items() if name not in _IGNORED_FIELDS}
    unsupported_claims = dict(_iterate_claims(text))
    for evidence_text in _iterate_texts([*notes, record]):
        for key, _ in _iterate_claims(evidence_text):
            unsupported_claims.pop(key, None)
        if not unsupported_claims:
            break
    return list(unsupported_claims.values())


def _iterate_claims(text: str) -> Iterator[tuple[object, str]]:
    """Yield a key that is the same for all spellings of a claim, and its spelling in `text`."""
    for mention in find_mentions(text):
        spelling = text[mention.start : mention.end]
        yield spelling if mention.value == NO_ADDRESSES else mention.value, spelling
    for match in _QUANTITY.finditer(replace_mentions(text, lambda _mention: "\n")):
        yield (match["date"], match["time"]) if match["date"] else match[0].replace(",", "").lower(), match[0]


def _iterate_texts(value: Any, name: str = "") -> Iterator[str]:
    """Yield each string in the JSON `value`, and each number with the unit that its field's `name` gives it."""
    if isinstance(value, dict):
        if "port" in value and "proto" in value:
            yield f"{value['port']}/{value['proto']}"
        for field_name, item in value.items():
            if field_name not in ("id", "score"):
                yield from _iterate_texts(item, field_name)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_texts(item, name)
    elif isinstance(value, str):
        yield value
    elif isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < MAX_NUMBER:
        yield format_quantity(name, value)
