"""How far incidents condense IoT-23's alerts, and where its infected host ranks among other networks' benign hosts.

usage: python benchmarks/incidents_ranking.py [MODEL]   (by default, one is trained on ToN_IoT's portable features)
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl
from reference import get_data_path, print_table

IOT23_CAPTURE = "iot23/conn.log.labeled"
INFECTED_IP = "192.168.1.195"


def run_flowsieve(*arguments, **subprocess_options) -> str:
    """Run the command line with `arguments`, and return its standard output."""
    command = [sys.executable, "-m", "flowsieve", *map(str, arguments)]
    return subprocess.check_output(command, text=True, **subprocess_options)


def parse_json_lines(text: str) -> list[dict]:
    return [json.loads(line) for line in text.splitlines()]


def train_portable_model(output_directory: Path, *options) -> Path:
    """Train on ToN_IoT's portable features without a search, and return `output_directory`."""
    training_path = get_data_path("ton-iot/train.parquet")
    run_flowsieve("train", training_path, "--features", "flow", "--trials", 0, "--out", output_directory, *options)
    return output_directory


def write_benign_files(directory: Path) -> tuple[Path, Path]:
    """Write the benign flows of ToN_IoT and of UNSW-NB15. ToN_IoT's own host at INFECTED_IP is excluded."""
    ton_path = directory / "ton.parquet"
    ton_flows = pl.read_parquet(get_data_path("ton-iot/test.parquet"))
    ton_flows.filter(pl.col("src_ip") != INFECTED_IP, type="normal").write_parquet(ton_path)
    unsw_path = directory / "unsw.csv"
    pl.read_csv(get_data_path("unsw-nb15/raw-20000.csv"), infer_schema=False).filter(Label="0").write_csv(unsw_path)
    return ton_path, unsw_path


def measure_ranking(title: str, model_path: Path, paths_by_sensor: list[list[Path]]) -> dict[str, object]:
    """Score each sensor's files, aggregate all alerts together, and return a table row."""
    score_output = "".join(
        run_flowsieve("score", model_path, *paths, "--all", "--sensor", f"sensor-{index}")
        for index, paths in enumerate(paths_by_sensor)
    )
    flows = parse_json_lines(score_output)
    incidents = parse_json_lines(run_flowsieve("incidents", "-", input=score_output))
    alert_count = sum(flow["verdict"] == "attack" for flow in flows)
    severe_sources = {incident["src_ip"] for incident in incidents if incident["severity"] in ("high", "critical")}

    def format_best_rank(is_infected: bool) -> str:
        return next(
            f"{rank} ({incident['severity']})"
            for rank, incident in enumerate(incidents, 1)
            if (incident["src_ip"] == INFECTED_IP) == is_infected
        )

    return {
        "Traffic": title,
        "Flows": f"{len(flows):,}",
        "Sources": len({flow["src_ip"] for flow in flows}),
        "Alerts": f"{alert_count:,}",
        "Incidents": len(incidents),
        "Alerts per incident": f"{alert_count / len(incidents):.0f}",
        "Misfit found": "yes" if any("misfit" in incident for incident in incidents) else "no",
        "Infected host's rank": format_best_rank(is_infected=True),
        "Next host's rank": format_best_rank(is_infected=False),
        "Other hosts at high or above": len(severe_sources - {INFECTED_IP}),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        model_path = Path(sys.argv[1]) if sys.argv[1:] else train_portable_model(directory / "model")
        ton_path, unsw_path = write_benign_files(directory)
        capture_path = get_data_path(IOT23_CAPTURE)
        scenarios = {
            "IoT-23": [[capture_path]],
            "and ToN_IoT's benign test flows": [[capture_path, ton_path]],
            "and UNSW-NB15's, at a second sensor": [[capture_path, ton_path], [unsw_path]],
            "all three at one sensor": [[capture_path, ton_path, unsw_path]],
        }
        print_table([measure_ranking(title, model_path, paths) for title, paths in scenarios.items()])


if __name__ == "__main__":
    main()
