"""The two tasks that the LLM answers in JSON: the resampling family and the nominations."""

import json
from collections.abc import Mapping
from typing import Any

from flowsieve.llm import Reply
from flowsieve.trainer.autodp.candidates import RESAMPLING_FAMILIES, is_family_applicable
from flowsieve.trainer.autodp.errors import ContractError
from flowsieve.trainer.autodp.nominations import (
    MAX_NOMINATIONS,
    MAX_PROTECTED_NOMINATIONS,
    SEMANTIC_ROLES,
    Nomination,
    build_nomination_schema,
    validate_nominations,
)
from flowsieve.trainer.autodp.profile import DataProfile
from flowsieve.trainer.autodp.repair_loop import LlmTask, Stage
from flowsieve.trainer.autodp.transform import MAX_ONE_HOT_CARDINALITY

# The profile of a wide table would exceed a small model's context window.
_MAX_PROFILED_FEATURES = 40
_MAX_PROFILED_PAIRS = 15
_MAX_LISTED_FEATURES = 120

_MAX_FAMILY_TOKENS = 64
_MAX_TOKENS_PER_NOMINATION = 80
_MAX_EXACT_INTEGER = 1e15


def build_family_task(profile: DataProfile) -> LlmTask[str]:
    """Return the stage 1 task (section III-C1). Its prompt has names and statistics, but no row or category value."""
    families = list(RESAMPLING_FAMILIES)

    def parse_family(reply: Reply) -> str:
        if reply.value not in [{"resampling_family": family} for family in families]:
            raise ContractError(f'the answer must have the one field "resampling_family", set to one of {families}')
        family = reply.value["resampling_family"]
        if not is_family_applicable(family, profile.class_count_array):
            raise ContractError(
                f"{family} needs two rows in each class that it grows; choose RandomOverSampler instead"
            )
        return family

    prompt_lines = [
        f"The training data: {_serialize_profile(profile)}",
        "\nChoose how to resample it, from:",
        *(f"- {family}: {description}" for family, description in RESAMPLING_FAMILIES.items()),
        "\nThe host will try your choice at two strengths against no resampling. It grows only classes under half the "
        "median class, adds at most 10% more rows, and thins only classes over the median. Categories of up to "
        f"{MAX_ONE_HOT_CARDINALITY} values become indicator columns, and larger ones class shares. Weigh the "
        "imbalance, the size of the rarest classes and the cost of a neighbour search. Size alone is no reason to "
        "resample.",
        'Answer with JSON: {"resampling_family": "..."}',
    ]
    return LlmTask(
        stage=Stage.ANALYSIS,
        topic="a resampling family",
        prompt="\n".join(prompt_lines),
        schema={"type": "object", "properties": {"resampling_family": {"enum": families}}},
        max_tokens=_MAX_FAMILY_TOKENS,
        parse_reply=parse_family,
    )


def build_nomination_task(profile: DataProfile, descriptions: Mapping[str, str]) -> LlmTask[list[Nomination]]:
    """Return the stage 3 task (section III-C3), answered as JSON for the built-in operators in place of code."""

    def parse_nominations(reply: Reply) -> list[Nomination]:
        if not isinstance(reply.value, dict) or list(reply.value) != ["nominations"]:
            raise ContractError('the answer must have the one field "nominations"')
        return validate_nominations(reply.value["nominations"], profile.feature_names)

    answer_template = '{"nominations": [{"name": "...", "role": "...", "tier": 0, "protected": true}, ...]}'
    return LlmTask(
        stage=Stage.REDUCTION,
        topic="nominations",
        prompt=f"{format_nomination_instructions(profile, descriptions)}\nAnswer with JSON: {answer_template}",
        schema=build_nomination_schema(_select_top_features(profile, _MAX_LISTED_FEATURES)),
        max_tokens=_MAX_TOKENS_PER_NOMINATION * MAX_NOMINATIONS,
        parse_reply=parse_nominations,
    )


def format_nomination_instructions(profile: DataProfile, descriptions: Mapping[str, str]) -> str:
    """Return the part of a stage 3 prompt that lists the features, their `descriptions`, and the nomination rules."""
    features = {name: descriptions.get(name, "") for name in _select_top_features(profile, _MAX_LISTED_FEATURES)}
    return "\n".join(
        [
            f"The features, with their descriptions where known: {json.dumps(features, ensure_ascii=False)}",
            f"\nNominate up to {MAX_NOMINATIONS} different features whose meaning makes them evidence of an attack. "
            "Use exact names, and leave out any whose meaning you would have to guess. Give each a tier (0 core, 1 "
            f"supporting, 2 optional), mark up to {MAX_PROTECTED_NOMINATIONS} of tier 0 as protected, and give each a "
            "role:",
            *(f"- {role}: {description}" for role, description in SEMANTIC_ROLES.items()),
        ]
    )


def _serialize_profile(profile: DataProfile) -> str:
    row_count = sum(profile.class_counts.values())
    dropped_features = list(profile.dropped_features.items())[:_MAX_PROFILED_FEATURES]
    top_features = _select_top_features(profile, _MAX_PROFILED_FEATURES)
    summary = {
        "rows": row_count,
        "rows_and_share_of_each_class": {
            name: [count, count / row_count] for name, count in profile.class_counts.items()
        },
        "features": len(profile.feature_statistics),
        "dropped": {name: reason["reason_code"] for name, reason in dropped_features},
        "most_telling_features": _tabulate_statistics(profile, top_features),
        "correlated_numbers": profile.correlated_pairs[:_MAX_PROFILED_PAIRS],
        "associated_categories": profile.associated_pairs[:_MAX_PROFILED_PAIRS],
    }
    return json.dumps(_round_floats(summary), separators=(",", ":"))


def _tabulate_statistics(profile: DataProfile, feature_names: list[str]) -> dict[str, list[list[Any]]]:
    """Return a table with a header row for each kind of feature. It has far fewer tokens than repeated keys."""
    tables: dict[str, list[list[Any]]] = {}
    for name in feature_names:
        cells = {"name": name, **profile.feature_statistics[name]}
        tables.setdefault(cells.pop("kind"), [list(cells)]).append(list(cells.values()))
    return tables


def _select_top_features(profile: DataProfile, count: int) -> list[str]:
    """Return the `count` features that are most associated with the class, in column order."""
    statistics = profile.feature_statistics
    top_names = set(sorted(statistics, key=lambda name: -statistics[name]["association"])[:count])
    return [name for name in statistics if name in top_names]


def _round_floats(value: Any) -> Any:
    """Return `value` with each nested float rounded to two significant digits, and made an int where that is exact."""
    if isinstance(value, Mapping):
        return {key: _round_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_round_floats(item) for item in value]
    if isinstance(value, float):
        rounded_value = float(f"{value:.2g}")
        is_exact_integer = rounded_value.is_integer() and abs(rounded_value) < _MAX_EXACT_INTEGER
        return int(rounded_value) if is_exact_integer else rounded_value
    return value
