"""The prompt templates, and building the chat messages for a case."""

import json
from bisect import bisect_right
from itertools import zip_longest
from pathlib import Path
from string import Template
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field

from flowsieve.common import ImmutableModel
from flowsieve.llm import ChatMessage
from flowsieve.records import SourceContext
from flowsieve.router.cases import Case, CaseBuilder, Precedent
from flowsieve.router.config_files import load_config_file
from flowsieve.router.flow_text import FlowDescription

PromptMode = Literal["zero-shot", "instruction", "few-shot", "precedents"]

MAX_REPLY_TOKENS = 200
"""Far more than our grammars allow, for servers whose own grammar lets a model pad its JSON with spaces."""
_EXAMPLE_PROBABILITIES = {True: 0.95, False: 0.05}
"""The `p_attack` in a few-shot example's answer, by `is_attack`."""
_COUNT_BUCKETS = (0, 1, 2, 3, 10, 30, 100)
"""The lower bounds to which a context's counts are rounded, so that flows of similar sources share one prompt."""
_PERCENT_STEP = 25


def format_verdict(is_attack: bool) -> Literal["attack", "benign"]:
    """Return the verdict as prompts and judgments write it."""
    return "attack" if is_attack else "benign"


def render_template(template: str, **values: str) -> str:
    """Return `template` with each `$name` replaced by its value."""
    return Template(template).substitute(values)


def _build_validator(*allowed_names: str, required_name: str = "") -> AfterValidator:
    """Return a validator of a template's placeholders."""

    def validate_template(text: str) -> str:
        template = Template(text)
        if not template.is_valid() or not set(template.get_identifiers()) <= set(allowed_names):
            raise ValueError(f"a $ must be followed by {', '.join(allowed_names)} or another $")
        if required_name and required_name not in template.get_identifiers():
            raise ValueError(f"the template must contain ${required_name}")
        return text

    return AfterValidator(validate_template)


_ContextTemplate = Annotated[str, _build_validator("seconds", "flows", "peers", "ports", "unanswered", "flagged")]


class PrecedentTemplates(ImmutableModel):
    """The `[precedents]` table of prompts.toml."""

    instructions: str
    question: Annotated[str, _build_validator("flow", "precedents", required_name="flow")]
    same: Annotated[str, _build_validator("label", "flow")]
    similar: Annotated[str, _build_validator("label", "flow", "differences")]
    differences: int = Field(ge=1)


class NextSteps(ImmutableModel):
    """The `[note.next_steps]` table of prompts.toml."""

    attack: tuple[str, ...] = Field(min_length=1)
    benign: tuple[str, ...] = Field(min_length=1)


class NoteTemplates(ImmutableModel):
    """The `[note]` table of prompts.toml."""

    question: Annotated[str, _build_validator("flow", "label", "evidence", "next_steps")]
    text: Annotated[str, _build_validator("label", "evidence", "agree", "next")]
    dissent: Annotated[str, Field(min_length=1), _build_validator("verdict")] = (
        "The LLM dissents from the final verdict, $verdict."
    )
    next_steps: NextSteps


class PromptTemplates(ImmutableModel):
    """The contents of prompts.toml, which documents the keys.

    The JSON dump of this model is part of `LlmClassifier.fingerprint`, so renaming a field invalidates calibrations.
    """

    role: str
    instructions: Annotated[str, _build_validator("hints")]
    examples: int = Field(ge=0, le=20)
    question: Annotated[str, _build_validator("flow", required_name="flow")]
    context: _ContextTemplate = Field(default="", exclude=True)
    """Excluded from the dump, because it does not affect the prompt of a flow without context."""
    precedents: PrecedentTemplates
    note: NoteTemplates

    @classmethod
    def load(cls, path: Path | None = None) -> Self:
        """Return the templates in the file at `path`, or the built-in templates."""
        return load_config_file(cls, path, "prompts.toml")


