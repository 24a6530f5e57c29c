"""`flowsieve score` on Zeek logs: against a pandas and ONNX Runtime script, and its memory use as the log grows.

usage: python benchmarks/score_files.py tsv|json [ATTACK_SHARE]
       python benchmarks/score_files.py memory

The model is ToN_IoT's portable one. The flows are sampled from its test split and written in Zeek's format.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl
from reference import CACHE_DIRECTORY, get_data_path, print_table, sample_by_label

import flowsieve
from flowsieve.model import Bundle, is_bundle

FLOW_COUNT = 1_000_000
WARM_UP_FLOW_COUNT = 20_000
SCORE_COMMAND = [sys.executable, "-m", "flowsieve", "score"]
PEER_COMMAND = [sys.executable, Path(__file__).with_name("score_pandas.py")]
# A process inherits its parent's peak memory, so a small intermediate process launches and measures it.
LAUNCHER_SCRIPT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stderr=subprocess.DEVNULL);"
    "usage = resource.getrusage(resource.RUSAGE_CHILDREN);"
    "print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss, file=sys.stderr)"
)


def ensure_portable_bundle() -> Path:
    """Return the directory of ToN_IoT's portable model, training it on first use. cross_datasets.py shares it."""
    bundle_directory = CACHE_DIRECTORY / "portable-ToN_IoT"
    if not is_bundle(bundle_directory):
        flowsieve.train(get_data_path("ton-iot/train.parquet"), out=bundle_directory, features="flow", trials=0)
    return bundle_directory


def sample_zeek_flows(row_count: int, attack_share: float) -> pl.DataFrame:
    """Return `row_count` ToN_IoT flows with the columns of Zeek's conn.log."""
    flows = sample_by_label(pl.read_parquet(get_data_path("ton-iot/test.parquet")), row_count, attack_share)
    row_index = pl.int_range(pl.len())
    has_duration = pl.col("duration") > 0
    columns = {
        "ts": (1_767_225_600 + row_index * 0.001013).round(6),
        "uid": "C" + row_index.hash().cast(pl.String).str.head(17),
        "id.orig_h": "src_ip",
        "id.orig_p": "src_port",
        "id.resp_h": "dst_ip",
        "id.resp_p": "dst_port",
        "proto": "proto",
        "service": pl.col("service").replace("-", None),
        "duration": pl.when(has_duration).then("duration"),
        "orig_bytes": pl.when(has_duration).then("src_bytes"),
        "resp_bytes": pl.when(has_duration).then("dst_bytes"),
        "conn_state": "conn_state",
        "local_orig": pl.lit("T"),
        "local_resp": pl.lit("F"),
        "missed_bytes": "missed_bytes",
        "history": pl.when(has_duration).then(pl.lit("ShADadFf")).otherwise(pl.lit("S")),
        "orig_pkts": "src_pkts",
        "orig_ip_bytes": "src_ip_bytes",
        "resp_pkts": "dst_pkts",
        "resp_ip_bytes": "dst_ip_bytes",
    }
    return flows.select(**columns)


def write_zeek_log(flows: pl.DataFrame, path: Path, repeat_count: int = 1) -> Path:
    """Write `flows` as JSON if `path` ends in .json, and otherwise `repeat_count` times as TSV. Return `path`."""
    with path.open("wb") as file:
        if path.suffix == ".json":  # Zeek omits unset fields
            lines = flows.select(pl.struct(pl.all()).struct.json_encode().str.replace_all(r',"\w+":null', ""))
            lines.write_csv(file, include_header=False, quote_style="never")
        else:
            file.write("\t".join(["#separator \\x09\n#fields", *flows.columns]).encode() + b"\n")
            for _ in range(repeat_count):
                flows.write_csv(file, include_header=False, separator="\t", null_value="-", float_precision=6)
    return path


def measure_command(title: str, command: list) -> dict[str, object]:
    """Run `command`, which prints a line per alert, and return its table row."""
    start_time = time.perf_counter()
    launcher_command = [sys.executable, "-c", LAUNCHER_SCRIPT, *map(str, command)]
    with subprocess.Popen(launcher_command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        alert_count = sum(block.count(b"\n") for block in iter(lambda: process.stdout.read1(1 << 20), b""))
        cpu_seconds, peak_kibibytes = map(float, process.stderr.read().split())
    return {
        "Program": title,
        "Seconds": round(time.perf_counter() - start_time, 1),
        "CPU seconds": round(cpu_seconds, 1),
        "MB": int(peak_kibibytes / 1024),
        "Alerts": alert_count,
    }


def main(case: str, attack_share: str = "0.01") -> None:
    model_directory = ensure_portable_bundle()
    flows = sample_zeek_flows(FLOW_COUNT, float(attack_share))
    with tempfile.TemporaryDirectory() as temporary_directory:
        log_path = Path(temporary_directory, "conn.json" if case == "json" else "conn.log")
        score_command = [*SCORE_COMMAND, model_directory, log_path]
        write_zeek_log(flows.head(WARM_UP_FLOW_COUNT), log_path)
        measure_command("compile and cache the kernels", score_command)
        rows = []
        if case == "memory":
            for repeat_count in (1, 10):
                write_zeek_log(flows, log_path, repeat_count)
                rows.append(measure_command(f"{repeat_count} million", score_command))
        else:
            write_zeek_log(flows, log_path)
            threshold = Bundle.read(model_directory).manifest.decision.get_operating_point().threshold
            rows.append(measure_command("pandas, ONNX Runtime", [*PEER_COMMAND, model_directory, log_path, threshold]))
            rows.append(measure_command("flowsieve score", score_command))
    print_table(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
