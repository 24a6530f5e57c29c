"""The state of a borderline flow while it is in the router's memory."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

from flowsieve.evaluation import logit
from flowsieve.flows.sources import MessageReader
from flowsieve.llm import LlmError
from flowsieve.router.backlog_entries import BacklogEntry
from flowsieve.router.borderline import BorderlineBatch, BorderlineFlow
from flowsieve.router.cases import Case
from flowsieve.router.classifier import LlmClassifier, LlmPrediction
from flowsieve.router.ensemble import EnsembleDecision, VerdictEnsemble
from flowsieve.router.grouping import build_group_key

SkipReason = Literal["no_llm", "queue_full", "waited_too_long", "model_changed", "rebalanced", "stopping"]
"""Why the LLM will never classify a flow: the `why_not` field of its last judgment."""


@dataclass(slots=True, eq=False)
class PendingFlow:
    """A flow, with the `ensemble` and `reader` that were current when it was read."""

    flow: BorderlineFlow
    case: Case
    ensemble: VerdictEnsemble
    reader: MessageReader
    arrival_time: float
    """When the router read the flow from `borderline`, in seconds since the epoch."""
    decision_without_llm: EnsembleDecision | None
    certainty: float
    """The verdict's distance from its threshold, in log-odds. The LLM takes the lowest values first."""
    entry: BacklogEntry | None = None
    """Set if the flow was read from the backlog, in which case it already has a judgment."""
    llm_outcome: LlmPrediction | LlmError | SkipReason | Literal["deferred"] = "no_llm"
    answer_from: str | None = None
    """The id of the near-identical flow whose prediction `llm_outcome` is."""
    is_deferred: bool = False
    """Whether the flow goes to the backlog, so that its `llm_outcome` is not final."""
    group_key: Hashable = field(init=False, default=None)

    def __post_init__(self) -> None:
        if not self.ensemble.classifier:
            return
        self.llm_outcome = "deferred"
        if self.ensemble.is_llm_decisive(self.case):  # calibration measures each flow's own answer
            self.group_key = self.build_question()
        else:
            self.group_key = build_group_key(self.classifier, self.ensemble.case_builder.renderer.rules, self.case)

    @property
    def classifier(self) -> LlmClassifier:
        """The ensemble's classifier, which exists for every flow that is scheduled or has an LLM result."""
        assert self.ensemble.classifier
        return self.ensemble.classifier

    def build_question(self) -> str:
        """Return the flow's part of the prompt. It is not stored, because a flow that is shed never needs it."""
        return self.classifier.prompt_builder.build_question(self.case)

    def decide_verdict(self) -> EnsembleDecision | None:
        """Return the decision given the current `llm_outcome`, or None if the trees' verdict is final."""
        if self.is_deferred or isinstance(self.llm_outcome, str) or not self.ensemble.is_llm_decisive(self.case):
            return self.decision_without_llm
        message = self.flow.message
        if isinstance(self.llm_outcome, LlmError) or not self.ensemble.matches_detector(
            message.model, message.threshold
        ):
            return None
        return self.ensemble.decide_verdict(message.score, self.case, self.llm_outcome.probability)


def create_pending_flows(
    batch: BorderlineBatch, ensemble: VerdictEnsemble, reader: MessageReader, arrival_time: float
) -> list[PendingFlow]:
    """Return the flows of `batch` with their cases and decisions. The other parameters are fields of `PendingFlow`."""
    if not batch.flows:
        return []
    messages = [flow.message for flow in batch.flows]
    cases = ensemble.build_cases(batch.frame, [message.context for message in messages])
    scores = [message.score for message in messages]
    decisions = ensemble.decide_verdicts(scores, cases)
    tree_margins = (logit(scores) - logit([message.threshold for message in messages])).tolist()
    pending_flows = []
    for flow, case, decision, tree_margin in zip(batch.flows, cases, decisions, tree_margins, strict=True):
        valid_decision = decision if ensemble.matches_detector(flow.message.model, flow.message.threshold) else None
        # A calibrated vote counts, because it may have resolved a flow on which the trees were uncertain.
        certainty = abs(valid_decision.margin if valid_decision else tree_margin)
        pending_flows.append(PendingFlow(flow, case, ensemble, reader, arrival_time, valid_decision, certainty))
    return pending_flows
