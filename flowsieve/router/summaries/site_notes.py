"""The file of `--site-notes`: one note a line, and which notes concern an incident."""

import json
import logging
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from flowsieve.alerts import parse_address
from flowsieve.common import InputError, Reloader, get_file_version, is_file_settled, iterate_domain_suffixes
from flowsieve.router.summaries.evidence import IncidentEvidence
from flowsieve.router.summaries.mentions import Mention, find_mentions

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 1_000_000
MAX_NOTE_BYTES = 400
"""In UTF-8. No tokenizer needs more than a token for each byte, so this bounds the prompt in any language."""
MAX_PROMPT_NOTES = 5
_BULLET = re.compile(r"^[-*\u2022]\s+")

Subject = Literal["source", "target", "name"]


@dataclass(frozen=True)
class SiteNote:
    text: str
    """The line, shortened to MAX_NOTE_BYTES."""
    mentions: Sequence[Mention]
    """What the whole line is about. In `10.0.0.1 scans 10.0.0.0/24`, that is the host and not the network."""


class NoteMatch(NamedTuple):
    """A note for the prompt. Only one that has a `subject` can explain the incident."""

    text: str
    subject: Subject | None


class SiteNotes:
    """The notes in the file at `path`, reloaded when it has changed, once it is `settle_time` seconds old.

    All methods are thread-safe.

    Raises:
        InputError: The file is unreadable, too large or not text.
    """

    def __init__(self, path: Path, settle_time: float = 0.3) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._reloader = Reloader(
            partial(read_site_notes, path),
            partial(get_file_version, path),
            is_settled=partial(is_file_settled, path, settle_time),
        )

    def select_notes(self, evidence: IncidentEvidence, max_bytes: int) -> list[NoteMatch]:
        """Return up to MAX_PROMPT_NOTES notes, of `max_bytes` in all, the most relevant first.

        Those about the source, the target or its name come first, then those about other addresses of the incident,
        and then those that mention no address or name. A note about anything else is left out.
        """
        ranker = _NoteRanker(evidence)
        ranked_notes = [(*rank, note.text) for note in self._get_current_notes() if (rank := ranker.rank_note(note))]
        ranked_notes.sort(key=lambda ranked_note: ranked_note[0])
        matches = []
        byte_count = 0
        for _, subject, text in ranked_notes[:MAX_PROMPT_NOTES]:
            byte_count += len(text.encode())
            if byte_count <= max_bytes:
                matches.append(NoteMatch(text, subject))
        return matches

    def _get_current_notes(self) -> list[SiteNote]:
        with self._lock:
            if self._reloader.poll_for_update():
                if self._reloader.error:
                    log.warning("%s; the previous site notes stay in use", self._reloader.error)
                else:
                    log.info("Reloaded the site notes in %s", self._path)
            return self._reloader.current


class _Rank(NamedTuple):
    sort_key: tuple[int, int]
    """0 for a note about the source, the target or its name, 1 for another address and 2 for none; then the number
    of addresses that the mention covers."""
    subject: Subject | None


class _NoteRanker:
    def __init__(self, evidence: IncidentEvidence) -> None:
        endpoints: dict[Subject, str | None] = {"source": evidence.source, "target": evidence.target}
        self._endpoints = {subject: parse_address(address) for subject, address in endpoints.items() if address}
        self._other_addresses = list(map(parse_address, evidence.other_addresses))
        self._domains = {suffix for name in evidence.names for suffix in iterate_domain_suffixes(name.lower())}

    def rank_note(self, note: SiteNote) -> _Rank | None:
        """Return the rank of the most relevant mention, or None if `note` is only about other hosts."""
        if not note.mentions:
            return _Rank((2, 0), None)
        ranks = filter(None, map(self._rank_mention, note.mentions))
        return min(ranks, key=lambda rank: rank.sort_key, default=None)

    def _rank_mention(self, mention: Mention) -> _Rank | None:
        if isinstance(mention.value, str):
            return _Rank((0, 1), "name") if mention.value in self._domains else None
        start, stop = mention.value
        for subject, address in self._endpoints.items():
            if start <= address < stop:
                return _Rank((0, stop - start), subject)
        is_listed = any(start <= address < stop for address in self._other_addresses)
        return _Rank((1, stop - start), None) if is_listed else None


def read_site_notes(path: Path) -> list[SiteNote]:
    """Return the distinct notes in the file at `path`, without empty lines and `#` comments, or raise InputError."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the site notes {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"The site notes {path} exceed the size limit of {MAX_FILE_BYTES:,} bytes")
    text = content.decode(json.detect_encoding(content), "replace")
    if "\0" in text or text.startswith(("{\\rtf", "%PDF")):
        raise InputError(f"The site notes {path} are not plain text; save them as a text file with one note a line")
    lines = dict.fromkeys(map(_normalize_line, text.splitlines()))
    return [_parse_note(line) for line in lines if not line.startswith("#") and any(map(str.isalnum, line))]


def _normalize_line(line: str) -> str:
    """Return `line` with single spaces, and without unprintable characters and a list's bullet."""
    words = ("".join(filter(str.isprintable, word)) for word in line.split())
    return _BULLET.sub("", " ".join(filter(None, words)))


def _parse_note(line: str) -> SiteNote:
    all_mentions = list(find_mentions(line))
    first_host_offset = next((mention.start for mention in all_mentions if mention.kind == "address"), len(line))
    mentions = [mention for mention in all_mentions if mention.kind != "network" or mention.start < first_host_offset]
    length = len(line.encode()[:MAX_NOTE_BYTES].decode(errors="ignore"))
    if length == len(line):
        return SiteNote(line, mentions)
    length = line.rfind(" ", length // 2, length + 1) if " " in line[length // 2 : length + 1] else length
    length = next((mention.start for mention in all_mentions if mention.start < length < mention.end), length)
    return SiteNote(f"{line[:length]} ...", mentions)
