"""Analyzing files or frames from their first record to their last."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from flowsieve.analysis.inputs import MISSING_FIELDS_REMEDY, InputReader
from flowsieve.analysis.pipeline import DetectionPipeline
from flowsieve.analysis.result import AnalysisResult, ProgressCallback
from flowsieve.analysis.settings import AnalysisSettings
from flowsieve.analysis.timelines import TimelineCollector
from flowsieve.common import InputError
from flowsieve.incidents import AggregationLimits, AggregationStatistics, aggregate_records, write_ranked_reports
from flowsieve.incidents.sinks import Sink
from flowsieve.incidents.storage import find_store_sink
from flowsieve.records import AlertView, Finding


def analyze_inputs(
    inputs: Any,
    settings: AnalysisSettings,
    report_progress: ProgressCallback | None = None,
    output_path: Path | None = None,
    sinks: Sequence[Sink] = (),
) -> AnalysisResult:
    """Return the incidents of `inputs`, calling `report_progress` after each batch.

    `inputs` and `output_path` are as for `InputReader`. `sinks` receive the incidents of every severity, and
    the caller closes them.

    Raises:
        InputError: No detector could use any record.
    """
    pipeline = DetectionPipeline(settings, find_store_sink(sinks))
    reader = InputReader(inputs, pipeline.converter, has_model=settings.model is not None, output_path=output_path)

    def generate_records() -> Iterator[AlertView | Finding]:
        with closing(reader.read_batches()) as batches:
            for batch in batches:
                yield from pipeline.process_batch(batch)
                if report_progress:
                    report_progress(pipeline.read_statistics.flow_count, reader.progress)
        yield from pipeline.evaluate_behavior()

    statistics = AggregationStatistics()
    home_networks = settings.behavior.home_networks
    timelines = TimelineCollector()
    sinks = [timelines, *sinks]
    incidents = list(
        aggregate_records(generate_records(), AggregationLimits(), home_networks, settings.allowlist, statistics, sinks)
    )
    summary = pipeline.build_summary(statistics.suppressed_count, statistics.suppressed_finding_count)
    if all(summary.detectors.values()):
        remedy = MISSING_FIELDS_REMEDY if summary.flow_count else "Add a log of flows, such as conn.log."
        reasons = [f"{text}." for text in summary.describe_skipped_detectors()]
        explanation = " ".join([*reasons, *summary.warnings, *reader.failures, remedy])
        raise InputError(f"No detector could run on {summary.format_totals()}. {explanation}")
    summary.file_count = reader.file_count
    summary.warnings += [f"Not read completely: {message}" for message in reader.failures]
    summary.warnings += reader.describe_omissions()
    if skipped_logs_note := reader.skipped_logs.pop_summary():
        summary.notes.append(skipped_logs_note)
    write_ranked_reports(incidents, sinks)
    return AnalysisResult(incidents, summary, timelines.get_timeline, reader.failures)
