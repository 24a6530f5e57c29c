"""Downloading one large file over HTTP, with resumption and progress on standard error."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import httpx
from rich import progress
from rich.console import Console

from flowsieve.common import format_bytes
from flowsieve.common.http import Deadline, HttpClient, TransportError, call_with_retries, create_download_deadline

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 4
RETRY_PERIOD = 120
"""Seconds from a request's first attempt to the start of its last."""
_LOGGED_STEP_COUNT = 5


class DownloadRequest(NamedTuple):
    """A file of `size` bytes at `url`. The transfer is interrupted unless 32 KiB arrive every `timeout` seconds."""

    url: httpx.URL
    headers: Mapping[str, str]
    size: int
    timeout: float


def download_file(client: HttpClient, request: DownloadRequest, path: Path) -> None:
    """Append to `path` the bytes that it lacks, and sync it to disk.

    Raises:
        HttpError: A failure is permanent, or `MAX_ATTEMPTS` consecutive attempts did not make the file longer.
    """
    with path.open("ab") as file, _show_progress(file.tell(), request.size) as report_progress:

        def extend_file() -> None:
            previous_size = file.tell()
            try:
                _append_response(client, request, file, report_progress)
            except TransportError:
                if file.tell() <= previous_size:
                    raise

        while file.tell() < request.size:
            call_with_retries(extend_file, Deadline(RETRY_PERIOD), max_attempts=MAX_ATTEMPTS)
        file.flush()
        os.fsync(file.fileno())


def _append_response(
    client: HttpClient, request: DownloadRequest, file: BinaryIO, report_progress: Callable[[int], None]
) -> None:
    headers = {**request.headers, "accept-encoding": "identity"}
    if file.tell():
        headers["range"] = f"bytes={file.tell()}-"
    deadline = create_download_deadline(request.timeout)
    with client.stream("GET", request.url, deadline, follow_redirects=True, headers=headers) as response:
        response.raise_for_status()
        # A server that ignores Range sends the file from its start.
        duplicate_count = 0 if response.status == httpx.codes.PARTIAL_CONTENT else file.tell()
        for chunk in response.iter_body(request.size - file.tell() + duplicate_count):
            file.write(chunk[duplicate_count:])
            duplicate_count = max(0, duplicate_count - len(chunk))
            report_progress(file.tell())
    if file.tell() < request.size:
        raise TransportError(f"the response ended after {file.tell():,} of {request.size:,} bytes")


@contextmanager
def _show_progress(initial_size: int, total_size: int) -> Iterator[Callable[[int], None]]:
    """Yield a function of the bytes received, which draws a bar on a terminal and otherwise logs a few lines."""
    if initial_size:
        log.info("Resuming after %s", format_bytes(initial_size))
    if sys.stderr and sys.stderr.isatty():
        columns = (
            progress.BarColumn,
            progress.DownloadColumn,
            progress.TransferSpeedColumn,
            progress.TimeRemainingColumn,
        )
        console = Console(stderr=True)
        with progress.Progress(*(column() for column in columns), console=console, redirect_stdout=False) as bar:
            task_id = bar.add_task("", total=total_size, completed=initial_size)
            yield lambda size: bar.update(task_id, completed=size)
        return
    logged_step = _LOGGED_STEP_COUNT * initial_size // total_size

    def log_progress(size: int) -> None:
        nonlocal logged_step
        if (step := _LOGGED_STEP_COUNT * size // total_size) > logged_step:
            log.info("Downloaded %d%% of %s", 100 * size // total_size, format_bytes(total_size))
            logged_step = step

    yield log_progress
