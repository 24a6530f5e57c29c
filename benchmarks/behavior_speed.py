"""CPU time and peak memory of `flowsieve analyze` on a Zeek conn log: beside sigwood, and as the input grows.

usage: python benchmarks/behavior_speed.py CONN_LOG [peer|scale|addresses]... [--repeats N]

CONN_LOG is a day of tab-separated flows, compressed with gzip, whose home addresses are private IPv4 ones. `scale`
repeats it ten times: on consecutive days, and on one day with other home addresses. `addresses` adds a million
simulated flows from as many sources. Each figure is from the run with the median CPU time.
"""

import argparse
import gzip
import itertools
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import polars as pl
from behavior_sigwood import build_sigwood_command
from reference import print_table
from score_files import measure_command

SCALE_FACTOR = 10
ADDRESS_COUNT = 1_000_000
WARM_UP_FLOW_COUNT = 20_000
DAY_SECONDS = 86_400
_ADDRESS_COLUMNS = ("id.orig_h", "id.resp_h")
_PRIVATE_PREFIX = r"^(10\.\d+|192\.168|172\.(1[6-9]|2\d|3[01]))\."


class ConnLog:
    """The header lines and the rows of the log at `path`. `ts` is a number, and all other columns stay text."""

    def __init__(self, path: Path) -> None:
        self.path = path
        content = gzip.decompress(path.read_bytes())
        lines = content[:65_536].splitlines(keepends=True)
        self._header_lines = list(itertools.takewhile(lambda line: line.startswith(b"#"), lines))
        names = next(line for line in self._header_lines if line.startswith(b"#fields")).decode().split()[1:]
        schema = dict.fromkeys(names, pl.String) | {"ts": pl.Float64}
        self.rows = pl.read_csv(content, has_header=False, separator="\t", comment_prefix="#", schema=schema)

    def write_variant(self, output_directory: Path, frames: Iterable[pl.DataFrame]) -> Path:
        """Write `frames` under this log's header, as conn.log.gz in a new `output_directory`, and return that."""
        output_directory.mkdir()
        with gzip.open(output_directory / "conn.log.gz", "wb", compresslevel=4) as file:
            file.writelines(self._header_lines)
            for frame in frames:
                for part in frame.iter_slices(200_000):
                    file.write(part.write_csv(include_header=False, separator="\t", float_precision=6).encode())
        return output_directory


def copy_to_day(rows: pl.DataFrame, day_index: int) -> pl.DataFrame:
    return rows.with_columns(pl.col("ts") + day_index * DAY_SECONDS, pl.col("uid") + str(day_index))


def multiply_hosts(rows: pl.DataFrame) -> pl.DataFrame:
    """Return SCALE_FACTOR interleaved copies of `rows`, each with the home addresses in another 10.N.0.0/16."""
    copies = (
        rows.with_row_index().with_columns(
            pl.col(_ADDRESS_COLUMNS).str.replace(_PRIVATE_PREFIX, f"10.{100 + index}."),
            pl.col("ts") + index * 0.37,
            pl.col("uid") + str(index),
        )
        for index in range(SCALE_FACTOR)
    )
    return pl.concat(copies).sort("index", maintain_order=True).drop("index")


