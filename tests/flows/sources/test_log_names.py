"""The names of rotated logs."""

import pytest

from flowsieve.flows.sources import strip_rotation_suffixes


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("conn.log.12.zst", "conn.log"),
        ("conn.10:00:00-11:00:00.log.gz", "conn.log"),
        ("conn-26-01-01_10.00.00.log", "conn.log"),
        ("conn__2026-01-01-10-00-00__2026-01-01-11-00-00__.log", "conn.log"),
        ("eve.json-20260101.gz", "eve.json"),
        ("eve.json.1767225600", "eve.json"),
        ("eve.7.json.1", "eve.json"),
        ("day-1.csv", "day-1.csv"),
        ("2026.csv", "2026.csv"),
    ],
)
def test_strip_rotation_suffixes_returns_log_name(name, expected):
    assert strip_rotation_suffixes(name) == expected
