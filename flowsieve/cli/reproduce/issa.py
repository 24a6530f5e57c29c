"""`flowsieve reproduce issa`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from flowsieve.cli._options import BenignClass, LabelColumn, MappingFile, Timezone
from flowsieve.cli.train import DataArgument, SeedOption
from flowsieve.common import require_extra


def run_command(
    data: DataArgument,
    test: Annotated[Path, Option(metavar="FILE", help="The test set. The paper's protocol pools it with DATA.")],
    task: Annotated[list[str] | None, Option(metavar="NAME", help="binary or multiclass. [default: both]")] = None,
    classifier: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="forest, extra-trees, tree or boosting; repeatable. [default: all]"),
    ] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="Swarm epochs. [default: 100, or 50 for binary]")] = None,
    label: LabelColumn = None,
    benign: BenignClass = None,
    mapping: MappingFile = None,
    timezone: Timezone = None,
    seed: SeedOption = 0,
) -> None:
    """Score four classifiers with and without the salp swarm. Both the paper's protocol and a leak-free one run."""
    require_extra("train", "Reproducing a paper")
    from flowsieve.experiments import reproduce_issa
    from flowsieve.trainer import TrainingSettings

    settings = TrainingSettings.from_options(
        method="issa",
        test=test,
        epochs=epochs,
        label=label,
        benign=benign,
        mapping=mapping,
        timezone=timezone,
        seed=seed,
    )
    print(reproduce_issa(data, settings, tasks=task or [], classifier_names=classifier or []))
