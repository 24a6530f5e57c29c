"""`flowsieve evaluate`"""

import json
from typing import Annotated

from typer import Option

from flowsieve.cli._options import BenignClass, FalseAlarms, LabelColumn, MappingFile, ModelDirectory, Timezone
from flowsieve.cli.train import DataArgument


def run_command(
    model: ModelDirectory,
    data: DataArgument,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    false_alarms: FalseAlarms = None,
    label: LabelColumn = None,
    benign: BenignClass = None,
    mapping: MappingFile = None,
    timezone: Timezone = None,
) -> None:
    """Score a model against labelled flows."""
    from flowsieve.evaluation import evaluate_files
    from flowsieve.flows import ReadOptions
    from flowsieve.model import load
    from flowsieve.trainer.report import format_evaluation

    evaluation = evaluate_files(load(model, false_alarms), data, ReadOptions(label, benign, mapping, timezone))
    print(json.dumps(evaluation.to_json()) if as_json else format_evaluation(evaluation))
