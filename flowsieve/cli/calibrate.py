"""`flowsieve calibrate`"""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from flowsieve.cli._options import BenignClass, LabelColumn, MappingFile, ModelDirectory, Timezone
from flowsieve.cli._registration import accept_settings
from flowsieve.cli._router import EnsembleOptions, Feedback


@accept_settings
def run_command(
    ensemble_options: EnsembleOptions,
    model: ModelDirectory,
    data: Annotated[
        Path | None,
        Argument(metavar="[DATA]", help="Labelled flows, never a test file. [default: training's out-of-fold flows]"),
    ] = None,
    llm_flows: Annotated[int, Option(metavar="N", min=1, help="The maximum number of flows to send to the LLM.")] = 400,
    feedback: Feedback = None,
    label: LabelColumn = None,
    benign: BenignClass = None,
    mapping: MappingFile = None,
    timezone: Timezone = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Measure whether second opinions improve on the trees. Only those that do can change verdicts."""
    from flowsieve.flows import ReadOptions
    from flowsieve.router import VerdictEnsemble, calibrate_ensemble, format_calibration_summary, open_feedback

    with open_feedback(feedback) as marks, ensemble_options.open_config() as config:
        ensemble = VerdictEnsemble.load_uncalibrated(model, config, marks)
        if ensemble.classifier:
            ensemble.classifier.run_startup_check()
        calibration = calibrate_ensemble(ensemble, data, llm_flows, ReadOptions(label, benign, mapping, timezone))
    calibration.write(model)
    if as_json:
        typer.echo(json.dumps({"winner": calibration.winner, **calibration.model_dump()}))
    else:
        typer.echo(format_calibration_summary(calibration))
