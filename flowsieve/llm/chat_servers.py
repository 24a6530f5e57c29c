"""The backends for chat APIs: OpenAI's, which many servers implement, and Ollama's."""

import re
import threading
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from flowsieve.llm.base import ChatMessage, Completion, JsonSchema, LlmError
from flowsieve.llm.chat_options import MAX_TOP_LOGPROBS, REASONING_TOKENS, ChatOptions
from flowsieve.llm.client import RequestError, ServerClient
from flowsieve.llm.grammar import build_strict_schema
from flowsieve.llm.reasoning import FINGERPRINT_SUFFIX, PROBE_MESSAGES, PROBE_TOKENS, split_reasoning
from flowsieve.llm.server import ServerLlm

_CHOICE_PREFIX = re.compile(r'"prediction"\s*:\s*"(?=.)', re.DOTALL)
_MAX_CHOICE_REPLY_TOKENS = 24
_NO_LOGPROBS_DETAIL = "the server gave no log-probabilities for the choices"


class _ChatRequest(NamedTuple):
    messages: Sequence[ChatMessage]
    schema: JsonSchema | None
    max_tokens: int
    temperature: float = 0
    seed: int = 0
    with_logprobs: bool = False


class _TokenLogprobs(NamedTuple):
    token: str
    """A generated token."""
    alternatives: dict[str, float]
    """The log-probabilities of the most likely tokens at its position, including itself."""


class _ChatReply(NamedTuple):
    completion: Completion
    """The answer, without any reasoning."""
    logprobs: list[_TokenLogprobs]
    has_reasoning: bool


class _ChatServer(ServerLlm):
    """A chat API accepts no grammar or reply prefix, so a schema constrains the reply and choices are read from it."""

    @abstractmethod
    def _request_reply(self, request: _ChatRequest) -> _ChatReply:
        """Send `request`, repeating it with other parameters if the server or the model needs them."""

    def _generate_completion(
        self, messages: list[ChatMessage], schema: JsonSchema | None, max_tokens: int, temperature: float, seed: int
    ) -> Completion:
        with self._client.limit_call(max_tokens):
            return self._request_reply(_ChatRequest(messages, schema, max_tokens, temperature, seed)).completion

    def _compute_logits(
        self, messages: list[ChatMessage], choices: Sequence[str], reply_prefix: str
    ) -> Sequence[float]:
        schema = {"type": "object", "properties": {"prediction": {"type": "string", "enum": list(choices)}}}
        try:
            with self._client.limit_call(_MAX_CHOICE_REPLY_TOKENS):
                request = _ChatRequest(messages, schema, _MAX_CHOICE_REPLY_TOKENS, with_logprobs=True)
                reply = self._request_reply(request)
        except RequestError as error:
            if error.cause == "refused" and "logprobs" in error.server_message.lower():
                raise LlmError("refused", f"{_NO_LOGPROBS_DETAIL} (HTTP {error.status})") from error
            raise
        if reply.has_reasoning and not _CHOICE_PREFIX.search(reply.completion.text):
            raise LlmError("cut_off", "the model did not finish reasoning within its token limit")
        if logits := _read_choice_logits(reply.logprobs, choices):
            return logits
        raise LlmError("invalid", _NO_LOGPROBS_DETAIL)


