"""Converting between text and the tokens of the worker's model."""

import ctypes
from collections.abc import Sequence
from functools import cached_property

import llama_cpp

_MAX_TOKEN_BYTES = 1024
_PRINTABLE_ASCII = [chr(code) for code in range(0x20, 0x7F)]


class Vocabulary:
    """The tokenizer of `llama`.

    Attributes:
        handle: The native `llama_vocab`.
        end_token: A token that ends a generation.
    """

    def __init__(self, llama: llama_cpp.Llama) -> None:
        self._llama = llama
        self.handle = llama_cpp.llama_model_get_vocab(llama.model)
        self.end_token = llama.token_eos()

    @cached_property
    def character_tokens(self) -> list[int]:
        """A token for each printable ASCII character, or an empty list if the vocabulary lacks any."""
        encodings = [self.tokenize_continuation(character) for character in _PRINTABLE_ASCII]
        return [tokens[0] for tokens in encodings] if all(len(tokens) == 1 for tokens in encodings) else []

    def tokenize_text(self, text: str, parse_control_tokens: bool) -> list[int]:
        """Return the tokens of `text`, without a BOS token."""
        return self._llama.tokenize(text.encode(), add_bos=False, special=parse_control_tokens)

    def tokenize_continuation(self, text: str) -> list[int]:
        """Return tokens that decode to exactly `text`, or an empty list if there are none."""
        for prefix in "", "\n":  # some tokenizers add a space to the start of a text
            tokens = self.tokenize_text(prefix + text, False)[len(self.tokenize_text(prefix, False)) :]
            if self.decode_tokens(tokens) == text:
                return tokens
        return []

    def decode_tokens(self, tokens: Sequence[int]) -> str:
        """Return the text of `tokens`, including control tokens."""
        buffer = ctypes.create_string_buffer(_MAX_TOKEN_BYTES)
        content = b""
        for token in tokens:
            if token >= 0:  # a model without a BOS token reports its id as -1
                size = llama_cpp.llama_token_to_piece(self.handle, token, buffer, len(buffer), 0, True)
                content += buffer.raw[:size]
        return content.decode(errors="replace")
