"""The seccomp filter of the sandbox. libseccomp compiles it for this machine's architecture; worker.py installs it."""

import ctypes
import errno
import os
import tempfile

from flowsieve.common import InputError

_ALLOWED_SYSCALLS = (
    *("write", "close"),  # the only open descriptors are the response pipe and /dev/null
    *("brk", "mmap", "mmap2", "mprotect", "mremap", "munmap"),
    *("futex", "sched_yield", "sched_getaffinity", "getpid", "gettid", "getrandom"),
    *("clock_gettime", "clock_nanosleep", "gettimeofday"),
    *("rt_sigprocmask", "rt_sigreturn", "restart_syscall", "exit", "exit_group"),
)
"""None of them takes a path, an address or the id of a process to act on, or creates a descriptor or a process."""

_LIBRARY_NAME = "libseccomp.so.2"
_ACTION_ALLOW = ctypes.c_uint32(0x7FFF0000)  # SCMP_ACT_ALLOW
_ACTION_DENY = ctypes.c_uint32(0x00050000 | errno.EPERM)  # SCMP_ACT_ERRNO(EPERM)


def compile_syscall_filter() -> bytes:
    """Return the BPF program under which each system call outside the allowlist fails with EPERM.

    A call through another ABI, such as i386 on x86-64, kills the caller.

    Raises:
        InputError: libseccomp is not installed, or does not support this machine.
    """
    try:
        library = ctypes.CDLL(_LIBRARY_NAME)
    except OSError as error:
        raise InputError(
            f"--codegen needs {_LIBRARY_NAME} to confine generated code; install the package libseccomp2 or libseccomp"
        ) from error
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(_ACTION_DENY))
    try:
        for name in _ALLOWED_SYSCALLS:
            number = library.seccomp_syscall_resolve_name(name.encode())
            if number >= 0:  # negative if this architecture lacks the call
                _check_status(library.seccomp_rule_add_array(context, _ACTION_ALLOW, number, 0, None))
        with tempfile.TemporaryFile() as file:
            _check_status(library.seccomp_export_bpf(context, file.fileno()))
            file.seek(0)
            return file.read()
    finally:
        library.seccomp_release(context)


def _check_status(status: int) -> None:
    if status < 0:
        raise InputError(f"libseccomp cannot build the filter that --codegen needs: {os.strerror(-status)}")