def add_sources(rows: pl.DataFrame, is_flood: bool) -> pl.DataFrame:
    """Return `rows` and ADDRESS_COUNT unanswered flows from distinct public addresses.

    With `is_flood` they reach one host within about two minutes, and otherwise 65,536 hosts over the whole log.
    """
    indexed_rows = rows.with_row_index().with_columns(pl.col("index").cast(pl.Float64))
    template = indexed_rows.filter(proto="tcp", conn_state="S0").head(1)
    number = pl.int_range(ADDRESS_COUNT, eager=True)
    share = 0.5 + number / ADDRESS_COUNT * 120 / DAY_SECONDS if is_flood else number / ADDRESS_COUNT
    row_indices = (share * rows.height).cast(pl.Int64)
    source, target = pl.lit(number * 2_654_435_761 % 2**30), pl.lit(number * (not is_flood))
    source_octets = (source // 2**24 + 24, source // 2**16 % 256, source // 256 % 256, source % 256)
    added_rows = template.select(pl.all().gather(number * 0)).with_columns(
        pl.format("{}.{}.{}.{}", *source_octets).alias("id.orig_h"),
        pl.format("10.99.{}.{}", target // 256 % 256, (target + 10) % 256).alias("id.resp_h"),
        index=row_indices.cast(pl.Float64),
        ts=rows["ts"].cum_max().gather(row_indices),
        uid="S" + pl.lit(number).cast(pl.String),
    )
    return pl.concat([indexed_rows, added_rows]).sort("index", maintain_order=True).drop("index")


def build_analyze_command(directory: Path) -> list:
    return [sys.executable, "-m", "flowsieve", "analyze", directory, "--json"]


def print_comparison(commands: dict[str, tuple[list, int]], repeat_count: int) -> None:
    """Run `commands`, each with its flow count, in alternation. Print their costs relative to the first."""
    runs = [[measure_command(title, command) for title, (command, _) in commands.items()] for _ in range(repeat_count)]
    medians = [sorted(rows, key=lambda row: row["CPU seconds"])[repeat_count // 2] for rows in zip(*runs, strict=True)]
    print_table(
        [
            {
                "Run": row["Program"],
                "Flows": f"{flow_count:,}",
                **{column: row[column] for column in ("Seconds", "CPU seconds", "MB")},
                "Relative CPU time": f"{row['CPU seconds'] / medians[0]['CPU seconds']:.2f}",
            }
            for row, (_, flow_count) in zip(medians, commands.values(), strict=True)
        ]
    )


def run_case(case: str, log: ConnLog, work_directory: Path, repeat_count: int) -> None:
    original_directory = work_directory / "original"
    original_directory.mkdir()
    shutil.copy(log.path, original_directory / "conn.log.gz")
    warm_up_directory = log.write_variant(work_directory / "warm-up", [log.rows.head(WARM_UP_FLOW_COUNT)])
    measure_command("compile and cache the kernels", build_analyze_command(warm_up_directory))
    flow_count = log.rows.height
    commands = {"flowsieve analyze": (build_analyze_command(original_directory), flow_count)}

    def add_variant(title: str, frames: Iterable[pl.DataFrame], variant_flow_count: int) -> None:
        directory = log.write_variant(work_directory / str(len(commands)), frames)
        commands[title] = (build_analyze_command(directory), variant_flow_count)

    if case == "peer":
        measure_command("fill the peer's caches", build_sigwood_command(warm_up_directory, warm_up_directory))
        commands = {
            "sigwood hunt --all": (build_sigwood_command(original_directory, work_directory), flow_count)
        } | commands
    elif case == "scale":
        days = (copy_to_day(log.rows, index) for index in range(SCALE_FACTOR))
        add_variant(f"{SCALE_FACTOR} days", days, SCALE_FACTOR * flow_count)
        add_variant(f"{SCALE_FACTOR} times the hosts", [multiply_hosts(log.rows)], SCALE_FACTOR * flow_count)
    else:
        for title, is_flood in (("a million sources in a flood", True), ("a million sources over the day", False)):
            add_variant(title, [add_sources(log.rows, is_flood)], flow_count + ADDRESS_COUNT)
    print_comparison(commands, repeat_count)


def main() -> None:
    cases = ("peer", "scale", "addresses")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("conn_log", type=Path)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; by default all")
    parser.add_argument("--repeats", type=int, default=1, help="the number of runs of each command")
    arguments = parser.parse_args()
    if unknown_cases := set(arguments.cases) - set(cases):
        parser.error(f"unknown cases: {', '.join(unknown_cases)}")
    log = ConnLog(arguments.conn_log)
    for case in arguments.cases or cases:
        with tempfile.TemporaryDirectory() as work_directory:
            run_case(case, log, Path(work_directory), arguments.repeats)


if __name__ == "__main__":
    main()
