"""The results of Python functions, in a hash table that the interpreter reads without the GIL.

A key is a 64-bit hash of a function and a value. It is seeded at random for each function and process, so that a sender
cannot construct a collision.
"""

import secrets
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from flowsieve.common import (
    STRIDE_BYTES,
    WORD_BYTES,
    jit_compile,
    jit_inline,
    keep_first_bytes,
    load_word,
    multiply_words,
)
from flowsieve.flows.expressions.cells import SPAN_SIZE_BITS, unpack_spans
from flowsieve.flows.expressions.nodes import PAIR_BASE, Category, CategoryPair, Lookup, Text

NO_KEY = 0
_MAX_CATEGORY_COUNT = 1 << 15
_MAX_ENTRY_COUNT = 1 << 17
_MAX_TEXT_BYTES = 1 << 20
_MAX_CATEGORY_CHARACTERS = 1 << 22
_INITIAL_SLOT_COUNT = 1 << 9
_FIRST_MULTIPLIER = np.uint64(0x9E37_79B9_7F4A_7C15)
_SECOND_MULTIPLIER = np.uint64(0xC2B2_AE3D_27D4_EB4F)


class LookupCache:
    """One thread's cache. It only grows, and `get_lookup_cache` replaces it between two runs when it is full.

    Attributes:
        slots: An int64 `(key, result bits)` row per slot, for linear probing. At most half are used.
        categories: The values of every `Category`. The first is None, which no register refers to.
        text: The results that are a `Text`, as UTF-8 in a uint8 array.
    """

    def __init__(self) -> None:
        self.slots = np.zeros((_INITIAL_SLOT_COUNT, 2), np.int64)
        self.categories: list[str | None] = [None]
        self.text = np.frombuffer(bytes(STRIDE_BYTES), np.uint8)
        self.is_full = False
        self._code_by_category: dict[str, int] = {}
        self._entry_count = 0
        self._category_characters = 0

    def add_results(self, lookup: Lookup, keys: np.ndarray, values: np.ndarray, data: np.ndarray) -> None:
        """Compute and store the results that an instruction did not find.

        Args:
            keys: The int64 key of each result. They can repeat.
            values: The operand for each key, as in a register.
            data: The buffer of the batch's texts.
        """
        keys, first_indices = np.unique(keys, return_index=True)
        arguments = self._decode_values(lookup, values[first_indices], data)
        if lookup.is_vectorized:
            results = lookup.function(arguments, *lookup.arguments)
        else:
            results = [lookup.function(argument, *lookup.arguments) for argument in arguments]
        entries = np.column_stack([keys, self._encode_results(lookup, results).view(np.int64)])
        self._entry_count += len(entries)
        if 2 * self._entry_count > len(self.slots):
            entries = np.concatenate([entries, self.slots[self.slots[:, 0] != NO_KEY]])
            self.slots = np.zeros((4 << self._entry_count.bit_length(), 2), np.int64)
        _insert_entries(self.slots, entries)
        self.is_full = (
            self._entry_count > _MAX_ENTRY_COUNT
            or len(self.categories) > _MAX_CATEGORY_COUNT
            or len(self.text) > _MAX_TEXT_BYTES
            or self._category_characters > _MAX_CATEGORY_CHARACTERS
        )

    def _decode_values(self, lookup: Lookup, values: np.ndarray, data: np.ndarray) -> list[Any]:
        if lookup.value_type is Category:
            return [self.categories[code] for code in values.astype(np.int64).tolist()]
        if lookup.value_type is CategoryPair:
            pairs = (divmod(value, PAIR_BASE) for value in values.astype(np.int64).tolist())
            return [(self.categories[first], self.categories[second]) for first, second in pairs]
        if lookup.value_type is not Text:
            return values.tolist()
        buffers = (data.data, self.text.data)
        spans = zip((values < 0).tolist(), unpack_spans(values).tolist(), strict=True)
        return [str(buffers[is_result][start:end], "utf-8") for is_result, (start, end) in spans]

    def _encode_results(self, lookup: Lookup, results: Sequence[Any]) -> np.ndarray:
        """Return `results` as they are in a register."""
        if lookup.result_type is Category:
            results = [None if result is None else self._add_category(result) for result in results]
        elif lookup.result_type is Text:
            text = bytearray(self.text.data)
            packed_spans: list[int | None] = []
            for result in ((result or "").encode() for result in results):
                packed_spans.append(-((len(text) << SPAN_SIZE_BITS) + len(result)) if result else None)
                text += result
            self.text = np.frombuffer(bytes(text), np.uint8)
            results = packed_spans
        return np.array(results, np.float64)

    def _add_category(self, value: str) -> int:
        code = self._code_by_category.setdefault(value, len(self.categories))
        if code == len(self.categories):
            self.categories.append(value)
            self._category_characters += len(value)
        return code


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.cache = LookupCache()


_thread_state = _ThreadState()


def get_lookup_cache() -> LookupCache:
    """Return the cache for this thread's next run."""
    cache = _thread_state.cache
    if cache.is_full:
        cache = _thread_state.cache = LookupCache()
    return cache


@lru_cache(maxsize=4096)
def get_seed(lookup: Lookup) -> int:
    """Return the seed of the keys of `lookup`. Programs share the results of equal lookups."""
    return secrets.randbits(63)


@jit_inline
def _mix_word(word: Any, multiplier: Any) -> Any:
    high, low = multiply_words(word, multiplier)
    return high ^ low


@jit_inline
def hash_number(bits: int, seed: int) -> int:
    """Return the key for the bits of a float64."""
    return int(np.int64(_mix_word(_mix_word(np.uint64(bits ^ seed), _FIRST_MULTIPLIER), _SECOND_MULTIPLIER))) | 1


@jit_inline
def hash_text(data: np.ndarray, start: int, size: int, seed: int) -> int:
    """Return the key for the `size` bytes at `start` in the uint8 array `data`."""
    state = np.uint64(seed)
    for offset in range(start, start + size, WORD_BYTES):
        word = keep_first_bytes(load_word(data, offset), min(WORD_BYTES, start + size - offset))
        state = _mix_word(state ^ word, _FIRST_MULTIPLIER)
    return int(np.int64(_mix_word(state ^ np.uint64(size), _SECOND_MULTIPLIER))) | 1


@jit_inline
def find_slot(slots: np.ndarray, key: int) -> int:
    """Return the index of the slot that has `key`, or else of the empty one where it belongs."""
    slot = (key >> 1) & (len(slots) - 1)
    while slots[np.uint64(slot), 0] != key and slots[np.uint64(slot), 0] != NO_KEY:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@jit_compile
def _insert_entries(slots: np.ndarray, entries: np.ndarray) -> None:
    for index in range(len(entries)):
        slot = find_slot(slots, entries[index, 0])
        slots[slot, 0] = entries[index, 0]
        slots[slot, 1] = entries[index, 1]
