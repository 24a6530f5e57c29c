"""The time zones in which a sensor's local times are read."""

import difflib
import os
import re
from datetime import UTC, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from flowsieve.common import InputError

MACHINE_TIMEZONE = "local"
"""The name of the zone that `TZ` or `/etc/localtime` gives."""

_OFFSET_PATTERN = re.compile(r"(?:UTC|GMT)?([+-])(\d\d?)(?::?([0-5]\d))?", re.ASCII | re.IGNORECASE)
_MAX_OFFSET = timedelta(hours=14)
_MAX_QUOTED_CHARACTERS = 60


def load_timezone(name: str) -> tzinfo | None:
    """Return the zone `name`, or None, which `datetime` takes for the C library's local time.

    Args:
        name: An IANA name in any letter case, `UTC`, an offset such as `+02:00`, or MACHINE_TIMEZONE.

    Raises:
        InputError: `name` is none of those.
    """
    if name.lower() == MACHINE_TIMEZONE:
        # On a system without zone files, the C library would silently take a name in TZ for UTC.
        return _find_iana_timezone(os.environ.get("TZ", "").removeprefix(":"))
    return _load_named_timezone(name)


def get_machine_zone_key(name: str | None) -> str | None:
    """Return what a cache of results for the zone `name` must add to its keys, since a process can change `TZ`."""
    return os.environ.get("TZ") if name and name.lower() == MACHINE_TIMEZONE else None


@lru_cache(maxsize=64)
def _load_named_timezone(name: str) -> tzinfo:
    if name.upper() in ("UTC", "Z"):
        return UTC
    if match := _OFFSET_PATTERN.fullmatch(name):
        sign, hours, minutes = match.groups()
        if (offset := timedelta(hours=int(hours), minutes=int(minutes or 0))) <= _MAX_OFFSET:
            return timezone(-offset if sign == "-" else offset)
    if zone := _find_iana_timezone(name):
        return zone
    known_names = {known_name.lower(): known_name for known_name in available_timezones()}
    if name.lower() in known_names:
        return ZoneInfo(known_names[name.lower()])
    name = name[:_MAX_QUOTED_CHARACTERS]
    similar_names = difflib.get_close_matches(name.lower(), known_names, n=1, cutoff=0.7)
    suggestion = f". Did you mean {known_names[similar_names[0]]}?" if similar_names else ""
    raise InputError(
        f"Unknown time zone {name!r}: expected an IANA name such as Europe/Berlin, an offset such as +02:00, "
        f"UTC or {MACHINE_TIMEZONE}{suggestion}"
    )


@lru_cache(maxsize=64)
def _find_iana_timezone(name: str) -> ZoneInfo | None:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        return None
