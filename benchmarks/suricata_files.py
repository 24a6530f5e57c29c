"""Records per CPU-second of `inspect` and `score` on Suricata's EVE files, from process start to exit.

usage: python benchmarks/suricata_files.py [RECORDS]

The files repeat a real `eve.json`: its flow events alone, and all of its events. The model is ToN_IoT's portable one.
"""

import itertools
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from reference import get_data_path, print_table
from score_files import ensure_portable_bundle

DEFAULT_RECORD_COUNT = 1_000_000
MARKERS = {"Flow events": b'"event_type":"flow"', "All events": b""}
"""By title, the text that a record of the file must have."""


def measure_cpu_seconds(*arguments):
    """Run `flowsieve` with `arguments`, and return its user and system time."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "flowsieve", *map(str, arguments)]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main(record_count):
    sample_path = get_data_path("sensors/suricata-eve.json")
    commands = {"inspect": ["inspect"], "score": ["score", ensure_portable_bundle()]}
    for arguments in commands.values():  # compiles the kernels, if they are not cached
        measure_cpu_seconds(*arguments, sample_path)
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "eve.json")
        for title, marker in MARKERS.items():
            lines = [line for line in sample_path.read_bytes().splitlines(keepends=True) if marker in line]
            with path.open("wb") as file:
                file.writelines(itertools.islice(itertools.cycle(lines), record_count))
            rates = {name: record_count / measure_cpu_seconds(*command, path) for name, command in commands.items()}
            rows.append({"Records": title} | {name: f"{rate:,.0f}" for name, rate in rates.items()})
    print_table(rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_RECORD_COUNT)
