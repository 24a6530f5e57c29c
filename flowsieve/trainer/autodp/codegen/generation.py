"""Generating the programs of stages 2 and 3 through the repair loop, and saving every attempt."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from flowsieve.common import InputError
from flowsieve.llm import Reply
from flowsieve.trainer.autodp.codegen.reduction_contract import build_reduction_prompt, validate_reduction_code
from flowsieve.trainer.autodp.codegen.sandbox import Sandbox, open_sandbox
from flowsieve.trainer.autodp.codegen.static_validation import extract_program
from flowsieve.trainer.autodp.codegen.transform_contract import build_transform_prompt, validate_transform_code
from flowsieve.trainer.autodp.nominations import Nomination
from flowsieve.trainer.autodp.profile import DataProfile
from flowsieve.trainer.autodp.prompts import format_nomination_instructions
from flowsieve.trainer.autodp.repair_loop import LlmTask, LlmTaskResult, Stage, run_llm_task
from flowsieve.trainer.training_llm import TrainingLlm

_MODULE_FILE = "pipeline.py"
_MAX_PROGRAM_TOKENS = 3000


@dataclass(frozen=True)
class CodegenResult:
    """The nominations of the stage 3 program, or None if none was accepted, and notes for the training summary."""

    nominations: list[Nomination] | None
    notes: Sequence[str]


class _ReductionProgram(NamedTuple):
    code: str
    nominations: list[Nomination]


def generate_pipeline(
    llm: TrainingLlm,
    family: str,
    profile: DataProfile,
    descriptions: Mapping[str, str],
    codegen_directory: Path,
) -> CodegenResult:
    """Have `llm` write both programs, and save the prompts, the attempts and the accepted code.

    Args:
        family: The resampling family that the transformation must implement.
        profile: Supplies the features that may be nominated.
        descriptions: The description of each feature that has one.
        codegen_directory: The files go into a new subdirectory, `run-N`.
    """
    run_directory = _create_run_directory(codegen_directory)
    with open_sandbox() as sandbox:
        transform_result = run_llm_task(llm, _build_transform_task(family, sandbox))
        transform_code = transform_result.answer or ""
        reduction_task = _build_reduction_task(profile, descriptions, transform_code, sandbox)
        reduction_result = run_llm_task(llm, reduction_task)
    reduction_code, nominations = reduction_result.answer or ("", None)

    notes = []
    for result in (transform_result, reduction_result):
        _save_attempts(result, run_directory)
        notes.append(_describe_result(result))
    location = f"{codegen_directory.name}/{run_directory.name}, beside the bundle"
    if accepted_programs := [code for code in (transform_code, reduction_code) if code]:
        (run_directory / _MODULE_FILE).write_text("\n\n".join(accepted_programs), "utf-8")
        notes.append(f"The accepted code ({_MODULE_FILE}) and every attempt are in {location}.")
    else:
        notes.append(f"Every attempt is in {location}.")
    return CodegenResult(nominations, notes)


def _build_transform_task(family: str, sandbox: Sandbox) -> LlmTask[str]:
    def parse_program(reply: Reply) -> str:
        code = extract_program(reply.text)
        validate_transform_code(code, family, sandbox)
        return code

    return LlmTask(
        stage=Stage.TRANSFORMATION,
        topic="the transformation code",
        prompt=build_transform_prompt(family),
        schema=None,
        max_tokens=_MAX_PROGRAM_TOKENS,
        parse_reply=parse_program,
    )


def _build_reduction_task(
    profile: DataProfile, descriptions: Mapping[str, str], transform_code: str, sandbox: Sandbox
) -> LlmTask[_ReductionProgram]:
    def parse_program(reply: Reply) -> _ReductionProgram:
        code = extract_program(reply.text)
        return _ReductionProgram(code, validate_reduction_code(code, profile.feature_names, transform_code, sandbox))

    return LlmTask(
        stage=Stage.REDUCTION,
        topic="the reduction code",
        prompt=build_reduction_prompt(format_nomination_instructions(profile, descriptions)),
        schema=None,
        max_tokens=_MAX_PROGRAM_TOKENS,
        parse_reply=parse_program,
    )


def _create_run_directory(codegen_directory: Path) -> Path:
    """Create the first unused `run-N`, so that a run never overwrites code that the user has kept or edited."""
    paths = (codegen_directory / f"run-{number}" for number in itertools.count(1))
    run_directory = next(path for path in paths if not path.exists())
    try:
        run_directory.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot save generated code in {codegen_directory}: {error.strerror}") from error
    return run_directory


def _save_attempts(result: LlmTaskResult, run_directory: Path) -> None:
    """Write the prompt and each attempt as .txt files, so that rejected code is not mistaken for a runnable module."""
    prefix = f"stage-{result.task.stage.value}"
    (run_directory / f"{prefix}-prompt.txt").write_text(result.task.prompt, "utf-8", "replace")
    for number, attempt in enumerate(result.attempts, start=1):
        status = f"Rejected: {attempt.diagnostic}" if attempt.diagnostic else "Accepted"
        path = run_directory / f"{prefix}-attempt-{number}.txt"
        path.write_text(f"{status}\n\n{attempt.reply_text}", "utf-8", "replace")


def _describe_result(result: LlmTaskResult) -> str:
    topic = result.task.topic
    if result.answer is None:
        failure = result.describe_failure()
        return f"The LLM did not get {topic} right ({failure}), so training finished on our own operators."
    return f"The LLM wrote {topic}, which agreed with our own operators at attempt {len(result.attempts)}."
