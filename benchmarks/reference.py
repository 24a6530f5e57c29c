"""What the benchmarks share: the reference model, sample flows, the peers' environment and table output."""

import io
import os
import subprocess
import sys
import venv
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl

import flowsieve
from flowsieve.model import COUNT, SAMPLE_FILE, SCORE, Bundle, Manifest, is_bundle

CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "flowsieve", "benchmarks")
PEERS_DIRECTORY = Path(__file__).resolve().parent / "peers"
DATA_SETS = {
    "unsw-nb15": ("unsw-nb15/train.csv", "unsw-nb15/test.csv"),
    "nsl-kdd": ("nsl-kdd/KDDTrain+.txt", "nsl-kdd/KDDTest+.txt"),
    "ton-iot": ("ton-iot/train.parquet", "ton-iot/test.parquet"),
    "cicids2017": ("cicids2017/train.csv", "cicids2017/test.csv"),
}
"""The training and test file of each data set, relative to FLOWSIEVE_DATA."""

_LIGHTGBM_FILE = "lightgbm.txt"
_FALSE_ALARM_BUDGET = 0.01
# The reference model's validation rows are every fifth block of 200 rows.
_VALIDATION_BLOCK_ROWS = 200
_VALIDATION_BLOCK_INTERVAL = 5


def ensure_peer_python(environment_name: str = "peers", requirements_name: str = "requirements.txt") -> Path:
    """Return the interpreter of a peer's virtual environment, which is rebuilt when its requirements change."""
    environment_directory = CACHE_DIRECTORY / environment_name
    requirements_path = PEERS_DIRECTORY / requirements_name
    requirements = requirements_path.read_text()
    marker_path = environment_directory / "installed"
    if not marker_path.exists() or marker_path.read_text() != requirements:
        venv.create(environment_directory, clear=True, with_pip=True)
        subprocess.run([environment_directory / "bin/pip", "install", "--quiet", "-r", requirements_path], check=True)
        marker_path.write_text(requirements)
    return environment_directory / "bin/python"


def get_data_path(name: str) -> Path:
    """Return the path of the file `name` under FLOWSIEVE_DATA, or exit if that variable is unset."""
    if "FLOWSIEVE_DATA" not in os.environ:
        sys.exit("Set FLOWSIEVE_DATA to the directory of public data sets")
    return Path(os.environ["FLOWSIEVE_DATA"], name)


def ensure_reference_bundle() -> Path:
    """Return the directory of the reference bundle, which is built on first use.

    It has 1,000 LightGBM trees of up to 31 leaves, over UNSW-NB15's 42 features and 10 classes.
    """
    bundle_directory = CACHE_DIRECTORY / "reference"
    if not is_bundle(bundle_directory):
        _build_reference_bundle(bundle_directory)
    return bundle_directory


def _build_reference_bundle(output_directory: Path) -> None:
    import lightgbm

    from flowsieve.flows import ATTACK, LABEL
    from flowsieve.flows.dataset import read_dataset
    from flowsieve.model import DecisionThresholds, FeaturePlan, compute_attack_scores
    from flowsieve.trainer.export import export_model

    dataset = read_dataset([get_data_path("unsw-nb15/train.csv")])
    frame = dataset.frame
    plan = FeaturePlan.fit(frame, dataset.features)
    matrix = plan.encode(frame).matrix
    classes, labels = np.unique(frame[LABEL].to_numpy(), return_inverse=True)
    is_validation = np.arange(frame.height) // _VALIDATION_BLOCK_ROWS % _VALIDATION_BLOCK_INTERVAL == 0
    classifier = lightgbm.LGBMClassifier(min_child_weight=1, reg_lambda=5, verbose=-1)
    classifier.fit(matrix[~is_validation], labels[~is_validation])

    probabilities = classifier.predict_proba(matrix[is_validation])
    scores = compute_attack_scores(probabilities, list(classes).index(dataset.benign))
    decision = DecisionThresholds.fit(scores, frame[ATTACK].to_numpy()[is_validation], _FALSE_ALARM_BUDGET)
    manifest = Manifest(method="reference", classes=tuple(classes), benign=dataset.benign, plan=plan, decision=decision)
    sample_buffer = io.BytesIO()
    frame.filter(is_validation).select(
        *dataset.features, LABEL, ATTACK, pl.Series(SCORE, scores), pl.lit(1).alias(COUNT)
    ).write_parquet(sample_buffer)
    files = {**export_model(classifier, matrix), SAMPLE_FILE: sample_buffer.getvalue()}
    Bundle(manifest, files).publish(output_directory)
    classifier.booster_.save_model(output_directory / _LIGHTGBM_FILE)


def ensure_default_bundle(data_set_name: str) -> Path:
    """Return the directory of the bundle that `train --trials 0` builds from one of DATA_SETS, on first use.

    The LightGBM model is saved beside it, for lleaves, which could not run a blend with a two-class score.
    """
    bundle_directory = CACHE_DIRECTORY / data_set_name
    if not is_bundle(bundle_directory):
        from flowsieve.trainer import bundling

        with mock.patch.object(bundling, "export_model", wraps=bundling.export_model) as export_spy:
            flowsieve.train(get_data_path(DATA_SETS[data_set_name][0]), bundle_directory, trials=0)
        export_spy.call_args.args[0].save_model(bundle_directory / _LIGHTGBM_FILE)
    return bundle_directory


def sample_test_flows(row_count: int, attack_share: float | None = None) -> pl.DataFrame:
    """Return `row_count` random rows of the UNSW-NB15 test split, with its 55% of attacks or with `attack_share`."""
    flows = pl.read_csv(get_data_path("unsw-nb15/test.csv"), infer_schema_length=None)
    if attack_share is None:
        return flows.sample(row_count, with_replacement=True, seed=0)
    return sample_by_label(flows, row_count, attack_share)


def sample_by_label(flows: pl.DataFrame, row_count: int, attack_share: float) -> pl.DataFrame:
    """Return `row_count` shuffled rows of `flows`, drawn with replacement, of which `attack_share` have `label` 1."""
    attack_count = round(row_count * attack_share)
    samples = [
        flows.filter(label=label).sample(count, with_replacement=True, seed=0)
        for label, count in enumerate([row_count - attack_count, attack_count])
    ]
    return pl.concat(samples).sample(fraction=1, shuffle=True, seed=0)


def print_table(rows: list[dict[str, object]]) -> None:
    """Print `rows` as a Markdown table, with the first row's keys as the header."""
    header = list(rows[0])
    for cells in (header, ["---"] * len(header), *(row.values() for row in rows)):
        print("| " + " | ".join(map(str, cells)) + " |")
    print(flush=True)
