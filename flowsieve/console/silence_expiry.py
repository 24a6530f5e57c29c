"""Ending expired silences, which no other process does if only `analyze` writes to the store."""

import logging
import threading

from flowsieve.common import FlowsieveError
from flowsieve.store import Store, end_expired_silences

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 2


def run_silence_expiry(store: Store, stop_event: threading.Event) -> None:
    """End expired silences now and every few seconds, until `stop_event` is set."""
    while not stop_event.is_set():
        try:
            end_expired_silences(store)
        except FlowsieveError as error:
            log.debug("Cannot end expired silences: %s", error)  # requests and /health report the outage
        stop_event.wait(_INTERVAL_SECONDS)
