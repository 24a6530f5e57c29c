"""One shard's state for one sensor: everything that the detectors look at."""

import msgspec
import numpy as np

from flowsieve.behavior.addresses import (
    combine_keys,
    compute_shards,
    hash_addresses,
    pack_address_texts,
)
from flowsieve.behavior.names import NameState
from flowsieve.behavior.observations import Observations, Profile
from flowsieve.behavior.settings import BehaviorSettings
from flowsieve.behavior.state.duplicates import DuplicateFilter
from flowsieve.behavior.state.event_clock import EventClock
from flowsieve.behavior.state.eviction import select_retained_pairs
from flowsieve.behavior.state.load import LoadTable
from flowsieve.behavior.state.pairs import PairTable
from flowsieve.behavior.state.profiles import ProfileDirectory
from flowsieve.behavior.state.table import KeySet
from flowsieve.behavior.thresholds import WindowLimits

_EXPIRY_INTERVAL_SECONDS = 3600
"""In event time."""
_RETAINED_SHARE = 0.75
"""Eviction leaves this share of each limit in use, so that its cost is amortized."""


class WindowState(msgspec.Struct):
    """The stored form of a window. The field names are part of the checkpoint format."""

    sensor: str
    replay: bool
    pairs: list[bytes] = []
    load: bytes = b""
    duplicates: tuple[bytes, bytes] = (b"", b"")
    clock: list[bytes] = []
    profiles: list[Profile] = []
    names: bytes = b""


