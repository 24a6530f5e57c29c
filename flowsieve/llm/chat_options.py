"""Adapting a chat request to the server.

Servers with OpenAI's chat API accept different parameters, and no endpoint lists them. A rejection names the
parameter, so the request is adjusted and repeated. Every adjustment moves one way, which bounds the repetitions.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

from flowsieve.llm.client import RequestError
from flowsieve.llm.reasoning import TEMPLATE_SWITCHES

REASONING_TOKENS = 4096
"""Added to the token limit of a model that cannot stop reasoning, because reasoning counts toward that limit."""
_MIN_REASONING_TOKENS = 512
_REASONING_EFFORTS = ("none", "minimal", "low")
MAX_TOP_LOGPROBS = 20
_MIN_TOP_LOGPROBS = 5


@dataclass(frozen=True)
class ChatOptions:
    """The parameters that a server is expected to accept.

    Attributes:
        token_limit_name: The name of the parameter that limits the reply's length.
        top_logprobs: The number of alternatives to request for each token.
        omitted_names: The optional parameters that the server rejected.
        effort_index: An index into _REASONING_EFFORTS, or past its end if the server rejected all. None until the
            model shows that it reasons, since `reasoning_effort` can turn reasoning on.
        reasoning_tokens: Added to the token limit.
        is_confirmed: Whether the server has accepted these options.
    """

    token_limit_name: str = "max_tokens"
    top_logprobs: int = MAX_TOP_LOGPROBS
    omitted_names: frozenset[str] = frozenset()
    effort_index: int | None = None
    reasoning_tokens: int = 0
    is_confirmed: bool = False

    @property
    def reasoning_effort(self) -> str | None:
        if self.effort_index is None or self.effort_index >= len(_REASONING_EFFORTS):
            return None
        return _REASONING_EFFORTS[self.effort_index]

    def build_parameters(self, max_tokens: int, temperature: float, seed: int, with_logprobs: bool) -> dict[str, Any]:
        """Return the sampling and reasoning fields of a request body, without those that the server rejected."""
        parameters = {
            self.token_limit_name: max_tokens + self.reasoning_tokens,
            "temperature": temperature,
            "seed": seed,
            "chat_template_kwargs": TEMPLATE_SWITCHES,
        }
        if self.reasoning_effort:
            parameters["reasoning_effort"] = self.reasoning_effort
        if with_logprobs:
            parameters |= {"logprobs": True, "top_logprobs": self.top_logprobs}
        return {name: value for name, value in parameters.items() if name not in self.omitted_names}

    def omit_parameter(self, name: str) -> Self:
        """Return a copy that does not send the parameter `name`."""
        return replace(self, omitted_names=self.omitted_names | {name})

    def adapt_to_reasoning(self) -> Self | None:
        """Return the options to try after the model reasoned, or None if nothing is left to adjust."""
        if self.effort_index is None:
            return replace(self, effort_index=0)
        return None if self.reasoning_tokens else replace(self, reasoning_tokens=REASONING_TOKENS)

    def adapt_to_rejection(self, error: RequestError) -> Self | None:
        """Return the options to try after `error`, or None if no parameter can explain it."""
        if error.status not in (400, 422):
            return None
        if error.cause == "context_full":
            can_shrink = self.reasoning_tokens > _MIN_REASONING_TOKENS
            return replace(self, reasoning_tokens=self.reasoning_tokens // 2) if can_shrink else None
        if adapted_options := self._adapt_to_message(error.server_message.lower()):
            return adapted_options
        if self.is_confirmed:
            return None
        # Some servers do not say which parameter they reject, so the two extensions are the remaining candidates.
        if "chat_template_kwargs" not in self.omitted_names:
            return self.omit_parameter("chat_template_kwargs")
        return self._increase_effort() if self.reasoning_effort else None

    def _adapt_to_message(self, message: str) -> Self | None:
        if "chat_template_kwargs" in message and "chat_template_kwargs" not in self.omitted_names:
            return self.omit_parameter("chat_template_kwargs")
        if "max_completion_tokens" in message and self.token_limit_name == "max_tokens":
            return replace(self, token_limit_name="max_completion_tokens")
        if "output limit was reached" in message:  # OpenAI's error for a limit that ends inside the reasoning
            return self.adapt_to_reasoning()
        if self.reasoning_effort and ("reasoning" in message or "thinking" in message):
            return self._increase_effort()
        if "top_logprobs" in message and self.top_logprobs > _MIN_TOP_LOGPROBS:
            return replace(self, top_logprobs=_MIN_TOP_LOGPROBS)
        if self.effort_index is None and ("temperature" in message or "logprobs" in message):
            return self.adapt_to_reasoning()  # OpenAI accepts both only with reasoning_effort "none"
        rejected_names = [
            name for name in ("temperature", "seed") if name in message and name not in self.omitted_names
        ]
        return self.omit_parameter(rejected_names[0]) if rejected_names else None

    def _increase_effort(self) -> Self:
        return replace(self, effort_index=(self.effort_index or 0) + 1)
