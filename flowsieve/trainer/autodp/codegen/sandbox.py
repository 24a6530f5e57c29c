"""The client of the subprocess in which generated code runs. worker.py is the server."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from pydantic import TypeAdapter, ValidationError

from flowsieve.common import FlowsieveError, InputError
from flowsieve.trainer.autodp.codegen.static_validation import quote_source_line
from flowsieve.trainer.autodp.codegen.syscall_filter import compile_syscall_filter

_CPU_LIMIT_SECONDS = 10
_TIMEOUT_SECONDS = 100.0
"""The wall-clock limit, for code that blocks. It is far above the CPU limit, because a busy machine delays any code."""
_MEMORY_LIMIT_MEGABYTES = 1024
_WORKER_PATH = Path(__file__).with_name("worker.py")


@dataclass(frozen=True)
class LibraryCall:
    """One run of a sampler, a forest or an MI estimate."""

    name: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class CallResult:
    """The outcome of one call. It comes from generated code, so the structure of its values is untrusted.

    Attributes:
        error: The diagnostic of a call that raised or exceeded a limit; otherwise None.
        error_line_number: The line of generated code that raised, if any. `error` quotes it.
        return_value: As JSON values.
        has_mutated_arguments: Whether the arguments differ after the call.
        library_calls: In the order in which the function made them.
    """

    error: str | None = None
    error_line_number: int | None = None
    return_value: Any = None
    has_mutated_arguments: bool = False
    library_calls: Sequence[LibraryCall] = ()


@dataclass(frozen=True)
class Sandbox:
    """A connection to the worker. The limits apply to each call."""

    request_pipe: IO[str]
    response_pipe: IO[str]
    cpu_limit_seconds: int = _CPU_LIMIT_SECONDS
    timeout_seconds: float = _TIMEOUT_SECONDS
    memory_limit_megabytes: int = _MEMORY_LIMIT_MEGABYTES

    def call_function(self, code: str, function_name: str, arguments: Sequence[Any]) -> CallResult:
        """Run the module `code` in a new process, and call its `function_name` with the JSON values `arguments`.

        Raises:
            FlowsieveError: The worker has exited.
        """
        request = {
            "code": code,
            "function_name": function_name,
            "arguments": arguments,
            "cpu_limit_seconds": self.cpu_limit_seconds,
            "timeout_seconds": self.timeout_seconds,
            "memory_limit_megabytes": self.memory_limit_megabytes,
        }
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self.request_pipe)
        response = self.response_pipe.readline()
        if not response:
            raise FlowsieveError("The subprocess that validates generated code has exited; train without --codegen")
        try:
            result = TypeAdapter(CallResult).validate_json(response)
        except ValidationError:
            return CallResult(error="its result is malformed or too deeply nested")
        if result.error:
            return replace(result, error=result.error + quote_source_line(code, result.error_line_number))
        return result


@contextmanager
def open_sandbox() -> Iterator[Sandbox]:
    """Start the worker with an empty environment and an empty working directory, and kill it on exit.

    Raises:
        InputError: This machine cannot confine the code, which is then never run.
    """
    if sys.platform != "linux":
        raise InputError(f"--codegen needs Linux to confine generated code, and this platform is {sys.platform}")
    command = [sys.executable, "-I", "-B", str(_WORKER_PATH), compile_syscall_filter().hex()]
    with (
        tempfile.TemporaryDirectory(prefix="flowsieve-") as working_directory,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={}, cwd=working_directory, text=True, bufsize=1
        ) as process,
    ):
        assert process.stdin and process.stdout
        try:
            sandbox = Sandbox(process.stdin, process.stdout)
            if sandbox.call_function("def probe(): pass", "probe", []).error:
                raise InputError("--codegen needs a kernel that permits seccomp filters, and this one refused ours")
            yield sandbox
        finally:
            process.kill()