class Window:
    """The recent traffic of the hosts that a shard owns. Times are event times, in seconds since the epoch.

    Args:
        state: A stored state, or a new one with only the sensor's name and `replay`.
        settings: The home networks, limits and indicators.
        shard_index: With `shard_count`, determines which addresses this window owns.

    Attributes:
        limits: This window's share of the configured limits. The shard sets it.
        is_changed: Whether anything has been added since `finish_evaluation`.
        repeated_count: The number of flows that were ignored as repeats.
        mistimed_count: The number of flows that were ignored because no other flow's time was anywhere near theirs.
    """

    def __init__(self, state: WindowState, settings: BehaviorSettings, shard_index: int, shard_count: int) -> None:
        self.sensor = state.sensor
        self.replay = state.replay
        self.settings = settings
        self.limits: WindowLimits = settings.thresholds.window
        self._shard_index = shard_index
        self._shard_count = shard_count
        self._seconds = self.limits.hours * 3600
        self.pairs = PairTable(*state.pairs)
        self.load = LoadTable(state.load)
        self.clock = EventClock(*state.clock)
        self.directory = ProfileDirectory(state.profiles)
        self.names = NameState(self.limits.max_names, state.names)
        self._indicator_version: int | None = None
        self._duplicates = DuplicateFilter(state.duplicates)
        self._sorted_keys: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._expiry_time = self._get_time()
        self._oldest_end_time = float(self.pairs.rows["end_time"].min(initial=np.inf))
        self.repeated_count = self.mistimed_count = self.evicted_count = 0
        self._classify_pairs(self.pairs.rows)  # the home networks may have changed
        self.is_changed = bool(len(self.pairs) or len(self.names.domains))

    @property
    def has_new_indicators(self) -> bool:
        """Whether the indicator lists differ from those of the last evaluation."""
        indicators = self.settings.indicators
        return indicators is not None and indicators.version != self._indicator_version

    @property
    def needs_evaluation(self) -> bool:
        return self.is_changed or self.has_new_indicators

    @property
    def is_over_limits(self) -> bool:
        limits = self.limits
        row_count = max(len(self.pairs), len(self.load), self.pairs.slot_count, len(self.directory.profiles))
        return row_count > limits.max_pairs or self.pairs.allocated_event_count > limits.max_events

    def is_expiry_overdue(self, max_seconds: float) -> bool:
        """Return whether some pair or lookup has been due to expire for more than `max_seconds`."""
        return (
            self._oldest_end_time < self.get_horizon() - max_seconds
            or self.names.domains.next_expiry_time < self._get_name_horizon() - max_seconds
        )

    def add_observations(self, observations: Observations) -> None:
        self.is_changed = True
        self._sorted_keys = {}
        if len(observations.flows):
            self._add_flows(observations.flows)
        self.names.set_size_limit(self.limits.max_names)
        if observations.lookups is not None:
            self.names.add_lookups(observations.lookups, self.settings.indicators, self._seconds)
        if observations.address_names is not None:
            self.names.addresses.add_records(observations.address_names)
        if observations.profiles and len(changed_keys := self.directory.add_profiles(observations.profiles)):
            self.pairs.mark_destinations_changed(changed_keys)

    def collect_profiles(self) -> list[Profile]:
        """Return the profiles of this shard's destinations that the shards do not have yet."""
        rows = self.pairs.rows
        if renamed_addresses := self.names.addresses.pop_changed_addresses():
            renamed_keys = KeySet.from_keys(hash_addresses(pack_address_texts(list(renamed_addresses))))
            rows["is_profile_stale"] |= renamed_keys.match_keys(rows["dst_key"])
        is_listed = np.zeros(len(rows), bool)
        if self.settings.indicators is not None:
            indices = np.flatnonzero(rows["is_dst_owned"] & (rows["is_profile_stale"] | self.has_new_indicators))
            is_listed[indices[list(self.settings.indicators.match_addresses(rows["dst"][indices]))]] = True
            rows["is_profile_stale"] |= is_listed
        return self.directory.build_updates(rows, self.names.addresses, is_listed)

    def get_pairs(self, side: str, address_key: int) -> np.ndarray:
        """Return a copy of the pairs whose `side`, which is `src` or `dst`, has the key `address_key`, by pair key."""
        rows = self.pairs.rows
        if side not in self._sorted_keys:
            keys = rows[f"{side}_key"].copy()
            order = np.argsort(keys)
            self._sorted_keys[side] = (keys[order], order)
        sorted_keys, order = self._sorted_keys[side]
        key = np.uint64(address_key)
        indices = order[sorted_keys.searchsorted(key) : sorted_keys.searchsorted(key, side="right")]
        return rows.take(indices[np.argsort(rows["key"][indices])])

    def finish_evaluation(self) -> np.ndarray | None:
        """Mark the state as evaluated, then expire and evict if that is due. Return the pairs that were removed."""
        self.is_changed = False
        self._sorted_keys = {}
        self.pairs.rows["is_changed"] = False
        self.load.rows["is_changed"] = False
        if self.settings.indicators is not None:
            self._indicator_version = self.settings.indicators.version
        is_expiry_due = abs(self._get_time() - self._expiry_time) >= _EXPIRY_INTERVAL_SECONDS
        if not (is_expiry_due or self.is_over_limits or self.is_expiry_overdue(_EXPIRY_INTERVAL_SECONDS)):
            return None
        now = self._expiry_time = self._get_time()
        horizon = self.get_horizon()
        max_row_count = int(_RETAINED_SHARE * self.limits.max_pairs)
        max_event_count = int(_RETAINED_SHARE * self.limits.max_events)
        rows = self.pairs.rows
        is_retained = is_unexpired = rows["end_time"] >= horizon
        if self.is_over_limits:
            is_retained = is_unexpired & select_retained_pairs(rows, now, max_row_count, max_event_count)
            self.evicted_count += int(np.count_nonzero(is_unexpired & ~is_retained))
        removed_pairs = rows.compress(~is_retained)
        self.pairs.retain_pairs(is_retained, horizon, max_row_count)
        self._oldest_end_time = float(self.pairs.rows["end_time"].min(initial=np.inf))
        self.load.expire_rows(now, horizon, max_row_count)
        self.directory.expire_profiles(horizon, max_row_count)
        self.names.expire(self._get_name_horizon())
        self.clock.expire_minutes(horizon)
        return removed_pairs

    def get_horizon(self) -> float:
        """Return the time before which state expires."""
        return self._get_time() - self._seconds

    def export_state(self) -> WindowState:
        previous_keys, current_keys = self._duplicates.encode()
        return WindowState(
            self.sensor,
            self.replay,
            self.pairs.encode(),
            self.load.encode(),
            (previous_keys, current_keys),
            self.clock.encode(),
            list(self.directory.profiles.values()),
            self.names.encode(),
        )

    def _get_time(self) -> float:
        """Return the event time of the flows, or that of the name records if there have been no flows."""
        return self.clock.time or self.names.clock.time

    def _get_name_horizon(self) -> float:
        """Return the time before which names expire. A log that is read after the flows keeps its own pace."""
        return min(self.get_horizon(), self.names.clock.time - self._seconds)

    def _add_flows(self, flows: np.ndarray) -> None:
        src_keys = hash_addresses(flows["src"])
        dst_keys = hash_addresses(flows["dst"])
        services = flows["proto"].astype(np.uint64) << np.uint64(16) | flows["port"]
        pair_keys = combine_keys(combine_keys(src_keys, services), dst_keys)
        record_keys = combine_keys(pair_keys, flows["time"].view(np.uint64) ^ flows["src_port"])
        sizes = flows["src_bytes"] + flows["dst_bytes"] + flows["duration"]
        record_keys = combine_keys(record_keys, sizes.view(np.uint64))
        rows = self._duplicates.select_new(record_keys, self.limits.duplicate_records)
        self.repeated_count += len(flows) - len(rows)
        if not len(rows):
            return
        is_plausible = self.clock.observe_times(flows["time"][rows], self._seconds)
        self.mistimed_count += len(rows) - int(np.count_nonzero(is_plausible))
        rows = rows[is_plausible]
        flows = flows.take(rows)
        dst_keys = dst_keys[rows]
        self._oldest_end_time = float((flows["time"] + flows["duration"]).min(initial=self._oldest_end_time))

        pair_indices, new_pairs = self.pairs.insert_pairs(flows, pair_keys[rows], src_keys[rows], dst_keys)
        self._classify_pairs(new_pairs)
        self.pairs.add_flows(flows, pair_indices)
        is_owned = self._is_owned(dst_keys)
        self.load.add_flows(flows.compress(is_owned), dst_keys[is_owned])

    def _classify_pairs(self, pairs: np.ndarray) -> None:
        for side in ("src", "dst"):
            pairs[f"is_{side}_home"] = self.settings.home_networks.match_addresses(pairs[side])
            pairs[f"is_{side}_owned"] = self._is_owned(pairs[f"{side}_key"])

    def _is_owned(self, address_keys: np.ndarray) -> np.ndarray:
        return compute_shards(address_keys, self._shard_count) == self._shard_index
