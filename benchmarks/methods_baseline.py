"""False alarms and detection of `train --baseline` on later traffic, compared with an isolation forest.

python benchmarks/methods_baseline.py DATA_DIRECTORY [baseline] [reset]

`reset` measures `flowsieve threshold` on the same captures, with a model that was trained on ToN_IoT's labels.
"""

import gzip
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from reference import CACHE_DIRECTORY
from sklearn.ensemble import IsolationForest

import flowsieve
from flowsieve.flows import ATTACK
from flowsieve.flows.sources import read_batches
from flowsieve.model import Model, is_bundle
from flowsieve.trainer.report import Table, format_percent, format_table

FALSE_ALARM_BUDGETS = (0.01, 0.05)
BENIGN_CAPTURES = ("ctu-normal-40-day", "ctu-normal-42-day", "ctu-normal-45-day", "iot23-benign-4-1-hue")
INFECTED_CAPTURES = ("motd-taidoor-day", "motd-zetaswitch-day")
TIME_FIELD, SOURCE_FIELD, DESTINATION_FIELD = 0, 2, 4

RecordFilter = Callable[[list[str]], bool]


class Split(NamedTuple):
    """Files of one data set. If `attack_path` is None, the labels of `later_path` tell its attacks."""

    name: str
    earlier_path: Path
    later_path: Path
    attack_path: Path | None
    feature_sets: tuple[str, ...] = ("flow",)


def write_zeek_parts(path: Path, output_prefix: Path, is_normal: RecordFilter, is_attack: RecordFilter) -> list[Path]:
    """Write the earlier half of a Zeek log's normal records, their later half and its attacks, and return the paths."""
    text = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()
    lines = text.splitlines()
    header = [line for line in lines if line.startswith("#") and not line.startswith("#close")]
    records = [line.split("\t") for line in lines if not line.startswith("#")]
    normal_records = sorted(filter(is_normal, records), key=lambda record: float(record[TIME_FIELD]))
    half_count = len(normal_records) // 2
    parts = normal_records[:half_count], normal_records[half_count:], filter(is_attack, records)
    paths = [output_prefix.with_suffix(f".{name}.log") for name in ("earlier", "later", "attacks")]
    for part_path, part in zip(paths, parts, strict=True):
        part_path.write_text("\n".join([*header, *map("\t".join, part), ""]))
    return paths


def split_captures(data_directory: Path, output_directory: Path) -> Iterator[Split]:
    """Yield each capture's split. A benign capture has no attacks, so it is given those of IoT-23's capture 34-1."""
    iot_paths = write_zeek_parts(
        data_directory / "iot23/conn.log.labeled",
        output_directory / "iot23",
        is_normal=lambda record: "Benign" in "".join(record),
        is_attack=lambda record: "Benign" not in "".join(record),
    )
    yield Split("IoT-23", *iot_paths, ("all", "flow"))
    for name in BENIGN_CAPTURES:
        (path,) = (data_directory / "captures" / name).iterdir()
        earlier_path, later_path, _ = write_zeek_parts(path, output_directory / name, lambda _: True, lambda _: False)
        yield Split(name, earlier_path, later_path, iot_paths[-1])
    truths = tomllib.loads((data_directory / "captures/truth.toml").read_text())
    for name in INFECTED_CAPTURES:
        clean_hosts = truths[name]["clean"]
        threats = [(threat["source"], threat["target"]) for threat in truths[name]["threats"]]
        paths = write_zeek_parts(
            data_directory / "captures" / name / "conn.log.gz",
            output_directory / name,
            is_normal=lambda record, hosts=clean_hosts: record[SOURCE_FIELD] in hosts,
            is_attack=lambda record, pairs=threats: (record[SOURCE_FIELD], record[DESTINATION_FIELD]) in pairs,
        )
        yield Split(name, *paths)


def split_ton_iot(data_directory: Path, output_directory: Path) -> Split:
    """Return the training file's normal flows, without labels, and the test file. Neither has times."""
    training_path = output_directory / "benign.parquet"
    flows = pl.read_parquet(data_directory / "ton-iot/train.parquet")
    flows.filter(type="normal").drop("type", "label").write_parquet(training_path)
    return Split("ToN_IoT", training_path, data_directory / "ton-iot/test.parquet", None, ("all", "flow"))


