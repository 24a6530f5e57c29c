"""The backend for llama.cpp's native server API, which accepts a GBNF grammar and reports any token's probability."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flowsieve.llm.base import (
    ChatMessage,
    Completion,
    ControlTokenCheck,
    JsonSchema,
    LlmError,
    find_first_tokens,
)
from flowsieve.llm.client import ServerClient
from flowsieve.llm.grammar import build_gbnf_grammar
from flowsieve.llm.reasoning import (
    FINGERPRINT_SUFFIX,
    PROBE_MESSAGES,
    PROBE_TOKENS,
    TEMPLATE_SWITCHES,
    detect_prompt_format,
)
from flowsieve.llm.server import ServerLlm
from flowsieve.llm.template_cache import TemplateCache

_CHOICE_LOGIT_BIAS = 100
"""The server reports only the top tokens. An equal, large bias ranks the choices first and keeps their ratios."""
_MIN_PROBABILITY = 1e-30


class LlamaServer(ServerLlm):
    """A llama-server instance.

    Args:
        client: The connection, inside `limit_call`: the constructor probes the chat template.
        name: The model's file name.
        metadata: The `meta` object of the model's entry in /v1/models.
        context_tokens: The size of one slot's context window, if the server reports it.
    """

    def __init__(self, client: ServerClient, name: str, metadata: dict[str, Any], context_tokens: int | None) -> None:
        super().__init__(client, name)
        self.context_tokens = context_tokens
        self._weights_id = f"llama-server {name} {metadata['n_params']} {metadata['size']}"
        self._control_token_check = ControlTokenCheck(self._tokenize_text)
        self._template_cache = TemplateCache(self._render_template)
        self._choice_token_cache: dict[tuple[str, ...], list[int]] = {}
        self._prompt_format = detect_prompt_format(
            lambda variables: self._render_template(PROBE_MESSAGES, variables), self._continue_prompt
        )

    @property
    def fingerprint(self) -> str:
        return self._weights_id + (FINGERPRINT_SUFFIX if self._prompt_format.differs_from_default else "")

    def _generate_completion(
        self, messages: list[ChatMessage], schema: JsonSchema | None, max_tokens: int, temperature: float, seed: int
    ) -> Completion:
        grammar = "" if schema is None else build_gbnf_grammar(schema)
        with self._client.limit_call(max_tokens):
            body = {
                "n_predict": max_tokens,
                "temperature": temperature,
                "seed": seed,
                "samplers": ["temperature"],
                "grammar": grammar,
                "prompt": self._build_prompt(messages, self._render_template),
            }
            with self._client.post_json("/completion", body) as response:
                return Completion(
                    text=_require_string(response["content"]),
                    is_finished=response["stop_type"] != "limit" and not response["truncated"],
                    prompt_tokens=int(response["tokens_evaluated"]),
                    completion_tokens=int(response["tokens_predicted"]),
                )

    def _compute_logits(
        self, messages: list[ChatMessage], choices: Sequence[str], reply_prefix: str
    ) -> Sequence[float]:
        with self._client.limit_call(max_tokens=1):
            cache_key = (reply_prefix, *choices)
            if cache_key not in self._choice_token_cache:
                self._choice_token_cache[cache_key] = find_first_tokens(reply_prefix, choices, self._tokenize_text)
            tokens = self._choice_token_cache[cache_key]
            body = {
                "prompt": self._build_prompt(messages, self._template_cache.render_prompt) + reply_prefix,
                "n_predict": 1,
                "logit_bias": [[token, _CHOICE_LOGIT_BIAS] for token in tokens],
                "samplers": ["top_k"],
                "top_k": len(tokens),
                "n_probs": len(tokens),
                "post_sampling_probs": True,
            }
            with self._client.post_json("/completion", body) as response:
                if response["truncated"]:
                    raise LlmError("context_full", "the prompt does not fit the server's context")
                entries = response["completion_probabilities"][0]["top_probs"]
                probabilities = {entry["id"]: entry["prob"] for entry in entries}
                if not probabilities:
                    return [math.nan] * len(tokens)
                return [math.log(max(probabilities.get(token, 0), _MIN_PROBABILITY)) for token in tokens]

    def _build_prompt(self, messages: list[ChatMessage], render_prompt: Callable[[list[ChatMessage]], str]) -> str:
        self._control_token_check.reject_control_tokens(messages)
        return render_prompt(messages) + self._prompt_format.suffix

    def _render_template(
        self, messages: Sequence[ChatMessage], variables: Mapping[str, bool] = TEMPLATE_SWITCHES
    ) -> str:
        body = {"messages": messages, "chat_template_kwargs": variables}
        with self._client.post_json("/apply-template", body) as response:
            return _require_string(response["prompt"])

    def _continue_prompt(self, prompt: str) -> str:
        """Return the most likely continuation. Its tokens are decoded separately, as `content` omits control tokens."""
        body = {"prompt": prompt, "n_predict": PROBE_TOKENS, "temperature": 0, "return_tokens": True}
        with (
            self._client.post_json("/completion", body) as completion,
            self._client.post_json("/detokenize", {"tokens": completion["tokens"]}) as response,
        ):
            return _require_string(response["content"])

    def _tokenize_text(self, text: str, parse_control_tokens: bool) -> list[int]:
        with self._client.post_json("/tokenize", {"content": text, "parse_special": parse_control_tokens}) as response:
            return [int(token) for token in response["tokens"]]


def _require_string(value: Any) -> str:
    """Return `value`, or raise the TypeError that `post_json` reports as an invalid reply."""
    if not isinstance(value, str):
        raise TypeError(f"expected a string, got {type(value).__name__}")
    return value
