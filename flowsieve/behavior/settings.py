"""What a user configures about behavior detection."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from flowsieve.alerts import NetworkSet, parse_home_networks
from flowsieve.behavior.thresholds import Thresholds, load_thresholds

if TYPE_CHECKING:
    from flowsieve.behavior.indicators import IndicatorList


@dataclass(frozen=True)
class BehaviorSettings:
    home_networks: NetworkSet = field(default_factory=lambda: parse_home_networks(None))
    thresholds: Thresholds = field(default_factory=load_thresholds)
    indicators: "IndicatorList | None" = None
