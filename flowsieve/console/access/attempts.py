"""The limit on the rate of failed authentication attempts."""

import ipaddress
import logging
import math
from dataclasses import dataclass

from cachetools import TTLCache
from fastapi import HTTPException, Request, status

from flowsieve.common import Clock
from flowsieve.console.settings import parse_ip_address

log = logging.getLogger(__name__)

MAX_FAILURES = 20
WINDOW_SECONDS = 60
_MAX_CLIENTS = 10_000
_IPV6_CLIENT_PREFIX = 64


@dataclass
class _Window:
    end_time: float
    failure_count: int = 0


class AttemptLimiter:
    """Allows each client `MAX_FAILURES` failures in `WINDOW_SECONDS`. Use it from the event loop only."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._windows: TTLCache[str, _Window] = TTLCache(_MAX_CLIENTS, WINDOW_SECONDS, clock)

    def verify_allowed(self, request: Request) -> None:
        """Raise HTTPException if the client has reached the limit, even if this attempt would succeed."""
        window = self._windows.get(_get_client_key(request))
        if window and window.failure_count >= MAX_FAILURES:
            delay_seconds = max(1, math.ceil(window.end_time - self._clock()))
            raise HTTPException(
                status.HTTP_429_TOO_MANY_REQUESTS,
                f"Too many failed attempts. Try again in {delay_seconds} s",
                headers={"Retry-After": str(delay_seconds)},
            )

    def record_failure(self, request: Request) -> None:
        client_key = _get_client_key(request)
        window = self._windows.setdefault(client_key, _Window(self._clock() + WINDOW_SECONDS))
        window.failure_count += 1
        if window.failure_count == MAX_FAILURES:
            log.warning("Refusing authentication from %s after %d failed attempts", client_key, MAX_FAILURES)


def _get_client_key(request: Request) -> str:
    """Return the peer's address, or the range of addresses that one machine can choose from."""
    address = parse_ip_address(request.client.host) if request.client else None
    if address is None or address.is_loopback:
        return "loopback"
    if address.version == 6:
        return str(ipaddress.IPv6Network((int(address), _IPV6_CLIENT_PREFIX), strict=False))
    return str(address)
