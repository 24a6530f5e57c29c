"""Text formatting that messages share."""

_BYTE_UNITS = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
_TIME_UNITS = (("days", 86400), ("h", 3600), ("min", 60))


def format_count(count: float, noun: str) -> str:
    """Return `count` followed by the singular or plural of `noun`, such as `1 flow` or `1,000 flows`."""
    suffix = "" if count == 1 else "s"
    return f"{count:,.0f} {noun}{suffix}"


def format_duration(seconds: float) -> str:
    """Return `seconds` in the largest unit of which there are at least two, such as `90 s` or `2.5 h`."""
    unit, unit_seconds = next(((unit, size) for unit, size in _TIME_UNITS if seconds >= 2 * size), ("s", 1))
    return f"{_format_number(seconds / unit_seconds)} {unit}"


def format_bytes(byte_count: float) -> str:
    """Return `byte_count` in decimal units, such as `1.2 GB`."""
    unit, unit_bytes = next(((unit, size) for unit, size in _BYTE_UNITS if byte_count >= size), ("bytes", 1))
    return f"{_format_number(byte_count / unit_bytes)} {unit}"


def format_share(share: float) -> str:
    """Return `share` as a whole percentage that is 100% only if nothing is left out."""
    return f"{min(share, 0.99) if share < 1 else share:.0%}"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"
