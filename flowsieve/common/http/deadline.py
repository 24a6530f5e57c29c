"""Total time limits. A socket timeout is no substitute, because every received byte restarts it."""

import math
import time
from collections.abc import Callable

DOWNLOAD_TIMEOUT = 30.0
DOWNLOAD_PROGRESS_BYTES = 32 << 10


class Deadline:
    """The time by which one or more requests must have finished.

    Args:
        timeout: Seconds from now.
        progress_bytes: The timeout restarts whenever this many body bytes have arrived. Together with a size limit,
            that bounds a download's total time without failing a slow link.
        clock: Returns monotonic seconds.
    """

    def __init__(
        self, timeout: float, progress_bytes: float = math.inf, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._timeout = timeout
        self._progress_bytes = progress_bytes
        self._clock = clock
        self._expiry_time = clock() + timeout
        self._byte_count = 0

    @property
    def remaining_seconds(self) -> float:
        return max(0.0, self._expiry_time - self._clock())

    def record_progress(self, byte_count: int) -> None:
        """Count `byte_count` received body bytes, and restart the timeout once they total `progress_bytes`."""
        self._byte_count += byte_count
        if self._byte_count >= self._progress_bytes:
            self._byte_count = 0
            self._expiry_time = self._clock() + self._timeout

    def postpone_expiry(self, seconds: float) -> None:
        """Exclude `seconds` that have passed from the timeout."""
        self._expiry_time += seconds

    def describe_expiry(self) -> str:
        """Return the error message for a request that exceeded this deadline."""
        if math.isinf(self._progress_bytes):
            return f"no complete response within {self._timeout:g} s"
        return f"fewer than {self._progress_bytes:,} bytes received in {self._timeout:g} s"


def create_download_deadline(timeout: float = DOWNLOAD_TIMEOUT) -> Deadline:
    """Return a deadline that requires 32 KiB every `timeout` seconds, which by default is about 1 KiB/s."""
    return Deadline(timeout, DOWNLOAD_PROGRESS_BYTES)
