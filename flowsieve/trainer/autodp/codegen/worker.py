"""The subprocess that runs generated code. It is a standalone script, and imports nothing from flowsieve.

It loads the libraries once, and then forks for each request, so that each call starts from a clean state and can be
killed separately. Its argument is the seccomp filter for those forks, in hexadecimal. Requests on standard input and
responses on standard output are JSON lines; sandbox.py has their fields. A response's `error` becomes part of the
repair prompt.
"""

import ctypes
import importlib
import json
import os
import pkgutil
import resource
import select
import signal
import struct
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_MAX_RESPONSE_BYTES = 8 << 20
_READ_BYTES = 1 << 16
_MAX_EXCEPTION_LENGTH = 300
_BYTES_PER_MEGABYTE = 1 << 20
_STANDARD_STREAM_DESCRIPTORS = (0, 1, 2)
_CODE_FILE_NAME = "<generated>"

# A confined process cannot open a module's file, so whatever the libraries import on first use is imported in advance.
_PRELOADED_PACKAGES = ("pandas.core", "pandas.io.formats")
_PRELOADED_MODULES = ("numpy.char", "numpy.ma", "numpy.rec", "numpy.strings")

# From <linux/prctl.h>, <linux/seccomp.h> and <linux/filter.h>.
_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_BPF_INSTRUCTION_BYTES = 8

_library_calls: list[dict[str, Any]] = []


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the trainer handles Ctrl-C
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    syscall_filter = bytes.fromhex(sys.argv[1])
    warnings.simplefilter("ignore")
    _load_libraries()
    for line in sys.stdin:
        print(_run_in_child_process(json.loads(line), syscall_filter), flush=True)


def _load_libraries() -> None:
    import pandas as pd
    from imblearn.base import BaseSampler
    from sklearn import ensemble, feature_selection

    for name in _PRELOADED_MODULES:
        importlib.import_module(name)
    for name in _PRELOADED_PACKAGES:
        for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
            if "numba" not in module.name:
                with suppress(ImportError):  # the module needs an optional dependency
                    importlib.import_module(module.name)
    pd.set_option("mode.string_storage", "python")  # Arrow strings crash under the resource limits
    _warm_up_estimators()
    BaseSampler.fit_resample = _record_calls(BaseSampler.fit_resample)
    ensemble.RandomForestClassifier.fit = _record_calls(ensemble.RandomForestClassifier.fit)
    feature_selection.mutual_info_classif = _record_calls(feature_selection.mutual_info_classif)


def _warm_up_estimators() -> None:
    """Run each allowed estimator once, because a first run imports modules and reads files to find the thread pools."""
    import pandas as pd
    from imblearn import combine, over_sampling, under_sampling
    from sklearn import ensemble, feature_selection, neighbors, preprocessing

    frame = pd.DataFrame({"number": [float(index) for index in range(30)]})
    labels = pd.Series(["a", "b", "a", "c", "a"] * 6)
    for transformer in (preprocessing.StandardScaler(), preprocessing.OneHotEncoder(), preprocessing.TargetEncoder()):
        transformer.fit_transform(frame, labels)
    preprocessing.TargetEncoder().fit(labels.to_frame(), labels).transform(labels.to_frame())
    for sampler in (over_sampling.RandomOverSampler(), under_sampling.RandomUnderSampler(), combine.SMOTETomek()):
        sampler.fit_resample(frame, labels)
    ensemble.RandomForestClassifier(1, class_weight="balanced_subsample").fit(frame, labels)
    feature_selection.mutual_info_classif(frame, labels)
    neighbors.NearestNeighbors(n_neighbors=1, algorithm="brute").fit(frame).kneighbors(frame)


