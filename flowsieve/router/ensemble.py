"""The ensemble of the trees, the precedents' vote, the source's context and an LLM, as the calibration allows."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
import polars as pl

from flowsieve.llm import Llm
from flowsieve.model import Model, load
from flowsieve.records import SourceContext
from flowsieve.router.calibration import Calibration, Combination, Decider, LlmCalibration, stack_opinions
from flowsieve.router.cases import Case, CaseBuilder
from flowsieve.router.classifier import DEFAULT_THRESHOLD, LlmClassifier, LlmOptions
from flowsieve.router.feedback import FeedbackSource
from flowsieve.router.flow_text import FlowTextRules
from flowsieve.store import select_marked_flows

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EnsembleConfig:
    """The settings that `route` and `calibrate` must share for a calibration of the LLM to apply."""

    llm: Llm | None = None
    llm_options: LlmOptions = field(default_factory=LlmOptions)
    text_rules: FlowTextRules = field(default_factory=FlowTextRules.load)


class EnsembleDecision(NamedTuple):
    """A verdict that takes precedence over the trees' verdict."""

    decider: Decider
    margin: float
    """In log-odds. A value near zero means an uncertain verdict."""

    @property
    def is_attack(self) -> bool:
        return self.margin > 0


@dataclass(frozen=True)
class VerdictEnsemble:
    """A model with its second opinions. Without a combination they are advisory, and never change a verdict."""

    model: Model
    case_builder: CaseBuilder
    classifier: LlmClassifier | None
    combinations: Mapping[Decider, Combination] = field(default_factory=dict)
    """The calibrated deciders, in order of precedence."""
    status_message: str = ""
    """Tells the user which opinions can change a verdict, and why."""
    _context_window_seconds: int | None = None
    _llm_thresholds: Mapping[bool, float] = field(default_factory=dict)
    """The fitted thresholds of the LLM's own verdict, by `Case.is_context_in_prompt`."""

    @classmethod
    def load_uncalibrated(
        cls, model_directory: Path, config: EnsembleConfig, feedback: FeedbackSource | None = None
    ) -> Self:
        """Return the ensemble as `load` does, but ignore any stored calibration."""
        model = load(model_directory)
        marked_flows = None
        if feedback:
            inputs = model.plan.column_selection.required
            marked_flows = select_marked_flows(feedback.read_marks(), inputs, model.manifest.benign)
            log.info("%d flows marked in %s are among the precedents", marked_flows.height, feedback.name)
        case_builder = CaseBuilder.from_bundle(model.bundle, config.text_rules, marked_flows)
        classifier = LlmClassifier(config.llm, config.llm_options, case_builder) if config.llm else None
        return cls(model, case_builder, classifier)

    @classmethod
    def load(cls, model_directory: Path, config: EnsembleConfig, feedback: FeedbackSource | None = None) -> Self:
        """Return the ensemble, with the parts of the stored calibration that apply to it.

        Args:
            model_directory: Contains the bundle and, optionally, calibration.json.
            config: The LLM, prompts and text rules.
            feedback: The marks whose flows are added to the precedents.
        """
        ensemble = cls.load_uncalibrated(model_directory, config, feedback)
        calibration = Calibration.read(model_directory)
        if calibration and calibration.model == ensemble.model.id:
            ensemble = ensemble.apply_calibration(calibration)
            message = ensemble.status_message
        else:
            reason = "The calibration is of another model" if calibration else "There is no calibration"
            message = f"{reason}, so judgments are advisory; `flowsieve calibrate {model_directory}` can change that."
        if ensemble.classifier is None:
            message = f"With no --llm, the second opinion is the precedents' vote alone. {message}"
        return replace(ensemble, status_message=message)

    def apply_calibration(self, calibration: Calibration) -> Self:
        """Return a copy with the parts of `calibration` that apply to this LLM and its prompts."""
        combinations = calibration.combinations
        context = calibration.context
        thresholds = {}
        is_llm_calibrated = False
        llm_calibrations: list[tuple[Decider, bool, LlmCalibration | None]] = [
            ("tree+vote+llm", False, calibration.llm),
            ("tree+vote+context+llm", True, context.llm if context else None),
        ]
        for decider, with_context, llm in llm_calibrations:
            if not (llm and self.classifier and llm.fingerprint == compute_fingerprint(self.classifier, with_context)):
                combinations.pop(decider, None)
                continue
            is_llm_calibrated = True
            if llm.results or llm.combination:
                thresholds[with_context] = llm.threshold
        if self.classifier:
            self.classifier.threshold = thresholds.get(False, DEFAULT_THRESHOLD)
            self.classifier.context_threshold = thresholds.get(True, DEFAULT_THRESHOLD)
        ensemble = replace(
            self,
            combinations=combinations,
            _context_window_seconds=context.window_seconds if context else None,
            _llm_thresholds=thresholds,
        )
        return replace(ensemble, status_message=ensemble._describe_calibration(calibration, is_llm_calibrated))

    def matches_detector(self, model_id: str, threshold: float) -> bool:
        """Return whether a detector with this model and threshold scores flows as the calibration's did."""
        return model_id == self.model.id and threshold == self.model.operating_point.threshold

    def can_change_verdict(self, opinion: Literal["vote", "context", "llm"]) -> bool:
        """Return whether `opinion` is an input of any calibrated decider."""
        return any(opinion in decider for decider in self.combinations)

    def build_cases(self, flows: pl.DataFrame, contexts: Sequence[SourceContext | None]) -> list[Case]:
        """Return a case for each row of `flows`, with its element of `contexts`."""
        return [
            case._replace(context=context, is_context_in_prompt=self._should_show_context(context)) if context else case
            for case, context in zip(self.case_builder.build_cases(flows), contexts, strict=True)
        ]

    def decide_verdict(self, score: float, case: Case, llm_probability: float | None = None) -> EnsembleDecision | None:
        """Return the decision of the first combination that has all its inputs, or None if the trees' verdict is final.

        Args:
            score: This model's attack score. Calibration applies only inside the borderline band.
            case: The flow's case, from `build_cases`.
            llm_probability: The LLM's attack probability, if it classified `case`.
        """
        return self.decide_verdicts([score], [case], None if llm_probability is None else [llm_probability])[0]

    def decide_verdicts(
        self, scores: Sequence[float], cases: Sequence[Case], llm_probabilities: Sequence[float] | None = None
    ) -> list[EnsembleDecision | None]:
        """Return `decide_verdict` for each flow. The LLM has classified all of them or none."""
        rows_by_decider: dict[Decider, list[int]] = defaultdict(list)
        for row in np.flatnonzero(self.model.operating_point.is_in_band(np.array(scores, np.float32))).tolist():
            rows_by_decider[self._select_decider(cases[row], has_llm_answer=llm_probabilities is not None)].append(row)
        rows_by_decider.pop("tree", None)
        decisions: list[EnsembleDecision | None] = [None] * len(cases)
        for decider, rows in rows_by_decider.items():
            opinions = stack_opinions(
                [scores[row] for row in rows],
                [cases[row].vote for row in rows],
                [llm_probabilities[row] for row in rows] if llm_probabilities and "llm" in decider else None,
                [context for row in rows if (context := cases[row].context)] if "context" in decider else None,
            )
            for row, row_opinions in zip(rows, opinions, strict=True):
                # A product for each row, because the rounding of a matrix product depends on the number of rows.
                (margin,) = self.combinations[decider].compute_margins(row_opinions[np.newaxis]).tolist()
                decisions[row] = EnsembleDecision(decider, margin)
        return decisions

    def is_llm_decisive(self, case: Case) -> bool:
        """Return whether the LLM's answer for `case` is an input of its verdict."""
        return "llm" in self._select_decider(case, has_llm_answer=True)

    def _select_decider(self, case: Case, has_llm_answer: bool) -> Decider:
        has_context = self._is_calibrated_context(case.context)
        has_inputs = {
            "tree+vote": True,
            "tree+vote+context": has_context,
            "tree+vote+llm": has_llm_answer and not case.is_context_in_prompt,
            "tree+vote+context+llm": has_llm_answer and has_context and case.is_context_in_prompt,
        }
        return next((decider for decider in self.combinations if has_inputs[decider]), "tree")

    def _is_calibrated_context(self, context: SourceContext | None) -> bool:
        return context is not None and context.complete and context.window_seconds == self._context_window_seconds

    def _should_show_context(self, context: SourceContext) -> bool:
        """Return whether the prompt includes `context`. It does not if the flow would then lose a calibrated LLM."""
        if not self.classifier or not self.classifier.options.templates.context:
            return False
        if not self._llm_thresholds:
            return True
        if True not in self._llm_thresholds or not self._is_calibrated_context(context):
            return False
        return next(iter(self.combinations), None) != "tree+vote+llm"

    def _describe_calibration(self, calibration: Calibration, is_llm_calibrated: bool) -> str:
        if calibration.vote:
            message = "The vote can change a verdict."
        else:
            message = "The vote did not beat the tree: it is advisory."
        if self.can_change_verdict("context"):
            message += " The source's context can change a verdict."
        elif calibration.context and calibration.context.results:
            message += " The source's context gained nothing: it is advisory."
        if self.can_change_verdict("llm"):
            message += " The LLM can change a verdict."
        elif is_llm_calibrated:
            message += " The LLM gained nothing: it is advisory."
        elif self.classifier:
            message += " This LLM and prompt have not been calibrated: the LLM is advisory."
        return message


def compute_fingerprint(classifier: LlmClassifier, with_context: bool) -> str:
    """Return a hash of everything that can change a probability, for prompts with or without the context."""
    if not with_context:
        return classifier.fingerprint
    template_digest = hashlib.sha256(classifier.options.templates.context.encode()).hexdigest()
    return f"{classifier.fingerprint}-{template_digest[: len(classifier.fingerprint)]}"
