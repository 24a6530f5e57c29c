"""The names that log rotation gives to files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

_COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2|xz|zst|zstd)$")
_TIMESTAMP = r"[-._]+\d\d[\d:._T-]{4,}"
_ROTATED_NAME = re.compile(rf"(?P<stem>.+?)(?:\.(?P<number>\d{{1,5}})|{_TIMESTAMP})(?P<extension>\.[A-Za-z]\w*)?")


def get_log_names(file_name: str) -> list[str]:
    """Return the names of the logs that `file_name` can be a rotated copy of, longest first.

    `eve.json.1`, `eve.json-20260101.gz` and `eve.2026-01-01.json` are all copies of `eve.json`. A log's own name can
    contain a number or a date: `eve.7.json.1` gives `eve.7.json`, then `eve.json`.
    """
    name = _COMPRESSION_SUFFIX.sub("", file_name)
    names = [name] if name != file_name else []
    while match := _ROTATED_NAME.fullmatch(name):
        names.append(name := match["stem"] + (match["extension"] or ""))
    return names


def is_compressed_name(file_name: str) -> bool:
    """Return whether `file_name` ends with the suffix of a supported compression format."""
    return bool(_COMPRESSION_SUFFIX.search(file_name))


def strip_rotation_suffixes(file_name: str) -> str:
    """Return `file_name` without rotation and compression suffixes: the name common to a log and its copies."""
    return [file_name, *get_log_names(file_name)][-1]


def list_log_names(directory: Path) -> Iterator[str]:
    """Return the names of the files in `directory`, without rotation and compression suffixes."""
    return map(strip_rotation_suffixes, os.listdir(directory))  # noqa: PTH208


def get_rotation_number(file_name: str) -> int | None:
    """Return 2 for `conn.log.2.gz`, and None for a name that rotation did not number."""
    match = _ROTATED_NAME.fullmatch(_COMPRESSION_SUFFIX.sub("", file_name))
    return int(match["number"]) if match and match["number"] else None
