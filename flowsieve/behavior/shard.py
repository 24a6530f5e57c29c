"""A shard: the windows and registries of the hosts that hash to it, and the detectors that run over them."""

from collections import defaultdict
from dataclasses import dataclass

import msgspec

from flowsieve.behavior.detectors import create_detectors
from flowsieve.behavior.observations import Observations
from flowsieve.behavior.registry import MAX_FINDINGS, FindingRegistry, RegistryEntry
from flowsieve.behavior.settings import BehaviorSettings
from flowsieve.behavior.thresholds import WindowLimits
from flowsieve.behavior.window import Window, WindowState
from flowsieve.common import FlowsieveError
from flowsieve.records import Finding, Timestamp

MAX_SENSORS = 1000
"""Further sensors share the window of `OVERFLOW_SENSOR`."""
OVERFLOW_SENSOR = "other"

_FORMAT_VERSION = 1
_MAX_UNEVALUATED_SHARE = 0.25
"""The share of the window's length by which the event time may advance between two evaluations."""
_MIN_WINDOW_ROWS = 1000
_SCALED_LIMITS = ("max_pairs", "max_events", "max_names", "duplicate_records")

_Origin = tuple[str, bool]
"""A sensor, and whether its traffic is replayed."""


class _StoredWindows(msgspec.Struct, tag_field="version", tag=_FORMAT_VERSION):
    windows: list[WindowState]


class _StoredRegistries(msgspec.Struct, tag_field="version", tag=_FORMAT_VERSION):
    entries: list[RegistryEntry]


@dataclass(frozen=True)
class ShardStatistics:
    """The current sizes, and the totals since the shard was created or restored."""

    pair_count: int
    event_count: int
    finding_count: int
    evicted_pair_count: int
    repeated_flow_count: int
    mistimed_flow_count: int


class BehaviorShard:
    """Detects patterns for the addresses that belong to shard `index` of `shard_count`.

    Before each `evaluate`, deliver the result of `collect_profiles` to every shard, this one included.
    """

    def __init__(self, settings: BehaviorSettings, index: int = 0, shard_count: int = 1) -> None:
        self._settings = settings
        self._index = index
        self._shard_count = shard_count
        self._detectors = create_detectors(settings)
        self._windows: dict[_Origin, Window] = {}
        self._registries: defaultdict[_Origin, FindingRegistry] = defaultdict(FindingRegistry)

    @property
    def needs_evaluation(self) -> bool:
        """Whether `evaluate` may return anything. This also polls the indicator lists for changes."""
        if self._settings.indicators is not None:
            self._settings.indicators.reload_if_changed()
        return any(window.needs_evaluation for window in self._windows.values())

    @property
    def is_evaluation_urgent(self) -> bool:
        """Whether state is waiting to be expired or evicted, which only `evaluate` does."""
        max_seconds = _MAX_UNEVALUATED_SHARE * self._settings.thresholds.window.hours * 3600
        return any(
            window.is_changed and (window.is_over_limits or window.is_expiry_overdue(max_seconds))
            for window in self._windows.values()
        )

    def add_observations(self, observations: Observations) -> None:
        """Add this shard's part of some observations."""
        origin = (observations.sensor, observations.replay)
        if origin not in self._windows and len(self._windows) >= MAX_SENSORS:
            origin = (OVERFLOW_SENSOR, observations.replay)
        if origin not in self._windows:
            self._windows[origin] = Window(WindowState(*origin), self._settings, self._index, self._shard_count)
            self._windows[origin].limits = self._scale_limits(1 / len(self._windows))
        self._windows[origin].add_observations(observations)

    def collect_profiles(self) -> list[Observations]:
        """Return what has changed about the destinations that this shard owns."""
        return [
            Observations(*origin, profiles=profiles)
            for origin, window in self._windows.items()
            if (profiles := window.collect_profiles())
        ]

    def evaluate(self, now: float) -> list[Finding]:
        """Run the detectors on what has changed, and then expire and evict state.

        Args:
            now: The wall-clock time in seconds since the epoch, from which revisions are derived.

        Returns:
            The new revisions of findings.
        """
        self._distribute_limits()
        revisions: list[Finding] = []
        for origin, window in self._windows.items():
            if not window.needs_evaluation:
                continue
            registry = self._registries[origin]
            for detector in self._detectors:
                revisions += registry.apply_detection(detector.detect_findings(window), now)
            removed_pairs = window.finish_evaluation()
            if removed_pairs is not None or len(registry.entries) > 2 * MAX_FINDINGS:
                no_pairs = window.pairs.rows[:0]
                registry.expire_findings(no_pairs if removed_pairs is None else removed_pairs, window.get_horizon())
        return revisions

    def get_statistics(self) -> ShardStatistics:
        windows = self._windows.values()
        return ShardStatistics(
            pair_count=sum(len(window.pairs) for window in windows),
            event_count=sum(window.pairs.allocated_event_count for window in windows),
            finding_count=sum(len(registry.entries) for registry in self._registries.values()),
            evicted_pair_count=sum(window.evicted_count for window in windows),
            repeated_flow_count=sum(window.repeated_count for window in windows),
            mistimed_flow_count=sum(window.mistimed_count for window in windows),
        )

    def encode_windows(self) -> bytes:
        """Return the traffic state, uncompressed."""
        return msgspec.msgpack.encode(_StoredWindows([window.export_state() for window in self._windows.values()]))

    def encode_registry(self) -> bytes:
        """Return the published findings, uncompressed."""
        entries = [entry for registry in self._registries.values() for entry in registry.entries.values()]
        return msgspec.msgpack.encode(_StoredRegistries(entries), enc_hook=int)

    def restore(self, windows: bytes | None, registry: bytes | None) -> None:
        """Load the results of `encode_windows` and `encode_registry` into a new shard. Either may be missing.

        Raises:
            FlowsieveError: The data is corrupt, or has the format of a later version.
        """
        try:
            for state in msgspec.msgpack.decode(windows, type=_StoredWindows).windows if windows else ():
                self._windows[state.sensor, state.replay] = Window(
                    state, self._settings, self._index, self._shard_count
                )
            decoder = msgspec.msgpack.Decoder(_StoredRegistries, dec_hook=lambda _, value: Timestamp(value))
            for entry in decoder.decode(registry).entries if registry else ():
                self._registries[entry.finding.sensor, entry.finding.replay].entries[entry.finding.id] = entry
        except (msgspec.DecodeError, ValueError) as error:
            raise FlowsieveError(f"The checkpoint of behavior shard {self._index} cannot be read: {error}") from None
        self._distribute_limits()

    def _distribute_limits(self) -> None:
        """Divide this shard's limits: half equally among the windows, and half by their current sizes."""
        sizes = [len(window.pairs) + _MIN_WINDOW_ROWS for window in self._windows.values()]
        total_size = sum(sizes)
        for window, size in zip(self._windows.values(), sizes, strict=True):
            window.limits = self._scale_limits((size / total_size + 1 / len(sizes)) / 2)

    def _scale_limits(self, window_share: float) -> WindowLimits:
        """Return the limits of a window that has `window_share` of this shard's."""
        limits = self._settings.thresholds.window
        share = window_share * min(2 / self._shard_count, 1)  # a pair is in the shards of both of its addresses
        scaled = {name: max(int(share * getattr(limits, name)), _MIN_WINDOW_ROWS) for name in _SCALED_LIMITS}
        return limits.model_copy(update=scaled)
