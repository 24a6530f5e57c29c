"""Bounded collections that evict their oldest entries. Those that a checkpoint stores are structs."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from hashlib import blake2b
from typing import Generic, TypeVar

from msgspec import Struct, field

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_BUCKET_COUNT = 4096
_FINGERPRINT_BYTES = 8
_RETAINED_BYTES = 63 * _FINGERPRINT_BYTES
"""The part of a bucket that an insertion retains."""
_DIGEST_FORMAT = struct.Struct(f">H{_FINGERPRINT_BYTES}s")
"""The number that selects the bucket, and the fingerprint."""
_EMPTY_HASHER = blake2b(digest_size=_DIGEST_FORMAT.size)
_split_digest = _DIGEST_FORMAT.unpack


class Memo(dict[_Key, _Value]):
    """The results of `function` by argument. A hit costs about half as much as one in an `lru_cache`.

    It is cleared when it has `max_size` entries.
    """

    def __init__(self, function: Callable[[_Key], _Value], max_size: int = 4096) -> None:
        self._function = function
        self._max_size = max_size

    def __missing__(self, key: _Key) -> _Value:
        if len(self) >= self._max_size:
            self.clear()
        value = self[key] = self._function(key)
        return value


class GenerationalCache(Struct, Generic[_Value]):
    """A mapping that retains at least its latest `generation_size` entries, and at most twice as many."""

    generation_size: int = field(name="size")
    current: dict[str, _Value] = field(default_factory=dict, name="new")
    previous: dict[str, _Value] = field(default_factory=dict, name="old")

    def get(self, key: str) -> _Value | None:
        return self.current.get(key) or self.previous.get(key)

    def pop(self, key: str) -> _Value | None:
        """Remove `key` from both generations, and return its latest value or None."""
        previous_value = self.previous.pop(key, None)
        return self.current.pop(key, previous_value)

    def put(self, key: str, value: _Value) -> None:
        """Store `value` under `key`. If that fills the current generation, the previous one is evicted."""
        self.current[key] = value
        if len(self.current) >= self.generation_size:
            self._evict_generation()

    def put_all(self, keys: Sequence[str], values: Sequence[_Value]) -> list[_Value]:
        """Call `put` for each of `keys` and `values`, and return the values that this evicts."""
        evicted_values: list[_Value] = []
        start = 0
        while start < len(keys):
            stop = start + max(self.generation_size - len(self.current), 1)
            self.current.update(zip(keys[start:stop], values[start:stop], strict=True))
            if len(self.current) >= self.generation_size:
                evicted_values += self._evict_generation().values()
            start = stop
        return evicted_values

    def values(self) -> Iterator[_Value]:
        yield from self.previous.values()
        yield from self.current.values()

    def _evict_generation(self) -> dict[str, _Value]:
        evicted_generation, self.previous, self.current = self.previous, self.current, {}
        return evicted_generation


class DeduplicationFilter(Struct):
    """A set of recent ids, at 8 bytes per id.

    An id's hash selects a bucket, which stores the fingerprints of its last 64 ids. With 4,096 buckets, an id is
    evicted within the next 125,000 insertions with a probability of one in ten million.
    """

    buckets: list[bytes] = field(default_factory=lambda: [b""] * _BUCKET_COUNT)

    def add_ids(self, record_ids: Iterable[str]) -> list[bool]:
        """Insert each of `record_ids`, and return for each whether it was absent."""
        buckets = self.buckets
        bucket_count = len(buckets)
        create_hasher = _EMPTY_HASHER.copy
        was_absent = []
        for record_id in record_ids:
            hasher = create_hasher()
            hasher.update(record_id.encode())
            bucket_number, fingerprint = _split_digest(hasher.digest())
            bucket_index = bucket_number % bucket_count
            bucket = buckets[bucket_index]
            if bucket.find(fingerprint) < 0:  # `in` first tries, slowly, to convert its operand to an integer
                buckets[bucket_index] = fingerprint + bucket[:_RETAINED_BYTES]
                was_absent.append(True)
            else:
                was_absent.append(False)
        return was_absent
