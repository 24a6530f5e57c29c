"""The lifetime of the fetching client."""

import gc
import weakref

from flowsieve.kafka.fetcher import Fetcher


def test_closed_fetcher_is_freed_without_garbage_collection(broker):
    """Its client holds a thread-local storage key until then, and a process has only 1,024."""
    gc.disable()
    try:
        fetcher = Fetcher(broker, "group")
        reference = weakref.ref(fetcher)
        fetcher.close()
        del fetcher
        assert reference() is None
    finally:
        gc.enable()