class OpenAiServer(_ChatServer):
    """OpenAI's chat API at `api_root`, a path under the client's URL. The accepted parameters are negotiated."""

    def __init__(self, client: ServerClient, name: str, api_root: str) -> None:
        super().__init__(client, name)
        self._api_root = api_root
        self._options = ChatOptions()
        self._options_lock = threading.Lock()

    @cached_property
    def fingerprint(self) -> str:
        """The rendered prompt is not visible, so probes detect whether disabling reasoning changes it."""
        probe = _ChatRequest(PROBE_MESSAGES, None, PROBE_TOKENS)
        with self._client.limit_call():
            reply, options = self._negotiate_options(probe, ChatOptions(), accept_reasoning=True)
            is_changed = reply.has_reasoning or options.effort_index is not None
            if not is_changed and "chat_template_kwargs" not in options.omitted_names:
                default_reply = self._post_chat(probe, options.omit_parameter("chat_template_kwargs"))
                is_changed = default_reply.completion.prompt_tokens != reply.completion.prompt_tokens
        return f"chat API {self.name}" + (FINGERPRINT_SUFFIX if is_changed else "")

    def _request_reply(self, request: _ChatRequest) -> _ChatReply:
        initial_options = self._options
        reply, options = self._negotiate_options(request, initial_options)
        with self._options_lock:
            if self._options == initial_options:  # otherwise this would undo a concurrent call's adaptation
                self._options = replace(options, is_confirmed=True)
        return reply

    def _negotiate_options(
        self, request: _ChatRequest, options: ChatOptions, accept_reasoning: bool = False
    ) -> tuple[_ChatReply, ChatOptions]:
        """Repeat `request` with adapted options until the server accepts it and reasoning is off or has extra tokens.

        With `accept_reasoning`, return the first accepted request's reply, whether or not the model reasoned.
        """
        while True:
            try:
                reply = self._post_chat(request, options)
            except RequestError as error:
                if (adapted_options := options.adapt_to_rejection(error)) is None:
                    raise
            else:
                if accept_reasoning or not reply.has_reasoning:
                    return reply, options
                if (adapted_options := options.adapt_to_reasoning()) is None:
                    return reply, options
            options = adapted_options

    def _post_chat(self, request: _ChatRequest, options: ChatOptions) -> _ChatReply:
        body: dict[str, Any] = {"model": self.name, "messages": request.messages}
        body |= options.build_parameters(request.max_tokens, request.temperature, request.seed, request.with_logprobs)
        if request.schema is not None:
            json_schema = {"name": "reply", "strict": True, "schema": build_strict_schema(request.schema)}
            body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        with self._client.post_json(f"{self._api_root}/chat/completions", body) as response:
            return _parse_openai_response(response, request.max_tokens)


class OllamaServer(_ChatServer):
    """Ollama's native API. Its OpenAI-compatible API silently truncates the start of a long prompt.

    `entry` is the model's object in /api/tags. It shows whether Ollama forwards the model's prompts to its cloud.
    """

    def __init__(self, client: ServerClient, name: str, entry: dict[str, Any], context_tokens: int) -> None:
        super().__init__(client, name)
        self.is_remote |= bool(entry.get("remote_host")) or name.endswith((":cloud", "-cloud"))
        self._digest = entry["digest"]
        self.context_tokens: int = context_tokens
        self._reasoning_tokens = 0

    @property
    def fingerprint(self) -> str:
        return f"ollama {self._digest}"

    def _request_reply(self, request: _ChatRequest) -> _ChatReply:
        reasoning_tokens = self._reasoning_tokens
        reply = self._post_chat(request, reasoning_tokens)
        if reply.has_reasoning and not reasoning_tokens:  # some models ignore `think: false`
            self._reasoning_tokens = REASONING_TOKENS
            return self._post_chat(request, REASONING_TOKENS)
        return reply

    def _post_chat(self, request: _ChatRequest, reasoning_tokens: int) -> _ChatReply:
        context_tokens = self.context_tokens + reasoning_tokens
        body: dict[str, Any] = {
            "model": self.name,
            "messages": request.messages,
            "stream": False,
            "think": False,
            "truncate": False,
            "shift": False,
            "format": request.schema and build_strict_schema(request.schema),
            "options": {
                "num_ctx": context_tokens,
                "num_predict": request.max_tokens + reasoning_tokens,
                "repeat_penalty": 1,
                "temperature": request.temperature,
                "seed": request.seed,
            },
        }
        if request.with_logprobs:
            body |= {"logprobs": True, "top_logprobs": MAX_TOP_LOGPROBS}
        with self._client.post_json("/api/chat", body) as response:
            prompt_tokens = int(response.get("prompt_eval_count", 0))
            completion_tokens = int(response.get("eval_count", 0))
            if prompt_tokens >= context_tokens:  # older releases ignore `truncate`
                raise LlmError("context_full", f"the prompt fills the context of {context_tokens} tokens")
            inline_reasoning, text = split_reasoning(response["message"]["content"])
            completion = Completion(text, response.get("done_reason") == "stop", prompt_tokens, completion_tokens)
            has_reasoning = bool(inline_reasoning or response["message"].get("thinking"))
            return _ChatReply(completion, _parse_logprobs(response.get("logprobs")), has_reasoning)


