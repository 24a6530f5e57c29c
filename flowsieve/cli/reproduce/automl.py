"""`flowsieve reproduce automl`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from flowsieve.cli._options import BenignClass, LabelColumn, MappingFile, Timezone
from flowsieve.cli.train import DataArgument, LlmSpecOption, SeedOption
from flowsieve.common import require_extra


def run_command(
    data: DataArgument,
    test: Annotated[
        Path | None, Option(metavar="FILE", help="The test file. [default: a random fifth of DATA, as in the paper]")
    ] = None,
    llm: LlmSpecOption = None,
    policy: Annotated[Path | None, Option(metavar="FILE", help="A saved policy, instead of the LLM's.")] = None,
    trials: Annotated[
        int, Option(metavar="N", min=1, help="Trials in a short search. A long search has three times as many.")
    ] = 10,
    label: LabelColumn = None,
    benign: BenignClass = None,
    mapping: MappingFile = None,
    timezone: Timezone = None,
    seed: SeedOption = 0,
) -> None:
    """Compare guided search, unguided search and plain trees. Then ablate the policy's stages."""
    require_extra("train", "Reproducing a paper")
    from flowsieve.experiments import reproduce_automl
    from flowsieve.trainer import TrainingSettings

    settings = TrainingSettings.from_options(
        test=test,
        llm=llm,
        policy=policy,
        trials=trials,
        label=label,
        benign=benign,
        mapping=mapping,
        timezone=timezone,
        seed=seed,
    )
    print(reproduce_automl(data, settings))
