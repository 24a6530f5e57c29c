"""Portable models, each trained on one data set and tested on all of them.

usage: python benchmarks/cross_datasets.py [NAME...]   (a NAME that ends in +port adds the destination port)

A cell is the detection rate at the false-alarm rate, in percent, at the threshold that training selected.
Models are stored in the cache directory: delete them to train again.
"""

import sys
from pathlib import Path

import polars as pl
from reference import CACHE_DIRECTORY, get_data_path, print_table
from sklearn.metrics import f1_score

import flowsieve
from flowsieve.features import select_portable_features
from flowsieve.flows import ATTACK, LABEL
from flowsieve.flows.dataset import read_dataset
from flowsieve.model import is_bundle

PATH_TEMPLATES = {
    "ToN_IoT": "ton-iot/{}.parquet",
    "UNSW-NB15": "unsw-nb15/{}.csv",
    "CICIDS2017": "cicids2017/{}.csv",
    "IoT-23": None,
}
PORT_SUFFIX = "+port"
ROWS_PER_BLOCK = 200
BLOCKS_PER_CYCLE = 4


def ensure_split_file(dataset_name: str, split: str) -> Path:
    """Return the file of `split`, which is "train" or "test".

    IoT-23 is split here in the same way as the other data sets: every fourth block of 200 rows is test data.
    """
    if template := PATH_TEMPLATES[dataset_name]:
        return get_data_path(template.format(split))
    lines = get_data_path("iot23/conn.log.labeled").read_text().splitlines(keepends=True)
    split_lines = [line for line in lines if line.startswith("#")]
    for index, record in enumerate(line for line in lines if not line.startswith("#")):
        is_test_record = index // ROWS_PER_BLOCK % BLOCKS_PER_CYCLE == BLOCKS_PER_CYCLE - 1
        if is_test_record == (split == "test"):
            split_lines.append(record)
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    path = CACHE_DIRECTORY / f"iot23-{split}.log"
    path.write_text("".join(split_lines))
    return path


def measure_model(model_name: str) -> dict[str, object]:
    """Return the table row of `model_name`, a data set's name with an optional PORT_SUFFIX. Trains it if not cached."""
    training_name = model_name.removesuffix(PORT_SUFFIX)
    uses_port = model_name.endswith(PORT_SUFFIX)
    model_directory = CACHE_DIRECTORY / f"portable-{model_name}"
    if not is_bundle(model_directory):
        training_path = ensure_split_file(training_name, "train")
        flowsieve.train(training_path, out=model_directory, features="flow", destination_port=uses_port, trials=0)
    model = flowsieve.load(model_directory)
    cells = {}
    for test_name in PATH_TEMPLATES:
        if test_name == "UNSW-NB15" and uses_port:
            cells[test_name] = "has no ports"
            continue
        test = read_dataset([ensure_split_file(test_name, "test")], selection=select_portable_features(uses_port))
        scored_flows = model.score(test.frame.select(*test.features))
        is_flagged = scored_flows["verdict"] == "attack"
        detection_rate = is_flagged.filter(test.frame[ATTACK]).mean()
        false_alarm_rate = is_flagged.filter(~test.frame[ATTACK]).mean()
        cells[test_name] = f"{100 * detection_rate:.1f} at {100 * false_alarm_rate:.1f}"
        if test_name == training_name:
            predicted_labels = scored_flows.select(pl.when(is_flagged).then("category").otherwise(pl.lit(test.benign)))
            weighted_f1 = f1_score(test.frame[LABEL], predicted_labels.to_series(), average="weighted")
    return {"Trained on": model_name, **cells, "Weighted F1 on its own": f"{100 * weighted_f1:.2f}"}


if __name__ == "__main__":
    print_table([measure_model(name) for name in sys.argv[1:] or [*PATH_TEMPLATES, f"ToN_IoT{PORT_SUFFIX}"]])
