"""Releasing the pages of LLVM, which a long-running process needs only while it loads a kernel.

Linking cached kernels maps up to 70 MB of that library. Its pages stay in the page cache, from which the operating
system can then reclaim them first, and are mapped again on demand.
"""

import ctypes
import mmap
import re
from functools import cache
from pathlib import Path

_READ_ONLY_MAPPING = re.compile(
    rb"^([0-9a-f]+)-([0-9a-f]+) r-[x-]p [^\n]*/libllvmlite[^/\n]*\n(?:\w+:[^\n]*\n)*?Anonymous: +(\d+) kB", re.MULTILINE
)

_has_used_compiler = False


def record_compiler_use() -> None:
    global _has_used_compiler
    _has_used_compiler = True


def release_compiler_pages() -> None:
    """Unmap the pages if a kernel has been loaded since the last call. This is cheap enough to call for every batch."""
    global _has_used_compiler
    if not _has_used_compiler:
        return
    _has_used_compiler = False
    for start, stop in _find_unmodified_mappings():
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)


@cache
def _find_unmodified_mappings() -> list[tuple[int, int]]:
    """Return LLVM's read-only address ranges that equal its file, unlike relocated data. Only Linux lists them."""
    try:
        mappings = _READ_ONLY_MAPPING.findall(Path("/proc/self/smaps").read_bytes())
    except OSError:
        return []
    return [(int(start, 16), int(stop, 16)) for start, stop, modified_size in mappings if not int(modified_size)]
