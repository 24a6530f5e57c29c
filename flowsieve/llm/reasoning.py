"""Reasoning ("thinking") blocks, which some models write before their answer.

Verdict logits and grammars apply to the answer, so a prompt must end after that block. Where flowsieve builds the
prompt, it turns reasoning off in the chat template, and closes an empty block if the model would still reason.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

TEMPLATE_SWITCHES = {"enable_thinking": False, "thinking": False}
"""The chat template variables that turn reasoning off. A template ignores those that it does not use."""
PROBE_MESSAGES = [{"role": "user", "content": "Is 391 a prime number?"}]
PROBE_TOKENS = 8
"""Enough for the longest start tag, in a vocabulary that has no single token for it."""
FINGERPRINT_SUFFIX = " without reasoning"


class _ReasoningTags(NamedTuple):
    start: str
    end: str
    newline: str = "\n"


_REASONING_TAGS = (
    _ReasoningTags("<think>", "</think>"),
    _ReasoningTags("<thinking>", "</thinking>"),
    _ReasoningTags("<thought>", "</thought>"),
    _ReasoningTags("<seed:think>", "</seed:think>", ""),
    _ReasoningTags("[THINK]", "[/THINK]", ""),
    _ReasoningTags("<|START_THINKING|>", "<|END_THINKING|>", ""),
    _ReasoningTags(
        "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", ""
    ),  # gpt-oss
)


class PromptFormat(NamedTuple):
    """How to make a prompt end where the model's answer starts.

    Attributes:
        suffix: Appended to every prompt that is rendered with TEMPLATE_SWITCHES.
        differs_from_default: Whether the result differs from the template's default prompt. A calibration that was
            fitted on one of them does not apply to the other.
    """

    suffix: str
    differs_from_default: bool


def detect_prompt_format(
    render_probe: Callable[[Mapping[str, bool]], str], continue_prompt: Callable[[str], str]
) -> PromptFormat:
    """Return the format that skips a reasoning block, whether the template or the model starts it.

    Args:
        render_probe: Renders PROBE_MESSAGES with the given template variables.
        continue_prompt: Returns the PROBE_TOKENS most likely tokens after a prompt as text, including control tokens.
    """
    prompt = render_probe(TEMPLATE_SWITCHES)
    suffix = _find_prompt_suffix(prompt, continue_prompt)
    return PromptFormat(suffix, prompt + suffix != render_probe({}))


def _find_prompt_suffix(prompt: str, continue_prompt: Callable[[str], str]) -> str:
    for start, end, newline in _REASONING_TAGS:
        if prompt.rstrip().endswith(end):
            return ""
        if prompt.rstrip().endswith(start):
            return ("" if prompt.endswith(newline) else newline) + f"{newline}{end}{2 * newline}"
    continuation = continue_prompt(prompt).lstrip()
    for start, end, newline in _REASONING_TAGS:
        if continuation.startswith(start):
            return f"{start}{2 * newline}{end}{2 * newline}"
    return ""


def split_reasoning(text: str) -> tuple[str, str]:
    """Return `(reasoning, answer)` for a chat reply from a server that does not separate them.

    The start tag is absent if the template wrote it, and the end tag if the token limit came first.
    """
    for start, end, _ in _REASONING_TAGS:
        reasoning, end_tag, answer = text.partition(end)
        # Without a start tag, only an end tag on its own line counts: an answer may quote one.
        if text.lstrip().startswith(start) or (end_tag and reasoning.endswith("\n") and start not in reasoning):
            return reasoning.strip().removeprefix(start).strip(), answer.lstrip()
    return "", text
