"""`flowsieve reproduce flows-to-words`"""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from flowsieve.cli._options import BenignClass, LabelColumn, MappingFile, Timezone
from flowsieve.cli._router import (
    FlagsFile,
    LlmSlots,
    LlmSpec,
    LlmThreads,
    LlmTimeout,
    PromptsFile,
    open_ensemble_config,
)
from flowsieve.cli.train import DataArgument, SeedOption
from flowsieve.common import require_extra


def run_command(
    data: DataArgument,
    test: Annotated[Path, Option(metavar="FILE", help="Labelled flows to report on.")],
    llm: LlmSpec = None,
    flows: Annotated[
        int, Option("--flows", "-n", metavar="N", min=2, help="The subset's size. The paper uses 200, 1000 and 2000.")
    ] = 200,
    out: Annotated[
        Path, Option(metavar="DIR", help="Receives the ids, verdicts and prompts. An interrupted run resumes from it.")
    ] = Path("flows-to-words"),
    model: Annotated[
        Path | None, Option(metavar="DIR", help="A bundle trained on DATA. [default: train one, with no search]")
    ] = None,
    run: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="zero-shot, instruction, few-shot, few-shot-logits or precedents. [default: all]"),
    ] = None,
    tabular: Annotated[bool, Option(help="Fit the paper's tabular models.")] = True,
    prompts: PromptsFile = None,
    flags: FlagsFile = None,
    llm_timeout: LlmTimeout = 300,
    llm_threads: LlmThreads = None,
    llm_slots: LlmSlots = None,
    label: LabelColumn = None,
    benign: BenignClass = None,
    mapping: MappingFile = None,
    timezone: Timezone = None,
    seed: SeedOption = 0,
) -> None:
    """Score an LLM that reads flows as text. Each prompt mode is compared with non-LLM baselines."""
    require_extra("train", "Reproducing a paper")
    from flowsieve.experiments import FlowsToWordsSettings, reproduce_flows_to_words
    from flowsieve.flows import ReadOptions

    settings = FlowsToWordsSettings(
        training_paths=data,
        test_path=test,
        read_options=ReadOptions(label, benign, mapping, timezone),
        output_directory=out,
        model_directory=model,
        subset_size=flows,
        strategy_names=run or (),
        with_baselines=tabular,
        seed=seed,
    )
    if not llm:
        typer.echo("With no --llm, Table 2 has only the precedent vote and the tabular models.", err=True)
    open_config = partial(open_ensemble_config, llm, llm_timeout, llm_threads, prompts, flags, llm_slots)
    typer.echo(reproduce_flows_to_words(settings, open_config))
    typer.echo(f"The evaluated ids, every verdict, the prompts and the grammar are in {out}", err=True)
