"""Train on ToN_IoT, run on IoT-23, mark 200 false alarms drawn at random, and train again.

usage: python benchmarks/feedback_loop.py [SEED...] [--model MODEL]
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import polars as pl
from incidents_ranking import IOT23_CAPTURE, parse_json_lines, run_flowsieve, train_portable_model
from reference import get_data_path, print_table

from flowsieve.flows import ATTACK, ColumnSelection
from flowsieve.flows.sources import read_batches

MARK_COUNT = 200


def score_capture(model_path: Path) -> pl.DataFrame:
    """Return `id`, `is_alert` and the label `is_attack` for each flow of IoT-23."""
    capture_path = get_data_path(IOT23_CAPTURE)
    records = parse_json_lines(run_flowsieve("score", model_path, capture_path, "--all"))
    return pl.DataFrame(
        {
            "id": [record["id"] for record in records],
            "is_alert": [record["verdict"] == "attack" for record in records],
            "is_attack": pl.concat(batch.frame[ATTACK] for batch in read_batches([capture_path], ColumnSelection({}))),
        }
    )


def measure_model(
    title: str, model_path: Path, initial_scores: pl.DataFrame, marked_ids: list[str]
) -> dict[str, object]:
    """Return a table row that compares the model with `initial_scores` on the flows that are not in `marked_ids`."""
    is_unmarked = ~pl.col("id").is_in(marked_ids)
    is_benign = ~pl.col("is_attack")
    scores = score_capture(model_path).filter(is_unmarked)
    benign_alerts = scores.filter(is_benign)["is_alert"]
    false_alarms = f"{benign_alerts.sum()} of {len(benign_alerts):,}"
    if marked_ids:
        false_alarms += f", from {initial_scores.filter(is_unmarked, is_benign)['is_alert'].sum()}"
    ton_metrics = json.loads(run_flowsieve("evaluate", model_path, get_data_path("ton-iot/test.parquet"), "--json"))
    return {
        "Model": title,
        "False alarms on IoT-23's unmarked benign flows": false_alarms,
        "IoT-23 detection": f"{scores.filter('is_attack')['is_alert'].mean():.2%}",
        "ToN_IoT detection": f"{ton_metrics['detection_rate']:.2%}",
        "ToN_IoT false alarms": f"{ton_metrics['false_alarm_rate']:.2%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[1, 2, 3])
    parser.add_argument("--model", type=Path, help="the initial model, if it is already trained")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        initial_model_path = arguments.model or train_portable_model(directory / "initial")
        alerts_path = directory / "alerts"
        alerts_path.write_text(run_flowsieve("score", initial_model_path, get_data_path(IOT23_CAPTURE)))
        initial_scores = score_capture(initial_model_path)
        false_alarm_ids = initial_scores.filter("is_alert", ~pl.col("is_attack"))["id"].to_list()
        rows = [measure_model("before", initial_model_path, initial_scores, [])]
        for seed in arguments.seeds:
            marked_ids = random.Random(seed).sample(false_alarm_ids, MARK_COUNT)
            store_path = directory / f"{seed}.db"
            run_flowsieve("feedback", "false", *marked_ids, "--alerts", alerts_path, "--store", store_path)
            model_path = train_portable_model(directory / "retrained", "--feedback", store_path)
            rows.append(measure_model(f"after draw {seed}", model_path, initial_scores, marked_ids))
        print_table(rows)


if __name__ == "__main__":
    main()