def _record_calls(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a wrapper that logs each call in `_library_calls`, with the estimator's parameters or the keywords."""

    def call_function(first_argument: Any, *arguments: Any, **keywords: Any) -> Any:
        if hasattr(first_argument, "get_params"):
            call = {"name": type(first_argument).__name__, "parameters": first_argument.get_params(deep=False)}
        else:
            call = {"name": function.__name__, "parameters": keywords}
        _library_calls.append(call)
        return function(first_argument, *arguments, **keywords)

    return call_function


def _run_in_child_process(request: dict[str, Any], syscall_filter: bytes) -> str:
    """Execute `request` in a confined fork, and return the response as one line.

    The generated code can write to the fork's pipe, so the line is not necessarily JSON.
    """
    read_descriptor, write_descriptor = os.pipe()
    child_pid = os.fork()
    if child_pid == 0:
        try:
            _close_descriptors(keep=write_descriptor)
            with os.fdopen(write_descriptor, "w") as pipe:
                _set_resource_limits(request["cpu_limit_seconds"], request["memory_limit_megabytes"])
                _install_syscall_filter(syscall_filter)
                print(_execute_request(request), file=pipe)
        finally:
            os._exit(0)
    os.close(write_descriptor)
    try:
        response = _read_response(read_descriptor, request["timeout_seconds"])
    finally:
        os.kill(child_pid, signal.SIGKILL)  # no effect on a process that has begun to exit
        _, wait_status = os.waitpid(child_pid, 0)
        os.close(read_descriptor)

    if response is None:
        error = f"it was stopped at its timeout of {request['timeout_seconds']:g} s"
    elif os.waitstatus_to_exitcode(wait_status) == -signal.SIGXCPU:
        error = f"it was stopped at its time limit of {request['cpu_limit_seconds']} s"
    elif len(response) > _MAX_RESPONSE_BYTES:
        error = f"its result is over {_MAX_RESPONSE_BYTES // _BYTES_PER_MEGABYTE} MB"
    elif not response:
        error = "its process ended without a result"
    else:
        return response.splitlines()[0].decode("ascii", "ignore")
    return json.dumps({"error": error})


def _read_response(descriptor: int, timeout_seconds: float) -> bytes | None:
    """Read `descriptor` to its end, or until it exceeds _MAX_RESPONSE_BYTES. Return None on timeout."""
    deadline = time.monotonic() + timeout_seconds
    response = bytearray()
    while len(response) <= _MAX_RESPONSE_BYTES:
        if not select.select([descriptor], [], [], max(0, deadline - time.monotonic()))[0]:
            return None
        if not (chunk := os.read(descriptor, _READ_BYTES)):
            break
        response += chunk
    return bytes(response)


def _close_descriptors(keep: int) -> None:
    """Redirect the standard streams to /dev/null, and close every other descriptor except `keep`."""
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    for descriptor in _STANDARD_STREAM_DESCRIPTORS:
        os.dup2(null_descriptor, descriptor)
    for descriptor in [int(path.name) for path in Path("/proc/self/fd").iterdir()]:
        if descriptor not in (*_STANDARD_STREAM_DESCRIPTORS, keep):
            with suppress(OSError):  # the descriptor of the listing itself is already closed
                os.close(descriptor)


def _set_resource_limits(cpu_limit_seconds: int, memory_limit_megabytes: int) -> None:
    """Limit the CPU time and the additional address space, and forbid core dumps."""
    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    max_bytes = mapped_bytes + memory_limit_megabytes * _BYTES_PER_MEGABYTE
    resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_limit_seconds, cpu_limit_seconds + 1))


def _install_syscall_filter(program: bytes) -> None:
    """Confine this process irrevocably with the BPF `program`, and have the kernel kill it when its parent exits."""
    instructions = ctypes.create_string_buffer(program)
    sock_fprog = ctypes.create_string_buffer(
        struct.pack("HP", len(program) // _BPF_INSTRUCTION_BYTES, ctypes.addressof(instructions))
    )
    libc = ctypes.CDLL(None, use_errno=True)
    for arguments in (
        (_PR_SET_PDEATHSIG, signal.SIGKILL, 0),
        (_PR_SET_NO_NEW_PRIVS, 1, 0),
        (_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(sock_fprog)),
    ):
        if libc.prctl(*map(ctypes.c_ulong, (*arguments, 0, 0))):
            raise OSError(ctypes.get_errno(), f"prctl option {arguments[0]} failed")


def _execute_request(request: dict[str, Any]) -> str:
    """Call the requested function, and return the response as JSON."""
    arguments = [_decode_argument(argument) for argument in request["arguments"]]
    original_arguments = _to_json(arguments)
    try:
        namespace: dict[str, Any] = {}
        exec(compile(request["code"], _CODE_FILE_NAME, "exec"), namespace)
        return_value = namespace[request["function_name"]](*arguments)
        response = {
            "return_value": return_value,
            "has_mutated_arguments": _to_json(arguments) != original_arguments,
            "library_calls": _library_calls,
        }
        return _to_json(response)
    except MemoryError:
        return _to_json({"error": f"it was stopped at its memory limit of {request['memory_limit_megabytes']} MB"})
    except Exception as error:  # noqa: BLE001 - any exception from generated code is a diagnostic for the LLM
        return _to_json(_describe_exception(error))


def _describe_exception(error: Exception) -> dict[str, Any]:
    """Return the response for `error`, with the innermost line of generated code in its traceback."""
    response: dict[str, Any] = {"error": f"{type(error).__name__}: {str(error)[:_MAX_EXCEPTION_LENGTH]}"}
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_filename == _CODE_FILE_NAME:
            response["error_line_number"] = line_number
    return response


def _decode_argument(value: Any) -> Any:
    """Return an encoded series or data frame as a pandas object, and any other `value` unchanged."""
    import pandas as pd

    if isinstance(value, dict) and "series" in value:
        return pd.Series(value["series"])
    if isinstance(value, dict) and "columns" in value:
        frame = pd.DataFrame(dict(zip(value["columns"], value["values"], strict=True)))
        frame.attrs = value["attrs"]
        return frame
    return value


def _to_json(value: Any) -> str:
    """Serialize `value`, including pandas and NumPy objects. Any other object becomes the name of its type."""
    import pandas as pd

    def encode_object(item: Any) -> Any:
        if isinstance(item, pd.DataFrame):
            values = [column.tolist() for _, column in item.items()]
            return {"columns": list(item.columns), "values": values, "attrs": item.attrs}
        if isinstance(item, pd.Series):
            return {"series": item.tolist()}
        return item.tolist() if hasattr(item, "tolist") else type(item).__name__

    return json.dumps(value, default=encode_object)


if __name__ == "__main__":
    main()
