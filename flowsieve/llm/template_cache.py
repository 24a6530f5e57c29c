"""Saving the round trip in which llama-server applies its chat template to a verdict's messages."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from flowsieve.common import Clock
from flowsieve.llm.base import ChatMessage

_TIME_TO_LIVE = 60.0
"""Seconds. A template may insert the date, and a server may restart with another template."""


class _Entry(NamedTuple):
    """The text around the last message's content, in the prompts that are equal in everything else."""

    key: tuple[Sequence[ChatMessage], str]
    surrounding_texts: list[str]
    expiry_time: float


class TemplateCache:
    """Renders prompts that differ only in their last message's content. It is thread-safe.

    The cache is used once `render_template` has twice inserted that content verbatim into the same text.
    """

    def __init__(self, render_template: Callable[[Sequence[ChatMessage]], str], clock: Clock = time.monotonic) -> None:
        self._render_template = render_template
        self._clock = clock
        self._entry: _Entry | None = None

    def render_prompt(self, messages: Sequence[ChatMessage]) -> str:
        """Return the prompt for `messages`."""
        content = messages[-1]["content"]
        if not content or content != content.strip():  # many templates trim it
            return self._render_template(messages)
        key = messages[:-1], messages[-1]["role"]
        entry = self._entry
        if entry and entry.key == key and self._clock() < entry.expiry_time:
            return content.join(entry.surrounding_texts)
        prompt = self._render_template(messages)
        if len(surrounding_texts := prompt.split(content)) == 2:
            is_confirmed = entry and entry.key == key and entry.surrounding_texts == surrounding_texts
            self._entry = _Entry(key, surrounding_texts, self._clock() + (_TIME_TO_LIVE if is_confirmed else 0))
        return prompt