class PromptBuilder:
    """Builds the prompts of one `mode`. They share a fixed prefix, which a backend evaluates only once."""

    def __init__(self, templates: PromptTemplates, mode: PromptMode, case_builder: CaseBuilder) -> None:
        self._templates = templates
        self._mode = mode
        self._preamble = f"{templates.role}\n{self._build_instructions(case_builder)}".strip()
        self._example_messages = self._build_example_messages(case_builder) if mode == "few-shot" else []

    def format_flow(self, case: Case) -> str:
        """Return the value of `$flow` in a question: the flow's text and, if the prompt includes it, its context."""
        if case.context and case.is_context_in_prompt:
            return f"{case.description.text}\n{self._format_context(case.context)}"
        return case.description.text

    def build_question(self, case: Case) -> str:
        """Return the only part of the prompt that depends on `case`."""
        flow_text = self.format_flow(case)
        if self._mode != "precedents":
            return render_template(self._templates.question, flow=flow_text)
        lines = "\n".join(self._format_precedent(precedent, case.description) for precedent in case.precedents)
        return render_template(self._templates.precedents.question, flow=flow_text, precedents=lines)

    def build_messages(self, question: str) -> list[ChatMessage]:
        """Return the conversation for `question`. It has no system message, which some chat templates reject."""
        first_message, *other_messages = [*self._example_messages, {"role": "user", "content": question}]
        return [{"role": "user", "content": f"{self._preamble}\n\n{first_message['content']}"}, *other_messages]

    def _build_instructions(self, case_builder: CaseBuilder) -> str:
        if self._mode == "zero-shot":
            return ""
        if self._mode == "precedents":
            return self._templates.precedents.instructions
        flags = case_builder.renderer.rules.flags.values()
        hints = "\n".join(f"{flag.says}: {flag.hint}" for flag in flags if flag.hint)
        return render_template(self._templates.instructions, hints=hints)

    def _build_example_messages(self, case_builder: CaseBuilder) -> list[ChatMessage]:
        """Return a question and an answer for each example, alternating between benign flows and attacks."""
        texts = case_builder.find_typical_texts()
        examples = [
            (text, is_attack)
            for benign_text, attack_text in zip_longest(texts[False], texts[True])
            for text, is_attack in ((benign_text, False), (attack_text, True))
            if text is not None
        ]
        messages: list[ChatMessage] = []
        for text, is_attack in examples[: self._templates.examples]:
            answer = {"prediction": format_verdict(is_attack), "p_attack": _EXAMPLE_PROBABILITIES[is_attack]}
            messages.append({"role": "user", "content": render_template(self._templates.question, flow=text)})
            messages.append({"role": "assistant", "content": json.dumps(answer, separators=(",", ":"))})
        return messages

    def _format_context(self, context: SourceContext) -> str:
        return render_template(
            self._templates.context,
            seconds=str(context.window_seconds),
            flows=_format_count(context.flows),
            peers=_format_count(context.peers),
            ports=_format_count(context.ports),
            unanswered=_format_share(context.unanswered_share),
            flagged=_format_share(context.flagged_share),
        )

    def _format_precedent(self, precedent: Precedent, flow: FlowDescription) -> str:
        templates = self._templates.precedents
        precedent_fields = precedent.description.fields
        differences = [text for name, text in precedent_fields.items() if flow.fields.get(name) != text]
        differences += [f"no {text}" for name, text in flow.fields.items() if name not in precedent_fields]
        return render_template(
            templates.similar if differences else templates.same,
            label=format_verdict(precedent.is_attack),
            flow=precedent.description.text,
            differences=" ".join(differences[: templates.differences]),
        )


def _format_count(count: int) -> str:
    """Return the lower bound of the bucket of `count`, with a plus sign unless the bucket holds only that value."""
    lower_bound = _COUNT_BUCKETS[bisect_right(_COUNT_BUCKETS, count) - 1]
    return str(lower_bound) if lower_bound + 1 in _COUNT_BUCKETS else f"{lower_bound}+"


def _format_share(share: float) -> str:
    return f"{round(100 * share / _PERCENT_STEP) * _PERCENT_STEP}%"
