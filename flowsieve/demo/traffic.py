"""The demo's flows: a training part and a disjoint replay part, either simulated or sampled from labelled files."""

import io
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from flowsieve.common import InputError, format_count, open_atomically, write_atomically
from flowsieve.demo.office import OfficeDay, is_simulated_indicator_list, simulate_office_day
from flowsieve.flows import ATTACK, DEFAULT_READ_OPTIONS, JSON, LABEL, ReadOptions
from flowsieve.flows.mapping import select_benign_class
from flowsieve.flows.sources import read_messages

TRAINING_FILE = "training.jsonl"
REPLAY_FILE = "replayed.jsonl"
INDICATORS_FILE = "indicators.txt"
MAX_TRAINING_FLOWS = 20_000
MAX_REPLAY_FLOWS = 100_000
_BLOCK_ROWS = 100
"""Adjacent flows are correlated, so each block of this many rows goes to one side of the split."""
_BLOCK_KEY = "block_key"
"""A pseudo-random number for each block. The blocks with the lowest keys are sampled."""
_SAMPLE_SCHEMA = pl.Schema({JSON: pl.String, LABEL: pl.String, ATTACK: pl.Boolean, _BLOCK_KEY: pl.UInt64})
_LABEL_FIELD = "demo_label"
_SIMULATED_DESCRIPTION = "simulated traffic"
_EMPTY_INDICATOR_LIST = b"# Written by flowsieve traffic: no indicators\n"


class Traffic(NamedTuple):
    description: str
    training_path: Path
    replay_path: Path
    replay_flow_count: int
    read_options: ReadOptions
    indicators_path: Path | None = None
    office_day: OfficeDay | None = None
    """The replay part, if it is a day of the simulated office."""

    @property
    def replay_record_count(self) -> int:
        """The number of flows and name records in the replay part."""
        return self.replay_flow_count + (self.office_day.dns_records.height if self.office_day else 0)


