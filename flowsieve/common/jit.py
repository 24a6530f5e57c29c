"""Decorators that compile inner loops with numba.

Numba's cache checks only a function's own file. After editing an inlined function or an intrinsic, delete the
`__pycache__` directories of its callers.
"""

import logging
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
from numba import extending, njit
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from flowsieve.common.compiler_pages import record_compiler_use

log = logging.getLogger(__name__)

COMPILATION_NOTICE = "Compiling for this machine, which can take a minute. Later runs start quickly."

_Function = TypeVar("_Function", bound=Callable[..., Any])

jit_inline = njit(forceinline=True, _nrt=False, no_cfunc_wrapper=True)  # type: ignore[call-overload]
"""For helpers that allocate no array. It disables reference counting, which costs atomic operations on each call."""
intrinsic: Any = extending.intrinsic  # untyped, since callers omit the first parameter


class _KernelCache(FunctionCache):
    """Loads machine code without the compiler's libraries, which take half a second and tens of megabytes to import.

    Cached code needs only numba's runtime. After a cache miss, the compiler imports its libraries itself.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        record_compiler_use()
        rtsys.initialize(target_context)
        import_module("numba.cpython.hashing")  # the only one of those libraries that defines symbols
        with self._guard_against_spurious_io_errors():
            if (compiled_kernel := self._load_overload(sig, target_context)) is not None:
                return compiled_kernel
        _announce_compilation()
        return None


def jit_compile(function: _Function) -> _Function:
    """Return `function` compiled on first use, with the machine code cached on disk. It releases the GIL."""
    kernel: Any = njit(function, nogil=True, no_cfunc_wrapper=True)  # type: ignore[call-overload]
    try:
        kernel._cache = _KernelCache(function)  # as `cache=True` does with the base class
    except RuntimeError:  # numba has no writable cache directory
        _warn_cache_unavailable()
    return kernel


@jit_inline
def get_element(array: np.ndarray, index: int) -> Any:
    """Return `array[index]` as int64. `index` must not be negative: the unsigned cast removes the wraparound check."""
    return np.int64(array[np.uint64(index)])


@cache
def _announce_compilation() -> None:
    log.info(COMPILATION_NOTICE)


@cache
def _warn_cache_unavailable() -> None:
    log.warning("Compiled code cannot be cached, so each start is slower; set NUMBA_CACHE_DIR to a writable directory")
