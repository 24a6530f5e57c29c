"""The deadline, progress display and Ctrl-C handling of a training run."""

import logging
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from flowsieve.common import Throttle

log = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 10


class ProgressDisplay:
    """Shows progress on `progress_bar`, or in throttled log messages if it is None."""

    def __init__(self, progress_bar: Progress | None = None) -> None:
        self._progress_bar = progress_bar
        self._task_id = progress_bar.add_task("Training", total=1, remaining="") if progress_bar else None
        self._log_throttle = Throttle(_LOG_INTERVAL_SECONDS)
        self._log_throttle.restart_interval()  # a short run logs no progress

    def show_progress(self, description: str, completed_fraction: float, remaining_seconds: float) -> None:
        """Show `description` with the estimate `remaining_seconds`, and on a terminal `completed_fraction`."""
        remaining = f"about {math.ceil(remaining_seconds)} s left"
        if self._progress_bar and self._task_id is not None:
            self._progress_bar.update(
                self._task_id, description=description, completed=completed_fraction, remaining=remaining
            )
        elif self._log_throttle.try_acquire():
            log.info("%s: %s", description, remaining)


@dataclass(frozen=True)
class TrainingClock:
    """A deadline for a stage of training. `start_time` and `deadline` are values of `time.monotonic`."""

    start_time: float = field(default_factory=time.monotonic)
    deadline: float = math.inf
    interrupt_event: threading.Event = field(default_factory=threading.Event)
    """Set by the first Ctrl-C. A stage that can stop early then returns its best result so far."""
    display: ProgressDisplay = field(default_factory=ProgressDisplay)

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    @property
    def remaining_seconds(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def is_expired(self) -> bool:
        """Whether the deadline has passed or the user has pressed Ctrl-C."""
        return self.remaining_seconds <= 0 or self.interrupt_event.is_set()

    def reserve_time(self, seconds: float) -> Self:
        """Return a clock whose deadline is `seconds` earlier, which leaves that time for later stages."""
        return replace(self, deadline=self.deadline - seconds)

    def allocate_fraction(self, fraction: float) -> Self:
        """Return a clock that expires after `fraction` of the remaining time, or never if there is no deadline."""
        return replace(self, deadline=time.monotonic() + fraction * self.remaining_seconds)

    def report_progress(self, description: str, estimated_seconds: float) -> None:
        """Show the current stage's `description`, and `estimated_seconds` as the time left in the entire run."""
        remaining_seconds = max(0, min(estimated_seconds, self.remaining_seconds))
        completed_fraction = self.elapsed_seconds / (self.elapsed_seconds + remaining_seconds)
        self.display.show_progress(description, completed_fraction, remaining_seconds)


@contextmanager
def start_training_clock(budget_seconds: float | None, start_time: float | None = None) -> Iterator[TrainingClock]:
    """Yield a clock that displays progress and, in the main thread, handles SIGINT.

    Args:
        budget_seconds: The time from `start_time` to the deadline. None means no deadline.
        start_time: A value of `time.monotonic`. The default is the current time.
    """
    start_time = time.monotonic() if start_time is None else start_time
    with ExitStack() as stack:
        progress_bar = stack.enter_context(_create_progress_bar()) if sys.stderr.isatty() else None
        deadline = start_time + (budget_seconds or math.inf)
        clock = TrainingClock(start_time, deadline, display=ProgressDisplay(progress_bar))

        def handle_interrupt(_signal_number: int, _frame: FrameType | None) -> None:
            if clock.interrupt_event.is_set():
                raise KeyboardInterrupt
            clock.interrupt_event.set()
            log.warning("Interrupted: finishing with the best model so far. Press Ctrl-C again to abort.")

        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGINT, handle_interrupt)
            stack.callback(signal.signal, signal.SIGINT, previous_handler)
        yield clock


def _create_progress_bar() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[remaining]}")
    return Progress(*columns, console=Console(stderr=True), transient=True)
