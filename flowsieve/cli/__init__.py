"""The command line: option parsing and wiring only.

Each public module is the command of the same name. Its `run_command` function imports what it needs when it runs, so
that the other commands start quickly. Each sub-package is a group of commands.
"""

import gc
import logging
import os
import sys
from typing import Annotated, TextIO

import typer

from flowsieve.cli._registration import build_app
from flowsieve.common import FlowsieveError

__all__ = ["create_app", "main"]

_GC_THRESHOLD = 100_000
"""Imports create many long-lived objects and batches many short-lived ones. The default threshold rescans both."""


class _StderrHandler(logging.StreamHandler[TextIO]):
    """Writes to the current `sys.stderr`, which a progress bar replaces so that lines appear above it."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


def create_app() -> typer.Typer:
    """Return the application with every command."""
    app = build_app(sys.modules[__name__], "A streaming network intrusion detector.")
    app.callback()(_declare_global_options)
    return app


def main() -> None:
    """Run the command in `sys.argv`. An expected error exits with one line on standard error and no traceback."""
    gc.set_threshold(_GC_THRESHOLD)
    logging.basicConfig(format="%(message)s", handlers=[_StderrHandler()])
    logging.getLogger("flowsieve").setLevel(logging.INFO)
    try:
        if sys.stdout:  # a service may run with standard output closed
            _make_stdout_line_buffered()
        create_app()(prog_name="flowsieve")
    except FlowsieveError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        print(f"Error: {error}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # a full disk would fail the last flush too
        sys.exit(1)
    finally:
        gc.freeze()  # skips the final collection, which takes 0.2 s


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"flowsieve {version('flowsieve')}")
        raise typer.Exit


def _declare_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """The options that precede a command's name. Each acts in its own callback."""


def _make_stdout_line_buffered() -> None:
    """Replace `sys.stdout` with a line-buffered stream, so that a failed or short write raises OSError in the command.

    With PYTHONUNBUFFERED, Python's own stream ignores a short write. Without it, a write can fail after `main` returns.
    """
    stdout = sys.stdout
    sys.stdout = open(stdout.fileno(), "w", 1, stdout.encoding, stdout.errors, closefd=False)  # noqa: SIM115
