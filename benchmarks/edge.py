"""The size of an edge install, and the start-up time of its detector.

deploy/install /opt/flowsieve && python benchmarks/edge.py /opt/flowsieve MODEL HOST:PORT
"""

import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil

RUN_COUNT = 5
READY_LOG_PREFIX = b"Reading"
"""The detector logs a line with this prefix once it has been assigned its partitions."""


def measure_start_up(install_directory: Path, model_directory: str, kafka_options: list[str]) -> tuple[float, float]:
    """Return the seconds until a new detector with an empty TMPDIR is ready, and its resident MB at that time."""
    program = str(install_directory / "bin/flowsieve")
    command = [program, "detect", model_directory, *kafka_options, "--metrics", "127.0.0.1:0"]
    with tempfile.TemporaryDirectory() as temporary_directory:
        environment = os.environ | {"TMPDIR": temporary_directory}
        start_time = time.monotonic()
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) as process:
            if not any(line.startswith(READY_LOG_PREFIX) for line in process.stderr or ()):
                sys.exit("The detector did not start")
            elapsed_seconds = time.monotonic() - start_time
            resident_megabytes = psutil.Process(process.pid).memory_info().rss / 1e6
            process.terminate()
            process.communicate()
    return elapsed_seconds, resident_megabytes


def main(install_directory: Path, model_directory: str, bootstrap: str) -> None:
    print(f"Installed: {sum(path.lstat().st_size for path in install_directory.rglob('*')) / 1e6:.0f} MB")
    kafka_options = ["--bootstrap", bootstrap, "--prefix", f"edge-{uuid.uuid4().hex[:8]}"]
    for _ in range(RUN_COUNT):
        elapsed_seconds, resident_megabytes = measure_start_up(install_directory, model_directory, kafka_options)
        print(f"Ready in {elapsed_seconds:.2f} s, with {resident_megabytes:.0f} MB resident")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
