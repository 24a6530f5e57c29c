"""Evaluating tokens in the worker's one llama.cpp context, without repeating the prefixes of recent prompts.

The context holds one sequence. Others are saved outside it and copied back, which takes milliseconds. As further
sequences of the context, they would add to the attention cost of every token.
"""

import ctypes

import llama_cpp
import numpy as np

from flowsieve.llm.prefix_store import PrefixStore, count_common_tokens

_MAX_SAVED_TOKENS = 4096
_MAX_SAVED_BYTES = 256 << 20
_SEQUENCE_ID = 0


class PromptCache:
    """The only user of the key-value cache of `llama`.

    Attributes:
        evaluated_token_count: The number of tokens that the model has evaluated.
        batch_count: The number of evaluations. Each reads all weights, however few its tokens.
    """

    def __init__(self, llama: llama_cpp.Llama) -> None:
        self._llama = llama
        self._memory = llama_cpp.llama_get_memory(llama.ctx)
        self._tokens: list[int] = []
        self._store: PrefixStore[ctypes.Array[ctypes.c_uint8]] | None = None
        self.evaluated_token_count = 0
        self.batch_count = 0

    def evaluate_tokens(self, tokens: list[int]) -> np.ndarray:
        """Return the logits after `tokens`. They are valid until the next call."""
        reusable_tokens = tokens[:-1]  # logits are not cached
        if reusable_tokens[: len(self._tokens)] != self._tokens:
            self._switch_sequence(reusable_tokens)
        new_tokens = tokens[len(self._tokens) :]
        self._llama.n_tokens = len(self._tokens)
        self._llama.eval(new_tokens)
        self._tokens = list(tokens)
        self.evaluated_token_count += len(new_tokens)
        self.batch_count += 1
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._llama.ctx, -1), (self._llama.n_vocab(),))

    def _switch_sequence(self, tokens: list[int]) -> None:
        """Save the current sequence, and replace it with the longest available prefix of `tokens`."""
        if self._store is None:
            bytes_per_token = self._get_state_size() // len(self._tokens)
            self._store = PrefixStore(min(_MAX_SAVED_TOKENS, _MAX_SAVED_BYTES // max(1, bytes_per_token)))
        best_entry = self._store.find_best_state(tokens)
        common_count = count_common_tokens(self._tokens, tokens)
        saved_count = min(len(self._tokens), self._store.capacity // 2)
        if saved_count > common_count and self._truncate_sequence(saved_count):
            self._save_sequence(self._store)
        if best_entry and count_common_tokens(best_entry[0], tokens) > common_count:
            self._restore_sequence(*best_entry)
        self._truncate_sequence(count_common_tokens(self._tokens, tokens))

    def _save_sequence(self, store: PrefixStore[ctypes.Array[ctypes.c_uint8]]) -> None:
        state = (ctypes.c_uint8 * self._get_state_size())()
        if llama_cpp.llama_state_seq_get_data(self._llama.ctx, state, len(state), _SEQUENCE_ID):
            store.add_state(self._tokens, state)

    def _restore_sequence(self, tokens: tuple[int, ...], state: ctypes.Array[ctypes.c_uint8]) -> None:
        self._clear_sequence()
        if llama_cpp.llama_state_seq_set_data(self._llama.ctx, state, len(state), _SEQUENCE_ID):
            self._tokens = list(tokens)

    def _truncate_sequence(self, token_count: int) -> bool:
        """Keep the first `token_count` tokens. If the model cannot roll back, clear the sequence and return False.

        A recurrent model has only its last state, and a restored sliding window may lack its first positions.
        """
        has_all_positions = llama_cpp.llama_memory_seq_pos_min(self._memory, _SEQUENCE_ID) <= 0
        if has_all_positions and llama_cpp.llama_memory_seq_rm(self._memory, _SEQUENCE_ID, token_count, -1):
            del self._tokens[token_count:]
            return True
        self._clear_sequence()
        return False

    def _clear_sequence(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, False)
        self._tokens = []

    def _get_state_size(self) -> int:
        return llama_cpp.llama_state_seq_get_size(self._llama.ctx, _SEQUENCE_ID)