def read_flows(model: Model, path: Path) -> pl.DataFrame:
    return pl.concat((batch.frame for batch in read_batches([path], model.plan.column_selection)), how="diagonal")


def read_test_flows(model: Model, split: Split) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the attacks and the later normal flows of `split`."""
    later_flows = read_flows(model, split.later_path)
    if split.attack_path:
        return read_flows(model, split.attack_path), later_flows
    return later_flows.filter(ATTACK), later_flows.filter(~pl.col(ATTACK))


def format_rates(detect: Callable[[pl.DataFrame], np.ndarray], test_flows: tuple[pl.DataFrame, pl.DataFrame]) -> str:
    """Return the detection rate at the false-alarm rate."""
    return " at ".join(format_percent(detect(flows).mean()) for flows in test_flows)


def format_model_rates(model: Model, test_flows: tuple[pl.DataFrame, pl.DataFrame]) -> str:
    return format_rates(lambda flows: model.assess_flows(flows).is_attack, test_flows)


def measure_baseline(split: Split, features: str, model_directory: Path) -> list[str]:
    """Return a table row: a baseline at each budget, and an isolation forest at the first budget."""
    model = flowsieve.train(split.earlier_path, out=model_directory, baseline=True, features=features).model

    def encode_flows(flows: pl.DataFrame) -> np.ndarray:
        return np.nan_to_num(np.arcsinh(model.plan.encode(flows).matrix))

    training_flows = read_flows(model, split.earlier_path)
    test_flows = read_test_flows(model, split)
    cells = [format_model_rates(Model(model.bundle, budget), test_flows) for budget in FALSE_ALARM_BUDGETS]
    forest = IsolationForest(contamination=FALSE_ALARM_BUDGETS[0], random_state=0).fit(encode_flows(training_flows))
    cells.append(format_rates(lambda flows: forest.predict(encode_flows(flows)) < 0, test_flows))
    return [split.name, features, f"{training_flows.height:,}", *cells]


def measure_reset(split: Split, ton_iot_split: Split, model_directory: Path) -> list[str]:
    """Return a table row: ToN_IoT's attacks detected, at the false alarms of `split`, before and after a reset."""
    original_directory = CACHE_DIRECTORY / "portable-ToN_IoT"
    if not is_bundle(original_directory):
        flowsieve.train(ton_iot_split.later_path.with_stem("train"), original_directory, features="flow", trials=0)
    model = flowsieve.load(original_directory)
    test_flows = read_test_flows(model, ton_iot_split)[0], read_flows(model, split.later_path)
    try:
        new_model = flowsieve.reset_threshold(original_directory, split.earlier_path, model_directory).model
    except flowsieve.InputError as error:
        print(f"{split.name}: {error}", file=sys.stderr)
        return [split.name, format_model_rates(model, test_flows), "refused"]
    return [split.name, format_model_rates(model, test_flows), format_model_rates(new_model, test_flows)]


def main(data_directory: str, *table_names: str) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        captures = list(split_captures(Path(data_directory), directory))
        ton_iot = split_ton_iot(Path(data_directory), directory)
        if not table_names or "baseline" in table_names:
            splits = [*captures, ton_iot]
            rows = [
                measure_baseline(split, name, directory / "model") for split in splits for name in split.feature_sets
            ]
            budget_headings = [f"Budget {format_percent(budget, 0)}" for budget in FALSE_ALARM_BUDGETS]
            header = ["Data", "Features", "Clean flows", *budget_headings, "Isolation forest"]
            print(format_table(Table(header, rows)), end="\n\n")
        if not table_names or "reset" in table_names:
            rows = [measure_reset(split, ton_iot, directory / "model") for split in captures]
            print(format_table(Table(["Traffic", "As trained", "After the reset"], rows)))


if __name__ == "__main__":
    main(*sys.argv[1:])
