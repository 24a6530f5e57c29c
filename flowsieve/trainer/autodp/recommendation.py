"""The LLM's two decisions, the resampling family and the nominations, with the defaults that apply without them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flowsieve.trainer.autodp.candidates import is_family_applicable
from flowsieve.trainer.autodp.descriptions import load_descriptions
from flowsieve.trainer.autodp.nominations import Nomination
from flowsieve.trainer.autodp.profile import DataProfile
from flowsieve.trainer.autodp.prompts import build_family_task, build_nomination_task
from flowsieve.trainer.autodp.repair_loop import LlmTaskResult, run_llm_task
from flowsieve.trainer.clock import TrainingClock
from flowsieve.trainer.settings import TrainingSettings
from flowsieve.trainer.training_llm import open_training_llm

_TIMEOUT_SECONDS = 900.0
_CODEGEN_TIMEOUT_SECONDS = 1800.0
"""A small model on one CPU core needs over 900 s for a program of the maximum length."""
_TIME_BUDGET_FRACTION = 0.4
"""The fraction of the remaining time budget that the LLM may use."""


@dataclass(frozen=True)
class Recommendation:
    """The decisions that the rest of the pipeline applies.

    Attributes:
        family: A key of RESAMPLING_FAMILIES.
        nominations: Empty if there is no LLM or its answers were rejected.
        notes: Sentences for the training summary, which state the source of each decision.
        task_results: The prompts and replies of the JSON tasks, for the report.
    """

    family: str
    nominations: Sequence[Nomination]
    notes: Sequence[str]
    task_results: Sequence[LlmTaskResult] = ()


def request_recommendation(
    profile: DataProfile, settings: TrainingSettings, clock: TrainingClock, codegen_directory: Path | None = None
) -> Recommendation:
    """Return the decisions of `settings.llm` for `profile`, with a default for each decision that it does not make.

    Args:
        clock: The LLM gets a fraction of its remaining time.
        codegen_directory: If given, the LLM also implements stages 2 and 3 in Python, which is saved there.
    """
    family = get_default_family(profile)
    if settings.llm is None:
        note = f"No LLM was given, so the family is {family} and statistics alone chose features."
        return Recommendation(family, nominations=[], notes=[note])
    descriptions = load_descriptions([*profile.feature_names, *profile.dropped_features], settings.descriptions)
    timeout_seconds = _CODEGEN_TIMEOUT_SECONDS if codegen_directory else _TIMEOUT_SECONDS

    notes = []
    task_results: list[LlmTaskResult] = []
    nominations = None
    with open_training_llm(settings.llm, clock, _TIME_BUDGET_FRACTION, timeout_seconds) as llm:
        family_result = run_llm_task(llm, build_family_task(profile))
        task_results.append(family_result)
        if family_result.answer:
            family = family_result.answer
            notes.append(f"The LLM {llm.name} chose the resampling family {family}.")
        else:
            failure = family_result.describe_failure()
            notes.append(f"The LLM gave no usable resampling family ({failure}), so it is {family}.")

        if codegen_directory is not None:
            from flowsieve.trainer.autodp.codegen import generate_pipeline

            codegen_result = generate_pipeline(llm, family, profile, descriptions, codegen_directory)
            nominations = codegen_result.nominations
            notes += codegen_result.notes

        if nominations is None:
            nomination_result = run_llm_task(llm, build_nomination_task(profile, descriptions))
            task_results.append(nomination_result)
            nominations = nomination_result.answer
    if nominations is None:
        failure = nomination_result.describe_failure()
        notes.append(f"The LLM gave no usable nominations ({failure}), so statistics alone chose features.")
    else:
        notes.append(f"Features that the LLM nominated: {len(nominations)}.")
    return Recommendation(family, nominations or [], notes, task_results)


def get_default_family(profile: DataProfile) -> str:
    """Return the resampling family that applies without an LLM."""
    return "SMOTE" if is_family_applicable("SMOTE", profile.class_count_array) else "RandomOverSampler"
