"""The detectors, one in each module. To add one, subclass `Detector` and list it here."""

from flowsieve.behavior.detectors.base import Detection, Detector, Requirement
from flowsieve.behavior.detectors.beacon import BeaconDetector
from flowsieve.behavior.detectors.brute_force import BruteForceDetector
from flowsieve.behavior.detectors.dns_tunnel import DnsTunnelDetector
from flowsieve.behavior.detectors.exfiltration import ExfiltrationDetector
from flowsieve.behavior.detectors.flood import FloodDetector
from flowsieve.behavior.detectors.indicator import IndicatorDetector
from flowsieve.behavior.detectors.long_connection import LongConnectionDetector
from flowsieve.behavior.detectors.scan import ScanDetector
from flowsieve.behavior.settings import BehaviorSettings

__all__ = ["DETECTOR_TYPES", "Detection", "Detector", "Requirement", "create_detectors"]

DETECTOR_TYPES: tuple[type[Detector], ...] = (
    ScanDetector,
    BruteForceDetector,
    FloodDetector,
    BeaconDetector,
    LongConnectionDetector,
    ExfiltrationDetector,
    DnsTunnelDetector,
    IndicatorDetector,
)


def create_detectors(settings: BehaviorSettings) -> list[Detector]:
    """Return an instance of each detector that `settings` enables."""
    return [
        detector_type(settings) for detector_type in DETECTOR_TYPES if detector_type.get_thresholds(settings).enabled
    ]
