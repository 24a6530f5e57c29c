"""Selecting the alerts and judgments to store. Event times are in microseconds since 1970."""

from collections.abc import Sequence
from hashlib import blake2b
from itertools import count

from msgspec import Struct

from flowsieve.incidents.alert_columns import AlertColumns
from flowsieve.incidents.caches import GenerationalCache
from flowsieve.records import MICROSECONDS_PER_SECOND, JudgmentView

FULL_SAMPLE_SIZE = 50
"""All of a session's alerts are selected up to this count, and then alert n with probability FULL_SAMPLE_SIZE / n."""
MAX_ALERTS_PER_MINUTE = 6000
"""The quota for one minute of event time. New sources have one, and persistent sources another."""
MAX_TEXT_LENGTH = 65_536
"""A longer record is not stored."""

_PERSISTENT_SOURCE_ALERTS = 10
"""From this count on a session uses the second quota, which a flood of spoofed sources cannot exhaust."""
_SESSION_CACHE_SIZE = 20_000
_QUOTA_CACHE_SIZE = 1000
_MICROSECONDS_PER_MINUTE = 60 * MICROSECONDS_PER_SECOND
_HASH_BYTES = 4
_SELECTION_BOUND = FULL_SAMPLE_SIZE << 8 * _HASH_BYTES
_EMPTY_HASHER = blake2b(digest_size=_HASH_BYTES)


class _Session(Struct, gc=False):
    start_time: int
    end_time: int
    alert_count: int = 0


class AlertSampler:
    """Samples the alerts of each sensor, source and category in bounded memory.

    The result depends only on the alerts and their order, so a repeated run selects the same ones. A session that is
    evicted, or lost in a restart, begins again, which can only enlarge its sample.

    Args:
        gap: Seconds without an alert that end a session.
        max_alerts_per_minute: See MAX_ALERTS_PER_MINUTE.
    """

    def __init__(self, gap: float, max_alerts_per_minute: int = MAX_ALERTS_PER_MINUTE) -> None:
        self._gap_microseconds = round(gap * MICROSECONDS_PER_SECOND)
        self._max_alerts_per_minute = max_alerts_per_minute
        self._sessions = GenerationalCache[_Session](_SESSION_CACHE_SIZE)
        self._selected_counts = GenerationalCache[int](_QUOTA_CACHE_SIZE)

    def select_alerts(self, alerts: AlertColumns, timestamps: Sequence[int]) -> list[int]:
        """Count `alerts`, whose event times are `timestamps`, and return the indexes of those to store."""
        sessions = self._sessions
        gap = self._gap_microseconds
        codes, unique_keys = alerts.factorize_keys()
        session_keys = [f"{key.sensor}\0{key.replay or ''}\0{key.source}\0{key.category}" for key in unique_keys]
        exhausted_quotas: set[tuple[int, bool]] = set()
        selected_indexes = []
        for index, alert_id, context, code, timestamp in zip(count(), alerts.ids, alerts.contexts, codes, timestamps):
            if context.revision:  # another process, or an earlier run, may have stored the revision that it replaces
                selected_indexes.append(index)
                continue
            if not context.is_attack:
                continue
            key = session_keys[code]
            session = sessions.current.get(key)
            if session is None or not session.start_time - gap <= timestamp <= session.end_time + gap:
                session = self._renew_session(key, timestamp)
            if timestamp > session.end_time:
                session.end_time = timestamp
            elif timestamp < session.start_time:
                session.start_time = timestamp
            alert_count = session.alert_count = session.alert_count + 1
            if alert_count > FULL_SAMPLE_SIZE and _hash_id(alert_id) * alert_count >= _SELECTION_BOUND:
                continue
            quota = timestamp // _MICROSECONDS_PER_MINUTE, alert_count >= _PERSISTENT_SOURCE_ALERTS
            if quota not in exhausted_quotas and self._try_acquire_quota(*quota):
                selected_indexes.append(index)
            else:
                exhausted_quotas.add(quota)
        return selected_indexes

    def _renew_session(self, key: str, timestamp: int) -> _Session:
        """Return the session of `key` that is within a gap of `timestamp`, or a new one, as the newest cache entry."""
        session = self._sessions.get(key)
        gap = self._gap_microseconds
        if session is None or not session.start_time - gap <= timestamp <= session.end_time + gap:
            session = _Session(timestamp, timestamp)
        self._sessions.put(key, session)
        return session

    def _try_acquire_quota(self, minute: int, is_persistent: bool) -> bool:
        key = f"{minute}/{is_persistent}"
        selected_count = self._selected_counts.get(key) or 0
        if selected_count >= self._max_alerts_per_minute:
            return False
        self._selected_counts.put(key, selected_count + 1)
        return True


def should_store_judgment(judgment: JudgmentView) -> bool:
    """Return False if `judgment` cannot be about an alert."""
    may_withdraw = judgment.revision > 0 and (judgment.decided_by or "").endswith("+llm")  # the vote's alert
    return may_withdraw or "attack" in (judgment.tree_verdict, judgment.verdict)


def _hash_id(alert_id: str) -> int:
    hasher = _EMPTY_HASHER.copy()
    hasher.update(alert_id.encode())
    return int.from_bytes(hasher.digest())
