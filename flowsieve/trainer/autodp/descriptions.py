"""Feature descriptions for the nomination prompt: built in for known sources, or read from the user's file."""

import csv
import io
import json
import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from flowsieve.common import InputError
from flowsieve.flows.mapping import normalize_name
from flowsieve.trainer.autodp.builtin_tables import load_builtin_table

log = logging.getLogger(__name__)

_MAX_FILE_BYTES = 1 << 20
_MAX_DESCRIPTION_LENGTH = 200
_MAX_NAMES_IN_ERROR = 100
_DELIMITERS = ",;\t|"
_NAME_HEADERS = ("name", "feature", "feature_name", "column", "field")
_DESCRIPTION_HEADERS = ("description", "meaning")


def load_descriptions(feature_names: Collection[str], path: Path | None) -> dict[str, str]:
    """Return the description of each of `feature_names` that has one. The file at `path` overrides the built-in ones.

    Raises:
        InputError: The file cannot be read or parsed, or describes none of the features.
    """
    descriptions = load_builtin_table("descriptions").get(detect_known_source(feature_names) or "", {})
    if path is not None:
        descriptions |= _read_description_file(path, feature_names)
    return {name: descriptions[name] for name in feature_names if descriptions.get(name)}


def detect_known_source(feature_names: Collection[str]) -> str | None:
    """Return the data set or sensor whose built-in descriptions cover over half of `feature_names`, or None."""
    match_counts = {
        source: len(descriptions.keys() & feature_names)
        for source, descriptions in load_builtin_table("descriptions").items()
    }
    best_source = max(match_counts, key=match_counts.__getitem__)
    return best_source if match_counts[best_source] > len(feature_names) / 2 else None


def _read_description_file(path: Path, feature_names: Collection[str]) -> dict[str, str]:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise ValueError("the file is over 1 MB")
        text = content.decode(json.detect_encoding(content), "replace")
        entries = _parse_json(text) if text.lstrip().startswith(("{", "[")) else _parse_delimited_text(text)
    except (OSError, ValueError, RecursionError, csv.Error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read the descriptions file {path}: {reason}") from error
    descriptions_by_key = {
        _to_lookup_key(name): " ".join(description.split())[:_MAX_DESCRIPTION_LENGTH] for name, description in entries
    }
    descriptions = {
        name: description for name in feature_names if (description := descriptions_by_key.get(_to_lookup_key(name)))
    }
    if not descriptions:
        listed_names = ", ".join(list(feature_names)[:_MAX_NAMES_IN_ERROR])
        raise InputError(f"{path} describes none of the features, which are {listed_names}")
    log.info("%s describes %d of %d features", path.name, len(descriptions), len(feature_names))
    return descriptions


def _parse_json(text: str) -> list[tuple[str, str]]:
    document = json.loads(text)
    if not isinstance(document, dict) or not all(isinstance(value, str) for value in document.values()):
        raise ValueError('JSON must be one object, such as {"dur": "Seconds that the flow lasted"}')
    return list(document.items())


def _parse_delimited_text(text: str) -> list[tuple[str, str]]:
    """Return the (name, description) rows after the header, using the first delimiter that yields a header row."""
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            header = [normalize_name(cell) for cell in row]
            name_index = _find_column(header, _NAME_HEADERS)
            description_index = _find_column(header, _DESCRIPTION_HEADERS)
            if name_index is not None and description_index is not None:
                last_index = max(name_index, description_index)
                return [(cells[name_index], cells[description_index]) for cells in reader if len(cells) > last_index]
    raise ValueError("expected JSON, or a table whose header row has the columns name and description")


def _find_column(header: list[str], accepted_names: Sequence[str]) -> int | None:
    """Return the index in `header` of the first of `accepted_names` that it contains."""
    return next((header.index(name) for name in accepted_names if name in header), None)


def _to_lookup_key(name: str) -> str:
    """Return `name` without separators, because a name in UNSW-NB15's official feature list contains a space."""
    return normalize_name(name).replace("_", "")
