"""Hot reload: replacing a loaded value when its files change, and keeping the last good value when a load fails."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from flowsieve.common.throttle import Clock, Throttle

_Value = TypeVar("_Value")


class FileVersion(NamedTuple):
    change_time: float
    """The status change time, which every write, rename and change of permissions updates, whatever the tool."""
    size: int
    inode: int


def get_file_version(path: Path) -> FileVersion | None:
    """Return the version of the file at `path`, or None unless it is a regular file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return FileVersion(status.st_ctime, status.st_size, status.st_ino) if path.is_file() else None


def is_file_settled(path: Path, settle_time: float) -> bool:
    """Return False if `path` changed in the last `settle_time` seconds, and so may be partly written."""
    version = get_file_version(path)
    return version is None or not 0 <= time.time() - version.change_time < settle_time


class Reloader(Generic[_Value]):
    """Holds the last value that loaded successfully. Files are polled, which also works on network file systems.

    Args:
        load: Reads the files and returns the value. An error in the first load propagates from the constructor.
        get_version: Returns an object that compares unequal once the files have changed.
        poll_interval: Minimum seconds between calls of `get_version`.
        is_settled: Returns False to postpone a load until a later poll.
        in_background: Whether reloads run in a separate thread, so that `poll_for_update` never waits for one.
        clock: Measures `poll_interval`.

    Attributes:
        current: The value in use.
        error: Why the latest reload failed, or None if it succeeded.
    """

    def __init__(
        self,
        load: Callable[[], _Value],
        get_version: Callable[[], object],
        poll_interval: float = 0,
        *,
        is_settled: Callable[[], bool] = lambda: True,
        in_background: bool = False,
        clock: Clock = time.monotonic,
    ) -> None:
        self._load = load
        self._get_version = get_version
        self._is_settled = is_settled
        self._executor = ThreadPoolExecutor(1) if in_background else None
        self._pending_load: Future[_Value] | None = None
        self._poll_throttle = Throttle(poll_interval, clock)
        self._poll_throttle.restart_interval()
        self._version = get_version()  # read before the load, so that a change during the load is not missed
        self.current = load()
        self.error: Exception | None = None

    @property
    def is_loading(self) -> bool:
        return self._pending_load is not None

    def poll_for_update(self, accept: Callable[[_Value], _Value] = lambda candidate: candidate) -> bool:
        """Return True if a reload finished during this call; `error` then tells whether it failed.

        This is cheap enough to call for every batch. A version that failed is not retried until the files change again.

        Args:
            accept: Receives a newly loaded value on the calling thread. It returns the value to use, or raises to
                refuse it.
        """
        load = self._take_due_load()
        if load is None:
            return False
        try:
            self.current = accept(load())
        except Exception as error:  # noqa: BLE001 - no file that a user publishes may stop a running service
            self.error = error
        else:
            self.error = None
        return True

    def _take_due_load(self) -> Callable[[], _Value] | None:
        """Return a function that gives the new value, or None if there is no change or a background load is running."""
        if self._pending_load is None and self._detect_change():
            if self._executor is None:
                return self._load
            self._pending_load = self._executor.submit(self._load)
        if self._pending_load is None or not self._pending_load.done():
            return None
        finished_load = self._pending_load
        self._pending_load = None
        return finished_load.result

    def _detect_change(self) -> bool:
        if not self._poll_throttle.try_acquire():
            return False
        version = self._get_version()
        if version == self._version or not self._is_settled():
            return False
        self._version = version
        return True
