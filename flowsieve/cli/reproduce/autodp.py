"""`flowsieve reproduce autodp`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from flowsieve.cli._options import BenignClass, LabelColumn, MappingFile, Timezone
from flowsieve.cli.train import DataArgument, LlmSpecOption
from flowsieve.common import require_extra


def run_command(
    data: DataArgument,
    test: Annotated[Path | None, Option(metavar="FILE", help="The test set. [default: a random fifth of DATA]")] = None,
    llm: LlmSpecOption = None,
    descriptions: Annotated[Path | None, Option(metavar="FILE", help="Feature descriptions, as CSV or JSON.")] = None,
    classifier: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="forest, knn, mlp, xgboost, lightgbm or catboost; repeatable. [default: all]"),
    ] = None,
    ablation: Annotated[bool, Option(help="Also run without each component of the feature reduction.")] = True,
    label: LabelColumn = None,
    benign: BenignClass = None,
    mapping: MappingFile = None,
    timezone: Timezone = None,
) -> None:
    """Score AutoDP-LLM's pipeline with six classifiers. Then ablate its feature reduction."""
    require_extra("train", "Reproducing a paper")
    from flowsieve.experiments import reproduce_autodp
    from flowsieve.trainer import TrainingSettings

    settings = TrainingSettings.from_options(
        method="autodp",
        test=test,
        llm=llm,
        descriptions=descriptions,
        label=label,
        benign=benign,
        mapping=mapping,
        timezone=timezone,
    )
    print(reproduce_autodp(data, settings, classifier_names=classifier or [], include_ablation=ablation))
