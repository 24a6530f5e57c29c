"""A clock for timing LLM calls. Each thread has its own, which stops while the thread waits for a slot."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class _ThreadState(threading.local):
    paused_seconds = 0.0


_thread_state = _ThreadState()


def read_call_clock() -> float:
    """Return monotonic seconds, less those that the calling thread has spent waiting for slots."""
    return time.monotonic() - _thread_state.paused_seconds


@contextmanager
def pause_call_clock() -> Iterator[None]:
    """Stop the calling thread's clock for the duration of the block."""
    start_time = time.monotonic()
    try:
        yield
    finally:
        _thread_state.paused_seconds += time.monotonic() - start_time
