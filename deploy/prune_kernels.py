"""Delete the kernels that may be outdated from a numba cache that outlives a build: prune_kernels.py DIRECTORY.

Numba checks only a kernel's own file, but compiles inlined functions and constants of other files into it. So the
kernels of a module are kept only while every flowsieve module that it imports, directly or not, is unchanged.
"""

import hashlib
import importlib
import json
import multiprocessing
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

_PRELOADED_LIBRARIES = ("numba", "numpy", "polars")


def list_kernel_modules() -> list[str]:
    """Return the names of the modules that define a cached kernel, without importing any."""
    package_directory = Path(find_spec("flowsieve").origin).parent
    paths = (path for path in package_directory.rglob("*.py") if b"@jit_compile" in path.read_bytes())
    return [".".join(path.relative_to(package_directory.parent).with_suffix("").parts) for path in paths]


def compute_digest(module_name: str) -> str:
    """Return a digest of the inputs of the kernels in `module_name`. The process must not have imported flowsieve."""
    importlib.import_module(module_name)
    digest = hashlib.sha256(repr([version(name) for name in ("numba", "llvmlite", "numpy")]).encode())
    for name, module in sorted(sys.modules.items()):
        if name.partition(".")[0] == "flowsieve":
            digest.update(Path(module.__file__).read_bytes())
    return digest.hexdigest()


def main(cache_directory: Path) -> None:
    for name in _PRELOADED_LIBRARIES:
        importlib.import_module(name)
    module_names = list_kernel_modules()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        digests = dict(zip(module_names, pool.map(compute_digest, module_names, chunksize=1), strict=True))
    digests_path = cache_directory / ".digests.json"
    previous_digests = json.loads(digests_path.read_bytes()) if digests_path.exists() else {}
    for module_name in digests.keys() | previous_digests.keys():
        if digests.get(module_name) != previous_digests.get(module_name):
            *_, package_name, stem = module_name.split(".")
            for path in cache_directory.glob(f"{package_name}_*/{stem}.*"):
                path.unlink()
    digests_path.write_text(json.dumps(digests))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
