"""What every shard knows about a destination: how many hosts use it, and its names."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from flowsieve.behavior.addresses import format_address
from flowsieve.behavior.flow_rows import Outcome
from flowsieve.behavior.names import AddressNames
from flowsieve.behavior.observations import Profile
from flowsieve.behavior.state.table import KeySet

_MIN_NOTABLE_FLOWS = 4
_MIN_NOTABLE_SECONDS = 600
_MIN_NOTABLE_BYTES = 1_000_000
_MAX_NAME_USERS = 8
_MIN_PUBLIC_CLIENTS = 200
_REFRESH_SECONDS = 6 * 3600
"""An unchanged profile of an active destination is sent again this often, in event time, so that it does not expire."""


class ProfileDirectory:
    """The profiles that this shard has received, by destination key.

    Attributes:
        max_host_count: The most hosts that any destination has had. With few, rarity says little.
        has_names: Whether any destination has had a name, which shows that the sensor logs names.
    """

    def __init__(self, profiles: Iterable[Profile] = ()) -> None:
        self.max_host_count = 1
        self.has_names = False
        self._load_profiles(profiles)

    def get_host_counts(self, dst_keys: np.ndarray) -> np.ndarray:
        """Return the number of hosts that use each destination, or that use each of its names at any address."""
        return np.array([self._count_hosts(self.profiles.get(dst_key)) for dst_key in dst_keys.tolist()], np.int64)

    def find_public(self, dst_keys: np.ndarray) -> np.ndarray:
        """Return a mask of the destinations that are home servers with many outside clients."""
        return np.array(
            [bool(profile and profile.is_public) for profile in map(self.profiles.get, dst_keys.tolist())], bool
        )

    def get_names(self, dst_key: int) -> tuple[str, ...]:
        profile = self.profiles.get(dst_key)
        return profile.names if profile else ()

    def add_profiles(self, profiles: Iterable[Profile]) -> np.ndarray:
        """Store `profiles`, and return the keys of the destinations whose count or names changed.

        A count never falls, because an owner that replays its input after a crash sends old counts again.
        """
        changed_keys: set[int] = set()
        for update in profiles:
            known = self.profiles.get(update.dst_key) or Profile(update.dst_key, 1, update.time, ())
            profile = self.profiles[update.dst_key] = Profile(
                update.dst_key,
                max(update.host_count, known.host_count),
                max(update.time, known.time),
                update.names or known.names,
                update.host_keys or known.host_keys,
                update.is_public or known.is_public,
            )
            if profile._replace(time=known.time) != known:
                changed_keys.add(profile.dst_key)
            self.max_host_count = max(self.max_host_count, profile.host_count)
            self.has_names |= bool(profile.names)
            for name in profile.names if profile.host_keys else ():
                changed_keys |= self._add_name_users(name, profile)
        return np.array(list(changed_keys), np.uint64)

    def build_updates(self, pairs: np.ndarray, address_names: AddressNames, is_listed: np.ndarray) -> list[Profile]:
        """Return the new profiles of this shard's destinations, and clear `is_profile_stale` in `pairs`.

        Only a destination with enough traffic to be part of a finding gets a profile.

        Args:
            pairs: All rows of the pair table.
            address_names: The names of this shard's addresses.
            is_listed: A mask of the `pairs` whose destination is an indicator, which one flow makes a finding.
        """
        stale_keys = KeySet.from_keys(pairs["dst_key"][pairs["is_profile_stale"] & pairs["is_dst_owned"]])
        pairs["is_profile_stale"] = False
        if not len(stale_keys):
            return []
        group_indices = stale_keys.find_keys(pairs["dst_key"])
        is_notable = (pairs["flows"] >= _MIN_NOTABLE_FLOWS) | (pairs["max_duration"] >= _MIN_NOTABLE_SECONDS)
        is_notable |= (pairs["src_bytes"] >= _MIN_NOTABLE_BYTES) | is_listed
        notable_groups = np.unique(group_indices[is_notable & (group_indices >= 0)])
        rows = np.flatnonzero(np.isin(group_indices, notable_groups, kind="table"))
        rows = rows[np.lexsort((pairs["src_key"][rows], group_indices[rows]))]
        if not len(rows):
            return []
        starts = np.searchsorted(group_indices[rows], notable_groups)
        src_keys = pairs["src_key"][rows]
        is_new_source = np.r_[True, src_keys[1:] != src_keys[:-1]]
        is_new_source[starts] = True
        # Prevalence is about the users of an outside service; the outside clients of a home server do not count.
        host_counts = np.maximum(np.add.reduceat(is_new_source & ~pairs["is_dst_home"][rows], starts), 1)
        times = np.maximum.reduceat(pairs["end_time"][rows], starts)
        stops = np.r_[starts[1:], len(rows)]
        is_client = (pairs["outcome_counts"][rows, Outcome.ESTABLISHED] > 0) & ~pairs["is_src_home"][rows]
        candidates = []
        for pair, start, stop, host_count, time in zip(
            pairs[rows[starts]], starts, stops, host_counts.tolist(), times.tolist(), strict=True
        ):
            address = format_address(pair["dst"])
            profile = Profile(int(pair["dst_key"]), host_count, time, address_names.get_names(address))
            if pair["is_dst_home"]:
                client_count = len(set(src_keys[start:stop][is_client[start:stop]].tolist()))
                profile = profile._replace(is_public=client_count >= _MIN_PUBLIC_CLIENTS)
            elif address_names.is_resolved(address):
                host_keys = src_keys[start:stop][is_new_source[start:stop]][:_MAX_NAME_USERS]
                profile = profile._replace(host_keys=tuple(host_keys.tolist()))
            candidates.append(profile)
        return list(filter(self._is_update, candidates))

    def expire_profiles(self, horizon: float, max_count: int) -> None:
        """Drop the profiles that were last refreshed before the time `horizon`, and the oldest beyond `max_count`."""
        profiles = [profile for profile in self.profiles.values() if profile.time >= horizon - _REFRESH_SECONDS]
        if len(profiles) > max_count:
            profiles = sorted(profiles, key=lambda profile: profile.time)[-max_count:]
        if len(profiles) < len(self.profiles):
            self._load_profiles(profiles)

    def _load_profiles(self, profiles: Iterable[Profile]) -> None:
        self.profiles: dict[int, Profile] = {}
        self._host_keys_by_name: defaultdict[str, set[int]] = defaultdict(set)
        self._dst_keys_by_name: defaultdict[str, set[int]] = defaultdict(set)
        self.add_profiles(profiles)

    def _add_name_users(self, name: str, profile: Profile) -> set[int]:
        """Record the users of `profile` as users of `name`, and return the destinations whose count that changes."""
        host_keys = self._host_keys_by_name[name]
        if len(host_keys) >= _MAX_NAME_USERS:
            return set()
        self._dst_keys_by_name[name].add(profile.dst_key)
        previous_count = len(host_keys)
        host_keys.update(profile.host_keys)
        return self._dst_keys_by_name[name] if len(host_keys) > previous_count else set()

    def _count_hosts(self, profile: Profile | None) -> int:
        """An address is as rare as its rarest name, so a popular name that a client claims for it hides nothing."""
        if profile is None:
            return 1
        name_counts = [len(self._host_keys_by_name[name]) for name in profile.names if profile.host_keys]
        return max(profile.host_count, min(*name_counts, _MAX_NAME_USERS) if name_counts else 1)

    def _is_update(self, profile: Profile) -> bool:
        known = self.profiles.get(profile.dst_key)
        if profile.is_public and not (known and known.is_public):
            return True
        if known is None:
            return profile.host_count > 1 or bool(profile.names)
        has_new_names = bool(profile.names) and (profile.names, profile.host_keys) != (known.names, known.host_keys)
        return profile.host_count > known.host_count or has_new_names or profile.time > known.time + _REFRESH_SECONDS
