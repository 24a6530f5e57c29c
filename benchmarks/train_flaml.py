"""`flowsieve train --time-budget 15` against FLAML with 60 s: weighted / macro F1 on the test files, at argmax.

FLAML gets the same features, already read, and its time covers only its search and refit. It optimizes macro F1,
because it has no weighted F1. On ToN_IoT it runs without CatBoost, one fit of which exceeds the budget by minutes.
"""

import argparse
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import polars as pl
from flaml import AutoML
from reference import print_table
from sklearn.metrics import f1_score
from train_runs import SPLITS, format_f1_scores, get_split_paths, measure_training

from flowsieve.features import select_columns
from flowsieve.flows import LABEL
from flowsieve.flows.dataset import read_dataset
from flowsieve.flows.sources import read_batches

FLOWSIEVE_BUDGET_SECONDS = 15
FLAML_BUDGET_SECONDS = 60
ESTIMATORS_WITHOUT_CATBOOST = ["lgbm", "rf", "xgboost", "extra_tree", "xgb_limitdepth", "sgd", "lrl1"]


def measure_flaml(training_path: Path, test_path: Path, budget_seconds: float) -> dict[str, object]:
    """Fit FLAML to `training_path` within `budget_seconds`, and return its table cells for `test_path`."""
    dataset = read_dataset([training_path])
    test_batches = read_batches([test_path], select_columns(dataset.features))
    test_frame = pl.concat([batch.frame for batch in test_batches], how="diagonal")
    training_features = dataset.frame.select(*dataset.features).to_pandas()
    automl = AutoML()
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):  # CatBoost writes to the working directory
        automl.fit(
            training_features,
            dataset.frame[LABEL].to_pandas(),
            time_budget=budget_seconds,
            task="classification",
            metric="macro_f1",
            estimator_list=ESTIMATORS_WITHOUT_CATBOOST if training_path.parent.name == "ton-iot" else "auto",
            seed=0,
            verbose=0,
        )
    elapsed_seconds = time.monotonic() - start_time
    predicted_labels = automl.predict(test_frame.select(*dataset.features).to_pandas())
    scores = {
        f"{average}_f1": f1_score(test_frame[LABEL].to_numpy(), predicted_labels, average=average)
        for average in ("weighted", "macro")
    }
    return {
        "FLAML": format_f1_scores(scores),
        "Its model": automl.best_estimator,
        "Its seconds": f"{elapsed_seconds:.1f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=SPLITS, default=SPLITS)
    rows = []
    for name in parser.parse_args().sets:
        training_path, test_path = get_split_paths(name)
        measurement = measure_training(training_path, test_path, "--time-budget", str(FLOWSIEVE_BUDGET_SECONDS))
        rows.append(
            {
                "Data": name,
                "flowsieve": format_f1_scores(measurement.scores["argmax"]),
                "Seconds": f"{measurement.wall_seconds:.1f}",
                **measure_flaml(training_path, test_path, FLAML_BUDGET_SECONDS),
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
