"""Showing on standard error that a long run is advancing."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from flowsieve.analysis.result import ProgressCallback
from flowsieve.common import Clock, Throttle, format_count

_LINE_INTERVAL_SECONDS = 15.0


@contextmanager
def show_progress(clock: Clock = time.monotonic) -> Iterator[ProgressCallback]:
    """Yield a callback that draws a transient bar on a terminal, and otherwise prints an occasional line."""
    if not sys.stderr.isatty():
        yield _create_line_printer(clock)
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=4) as bar:
        task = bar.add_task("Reading", total=None)

        def update_bar(flow_count: int, fraction: float | None) -> None:
            total = None if fraction is None else 1
            bar.update(task, description=format_count(flow_count, "flow"), total=total, completed=fraction)

        yield update_bar


def _create_line_printer(clock: Clock) -> ProgressCallback:
    throttle = Throttle(_LINE_INTERVAL_SECONDS, clock)
    throttle.restart_interval()

    def print_line(flow_count: int, fraction: float | None) -> None:
        if throttle.try_acquire():
            share = "" if fraction is None else f", {fraction:.0%} of the input"
            print(f"Read {format_count(flow_count, 'flow')}{share}", file=sys.stderr)

    return print_line
