"""The interface of every backend, and the input and output checks that they share."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np

from flowsieve.common import FlowsieveError
from flowsieve.llm.call_clock import read_call_clock
from flowsieve.llm.repetition import ends_in_loop

CONTEXT_TOKENS = 4096
"""The context that holds any prompt and its reply: an incident summary, or a verdict with 20 examples."""

ChatMessage = Mapping[str, str]
"""A `role` (system, user or assistant) and its `content`."""

JsonSchema = Mapping[str, Any]
"""A JSON schema in the bounded subset that grammar.py describes."""

FailureCause = Literal["timeout", "crash", "cut_off", "context_full", "invalid", "refused", "rate_limited"]
"""Why a call failed. The set is closed because its values are metric labels."""
FAILURE_CAUSES: tuple[FailureCause, ...] = get_args(FailureCause)

Tokenizer = Callable[[str, bool], list[int]]
"""Maps `(text, parse_control_tokens)` to token ids."""

# Matches the first character of anything shaped like a chat control token: <|im_end|>, </s>, <start_of_turn>, [INST].
_CONTROL_TOKEN_START = re.compile(r"<(?=[|\uff5c]|/?[A-Za-z][\w:\u2581-]*\|?>)|\[(?=/?[A-Z_]{3,}\]|[gs]MASK\])")
_MAX_VOCABULARY_SIZE = 1 << 20


class LlmError(FlowsieveError):
    """One call failed. The backend is still usable.

    Attributes:
        cause: The category of the failure.
        detail: The message without its prefix.
        text: What the model had generated, if anything.
        retry_after: Seconds until the backend sends its next request.
    """

    retry_after = 0.0

    def __init__(self, cause: FailureCause, detail: str, text: str = "") -> None:
        super().__init__(f"The LLM failed ({cause.replace('_', ' ')}): {detail}")
        self.cause: FailureCause = cause
        self.detail = detail
        self.text = text


@dataclass(frozen=True)
class Reply:
    """The result of `Llm.generate`."""

    text: str
    value: Any
    """The parsed JSON, if a schema was given. Some servers enforce only part of a schema, so validate it."""
    prompt_tokens: int
    completion_tokens: int
    seconds: float
    """The duration of the call, without its wait for a slot."""


class Completion(NamedTuple):
    """A backend's raw output, before validation."""

    text: str
    is_finished: bool
    """False if the token limit or the end of the context stopped the generation."""
    prompt_tokens: int
    completion_tokens: int