def simulate_office_traffic(output_directory: Path) -> Traffic:
    """Write a day of the simulated office to `output_directory`, and for training a sample of another day."""
    training_path = output_directory / "training.parquet"
    replay_path = output_directory / "simulated.jsonl"
    indicators_path = output_directory / INDICATORS_FILE
    training_day = simulate_office_day(MAX_REPLAY_FLOWS, seed=1)
    _write_parquet(training_day.flows.gather_every(MAX_REPLAY_FLOWS // MAX_TRAINING_FLOWS), training_path)
    day = simulate_office_day(MAX_REPLAY_FLOWS, seed=0)
    replay_path.write_text("\n".join(day.encode_records()) + "\n")
    day.write_indicators(indicators_path)
    return Traffic(
        _SIMULATED_DESCRIPTION,
        training_path,
        replay_path,
        MAX_REPLAY_FLOWS,
        DEFAULT_READ_OPTIONS,
        indicators_path,
        day,
    )


def split_traffic(data_path: Path, output_directory: Path, read_options: ReadOptions) -> Traffic:
    """Write random blocks of the labelled flows at `data_path` to `output_directory`, as two parts.

    Half go to training, up to `MAX_TRAINING_FLOWS`, and the rest to replay, up to `MAX_REPLAY_FLOWS`.
    """
    flows, total_count = _sample_blocks(data_path, read_options)
    benign_label = select_benign_class(Counter(flows.select(LABEL, ATTACK).iter_rows()), read_options.benign)
    if benign_label is None:
        raise InputError(
            f"{data_path} has no flows labelled benign, and the demo trains on labels. Name the labels with --label and"
            " --benign, or use `flowsieve train --baseline`, which needs none"
        )
    split_key = flows[_BLOCK_KEY].sort()[min(MAX_TRAINING_FLOWS, flows.height // 2)]
    training_flows = flows.filter(pl.col(_BLOCK_KEY) < split_key)
    replay_flows = flows.filter(pl.col(_BLOCK_KEY) >= split_key)
    if training_flows.is_empty():
        raise InputError(
            f"{data_path} has {format_count(total_count, 'labelled flow')}, too few both to train on and to replay"
        )
    training_path = output_directory / TRAINING_FILE
    replay_path = output_directory / REPLAY_FILE
    for part, path in ((training_flows, training_path), (replay_flows, replay_path)):
        _write_labelled_lines(part, _build_label(benign_label).alias(_LABEL_FIELD), path)
    description = data_path.name
    if flows.height < total_count:
        description = f"{flows.height:,} of the {total_count:,} flows of {data_path.name}"
    part_options = ReadOptions(_LABEL_FIELD, benign_label, read_options.mapping)
    return Traffic(description, training_path, replay_path, replay_flows.height, part_options)


def export_traffic(data_directory: Path, output_directory: Path, read_options: ReadOptions) -> str:
    """Write training.jsonl, replayed.jsonl and indicators.txt to `output_directory`, and return a summary line.

    The flows come from `data_directory`, or from the simulated office if that is empty. Their labels are in a field
    that every command detects without an option. The indicator list is the office's, and otherwise empty.
    """
    if output_directory.resolve().is_relative_to(data_directory.resolve()):
        raise InputError(f"--out must lie outside {data_directory}, or the next run would read its files as data")
    indicators_path = output_directory / INDICATORS_FILE
    is_foreign_list = indicators_path.exists() and not is_simulated_indicator_list(indicators_path)
    if is_foreign_list and indicators_path.read_bytes() != _EMPTY_INDICATOR_LIST:
        raise InputError(f"{indicators_path} exists and is not from this command; choose another --out")
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory) as temporary_directory:
        if any(not path.name.startswith(".") for path in data_directory.iterdir()):
            traffic = split_traffic(data_directory, Path(temporary_directory), read_options)
        else:
            traffic = simulate_office_traffic(Path(temporary_directory))
        training_count = _export_part(traffic.training_path, traffic.read_options, output_directory / TRAINING_FILE)
        replay_count = _export_part(traffic.replay_path, traffic.read_options, output_directory / REPLAY_FILE)
    if traffic.office_day:
        traffic.office_day.write_indicators(indicators_path)
    else:
        write_atomically(indicators_path, _EMPTY_INDICATOR_LIST)
    return f"From {traffic.description}: {training_count:,} flows to train on and {replay_count:,} to replay"


def _export_part(source_path: Path, read_options: ReadOptions, output_path: Path) -> int:
    """Convert one part to JSON lines with UNSW-NB15's label field, and return its flow count."""
    frames = (batch.frame for batch in read_messages([source_path], read_options))
    flows = pl.concat(frame.select(JSON, LABEL, ATTACK) for frame in frames if frame.height)
    _write_labelled_lines(flows, _build_label("Normal").alias("attack_cat"), output_path)
    return flows.height


def _build_label(benign_label: str) -> pl.Expr:
    """Return the expression for a label that needs no second column: every benign flow has `benign_label`."""
    return pl.when(ATTACK).then(LABEL).otherwise(pl.lit(benign_label))


def _write_labelled_lines(flows: pl.DataFrame, label: pl.Expr, path: Path) -> None:
    """Write each flow's JSON with `label` as a last field. The write is atomic, since a replay may be reading `path`.

    The objects are concatenated as text, because parsing them would respell the source's numbers.
    """
    label_json = pl.struct(label).struct.json_encode()
    line = pl.format("{},{}", pl.col(JSON).str.strip_suffix("}"), label_json.str.strip_prefix("{"))
    with open_atomically(path) as file:
        flows.select(line).write_csv(file, include_header=False, quote_style="never")


def _write_parquet(flows: pl.DataFrame, path: Path) -> None:
    buffer = io.BytesIO()  # polars would report a full disk as a malformed file instead of an OSError
    flows.write_parquet(buffer)
    path.write_bytes(buffer.getvalue())


def _sample_blocks(data_path: Path, read_options: ReadOptions) -> tuple[pl.DataFrame, int]:
    """Return the labelled flows of the blocks with the lowest keys, in file order, and the total count of them."""
    sample = pl.DataFrame(schema=_SAMPLE_SCHEMA)
    total_count = 0
    for batch in read_messages([data_path], read_options):
        if LABEL not in batch.frame.columns:
            continue
        flows = batch.frame.select(JSON, LABEL, ATTACK).drop_nulls()
        block_keys = pl.Series(_BLOCK_KEY, (total_count + np.arange(flows.height)) // _BLOCK_ROWS).hash()
        total_count += flows.height
        ranks = pl.concat([sample[_BLOCK_KEY], block_keys]).rank("ordinal")
        is_sampled = ranks <= MAX_TRAINING_FLOWS + MAX_REPLAY_FLOWS
        new_flows = flows.with_columns(block_keys).filter(is_sampled[sample.height :])
        # Filtered strings reference the buffers of the entire batch, so copy them.
        new_flows = pl.DataFrame(new_flows.to_dict(as_series=False), _SAMPLE_SCHEMA)
        sample = pl.concat([sample.filter(is_sampled[: sample.height]), new_flows])
    return sample, total_count
