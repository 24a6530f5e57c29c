"""Notes for the analyst. The LLM selects from closed lists and a template forms the sentence, so it invents nothing."""

from typing import NamedTuple

from flowsieve.llm import JsonSchema, Llm, LlmError
from flowsieve.router.cases import Case, CaseBuilder
from flowsieve.router.prompts import MAX_REPLY_TOKENS, NoteTemplates, format_verdict, render_template

_MAX_CANDIDATE_FIELDS = 4
_MIN_EVIDENCE_COUNT = 2
_MAX_EVIDENCE_COUNT = 3


class Note(NamedTuple):
    """The LLM's selection. It is valid for every flow with the same text."""

    is_attack: bool
    evidence: tuple[str, ...]
    next_step: str

    def format_text(self, templates: NoteTemplates, case: Case, final_verdict: str) -> str:
        """Return the note for `case`. It begins by saying so if the LLM's verdict is not `final_verdict`."""
        agreeing_count = sum(precedent.is_attack == self.is_attack for precedent in case.precedents)
        text = render_template(
            templates.text,
            label=format_verdict(self.is_attack),
            evidence=", ".join(self.evidence),
            agree=f"{agreeing_count} of {len(case.precedents)}",
            next=self.next_step,
        )
        if format_verdict(self.is_attack) == final_verdict:
            return text
        return f"{render_template(templates.dissent, verdict=final_verdict)} {text}"


def generate_note(
    llm: Llm, templates: NoteTemplates, case_builder: CaseBuilder, case: Case, is_attack: bool
) -> Note | None:
    """Have `llm` select the evidence for the verdict `is_attack` on `case`, and a next step.

    Returns:
        The note, or None if the flow has no flag or field to cite.

    Raises:
        LlmError: The call failed, or the reply is not among the candidates.
    """
    candidates = _list_candidate_evidence(case_builder, case, is_attack)
    if not candidates:
        return None
    next_steps = templates.next_steps.attack if is_attack else templates.next_steps.benign
    question = render_template(
        templates.question,
        flow=case.description.text,
        label=format_verdict(is_attack),
        evidence=", ".join(candidates),
        next_steps="; ".join(next_steps),
    )
    schema = _build_note_schema(candidates, next_steps)
    reply = llm.generate([{"role": "user", "content": question}], schema, max_tokens=MAX_REPLY_TOKENS)
    match reply.value:
        case {"evidence": [_, *_] as evidence, "next": next_step}:
            if next_step in next_steps and all(text in candidates for text in evidence):
                return Note(is_attack, tuple(dict.fromkeys(evidence))[:_MAX_EVIDENCE_COUNT], next_step)
    raise LlmError("invalid", "the note cites evidence or a next step that was not offered", reply.text)


def _list_candidate_evidence(case_builder: CaseBuilder, case: Case, is_attack: bool) -> list[str]:
    fields = case_builder.rank_supporting_fields(case.description, is_attack)[:_MAX_CANDIDATE_FIELDS]
    if not is_attack:  # no flag supports a benign verdict
        return fields
    flag_rules = case_builder.renderer.rules.flags
    return [flag_rules[name].says for name in case.description.flags] + fields


def _build_note_schema(candidates: list[str], next_steps: tuple[str, ...]) -> JsonSchema:
    evidence_schema = {
        "type": "array",
        "items": {"type": "string", "enum": candidates},
        "minItems": min(_MIN_EVIDENCE_COUNT, len(candidates)),
        "maxItems": _MAX_EVIDENCE_COUNT,
    }
    next_step_schema = {"type": "string", "enum": next_steps}
    return {"type": "object", "properties": {"evidence": evidence_schema, "next": next_step_schema}}
