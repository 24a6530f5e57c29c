"""Which detectors the input lets run."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from flowsieve.behavior.addresses import NO_ADDRESS, pack_addresses
from flowsieve.behavior.detectors import DETECTOR_TYPES, Requirement
from flowsieve.behavior.flow_rows import read_times
from flowsieve.behavior.settings import BehaviorSettings
from flowsieve.flows import SAMPLED
from flowsieve.records import FindingCategory

_COLUMNS_BY_REQUIREMENT = {
    Requirement.PORTS: ("@dst_port",),
    Requirement.DURATIONS: ("activity.duration",),
    Requirement.BYTES: ("activity.src_bytes",),
    Requirement.REPLIES: ("activity.dst_packets", "activity.state"),
}
"""Any one of the columns meets the requirement."""
_MIN_RESOLUTION_FLOWS = 100


@dataclass
class Coverage:
    """What the input has provided so far.

    Attributes:
        flow_count: The flows with a time and both addresses.
        flows_without_time: The flows that lack a time.
        flows_without_address: The flows that lack a valid IP address. A flow can be in both counts.
        name_count: The DNS, TLS and HTTP records.
    """

    settings: BehaviorSettings
    flow_count: int = 0
    flows_without_time: int = 0
    flows_without_address: int = 0
    sampled_flow_count: int = 0
    name_count: int = 0
    _has_second_resolution: bool = False
    _record_counts: Counter[Requirement] = field(default_factory=Counter)

    def add_records(self, frame: pl.DataFrame, names: pl.DataFrame | None) -> None:
        """Count the flows in `frame` and the name records in `names`."""
        if names is not None:
            self.name_count += names.height
            self._record_counts[Requirement.DNS] += int((names["protocol"] == "dns").sum())
        columns = {column.name: column for column in frame.get_columns()}

        def find_present(name: str) -> np.ndarray:
            return columns[name].is_not_null().to_numpy() if name in columns else np.zeros(frame.height, bool)

        def find_addresses(name: str) -> np.ndarray:
            if name not in columns:
                return np.zeros(frame.height, bool)
            is_unspecified = columns[name].eq_missing("::").to_numpy()  # valid, though it packs like a missing one
            return is_unspecified | (pack_addresses(columns[name]) != NO_ADDRESS)

        has_time = find_present("@time")
        has_addresses = find_addresses("@src_ip") & find_addresses("@dst_ip")
        self.flows_without_time += int(np.count_nonzero(~has_time))
        self.flows_without_address += int(np.count_nonzero(~has_addresses))
        if not (flow_count := int(np.count_nonzero(has_time & has_addresses))):
            return
        self.flow_count += flow_count
        self.sampled_flow_count += int(np.count_nonzero(find_present(SAMPLED)))
        self._record_counts[Requirement.FLOWS] += flow_count
        self._has_second_resolution = self._has_second_resolution or bool((read_times(frame["@time"]) % 60 > 0).any())
        for requirement, column_names in _COLUMNS_BY_REQUIREMENT.items():
            counts = (frame.height - columns[name].null_count() for name in column_names if name in columns)
            self._record_counts[requirement] += max(counts, default=0)

    def get_inactive_detectors(self) -> dict[FindingCategory, str]:
        """Return, by category, why a detector could not run."""
        reasons: dict[FindingCategory, str] = {}
        for detector_type in DETECTOR_TYPES:
            missing = [requirement.value for requirement in detector_type.requirements if not self._is_met(requirement)]
            if not detector_type.get_thresholds(self.settings).enabled:
                reasons[detector_type.category] = "it is disabled in the thresholds"
            elif missing:
                reasons[detector_type.category] = f"it needs {missing[0]}"
        return reasons

    def get_limitations(self) -> list[str]:
        """Return a sentence for each property of the input that weakens detectors that did run."""
        limitations = []
        if self.flow_count >= _MIN_RESOLUTION_FLOWS and not self._has_second_resolution:
            limitations.append(
                "The times are whole minutes, so beacons with intervals under five minutes may be missed."
            )
        if self.sampled_flow_count:
            limitations.append(
                f"{self.sampled_flow_count:,} flows are sampled. They cannot show failed connections or exact timing,"
                " so scans, password attacks and beacons among them may be missed."
            )
        return limitations

    def _is_met(self, requirement: Requirement) -> bool:
        if requirement is Requirement.INDICATORS:
            return self.settings.indicators is not None
        return self._record_counts[requirement] > 0
