"""Selecting the worker's tokens under a GBNF grammar."""

import ctypes
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np

from flowsieve.llm.base import LlmError
from flowsieve.llm.vocabulary import Vocabulary

_TOKEN_DATA_DTYPE = np.dtype([("id", np.intc), ("logit", np.single), ("p", np.single)])  # llama_token_data
_TOP_CANDIDATE_COUNT = 256
_MIN_FORCED_CHARACTERS = 16
"""Shorter text inside a reply is sampled. The model may split it into other tokens than the tokenizer does, which
affects its next choices, and stored calibrations were fitted on written verdicts that were sampled throughout."""


class GrammarSampler:
    """A position in `grammar`, which comes from `build_gbnf_grammar`. The caller closes it."""

    def __init__(self, vocabulary: Vocabulary, grammar: str) -> None:
        self._vocabulary = vocabulary
        # llama-cpp-python's wrapper does not check this result, and crashes on a grammar that failed to parse.
        self._sampler = llama_cpp.llama_sampler_init_grammar(vocabulary.handle, grammar.encode(), b"root")
        if not self._sampler:
            raise LlmError("refused", "llama.cpp cannot parse the grammar")

    def select_token(self, logits: np.ndarray) -> int:
        """Return the allowed token with the highest logit.

        Testing the full vocabulary against a grammar can cost more than the model, so the top tokens are tested first.
        """
        top_tokens = np.argpartition(logits, -_TOP_CANDIDATE_COUNT)[-_TOP_CANDIDATE_COUNT:]
        for tokens in top_tokens, np.arange(len(logits)):
            if len(allowed_tokens := _filter_tokens(self._sampler, tokens)):
                return int(allowed_tokens[logits[allowed_tokens].argmax()])
        raise LlmError("invalid", "no token fits the grammar")

    def accept_tokens(self, tokens: Sequence[int]) -> None:
        """Advance past `tokens`, which the grammar must allow."""
        for token in tokens:
            llama_cpp.llama_sampler_accept(self._sampler, token)

    def find_forced_tokens(self) -> list[int]:
        """Return the tokens of the text that must come next, and the end token if the reply must end after it.

        These need no sampling, so the model can evaluate them in one batch, several times faster than one by one.
        """
        vocabulary = self._vocabulary
        if not vocabulary.character_tokens or vocabulary.end_token < 0:
            return []
        # Literals are ASCII, and a rule that allows other characters also allows several of these.
        candidates = np.array([*vocabulary.character_tokens, vocabulary.end_token])
        allowed_tokens = _filter_tokens(self._sampler, candidates).tolist()
        if len(allowed_tokens) != 1:
            return []
        character_tokens = []
        lookahead_sampler = llama_cpp.llama_sampler_clone(self._sampler)
        try:
            while len(allowed_tokens) == 1 and allowed_tokens != [vocabulary.end_token]:
                character_tokens += allowed_tokens
                llama_cpp.llama_sampler_accept(lookahead_sampler, allowed_tokens[0])
                allowed_tokens = _filter_tokens(lookahead_sampler, candidates).tolist()
        finally:
            llama_cpp.llama_sampler_free(lookahead_sampler)
        tokens = vocabulary.tokenize_continuation(vocabulary.decode_tokens(character_tokens)) or character_tokens
        if allowed_tokens == [vocabulary.end_token]:
            return [*tokens, vocabulary.end_token]
        if len(character_tokens) < _MIN_FORCED_CHARACTERS:
            return []
        return tokens[:-1]  # the model may prefer a token that extends the last one into the text that it chooses

    def close(self) -> None:
        llama_cpp.llama_sampler_free(self._sampler)


def _filter_tokens(sampler: Any, tokens: np.ndarray) -> np.ndarray:
    """Return those of `tokens` that the native grammar `sampler` allows next."""
    candidates = np.zeros(len(tokens), _TOKEN_DATA_DTYPE)
    candidates["id"] = tokens
    candidate_array = llama_cpp.llama_token_data_array(
        data=candidates.ctypes.data_as(llama_cpp.llama_token_data_p), size=len(tokens), selected=-1, sorted=False
    )
    llama_cpp.llama_sampler_apply(sampler, ctypes.byref(candidate_array))
    return candidates["id"][np.isfinite(candidates["logit"])]
