"""The decisions of one run, which the stored plan and the report both describe."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowsieve.trainer.autodp.candidate_selection import CandidateResult, select_best_candidate
from flowsieve.trainer.autodp.profile import DataProfile
from flowsieve.trainer.autodp.recommendation import Recommendation
from flowsieve.trainer.autodp.reduction import SemanticGroup, StatisticalEvidence
from flowsieve.trainer.autodp.transform import ColumnLayout


@dataclass(frozen=True)
class PipelineDesign:
    """A preprocessing pipeline, with the evidence for each decision.

    Attributes:
        semantic_groups: The groups of the semantic seed, in rank order.
        selected_columns: Indexes into `layout.columns`: the semantic seed, followed by its completion.
        candidate_results: In order of increasing intensity.
    """

    profile: DataProfile
    recommendation: Recommendation
    layout: ColumnLayout
    semantic_groups: Sequence[SemanticGroup]
    evidence: StatisticalEvidence
    selected_columns: Sequence[int]
    candidate_results: Sequence[CandidateResult]

    @property
    def best_result(self) -> CandidateResult:
        return select_best_candidate(self.candidate_results)
