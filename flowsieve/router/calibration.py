"""The stored result of `flowsieve calibrate`: which opinions may change a verdict, and their weights.

The field names of these models are the keys of calibration.json, which is stored in the bundle's directory.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import model_validator

from flowsieve.common import FlowsieveError, ImmutableModel, InputError, write_atomically
from flowsieve.evaluation import Interval, logit
from flowsieve.records import SourceContext

CALIBRATION_FILE = "calibration.json"
FORMAT_VERSION = 2
"""Version 2 added `context`."""

Decider = Literal["tree", "tree+vote", "tree+vote+context", "tree+vote+llm", "tree+vote+context+llm"]
"""A set of opinions that can decide a verdict. Only in the last one does the LLM's prompt include the context."""

CONTEXT_COLUMNS = slice(2, 7)
"""The columns of `stack_opinions` that hold a context, if it is given one."""
_INPUT_COUNTS: dict[Decider, int] = {
    "tree+vote": 2,
    "tree+vote+context": CONTEXT_COLUMNS.stop,
    "tree+vote+llm": 3,
    "tree+vote+context+llm": CONTEXT_COLUMNS.stop + 1,
}


def stack_opinions(
    scores: ArrayLike,
    votes: ArrayLike,
    llm_probabilities: ArrayLike | None = None,
    contexts: Sequence[SourceContext] | None = None,
) -> np.ndarray:
    """Return one row per flow, with a column for each input that is given.

    The columns are the trees' log-odds, the precedents' vote, the five numbers of the context (counts
    as logarithms), and the LLM's log-odds.
    """
    columns = [logit(scores), votes]
    if contexts is not None:
        counts = np.array([(context.flows, context.peers, context.ports) for context in contexts])
        shares = np.array([(context.unanswered_share, context.flagged_share) for context in contexts])
        columns += [np.log1p(counts).reshape(-1, 3), shares.reshape(-1, 2)]
    if llm_probabilities is not None:
        columns.append(logit(llm_probabilities))
    return np.column_stack(columns)


class Combination(ImmutableModel):
    """A linear classifier over the columns of `stack_opinions`."""

    weights: tuple[float, ...]
    threshold: float

    def compute_margins(self, opinions: np.ndarray) -> np.ndarray:
        """Return the margin of each row of `opinions`, in log-odds. A positive margin means an attack."""
        return opinions @ np.array(self.weights) - self.threshold


class DeciderResult(ImmutableModel):
    """The errors of one decider on the calibration flows, at no more false alarms than the trees."""

    party: Decider
    flows: int
    false_alarms: int
    missed: int
    gain: dict[Decider, tuple[float, Interval]]
    """Against each simpler decider: the errors saved, as a fraction of the trees' errors, and the 95% interval."""

    def outperforms(self, baseline: Decider) -> bool:
        """Return whether the entire interval of the gain over `baseline` is above zero."""
        return baseline in self.gain and self.gain[baseline][1][0] > 0


class LlmCalibration(ImmutableModel):
    """The results on the flows that the LLM classified. They apply only to a classifier with this `fingerprint`."""

    name: str
    fingerprint: str
    threshold: float
    """The value for `LlmClassifier.threshold`."""
    failures: int
    results: tuple[DeciderResult, ...]
    combination: Combination | None
    """None unless it outperformed every simpler decider."""


class ContextCalibration(ImmutableModel):
    """The results on the flows with a complete context. They apply only to complete contexts of `window_seconds`."""

    window_seconds: int
    results: tuple[DeciderResult, ...]
    """Empty if there were too few flows, or they spanned too little time."""
    combination: Combination | None
    """The combination of the trees, the vote and the context; None unless it outperformed both simpler deciders."""
    llm: LlmCalibration | None
    """For prompts that include the context."""

    @property
    def is_outperformed_by_llm(self) -> bool:
        """Whether the LLM, without the context in its prompt, saved significantly more errors than the context."""
        results = {result.party: result for result in self.llm.results} if self.llm else {}
        return "tree+vote+llm" in results and results["tree+vote+llm"].outperforms("tree+vote+context")


class Calibration(ImmutableModel):
    """The contents of calibration.json. It applies only to the bundle whose id is `model`."""

    format_version: int = FORMAT_VERSION
    model: str
    source: str
    flags: dict[str, tuple[str, ...]]
    """Informational only: each flag's conditions, with their fitted thresholds."""
    results: tuple[DeciderResult, ...]
    """Empty if there were too few flows for a comparison."""
    vote: Combination | None
    """The combination of the trees and the vote; None unless it outperformed the trees."""
    llm: LlmCalibration | None
    context: ContextCalibration | None = None
    """None if no flow had a time and addresses."""

    @model_validator(mode="after")
    def _check_weight_counts(self) -> Self:
        for decider, combination in self.combinations.items():
            if len(combination.weights) != _INPUT_COUNTS[decider]:
                raise ValueError(f"{decider} needs {_INPUT_COUNTS[decider]} weights, not {len(combination.weights)}")
        return self

    @property
    def combinations(self) -> dict[Decider, Combination]:
        """The deciders that may change a verdict, in order of precedence. The first one with all its inputs decides."""
        context = self.context
        combinations: dict[Decider, Combination | None] = {
            "tree+vote+context+llm": context.llm.combination if context and context.llm else None,
            "tree+vote+context": context.combination if context else None,
            "tree+vote+llm": self.llm.combination if self.llm else None,
            "tree+vote": self.vote,
        }
        deciders = list(combinations)
        if context and context.is_outperformed_by_llm:
            deciders = ["tree+vote+context+llm", "tree+vote+llm", "tree+vote+context", "tree+vote"]
        return {decider: combination for decider in deciders if (combination := combinations[decider])}

    @property
    def winner(self) -> Decider:
        return next(iter(self.combinations), "tree")

    @classmethod
    def read(cls, model_directory: Path) -> Self | None:
        """Return the calibration in `model_directory`, or None if there is none. Raise InputError if it is unusable."""
        path = model_directory / CALIBRATION_FILE
        try:
            content = json.loads(path.read_bytes())
            if content["format_version"] > FORMAT_VERSION:
                raise InputError(f"{path} is newer than this flowsieve reads; upgrade flowsieve, or calibrate again")
            return cls.model_validate(content)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise InputError(f"{path} is damaged; run `flowsieve calibrate` again, or delete it") from error

    def write(self, model_directory: Path) -> None:
        """Replace the calibration in `model_directory` atomically, because a running router may be reading it."""
        path = model_directory / CALIBRATION_FILE
        try:
            write_atomically(path, self.model_dump_json(indent=1).encode())
        except OSError as error:
            raise FlowsieveError(f"Cannot write {path}: {error.strerror}") from error
