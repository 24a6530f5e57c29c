"""The features that the LLM nominates by their meaning alone, and their validation (sections III-C3 and III-C4)."""

from collections.abc import Collection, Mapping
from typing import Any, Literal

from pydantic import StrictBool, TypeAdapter, ValidationError, field_validator

from flowsieve.common import ImmutableModel
from flowsieve.llm import JsonSchema
from flowsieve.trainer.autodp.builtin_tables import load_builtin_table
from flowsieve.trainer.autodp.errors import ContractError

MAX_NOMINATIONS = 20
MAX_PROTECTED_NOMINATIONS = 10
SEMANTIC_ROLES: Mapping[str, str] = {
    "outcome": "how the connection ended",
    "context": "protocol or service",
    "volume": "bytes in either direction",
    "packets": "packet activity",
    "intensity": "duration or rate",
    "timing": "gaps between packets, or the handshake",
    "errors": "loss or errors",
    "aggregate": "behaviour over several connections",
}
"""Each role's description in the prompt."""


class Nomination(ImmutableModel):
    """A nominated feature. The field names are keys of the LLM's answer and of the stored plan.

    Attributes:
        name: The name of the source feature.
        role: A key of SEMANTIC_ROLES.
        tier: 0 for core, 1 for supporting and 2 for optional evidence.
        protected: Whether the feature ranks before the others of tier 0.
    """

    name: str
    role: str
    tier: Literal[0, 1, 2]
    protected: StrictBool

    @field_validator("role")
    @classmethod
    def _validate_role(cls, role: str) -> str:
        if role not in SEMANTIC_ROLES:
            raise ValueError(f"it must be one of {', '.join(SEMANTIC_ROLES)}")  # text of the repair prompt
        return role


def build_nomination_schema(feature_names: Collection[str]) -> JsonSchema:
    """Return the JSON schema of an answer that nominates some of `feature_names`."""

    def build_entry_schema(tiers: list[int], protected_values: list[bool]) -> JsonSchema:
        enums = {
            "name": list(feature_names),
            "role": list(SEMANTIC_ROLES),
            "tier": tiers,
            "protected": protected_values,
        }
        return {"type": "object", "properties": {key: {"enum": values} for key, values in enums.items()}}

    array_schema = {
        "type": "array",
        "items": {"anyOf": [build_entry_schema([0], [True, False]), build_entry_schema([1, 2], [False])]},
        "maxItems": min(MAX_NOMINATIONS, len(feature_names)),
    }
    return {"type": "object", "properties": {"nominations": array_schema}}


def validate_nominations(value: Any, feature_names: Collection[str]) -> list[Nomination]:
    """Return the nominations in the decoded answer `value`.

    Of duplicate names the first is kept, because a grammar cannot forbid duplicates and they are harmless.

    Raises:
        ContractError: `value` is malformed, names a feature outside `feature_names`, or exceeds a limit.
    """
    try:
        entries = TypeAdapter(list[Nomination]).validate_python(value)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise ContractError(f"nominations{list(first_error['loc']) or ''}: {first_error['msg']}") from error
    nominations_by_name: dict[str, Nomination] = {}
    for entry in entries:
        nominations_by_name.setdefault(entry.name, entry)
    nominations = list(nominations_by_name.values())

    if unknown_names := [name for name in nominations_by_name if name not in feature_names]:
        raise ContractError(f"these nominations are not exact names of features: {unknown_names}")
    if len(nominations) > MAX_NOMINATIONS:
        raise ContractError(f"there are {len(nominations)} nominations, and the limit is {MAX_NOMINATIONS}")
    protected_nominations = [nomination for nomination in nominations if nomination.protected]
    if invalid_names := [nomination.name for nomination in protected_nominations if nomination.tier != 0]:
        raise ContractError(f"only tier 0 can be protected, unlike {invalid_names}")
    if len(protected_nominations) > MAX_PROTECTED_NOMINATIONS:
        raise ContractError(
            f"{len(protected_nominations)} nominations are protected, and the limit is {MAX_PROTECTED_NOMINATIONS}"
        )
    return nominations


def load_builtin_nominations(source: str | None) -> list[Nomination]:
    """Return the stored, model-written nominations for the data set `source`, or an empty list if it has none."""
    return [Nomination(**entry) for entry in load_builtin_table("nominations").get(source or "", [])]
