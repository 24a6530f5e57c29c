"""Detecting the delimiter of a line of CSV or a related format, and splitting the line."""

import csv

DELIMITERS = ",\t;|"
SPACE_DELIMITER = " "
"""A run of spaces is one delimiter, so a cell is empty only if it is quoted."""


def detect_delimiter(line: str, candidates: str = DELIMITERS) -> str:
    """Return the character of `candidates` that occurs most often in `line`. The earlier candidate wins a tie."""
    return max(candidates, key=line.count)


def split_cells(line: str, delimiter: str) -> list[str]:
    """Return the cells of `line`, without quotes and surrounding whitespace; raise csv.Error if it is malformed."""
    if delimiter == SPACE_DELIMITER:
        line = line.strip()
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
