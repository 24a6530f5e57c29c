"""The settings of an analysis, loaded from the files that the user names."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from flowsieve import behavior
from flowsieve.alerts import parse_home_networks
from flowsieve.behavior import BehaviorSettings
from flowsieve.flows import ReadOptions
from flowsieve.flows.sources import parse_tunnel_endpoints
from flowsieve.records import DEFAULT_SENSOR

if TYPE_CHECKING:
    from flowsieve.alerts.allowlist import AllowList
    from flowsieve.model import Model

OptionalPath = str | os.PathLike[str] | None


@dataclass(frozen=True)
class AnalysisSettings:
    """Everything that decides the incidents of an input."""

    behavior: BehaviorSettings
    home_cidrs: Sequence[str] | None
    """The values of `--home`, or None for the private ranges."""
    model: "Model | None"
    allowlist: "AllowList | None"
    sensor: str
    """The sensor of a flow that names none."""
    read_options: ReadOptions


def load_settings(
    *,
    model: "Model | OptionalPath" = None,
    home: str | Sequence[str] | None = None,
    allow: OptionalPath = None,
    indicators: OptionalPath | Sequence[str | os.PathLike[str]] = None,
    thresholds: OptionalPath = None,
    sensor: str | None = None,
    mapping: OptionalPath = None,
    timezone: str | None = None,
    tunnel_endpoint: str | Sequence[str] | None = None,
) -> AnalysisSettings:
    """Return the settings for the options of `flowsieve analyze`; raise InputError if one of them is invalid."""
    home_cidrs = [home] if isinstance(home, str) else home
    indicator_paths = [indicators] if isinstance(indicators, str | os.PathLike) else indicators
    behavior_settings = BehaviorSettings(
        parse_home_networks(home_cidrs),
        behavior.load_thresholds(_convert_to_path(thresholds)),
        behavior.IndicatorList(list(map(Path, indicator_paths))) if indicator_paths else None,
    )
    allowlist = None
    if allow is not None:
        from flowsieve.alerts.allowlist import AllowList

        allowlist = AllowList(Path(allow))
    if isinstance(model, str | os.PathLike):
        from flowsieve.model import load

        model = load(model)
    if allowlist:
        allowlist.check_categories(model.attack_classes if model else ())
    return AnalysisSettings(
        behavior=behavior_settings,
        home_cidrs=home_cidrs,
        model=model,
        allowlist=allowlist,
        sensor=sensor or DEFAULT_SENSOR,
        read_options=ReadOptions(
            mapping=_convert_to_path(mapping),
            timezone=timezone,
            tunnel_endpoints=parse_tunnel_endpoints(tunnel_endpoint),
        ),
    )


def _convert_to_path(path: OptionalPath) -> Path | None:
    return None if path is None else Path(path)