def _parse_openai_response(response: Any, max_tokens: int) -> _ChatReply:
    choice = response["choices"][0]
    message = choice.get("message") or {}
    is_finished = choice.get("finish_reason") != "length"
    inline_reasoning, text = split_reasoning(message["content"] if is_finished else message.get("content") or "")
    usage = response.get("usage") or {}
    prompt_tokens = int(usage.get("prompt_tokens", 0))
    completion_tokens = int(usage.get("completion_tokens", 0 if is_finished else max_tokens))
    hidden_tokens = max(0, int(usage.get("total_tokens", 0)) - prompt_tokens - completion_tokens)  # Gemini's reasoning
    reasoning_indicators = [
        inline_reasoning,
        (message.get("reasoning_content") or message.get("reasoning") or "").strip(),
        (usage.get("completion_tokens_details") or {}).get("reasoning_tokens"),
        hidden_tokens,
        not is_finished and not text,
    ]
    return _ChatReply(
        Completion(text, is_finished, prompt_tokens, completion_tokens + hidden_tokens),
        _parse_logprobs((choice.get("logprobs") or {}).get("content")),
        has_reasoning=any(reasoning_indicators),
    )


def _parse_logprobs(entries: Any) -> list[_TokenLogprobs]:
    logprobs = []
    for entry in entries or []:
        candidates = [entry, *(entry.get("top_logprobs") or [])]
        alternatives = {str(candidate["token"]): float(candidate["logprob"]) for candidate in candidates}
        logprobs.append(_TokenLogprobs(str(entry["token"]), alternatives))
    return logprobs


def _read_choice_logits(logprobs: list[_TokenLogprobs], choices: Sequence[str]) -> list[float] | None:
    """Return the choices' logits at the last `prediction` value. Reasoning may contain drafts before it."""
    text = "".join(entry.token for entry in logprobs)
    choice_offsets = [match.end() for match in _CHOICE_PREFIX.finditer(text)]
    if not choice_offsets:
        return None
    choice_offset = choice_offsets[-1]
    token_offset = 0
    for token, alternatives in logprobs:
        if token_offset + len(token) > choice_offset:
            return _match_choice_logits(choices, text[token_offset:choice_offset], alternatives)
        token_offset += len(token)
    return None


def _match_choice_logits(
    choices: Sequence[str], token_prefix: str, alternatives: dict[str, float]
) -> list[float] | None:
    """Return the highest log-probability among the tokens that start each choice, or None if none is reported.

    Args:
        choices: The candidate values.
        token_prefix: The text of the generated token that precedes the value, such as a quotation mark.
        alternatives: Log-probabilities by token. A choice that is absent receives the lowest, which is its upper bound.
    """
    logits_by_choice = [
        [
            logit
            for token, logit in alternatives.items()
            if len(token) > len(token_prefix) and (token_prefix + choice).startswith(token)
        ]
        for choice in choices
    ]
    if len(alternatives) < 2 or not any(logits_by_choice):
        return None
    return [max(logits, default=min(alternatives.values())) for logits in logits_by_choice]
