"""`flowsieve train`"""

import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from flowsieve.cli._options import BenignClass, LabelColumn, MappingFile, Timezone, TunnelEndpoints
from flowsieve.common import require_extra

DataArgument = Annotated[list[str], Argument(metavar="DATA", help="Labelled flow files, directories or globs.")]
LlmSpecOption = Annotated[str | None, Option(metavar="SPEC", help="auto, a GGUF file, hf:OWNER/REPO/FILE or a URL.")]
SeedOption = Annotated[int, Option(metavar="N", help="The same seed and trial count give the same model.")]
ExcludedAddresses = Annotated[
    list[str] | None, Option(metavar="ADDRESS|CIDR", help="Leave out the flows from or to these addresses. Repeatable.")
]
ExcludedIncidents = Annotated[
    list[str] | None,
    Option(
        metavar="FILE|URL",
        help="Leave out the traffic of the incidents in a store, or from `analyze --json`. Repeatable.",
    ),
]
ExcludedSeverity = Annotated[
    Literal["informational", "low", "medium", "high", "critical"],
    Option(help="The lowest severity that --exclude-incidents leaves out."),
]


@dataclass(frozen=True)
class TrainingOptions:
    """An option for each field of `TrainingSettings`, which validates the values."""

    test: Annotated[Path | None, Option(metavar="FILE", help="Labelled flows to score the final model on.")] = None
    method: Annotated[
        Literal["automl", "autodp", "issa", "all"], Option(help="all runs the three methods and selects the best.")
    ] = "automl"
    features: Annotated[
        Literal["all", "flow"], Option(help="The source's own columns, or the portable features of every sensor.")
    ] = "all"
    destination_port: Annotated[
        bool, Option("--destination-port", help="Add the destination port to --features flow.")
    ] = False
    label: LabelColumn = None
    benign: BenignClass = None
    mapping: MappingFile = None
    timezone: Timezone = None
    tunnel_endpoint: TunnelEndpoints = None
    llm: LlmSpecOption = None
    false_alarms: Annotated[float, Option(metavar="SHARE", help="The fraction of benign flows that may alert.")] = 0.01
    time_budget: Annotated[
        float | None, Option(metavar="SECONDS", help="The time limit for the entire run; the search uses what remains.")
    ] = None
    trials: Annotated[
        int | None, Option(metavar="N", help="Configurations to try; 0 fits the default model. [default: up to 10]")
    ] = None
    max_rows: Annotated[
        int | None,
        Option(metavar="N", help="Train on a sample of this size if the data is larger. [default: what fits 1.5 GB]"),
    ] = None
    seed: SeedOption = 0
    policy: Annotated[Path | None, Option(metavar="FILE", help="Run this saved or edited policy.")] = None
    plan_only: Annotated[bool, Option("--plan-only", help="Print the policy and exit.")] = False
    storage: Annotated[
        str | None, Option(metavar="FILE|URL", help="Store the search here, to resume it or to share it.")
    ] = None
    task: Annotated[Literal["multiclass", "binary"], Option(help="binary merges all attacks into one class.")] = (
        "multiclass"
    )
    descriptions: Annotated[
        Path | None, Option(metavar="FILE", help="Feature descriptions for autodp's LLM: CSV or JSON.")
    ] = None
    codegen: Annotated[
        bool,
        Option(
            "--codegen", help="Have autodp's LLM write Python, checked in a limited process and saved in DIR-codegen."
        ),
    ] = False
    classifier: Annotated[
        Literal["forest", "extra-trees", "tree", "boosting", "best"],
        Option(help="issa's classifier; best tries all four."),
    ] = "forest"
    epochs: Annotated[
        int | None, Option(metavar="N", help="issa's swarm epochs. [default: 100, or 50 for two classes]")
    ] = None
    baseline: Annotated[
        bool, Option("--baseline", help="Train an anomaly detector on unlabelled flows that are assumed to be normal.")
    ] = False
    feedback: Annotated[
        str | None,
        Option(metavar="FILE|URL", help="A feedback file or an incident store, whose marked flows join the data."),
    ] = None
    exclude: ExcludedAddresses = None
    exclude_incidents: ExcludedIncidents = None
    exclude_severity: ExcludedSeverity = "medium"


def run_command(
    data: DataArgument,
    options: TrainingOptions,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The bundle's directory. Required, except with --plan-only.")
    ] = None,
) -> None:
    """Train a model on flows, and write its bundle and report."""
    start_time = time.monotonic()
    require_extra("train", "Training")
    from flowsieve.trainer import TrainingSettings

    settings = TrainingSettings.from_options(**asdict(options))
    from flowsieve.trainer import run_training  # slow to import, so invalid options are reported first

    print(run_training(data, out, settings, start_time))
