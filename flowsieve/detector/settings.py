"""The detector's options."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from flowsieve.alerts import OutputFormat
from flowsieve.behavior import BehaviorSettings
from flowsieve.detector.behavior.limits import DEFAULT_BEHAVIOR_LIMITS, BehaviorLimits
from flowsieve.detector.model_reloader import ModelLoader
from flowsieve.detector.oneway import DEFAULT_PAIRING_LIMITS, PairingLimits
from flowsieve.records import DEFAULT_SENSOR


@dataclass(frozen=True)
class DetectorSettings:
    """The options of `flowsieve detect`.

    Attributes:
        model_directory: The bundle of the live model, or None to detect only behavior.
        shadow_directory: The bundle of a candidate model that scores only for metrics.
        model_loader: Loads both bundles. Its read options also apply without a model.
        default_sensor: The sensor of a flow that names none.
        output_format: The format of the `alerts` and `findings` topics.
        allowlist_path: The allow-list file.
        borderline_rate: The most flows per second to send to the router, averaged over a minute.
        home_cidrs: The values of `--home`, or None for the private ranges.
        reload_poll_interval: Minimum seconds between checks for a changed bundle.
        pairing_limits: The bounds on the pairing of one-way records.
        behavior: The settings of behavior detection, or None to turn it off.
        behavior_limits: The bounds on its buffers, evaluations and checkpoints.
    """

    model_directory: Path | None = None
    shadow_directory: Path | None = None
    model_loader: ModelLoader = field(default_factory=ModelLoader)
    default_sensor: str = DEFAULT_SENSOR
    output_format: OutputFormat = "native"
    allowlist_path: Path | None = None
    borderline_rate: float = 1000
    home_cidrs: Sequence[str] | None = None
    reload_poll_interval: float = 1.0
    pairing_limits: PairingLimits = DEFAULT_PAIRING_LIMITS
    behavior: BehaviorSettings | None = field(default_factory=BehaviorSettings)
    behavior_limits: BehaviorLimits = DEFAULT_BEHAVIOR_LIMITS
