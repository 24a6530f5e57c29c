"""Loading compiled kernels from the cache, and announcing a cache miss."""

import subprocess
import sys

PROGRAM = """
import logging, mmap, sys
import numpy as np
from flowsieve.common import jit_compile, release_compiler_pages

logging.basicConfig(level=logging.INFO, format="%(message)s")

@jit_compile
def repeat_hash(text):
    return np.full(2, hash(text))

print(repeat_hash("flow").tolist() == [hash("flow")] * 2, "numba.np.linalg" in sys.modules)

def read_mapped_bytes():
    return int(open("/proc/self/statm").read().split()[2]) * mmap.PAGESIZE

mapped_bytes = read_mapped_bytes()
release_compiler_pages()
print(mapped_bytes - read_mapped_bytes() > 5e6, len(repeat_hash(1)))  # another signature needs LLVM again
"""


def test_cached_kernel_runs_without_the_libraries_and_pages_of_the_compiler(tmp_path):
    """The kernel allocates and hashes, so it needs each kind of symbol that numba defines at run time."""
    path = tmp_path / "program.py"
    path.write_text(PROGRAM)
    processes = [subprocess.run([sys.executable, path], capture_output=True, text=True, check=True) for _ in range(2)]
    assert [process.stderr.count("Compiling") for process in processes] == [1, 0]
    outputs = [process.stdout.split() for process in processes]
    assert outputs == [["True", "True", "True", "2"], ["True", "False", "True", "2"]]
