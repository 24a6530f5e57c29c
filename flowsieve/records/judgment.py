"""The judgment record: the router's second opinion on a borderline flow. docs/llm.md describes the fields."""

from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from flowsieve.records.alert import Revision
from flowsieve.records.context import SourceContext
from flowsieve.records.fields import Text
from flowsieve.records.views import derive_view


class JudgmentPrecedent(Struct, kw_only=True, gc=False):
    """A training or feedback flow that is similar to the judged flow."""

    label: str | None
    attack_share: float
    copies: int
    distance: float
    feedback: bool
    text: str


class Judgment(Struct, kw_only=True, omit_defaults=True, gc=False):
    """The fields are written in this order, and those that have their default are omitted."""

    id: Text
    revision: Revision = 0
    verdict: Text
    decided_by: str
    advisory: bool
    revised: bool
    model: str
    sensor: str | None = None
    replay: bool | None = None
    tree_verdict: Text
    score: float
    threshold: float
    flags: tuple[str, ...]
    text: str
    context: SourceContext | None = None
    vote_verdict: str
    vote: float
    precedents: tuple[JudgmentPrecedent, ...]
    asked: bool
    pending: bool = False
    why_not: str | None = None
    llm: str | None = None
    failure: str | None = None
    llm_verdict: Text | None = None
    llm_probability: float | None = None
    llm_seconds: float | None = None
    cached: bool | None = None
    answer_from: str | None = None
    note: Annotated[str, Meta(max_length=10_000)] | None = None
    note_failure: str | None = None
    seconds: float


if TYPE_CHECKING:
    JudgmentView = Judgment
else:
    JudgmentView = derive_view(
        "JudgmentView",
        Judgment,
        ["id", "revision", "tree_verdict", "verdict", "decided_by", "pending", "llm_verdict", "note"],
        overrides={"verdict": (Text | None, None), "decided_by": (Text | None, None)},
    )
    """The fields of `Judgment` that incident aggregation uses. `tree_verdict` distinguishes it from an alert."""
