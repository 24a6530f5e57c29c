import pytest

from flowsieve.flows.parsers import detect_delimiter, split_cells


@pytest.mark.parametrize(("line", "expected"), [("a;b;1,5", ";"), ("a|b", "|"), ("a;b\tc", "\t"), ("a", ",")])
def test_detect_delimiter_returns_most_frequent_candidate(line, expected):
    assert detect_delimiter(line) == expected


def test_detect_delimiter_breaks_ties_by_candidate_order():
    assert detect_delimiter("a;b\tc", candidates=",;\t|") == ";"


def test_split_cells_strips_quotes_and_whitespace():
    assert split_cells('a ; "b;c";', ";") == ["a", "b;c", ""]
