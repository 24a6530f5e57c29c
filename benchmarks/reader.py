"""The CPU time of `MessageReader.read_lines`, from bytes to the flow table, with the columns that `detect` reads.

usage: python benchmarks/reader.py [CASE...]

A small batch is timed after a pause, so that the CPU's caches are cold as at a light load, and back to back. The
backlog's figure is for batches of 8,192 lines. Each figure is a median of thread CPU times.

The Zeek records are a real `conn.log` and `dns.log`, written as Zeek writes JSON. GoFlow2's are simulated.
"""

import gzip
import itertools
import json
import statistics
import sys
import time
from dataclasses import replace

from reference import get_data_path, print_table
from scale_files import generate_goflow2

from flowsieve.features import select_activity, select_columns, select_portable_features
from flowsieve.flows import JSON
from flowsieve.flows.sources import MessageReader, read_messages

SMALL_BATCH_SIZES = (4, 35, 350)
BACKLOG_BATCH_SIZE = 8192
LINE_COUNT = 2 * BACKLOG_BATCH_SIZE
PAUSE_SECONDS = 0.035
TIMED_BATCH_COUNT = 40
UNSW_CATEGORIES = ("proto", "service", "state")
ZEEK_CAPTURE = "captures/rita-dnscat2-day"
ZEEK_PARSERS = {"count": int, "port": int, "time": float, "interval": float, "bool": "T".__eq__}


def read_replayed_lines(path):
    """Return the first LINE_COUNT messages that `replay` sends for the file at `path`."""
    messages = (message for batch in read_messages([get_data_path(path)]) for message in batch.frame[JSON])
    return [message.encode() for message in itertools.islice(messages, LINE_COUNT)]


def read_zeek_log(file_name, record_count):
    """Return the first records of a log in TSV as JSON lines, without their unset fields."""
    lines = []
    with gzip.open(get_data_path(f"{ZEEK_CAPTURE}/{file_name}.gz"), "rt") as file:
        for line in file:
            cells = line.rstrip("\n").split("\t")
            if cells[0] == "#fields":
                names = cells[1:]
            elif cells[0] == "#types":
                parsers = [ZEEK_PARSERS.get(name, parse_list if "[" in name else str) for name in cells[1:]]
            elif not line.startswith("#"):
                fields = zip(names, parsers, cells, strict=True)
                record = {name: parse(cell) for name, parse, cell in fields if cell not in ("-", "(empty)")}
                lines.append(json.dumps(record, separators=(",", ":")).encode())
            if len(lines) == record_count:
                break
    return lines


def parse_list(cell):
    return cell.split(",")


def read_mixed_zeek_logs():
    """Return a DNS record after every three connections."""
    connections, queries = read_zeek_log("conn.log", LINE_COUNT), read_zeek_log("dns.log", LINE_COUNT // 4)
    return [line for index, query in enumerate(queries) for line in (*connections[3 * index : 3 * index + 3], query)]


def read_eve_lines(marker=b""):
    return [line for line in get_data_path("sensors/suricata-eve.json").read_bytes().splitlines() if marker in line]


def select_unsw_columns():
    """Return the inputs of a model that is trained on all of UNSW-NB15's features."""
    with get_data_path("unsw-nb15/test.csv").open(encoding="utf-8-sig") as file:
        names = [name for name in next(file).strip().split(",") if name not in ("id", "attack_cat", "label")]
    return select_columns({name: "category" if name in UNSW_CATEGORIES else "number" for name in names})


CASES = {
    "unsw": (select_unsw_columns, lambda: read_replayed_lines("unsw-nb15/test.csv")),
    "unsw-addresses": (select_unsw_columns, lambda: read_replayed_lines("unsw-nb15/raw-20000.csv")),
    "zeek-conn": (select_portable_features, lambda: read_zeek_log("conn.log", LINE_COUNT)),
    "zeek-conn-dns": (select_portable_features, read_mixed_zeek_logs),
    "suricata-flow": (select_portable_features, lambda: read_eve_lines(b'"event_type":"flow"')),
    "suricata-all": (select_portable_features, read_eve_lines),
    "goflow2": (select_portable_features, lambda: [line.strip() for line in generate_goflow2(LINE_COUNT)]),
}


def build_buffers(lines, batch_size, batch_count):
    """Return `batch_count` batches of consecutive `lines`, which start at even intervals and wrap around."""
    repeated_lines = lines * (2 + batch_size // len(lines))
    starts = (index * len(lines) // batch_count for index in range(batch_count))
    return [b"\n".join(repeated_lines[start : start + batch_size]) + b"\n" for start in starts]


def measure_microseconds(reader, buffers, pause_seconds=0):
    """Return the median CPU time of reading one of `buffers`."""
    durations = []
    for buffer in buffers:
        if pause_seconds:
            time.sleep(pause_seconds)
        start = time.thread_time()
        reader.read_lines(buffer)
        durations.append(time.thread_time() - start)
    return 1e6 * statistics.median(durations)


def measure_case(name):
    """Return the row of the table for the case `name`."""
    create_selection, read_lines = CASES[name]
    reader = MessageReader(replace(select_activity(create_selection(), with_names=False), reject_sampled=True))
    lines = read_lines()
    backlog_buffers = build_buffers(lines, BACKLOG_BATCH_SIZE, 7)
    reader.read_lines(backlog_buffers[0])
    row = {"Records": name}
    for batch_size in SMALL_BATCH_SIZES:
        buffers = build_buffers(lines, batch_size, 3 * TIMED_BATCH_COUNT)
        measure_microseconds(reader, buffers[::3])  # compiles most plans; no timed batch has been read before
        warm = measure_microseconds(reader, buffers[1::3])
        cold = measure_microseconds(reader, buffers[2::3], PAUSE_SECONDS)
        row[f"{batch_size} lines: µs cold (warm)"] = f"{cold:,.0f} ({warm:,.0f})"
    return row | {"Backlog: µs a line": f"{measure_microseconds(reader, backlog_buffers) / BACKLOG_BATCH_SIZE:.2f}"}


if __name__ == "__main__":
    print_table([measure_case(name) for name in sys.argv[1:] or CASES])
