"""Which flows may share one answer of the LLM."""

import math
from collections.abc import Hashable
from functools import lru_cache

from flowsieve.router.cases import Case
from flowsieve.router.classifier import LlmClassifier
from flowsieve.router.flow_text import FlowTextRules, parse_number
from flowsieve.router.precedents import MAJORITY_SHARE


def build_group_key(classifier: LlmClassifier, rules: FlowTextRules, case: Case) -> Hashable:
    """Return a key that is equal for near-identical cases.

    They have the same flags, categories, exact numbers and context in the prompt, and their other numbers lie between
    the same powers of two. Their precedents have the same labels in the same order, and their votes the same verdict.
    A note cites fields, so with notes all fields must be equal.

    Args:
        classifier: Builds the prompts.
        rules: The fitted rules that rendered `case`.
        case: The flow's evidence.
    """
    description = case.description
    fields: Hashable = description.text
    if not classifier.options.with_notes:
        field_rules = rules.fields
        fields = tuple(
            (name, text if field_rules[name].digits > 1 else _coarsen_field(text, field_rules[name].unit))
            for name, text in description.fields.items()
        )
    context_text = classifier.prompt_builder.format_flow(case).removeprefix(description.text)
    labels = tuple(precedent.is_attack for precedent in case.precedents)
    return description.flags, fields, context_text, labels, case.vote > MAJORITY_SHARE


@lru_cache(maxsize=4096)
def _coarsen_field(text: str, unit: str) -> Hashable:
    """Return the sign and the binary exponent of the number in the field `text`, or `text` if it has none."""
    _, separator, number_text = text.rpartition("=")
    if not separator:
        return text
    mantissa, exponent = math.frexp(parse_number(number_text, unit))
    return mantissa > 0, exponent
