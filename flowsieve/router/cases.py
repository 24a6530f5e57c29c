"""Cases: what is known about a flow before any LLM call: its text, its precedents, their vote and its context."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from flowsieve.features import select_columns
from flowsieve.flows import LABEL, ColumnKind, ColumnSelection
from flowsieve.model import COUNT, SAMPLE_FILE, Bundle
from flowsieve.records import SourceContext
from flowsieve.router.flow_text import FlowDescription, FlowTextRenderer, FlowTextRules
from flowsieve.router.precedents import ATTACK_SHARE, IS_FEEDBACK, MAJORITY_SHARE, PrecedentIndex

_MAX_EXAMPLE_CANDIDATES = 2000
_PSEUDOCOUNT = 20
"""Added to each field value's count, so that a rare value does not rank as strong evidence."""


class Precedent(NamedTuple):
    """A labelled flow near the flow of a case."""

    description: FlowDescription
    label: str
    attack_share: float
    """The fraction of attacks among its `duplicate_count` occurrences."""
    duplicate_count: int
    is_feedback: bool
    distance: float

    @property
    def is_attack(self) -> bool:
        return self.attack_share > MAJORITY_SHARE


class Case(NamedTuple):
    """One flow's evidence."""

    description: FlowDescription
    precedents: tuple[Precedent, ...]
    """Nearest first."""
    vote: float
    """The distance-weighted share of attacks among the nearest precedents."""
    context: SourceContext | None = None
    """The recent behavior of the flow's source, if the flow has a time and addresses."""
    is_context_in_prompt: bool = False
    """Whether the LLM is shown `context`. `VerdictEnsemble.build_cases` sets it according to the calibration."""


@dataclass(frozen=True)
class CaseBuilder:
    """Builds cases from a bundle's training sample."""

    renderer: FlowTextRenderer
    precedent_index: PrecedentIndex

    @classmethod
    def from_bundle(cls, bundle: Bundle, rules: FlowTextRules, feedback: pl.DataFrame | None = None) -> Self:
        """Fit the renderer and the index on the sample in `bundle`.

        Args:
            bundle: The trained model.
            rules: The fields and flags of the text.
            feedback: Flows that analysts labelled, with the model's inputs and ATTACK, to add to the precedents.
        """
        sample = bundle.read_table(SAMPLE_FILE)
        precedent_index = PrecedentIndex.fit(sample, bundle.manifest.plan.inputs, feedback)
        ranked_inputs = [column.name for column in precedent_index.inputs]
        return cls(FlowTextRenderer.fit(rules, sample, ranked_inputs), precedent_index)

    @property
    def column_selection(self) -> ColumnSelection:
        """The model's inputs as required columns, and the other columns that the text shows as optional ones."""
        required = {column.name: column.kind for column in self.precedent_index.inputs}
        optional: dict[str, ColumnKind] = {
            name: "category" if dtype == pl.String else "number"
            for name, dtype in self.renderer.source_columns.items()
            if name not in required
        }
        return select_columns(required, optional)

    def build_cases(self, flows: pl.DataFrame, held_out: bool = False) -> list[Case]:
        """Return a case for each row of `flows`. For `held_out`, see `PrecedentIndex.find_neighbors`."""
        neighbors = self.precedent_index.find_neighbors(flows, held_out)
        precedents = map(self._build_precedents, neighbors.indices.tolist(), neighbors.distances.tolist())
        return list(map(Case, self.renderer.describe_flows(flows), precedents, neighbors.votes.tolist()))

    def rank_supporting_fields(self, description: FlowDescription, is_attack: bool) -> list[str]:
        """Return the field texts of `description`, the most specific to the verdict `is_attack` first."""
        supporting_counts = self._field_counts[is_attack]
        opposing_counts = self._field_counts[not is_attack]
        return sorted(
            description.fields.values(),
            key=lambda text: (opposing_counts[text] + _PSEUDOCOUNT) / (supporting_counts[text] + _PSEUDOCOUNT),
        )

    def find_typical_texts(self) -> dict[bool, list[str]]:
        """Return few-shot examples by `is_attack`: the most frequent text for each combination of flags.

        The combinations are ordered by how much more frequent they are in that class than in the other.
        """
        rows = self.precedent_index.table.filter(~pl.col(IS_FEEDBACK))
        rows = rows.gather_every(rows.height // _MAX_EXAMPLE_CANDIDATES + 1)
        descriptions = self.renderer.describe_flows(rows)
        candidates = rows.select(
            COUNT,
            attack=pl.col(ATTACK_SHARE) > MAJORITY_SHARE,
            flags=pl.Series([",".join(description.flags) for description in descriptions]),
            text=pl.Series([description.text for description in descriptions]),
        ).with_columns(class_share=pl.col(COUNT) / pl.sum(COUNT).over("attack"))
        # This class's share minus the other's, rounded so that summation order cannot break a tie.
        share_difference = 2 * pl.sum("class_share").over("flags", "attack") - pl.sum("class_share").over("flags")
        text_count = pl.sum(COUNT).over("text", "attack")
        ranked_candidates = candidates.sort(share_difference.round(9), text_count, "text", descending=True)
        examples = ranked_candidates.unique(["flags", "attack"], keep="first", maintain_order=True)
        return {is_attack: examples.filter(attack=is_attack)["text"].to_list() for is_attack in (False, True)}

    def _build_precedents(self, indices: list[int], distances: list[float]) -> tuple[Precedent, ...]:
        rows = self._precedent_rows
        return tuple(
            Precedent._make((*rows[index], distance))
            for index, distance in zip(indices, distances, strict=True)
            if distance < np.inf
        )

    @cached_property
    def _precedent_rows(self) -> list[tuple[FlowDescription, str, float, int, bool]]:
        """For each row of the index, the fields of `Precedent` before `distance`."""
        table = self.precedent_index.table
        columns = table[[LABEL, ATTACK_SHARE, COUNT, IS_FEEDBACK]]
        return list(zip(self.renderer.describe_flows(table), *columns, strict=True))

    @cached_property
    def _field_counts(self) -> dict[bool, Counter[str]]:
        """By `is_attack`, the number of precedents that have each field text."""
        counts: dict[bool, Counter[str]] = {False: Counter(), True: Counter()}
        for description, _, attack_share, _, _ in self._precedent_rows:
            counts[attack_share > MAJORITY_SHARE].update(description.fields.values())
        return counts
