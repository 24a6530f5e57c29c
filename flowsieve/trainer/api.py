"""The training pipeline: read the data, run a method, then build, evaluate and publish the bundle."""

import logging
import os
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np

from flowsieve.common import InputError
from flowsieve.evaluation import Evaluation, evaluate_batches, predict_classes, select_labelled_rows
from flowsieve.flows import Dataset, FlowBatch
from flowsieve.flows.mapping import redact_identifiers
from flowsieve.model import REPORT_FILE, Bundle, Model, OperatingPoint, check_destination, compute_attack_scores
from flowsieve.trainer.audit import detect_swapped_unsw_file, run_leakage_audit
from flowsieve.trainer.bundling import build_bundle
from flowsieve.trainer.clock import TrainingClock, start_training_clock
from flowsieve.trainer.inputs import (
    build_training_rows,
    get_input_paths,
    read_selected_flows,
    read_test_batches,
)
from flowsieve.trainer.method import TrainingJob, TrainingMethod
from flowsieve.trainer.report import ReportContext, build_sections, format_summary, render_html
from flowsieve.trainer.rows import TrainingRows, assign_blocked_folds
from flowsieve.trainer.settings import TrainingSettings

if TYPE_CHECKING:
    from flowsieve.trainer.feedback import FeedbackDataset

log = logging.getLogger(__name__)

_METHOD_ENTRY_POINTS = {
    "automl": "flowsieve.trainer.automl:train_automl",
    "autodp": "flowsieve.trainer.autodp:train_autodp",
    "issa": "flowsieve.trainer.issa:train_issa",
    "all": "flowsieve.trainer.leaderboard:train_all_methods",
    "baseline": "flowsieve.trainer.baseline:train_baseline",
}
"""Each names a `TrainingMethod`. Only the selected one is imported, because their libraries are slow to load."""

_AUDIT_TIME_FRACTION = 0.12
_FINALIZE_SECONDS = 2.0
_FINALIZE_SECONDS_PER_ROW = 5e-6
_SETTINGS_OMITTED_FROM_MANIFEST = {
    *("llm", "storage", "test", "policy", "mapping", "timezone", "tunnel_endpoint", "descriptions", "feedback"),
    *("exclude", "exclude_incidents"),
}
"""Local paths and zones, addresses, and URLs that may contain passwords."""
_RECORDED_PACKAGES = ("flowsieve", "lightgbm", "scikit-learn", "onnx")


@dataclass(frozen=True)
class TrainingResult:
    """The result of `train`. Its string form is `summary`, the short version of the report."""

    output_directory: Path
    model: Model
    validation: Evaluation
    """The out-of-fold evaluation on the training rows."""
    test: Evaluation | None
    """The evaluation on the test file, if one was given."""
    summary: str

    def __str__(self) -> str:
        return self.summary


def train(data: Any, out: str | os.PathLike[str] | None = None, **settings: Any) -> TrainingResult | str:
    """Train a model and publish its bundle.

    Args:
        data: A path, a list of paths, or a pandas or polars frame.
        out: The bundle's directory. Required unless `plan_only` is set.
        **settings: The options of `flowsieve train`, with underscores for dashes.

    Returns:
        The model with its evaluations or, with `plan_only`, the policy as JSON text.
    """
    return run_training(data, out, TrainingSettings.from_options(**settings))


def run_training(
    data: Any,
    output_directory: str | os.PathLike[str] | None,
    settings: TrainingSettings,
    start_time: float | None = None,
) -> TrainingResult | str:
    """Run `train` with validated `settings`.

    Args:
        start_time: The `time.monotonic` value from which the time budget counts, so that a command can include its
            own startup. The default is the current time.
    """
    if settings.plan_only:
        from flowsieve.trainer.automl import resolve_policy

        dataset, _ = read_selected_flows(data, settings)
        rows = build_training_rows(dataset, settings)
        return resolve_policy(rows, settings, TrainingClock()).to_json()
    if output_directory is None:
        raise InputError("--out is required: name the directory for the bundle")
    train_method = resolve_name(_METHOD_ENTRY_POINTS["baseline" if settings.baseline else settings.method])
    check_destination(output_directory)
    directory = Path(output_directory)
    if settings.llm:  # a download does not count toward the time budget
        from flowsieve.llm import prefetch_llm

        download_start_time = time.monotonic()
        prefetch_llm(settings.llm)
        if start_time is not None:
            start_time += time.monotonic() - download_start_time
    with start_training_clock(settings.time_budget, start_time) as clock:
        dataset, exclusion_summary = read_selected_flows(data, settings)
        context = _train_and_evaluate(get_input_paths(data), dataset, train_method, settings, clock, directory)
        bundle = _add_report(context)
        bundle.publish(output_directory)
    footer = f"Wrote {output_directory} in {clock.elapsed_seconds:.1f} s. The full report is {directory / REPORT_FILE}"
    summary = "\n\n".join(filter(None, [exclusion_summary, format_summary(context), footer]))
    return TrainingResult(directory, Model(bundle), context.validation, context.test, summary)


