"""The interface of a detector: a function from a window to the current findings of the hosts that have changed."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from enum import Enum
from typing import Any, ClassVar, NamedTuple

import numpy as np

from flowsieve.behavior.settings import BehaviorSettings
from flowsieve.behavior.state.table import KeySet
from flowsieve.behavior.window import Window
from flowsieve.records import Finding, FindingCategory


class Requirement(Enum):
    """What a detector needs from its input. A value completes the sentence "it needs ..."."""

    FLOWS = "flows with times and addresses"
    PORTS = "destination ports"
    DURATIONS = "durations"
    BYTES = "byte counts"
    REPLIES = "connection states or reply packets"
    DNS = "DNS records, such as Zeek's dns.log or Suricata's dns events"
    INDICATORS = "a list (--indicators FILE)"


class Detection(NamedTuple):
    """The result of one run of a detector.

    Attributes:
        host_keys: The hosts that were evaluated. Their earlier findings that are not in `findings` are withdrawn.
        findings: All current findings of those hosts, each with its host's key.
    """

    category: FindingCategory
    host_keys: np.ndarray
    findings: list[tuple[int, Finding]]


class Detector(ABC):
    """A detector keeps no state: its result depends only on the window, so any batching of the flows gives the same.

    Attributes:
        section: The detector's section in thresholds.toml.
    """

    category: ClassVar[FindingCategory]
    section: ClassVar[str]
    requirements: ClassVar[tuple[Requirement, ...]]

    def __init__(self, settings: BehaviorSettings) -> None:
        self.thresholds = self.get_thresholds(settings)

    @classmethod
    def get_thresholds(cls, settings: BehaviorSettings) -> Any:
        return getattr(settings.thresholds, cls.section)

    @abstractmethod
    def detect_findings(self, window: Window) -> Detection:
        """Evaluate the hosts whose state in `window` is marked as changed."""


class SourceDetector(Detector):
    """A detector that looks at one source's pairs at a time."""

    def detect_findings(self, window: Window) -> Detection:
        rows = window.pairs.rows
        is_relevant = rows["is_src_owned"] & self.select_pairs(rows)
        changed_hosts = KeySet.from_keys(rows["src_key"][is_relevant & rows["is_changed"]])
        host_keys = changed_hosts.rows["key"]
        findings = []
        if len(host_keys):
            host_indices = changed_hosts.find_keys(rows["src_key"][is_relevant])
            is_changed_host = host_indices >= 0
            weights = self.compute_pair_weights(rows, np.flatnonzero(is_relevant)[is_changed_host])
            is_candidate = np.bincount(host_indices[is_changed_host], weights, len(host_keys)) >= 1
            for host_key in host_keys[is_candidate].tolist():
                host_findings = self.inspect_host(window, window.get_pairs("src", host_key))
                findings += [(host_key, finding) for finding in host_findings]
        return Detection(self.category, host_keys, findings)

    @abstractmethod
    def select_pairs(self, pairs: np.ndarray) -> np.ndarray:
        """Return a mask of the `pairs` that can be evidence. Further flows must never deselect a pair."""

    def compute_pair_weights(self, pairs: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Return a weight for each of the selected `pairs` at `indices`. A host is inspected if its own sum to 1."""
        return np.ones(len(indices))

    @abstractmethod
    def inspect_host(self, window: Window, pairs: np.ndarray) -> Iterable[Finding]:
        """Return the findings of one source, given all of its `pairs`."""