class Llm(ABC):
    """A language model. Any number of threads may call it.

    Calls beyond the free slots wait in arrival order, and that wait does not count toward their timeout.
    """

    name: str
    """The display name: the model's file name or id, without a directory or credentials."""
    is_remote = False
    """Whether prompts leave this machine."""
    slot_count = 1
    """The maximum number of calls that run at once."""
    context_tokens: int | None = None
    """The size of one call's context window, if it is known."""

    @property
    def concurrency_limit(self) -> int:
        """How many calls are worth having outstanding now, from 1 to `slot_count`. It follows the server's load.

        A caller with a queue of its own should stay within it: a call that waits here cannot be reordered or expired.
        """
        return self.slot_count

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Identifies the weights, as precisely as the backend allows."""

    def generate(
        self,
        messages: Sequence[ChatMessage],
        schema: JsonSchema | None = None,
        *,
        max_tokens: int = 512,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> Reply:
        """Return the model's reply to `messages`.

        Args:
            messages: The conversation so far. Control tokens in it are escaped.
            schema: Constrains the reply to matching JSON; None allows free text. The model does not see the schema,
                so the prompt should describe it.
            max_tokens: Maximum length of the reply.
            temperature: The sampling temperature; 0 selects the most likely token.
            seed: Seeds the sampling.

        Raises:
            LlmError: The call failed, or the reply is unfinished or is not JSON.
        """
        start_time = read_call_clock()
        completion = self._generate_completion(_escape_control_tokens(messages), schema, max_tokens, temperature, seed)
        text, is_finished, prompt_tokens, completion_tokens = completion
        if not is_finished and ends_in_loop(text):
            raise LlmError("cut_off", "the reply kept repeating the same text", text)
        if not is_finished and completion_tokens < max_tokens:
            raise LlmError("context_full", f"the context ended {completion_tokens} tokens into the reply", text)
        if not is_finished:
            raise LlmError("cut_off", f"the reply was not finished after {max_tokens} tokens", text)
        try:
            value = None if schema is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise LlmError("invalid", "the reply is not JSON, so the server ignored the schema", text) from error
        return Reply(text, value, prompt_tokens, completion_tokens, read_call_clock() - start_time)

    def score_choices(
        self, messages: Sequence[ChatMessage], choices: Sequence[str], reply_prefix: str = ""
    ) -> np.ndarray:
        """Return the probability of each choice as the continuation of the reply, normalized to sum to 1.

        The prefix that a prompt shares with a recent prompt is not evaluated again.

        Args:
            messages: The conversation so far. Control tokens in it are escaped.
            choices: Only the logit of each choice's first token is read, so those tokens must differ.
            reply_prefix: The text of the reply before the choice.

        Raises:
            LlmError: The call failed, or gave no finite logits.
        """
        logits = np.array(self._compute_logits(_escape_control_tokens(messages), choices, reply_prefix), float)
        if not np.isfinite(logits).all():
            raise LlmError("invalid", "the model gave no usable probabilities")
        weights = np.exp(logits - logits.max())
        return weights / weights.sum()

    @abstractmethod
    def _generate_completion(
        self, messages: list[ChatMessage], schema: JsonSchema | None, max_tokens: int, temperature: float, seed: int
    ) -> Completion: ...

    @abstractmethod
    def _compute_logits(
        self, messages: list[ChatMessage], choices: Sequence[str], reply_prefix: str
    ) -> Sequence[float]: ...

    @abstractmethod
    def close(self) -> None:
        """Release the backend's process or connections."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class ControlTokenCheck:
    """An exact check, with the model's `tokenizer`, for the tokens that `_escape_control_tokens` does not know.

    A text is tokenized with control tokens enabled. Only if that yields a token that has not yet been seen in plain
    text is it tokenized again without them, which on a server saves a round trip for most prompts.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._plain_tokens: set[int] = set()

    def reject_control_tokens(self, messages: Sequence[ChatMessage]) -> None:
        """Raise LlmError if `messages` contain a control token."""
        text = "\n".join(message["content"] for message in messages)
        tokens = self._tokenizer(text, True)
        if self._plain_tokens.issuperset(tokens):
            return
        if tokens != self._tokenizer(text, False):
            raise LlmError("refused", "the text contains one of this model's control tokens")
        if len(self._plain_tokens) < _MAX_VOCABULARY_SIZE:
            self._plain_tokens.update(tokens)


def find_first_tokens(reply_prefix: str, choices: Sequence[str], tokenizer: Tokenizer) -> list[int]:
    """Return the id of each choice's first token after `reply_prefix`. Raise LlmError unless they are distinct."""
    prefix = "\n" + reply_prefix  # some tokenizers encode the first word of a text differently
    prefix_tokens = tokenizer(prefix, False)
    prefix_length = len(prefix_tokens)
    sequences = [tokenizer(prefix + choice, False) for choice in choices]
    first_tokens = [
        tokens[prefix_length]
        for tokens in sequences
        if tokens[:prefix_length] == prefix_tokens and len(tokens) > prefix_length
    ]
    if len(set(first_tokens)) != len(choices):
        raise LlmError("refused", f"this model has no distinct first tokens for {list(choices)} after {reply_prefix!r}")
    return first_tokens


def _escape_control_tokens(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Insert a space into each control token, which also works when a server applies the chat template."""
    escaped_messages: list[ChatMessage] = []
    for message in messages:
        content = message["content"].encode(errors="replace").decode()  # replaces lone surrogates
        escaped_messages.append({"role": message["role"], "content": _CONTROL_TOKEN_START.sub(r"\g<0> ", content)})
    return escaped_messages
