"""Options of the commands that run the behavior detectors."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from flowsieve.behavior import BehaviorSettings
    from flowsieve.common import Monitor

Indicators = Annotated[
    list[Path] | None,
    Option(metavar="FILE", help="A list of known-bad addresses, ranges and domains; repeatable. Reloaded on change."),
]
ThresholdsFile = Annotated[
    Path | None, Option("--thresholds", metavar="FILE", help="A TOML file that overrides detection thresholds.")
]


def create_behavior_settings(
    home_cidrs: list[str] | None,
    indicator_paths: list[Path] | None,
    thresholds_path: Path | None,
    monitor: "Monitor | None" = None,
) -> "BehaviorSettings":
    """Return the settings for the values of --home, --indicators and --thresholds. `monitor` gets the lists' gauges."""
    from flowsieve import behavior
    from flowsieve.alerts import parse_home_networks

    indicators = behavior.IndicatorList(indicator_paths, monitor) if indicator_paths else None
    return behavior.BehaviorSettings(
        parse_home_networks(home_cidrs), behavior.load_thresholds(thresholds_path), indicators
    )
