"""Opening the LLM of an analysis, so that an invalid name fails at once and a server's outage delays nothing."""

import logging
import os
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from flowsieve.common import FlowsieveError, InputError
from flowsieve.common.http import Backoff
from flowsieve.llm import CONTEXT_TOKENS, Llm, open_llm
from flowsieve.presentation import escape_unprintable
from flowsieve.router.summaries import IncidentSummarizer, SiteNotes, SummaryScheduler

log = logging.getLogger(__name__)

_START_TIMEOUT = 2.0
"""Seconds that the analysis waits for a server's first response before it begins without it."""


@dataclass(frozen=True)
class LlmSettings:
    """The arguments of `open_llm` and of `IncidentSummarizer`."""

    spec: str | os.PathLike[str]
    timeout: float
    thread_count: int | None = None
    slot_count: int | None = None
    site_notes_path: Path | None = None
    send_addresses: bool = False


class LlmConnection:
    """A summary scheduler that becomes available when its LLM does. Use it as a context manager.

    A model file is opened by the constructor, and a server from a background thread.

    Args:
        settings: Names the LLM.
        is_live: Whether the run has no end. If so, an unavailable server is retried, and failures are logged as they
            occur.

    Attributes:
        scheduler: None until the LLM is open.
        error: Why the LLM is not open, once that has been logged.

    Raises:
        InputError: `settings` names no LLM, or unreadable site notes.
    """

    def __init__(self, settings: LlmSettings, is_live: bool = False) -> None:
        self.scheduler: SummaryScheduler | None = None
        self.error: FlowsieveError | None = None
        self.llm: Llm | None = None
        self._settings = settings
        self._is_live = is_live
        self._site_notes = SiteNotes(settings.site_notes_path) if settings.site_notes_path else None
        self._lock = threading.Lock()  # guards the attributes below, and the assignment of `llm` and `error`
        self._is_starting = True
        self._close_event = threading.Event()
        self._attempt_event = threading.Event()
        if os.fspath(settings.spec).lower().startswith(("http://", "https://")):
            self._start_connecting()
        else:
            self._open_llm()
            self._attempt_event.set()

    def wait_for_first_attempt(self, timeout: float) -> bool:
        """Return whether the first attempt to open the LLM has ended, waiting up to `timeout` seconds for that."""
        return self._attempt_event.wait(timeout)

    def close(self) -> None:
        with self._lock:
            self._close_event.set()
        if self.scheduler is not None:
            self.scheduler.close()
        if self.llm:
            self.llm.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_connecting(self) -> None:
        threading.Thread(target=self._connect_to_server, name="llm-connection", daemon=True).start()
        self.wait_for_first_attempt(_START_TIMEOUT)
        with self._lock:
            self._is_starting = False
            if isinstance(self.error, InputError):
                raise self.error

    def _connect_to_server(self) -> None:
        backoff = Backoff(initial_delay=1, max_delay=30)
        while True:
            try:
                self._open_llm()
            except FlowsieveError as error:
                self._record_error(error)
            finally:
                self._attempt_event.set()
            is_final = self.llm or not self._is_live or isinstance(self.error, InputError)
            if is_final or self._close_event.wait(backoff.record_failure()):
                return

    def _open_llm(self) -> None:
        settings = self._settings
        llm = open_llm(
            settings.spec,
            timeout=settings.timeout,
            context_tokens=CONTEXT_TOKENS,
            thread_count=settings.thread_count,
            slot_count=settings.slot_count,
        )
        summarizer = IncidentSummarizer(llm, self._site_notes, send_addresses=settings.send_addresses)
        with self._lock:
            if self._close_event.is_set():
                llm.close()
                return
            if self.error:
                log.info("The LLM server is available now")
            self.llm, self.error = llm, None
            self.scheduler = SummaryScheduler(summarizer, log_failures=self._is_live)

    def _record_error(self, error: FlowsieveError) -> None:
        """Log the first error and any InputError, unless the constructor is going to raise it."""
        is_input_error = isinstance(error, InputError)
        with self._lock:
            is_new = self.error is None or is_input_error
            if is_new and not (self._close_event.is_set() or (self._is_starting and is_input_error)):
                ending = " until it is available" if self._is_live and not is_input_error else ""
                log.warning("Warning: %s. Incidents get no summaries%s.", escape_unprintable(str(error)), ending)
            self.error = error