def _train_and_evaluate(
    paths: Sequence[Path],
    dataset: Dataset,
    train_method: TrainingMethod,
    settings: TrainingSettings,
    clock: TrainingClock,
    output_directory: Path,
) -> ReportContext:
    feedback = _load_feedback(dataset, settings.feedback) if settings.feedback else None
    if feedback:
        dataset = feedback.dataset
    rows = build_training_rows(dataset, settings)
    # Read before training, so that an invalid file fails at once. It is not scored until the model is final.
    test_batches = read_test_batches(settings, dataset)
    job = TrainingJob(
        rows=rows,
        fold_ids=assign_blocked_folds(rows, settings.seed),
        settings=settings,
        clock=clock.reserve_time(_estimate_finalize_seconds(len(rows) + _count_rows(test_batches))),
        output_directory=output_directory.absolute(),
        baseline_marks=feedback.baseline_marks if feedback else None,
    )
    audit_deadline = time.monotonic() + _AUDIT_TIME_FRACTION * clock.remaining_seconds
    audit = run_leakage_audit(job, replace(clock, deadline=audit_deadline))
    result = train_method(job)

    probabilities_with_marks = result.out_of_fold_probabilities
    if feedback:
        job, result = feedback.remove_marked_rows(job, result)
    clock.report_progress("Exporting the model", _FINALIZE_SECONDS)
    metadata = _build_training_metadata(paths, dataset, settings)
    model = Model(build_bundle(job, result, metadata, dataset))
    if feedback:
        feedback_section = feedback.build_report_section(model, probabilities_with_marks)
        result = replace(result, sections=[*result.sections, feedback_section])
    return ReportContext(
        file_names=[path.name for path in paths],
        dataset=dataset,
        job=job,
        result=result,
        model=model,
        audit=audit,
        validation=_evaluate_out_of_fold(job.rows, result.out_of_fold_probabilities, model.operating_point),
        test=evaluate_batches(model, test_batches) if test_batches else None,
        test_overlap_mask=_find_test_overlap(job.rows, model, test_batches) if test_batches else None,
        warnings=_check_file_names(paths, dataset, settings.test, test_batches),
    )


def _load_feedback(dataset: Dataset, store_location: str) -> "FeedbackDataset":
    from flowsieve.trainer.feedback import add_feedback

    feedback = add_feedback(dataset, store_location)
    for note in feedback.dataset.notes[len(dataset.notes) :]:
        log.info("%s", note)
    return feedback


def _count_rows(batches: Sequence[FlowBatch]) -> int:
    return sum(batch.frame.height for batch in batches)


def _estimate_finalize_seconds(row_count: int) -> float:
    """Return the time for the test, the report and a small export. A method reserves the time for a large export."""
    return _FINALIZE_SECONDS + _FINALIZE_SECONDS_PER_ROW * row_count


def _evaluate_out_of_fold(rows: TrainingRows, probabilities: np.ndarray, operating_point: OperatingPoint) -> Evaluation:
    scores = compute_attack_scores(probabilities, rows.benign_index)
    predicted_labels = predict_classes(probabilities, operating_point.is_attack(scores), rows.benign_index)
    return Evaluation(rows.classes, rows.benign_index, rows.y, predicted_labels, probabilities.argmax(axis=1), scores)


def _find_test_overlap(rows: TrainingRows, model: Model, test_batches: Sequence[FlowBatch]) -> np.ndarray:
    """Return a mask of the labelled test flows whose model inputs equal those of a training row."""
    input_names = list(model.plan.column_selection.required)
    test_frames = [select_labelled_rows(batch.frame) for batch in test_batches]
    test_hashes = [frame.select(input_names).hash_rows().to_numpy() for frame in test_frames if frame.height]
    return np.isin(np.concatenate(test_hashes), rows.frame.select(input_names).hash_rows().to_numpy())


def _check_file_names(
    paths: Sequence[Path], dataset: Dataset, test_path: Path | None, test_batches: Sequence[FlowBatch]
) -> list[str]:
    """Return a warning for each input that is a UNSW-NB15 file under the other split's name."""
    row_counts = {paths[0]: dataset.read_flow_count} if len(paths) == 1 else {}
    if test_path:
        row_counts[test_path] = _count_rows(test_batches)
    warnings = (detect_swapped_unsw_file(path, count, list(dataset.features)) for path, count in row_counts.items())
    return [warning for warning in warnings if warning]


def _build_training_metadata(paths: Sequence[Path], dataset: Dataset, settings: TrainingSettings) -> dict[str, Any]:
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "files": [redact_identifiers(path.name) for path in paths],
        "format": dataset.format_name,
        "rows": dataset.frame.height,
        "label_column": dataset.label_column,
        "settings": settings.model_dump(mode="json", exclude=_SETTINGS_OMITTED_FROM_MANIFEST),
        "versions": {name: version(name) for name in _RECORDED_PACKAGES},
    }


def _add_report(context: ReportContext) -> Bundle:
    """Return the model's bundle with the HTML report, and with the metrics added to the manifest."""
    bundle = context.model.bundle
    evaluations = {"validation": context.validation, "test": context.test}
    metrics = {
        name: {"rows": evaluation.row_count, **asdict(evaluation.metrics)}
        for name, evaluation in evaluations.items()
        if evaluation
    }
    manifest = bundle.manifest.model_copy(update={"training": bundle.manifest.training | metrics})
    html = render_html(f"Model {bundle.id}", build_sections(context))
    return Bundle(manifest, {**bundle.files, REPORT_FILE: html.encode()})
