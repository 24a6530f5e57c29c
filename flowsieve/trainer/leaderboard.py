"""`--method all`: runs the three methods on the same folds, and returns the best result."""

import logging
import time
from dataclasses import dataclass, replace

import numpy as np

from flowsieve.model import ONNX_FILE
from flowsieve.model.inference import Forest, TreeKernel, parse_model
from flowsieve.trainer.autodp import train_autodp
from flowsieve.trainer.automl import train_automl
from flowsieve.trainer.export import export_model
from flowsieve.trainer.issa import train_issa
from flowsieve.trainer.method import MethodResult, TrainingJob
from flowsieve.trainer.report import Section, Table, format_percent
from flowsieve.trainer.validation import MACRO_F1_WEIGHT, ValidationResult, score_out_of_fold

log = logging.getLogger(__name__)

_METHODS = {"autodp": train_autodp, "issa": train_issa, "automl": train_automl}
"""In running order. AutoML is last, because its search can use all the time that remains."""
_BENCHMARK_ROWS = 8_192
_BENCHMARK_REPEATS = 3
_BENCHMARK_SECONDS = 2.0
"""The time reserved for exporting and benchmarking one model."""

_HEADER = ("Method", "Weighted F1", "Macro F1", "Detected", "False alarms", "Inputs", "µs a flow", "Size", "Training")
_RANKING_DESCRIPTION = (
    f"Scores are out of fold, each at the method's own threshold for the budget. The rank is by {1 - MACRO_F1_WEIGHT} "
    f"x weighted F1 + {MACRO_F1_WEIGHT} x macro F1. The cost is CPU time on this machine to encode and score a flow."
)


@dataclass(frozen=True)
class _LeaderboardEntry:
    result: MethodResult
    validation: ValidationResult
    training_seconds: float
    microseconds_per_flow: float
    """CPU time to encode and score one flow of a large batch."""
    onnx_size_bytes: int


def train_all_methods(job: TrainingJob) -> MethodResult:
    """Run each method on `job` with an equal part of the remaining time; return the best result with a leaderboard."""
    entries: list[_LeaderboardEntry] = []
    skip_notes = []
    for index, (name, train_method) in enumerate(_METHODS.items()):
        clock = job.clock
        if entries and clock.is_expired:
            skip_notes.append(f"{name} was not run, for lack of time.")
            continue
        if job.settings.time_budget:
            method_seconds = clock.remaining_seconds / (len(_METHODS) - index)
            clock = clock.reserve_time(clock.remaining_seconds - method_seconds + _BENCHMARK_SECONDS)
        log.info("Method %d of %d: %s", index + 1, len(_METHODS), name)
        start_time = time.monotonic()
        result = train_method(replace(job, clock=clock))
        entries.append(_measure_result(job, result, time.monotonic() - start_time))
    # Size breaks ties. Scoring time would make the selection differ from run to run.
    entries.sort(key=lambda entry: (-entry.validation.objective, entry.onnx_size_bytes))
    best_result = entries[0].result
    table = Table(_HEADER, [_format_entry(entry) for entry in entries])
    selection_note = f"{best_result.method} did best of {len(entries)} methods on the same folds, and was kept."
    other_notes = [f"{entry.result.method}: {note}" for entry in entries[1:] for note in entry.result.notes]
    section = Section("Leaderboard", [selection_note, table, _RANKING_DESCRIPTION, *skip_notes, *other_notes])
    return replace(
        best_result,
        sections=[section, *best_result.sections],
        notes=[selection_note, *skip_notes, *best_result.notes],
        tables=[table],
    )


def _measure_result(job: TrainingJob, result: MethodResult, training_seconds: float) -> _LeaderboardEntry:
    plan = result.fitted_model.plan
    frame = job.rows.frame[np.random.default_rng(0).integers(len(job.rows), size=_BENCHMARK_ROWS)]
    onnx_bytes = export_model(result.fitted_model.estimator, plan.encode(frame).matrix)[ONNX_FILE]
    kernel = TreeKernel(Forest.from_onnx(parse_model(onnx_bytes)))
    cpu_seconds = []
    for _ in range(_BENCHMARK_REPEATS):
        start_time = time.process_time()
        kernel.predict_proba(plan.encode(frame).matrix)
        cpu_seconds.append(time.process_time() - start_time)
    return _LeaderboardEntry(
        result=result,
        validation=score_out_of_fold(result.out_of_fold_probabilities, job.rows, job.settings.false_alarms),
        training_seconds=training_seconds,
        microseconds_per_flow=1e6 * min(cpu_seconds) / _BENCHMARK_ROWS,
        onnx_size_bytes=len(onnx_bytes),
    )


def _format_entry(entry: _LeaderboardEntry) -> list[object]:
    metrics = entry.validation.metrics
    scores = metrics.weighted_f1, metrics.macro_f1, metrics.detection_rate, metrics.false_alarm_rate
    return [
        entry.result.method,
        *(format_percent(score, 2) for score in scores),
        len(entry.result.fitted_model.plan.inputs),
        f"{entry.microseconds_per_flow:.2f}",
        f"{entry.onnx_size_bytes / 1e6:.1f} MB",
        f"{entry.training_seconds:.0f} s",
    ]
