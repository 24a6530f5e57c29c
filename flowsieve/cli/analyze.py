"""The `analyze` command."""

import shlex
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from flowsieve.cli._alerts import Allow, Home, Severity
from flowsieve.cli._behavior import Indicators, ThresholdsFile
from flowsieve.cli._interface import Interface, create_capture
from flowsieve.cli._notify import NotifyOptions
from flowsieve.cli._options import MappingFile, Sensor, Timezone, TunnelEndpoints
from flowsieve.cli._registration import accept_settings
from flowsieve.cli._router import LlmSlots, LlmSpec, LlmThreads, LlmTimeout
from flowsieve.cli._service import handle_stop_signals, limit_thread_pools
from flowsieve.cli._store_client import StoreOptions
from flowsieve.cli._summaries import SummaryOptions
from flowsieve.common import InputError, format_count

if TYPE_CHECKING:
    from flowsieve.analysis import AnalysisResult, JsonOutput, TableOutput
    from flowsieve.analysis.summaries import BatchSummaries, LlmConnection
    from flowsieve.incidents.sinks import Sink
    from flowsieve.incidents.storage import RunMode

_STDIN_ARGUMENT = "-"


@dataclass(frozen=True, kw_only=True)
class DetectionOptions:
    """The option group that decides the incidents."""

    home: Home = None
    allow: Allow = None
    indicators: Indicators = None
    thresholds: ThresholdsFile = None
    model: Annotated[Path | None, Option(metavar="DIR", help="Also score each flow with this trained model.")] = None
    sensor: Sensor = None
    mapping: MappingFile = None
    timezone: Timezone = None
    tunnel_endpoint: TunnelEndpoints = None


@dataclass(frozen=True, kw_only=True)
class LlmOptions(SummaryOptions):
    """The option group that adds an LLM's summaries to the incidents."""

    llm: LlmSpec = None
    llm_timeout: LlmTimeout = 60
    llm_wait: Annotated[
        float, Option(metavar="SECONDS", min=0, help="The maximum time for all summaries, after reading files.")
    ] = 600
    llm_threads: LlmThreads = None
    llm_slots: LlmSlots = None

    def open_connection(self, is_live: bool) -> "AbstractContextManager[LlmConnection | None]":
        """Return the connection to the LLM, or a context that gives None without --llm."""
        if not self.llm:
            return nullcontext()
        from flowsieve.analysis.summaries import LlmConnection, LlmSettings

        settings = LlmSettings(
            self.llm,
            timeout=self.llm_timeout,
            thread_count=self.llm_threads,
            slot_count=self.llm_slots,
            site_notes_path=self.site_notes,
            send_addresses=self.llm_send_addresses,
        )
        return LlmConnection(settings, is_live)


@accept_settings
def run_command(
    detection_options: DetectionOptions,
    llm_options: LlmOptions,
    store_options: StoreOptions,
    notify_options: NotifyOptions,
    paths: Annotated[
        list[str] | None, Argument(metavar="PATH", help="Logs, captures, directories or globs; - is standard input.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON line per incident instead of the table.")] = False,
    format: Annotated[
        Literal["native", "ecs", "ocsf", "eve"] | None,
        Option(case_sensitive=False, help="The format of the JSON lines. Implies --json. [default: native]"),
    ] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Also write a self-contained HTML page.")] = None,
    min_severity: Annotated[
        Severity | None, Option(help="The least severity to show. [default: medium; with --json, all]")
    ] = None,
    follow: Annotated[
        bool, Option("--follow", help="Watch growing logs, and print incidents as they occur, until stopped.")
    ] = False,
    interface: Interface = None,
) -> None:
    """Find and rank suspicious hosts in logs, captures or live traffic. Needs no training."""
    paths = paths or []
    _check_inputs(paths, follow, has_interface=bool(interface))
    notify_options.check_paths(paths)
    llm_options.check_llm(llm_options.llm)
    limit_thread_pools()
    from flowsieve import analysis
    from flowsieve.analysis import report as reports
    from flowsieve.analysis import summaries
    from flowsieve.common import Monitor
    from flowsieve.incidents import AggregationLimits
    from flowsieve.incidents.sinks import close_sinks
    from flowsieve.incidents.storage import StoreSink

    if report:
        reports.check_report_path(report)
    capture = create_capture(interface[0], detection_options.tunnel_endpoint) if interface else None
    input_names = [f"interface {capture.interface_name}", *paths] if capture else paths
    run_mode: RunMode = "follow" if follow or capture else "files"
    with (
        store_options.connect_client(run_mode) as store_client,
        llm_options.open_connection(is_live=run_mode == "follow") as llm_connection,
    ):
        sinks: list[Sink] = [StoreSink(store_client, run_mode, AggregationLimits().gap)] if store_client else []
        if notification_sink := notify_options.create_sink(Monitor("analyze"), store_client, run_mode):
            sinks.append(notification_sink)
        get_suppression_state = store_client.get_suppression_state if store_client else lambda _incident: None
        output: analysis.JsonOutput | analysis.TableOutput
        if as_json or format is not None:
            output = analysis.JsonOutput(min_severity, format or "native")
        else:
            output = analysis.TableOutput(min_severity, get_suppression_state)
        min_summary_severity = "informational" if sinks else output.min_severity  # a sink may take any incident

        def write_report(result: "AnalysisResult") -> None:
            if report:
                reports.write_report(report, result.omit_suppressed(get_suppression_state), input_names, min_severity)

        settings = analysis.load_settings(**vars(detection_options))
        if run_mode == "follow":
            live_analysis = analysis.LiveAnalysis(
                paths,
                settings,
                output.min_severity,
                output_path=report,
                sinks=sinks,
                capture=capture,
                summaries=summaries.LiveSummaries(llm_connection, min_summary_severity) if llm_connection else None,
            )
            handle_stop_signals(live_analysis.request_stop)
            result = live_analysis.run_until_stopped(output.print_change, write_report if report else None)
        else:
            with analysis.show_progress() as report_progress:
                result = analysis.analyze_inputs(paths, settings, report_progress, report, sinks)
        with ExitStack() as stack:  # a pipe that closes early, as with `head`, must not cost the other outputs
            stack.callback(close_sinks, sinks)
            if llm_connection and run_mode == "files":
                batch_summaries = summaries.BatchSummaries(llm_connection, result, sinks, llm_options.llm_wait)
                _write_result_and_summaries(batch_summaries, min_summary_severity, output, write_report)
            else:
                stack.callback(write_report, result)
                output.print_result(result)
        if report:
            typer.echo(f"Wrote the report to {report}", err=True)
        if store_client:
            typer.echo(_format_console_hint(len(result.incidents), store_client.name, store_options.store), err=True)
    if capture:
        capture.raise_if_failed()
    if result.failures:
        raise InputError(f"{format_count(len(result.failures), 'file')} could not be read completely")


def _write_result_and_summaries(
    summaries: "BatchSummaries",
    min_severity: str,
    output: "JsonOutput | TableOutput",
    write_report: "Callable[[AnalysisResult], None]",
) -> None:
    """Write the table and the report at once, and then add the summaries. Only the JSON lines wait for them."""
    from flowsieve.analysis import TableOutput

    handle_stop_signals(summaries.request_stop)
    with ExitStack() as stack:
        stack.callback(lambda: write_report(summaries.build_result()))
        if isinstance(output, TableOutput):
            output.print_result(summaries.build_result())
            announce = output.print_summary
        else:
            stack.callback(lambda: output.print_result(summaries.build_result()))
            announce = None
        write_report(summaries.build_result())
        summaries.summarize_incidents(min_severity, announce)


def _check_inputs(paths: list[str], follow: bool, has_interface: bool) -> None:
    if not (paths or has_interface):
        raise InputError("Missing argument PATH: name logs or captures to analyze, or capture with --interface NAME")
    if follow and _STDIN_ARGUMENT in paths:
        raise InputError("--follow reads growing log files, and cannot be combined with standard input (-)")
    if has_interface and _STDIN_ARGUMENT in paths:
        raise InputError(
            "--interface follows each PATH as a growing log, and cannot be combined with standard input (-)"
        )


def _format_console_hint(incident_count: int, store_name: str, store_location: str | None) -> str:
    """Return the closing lines. `store_name` lacks the password and the parameters that `store_location` may have."""
    is_complete = store_name == store_location or "://" not in store_name
    remark = "" if is_complete else ", with the rest of your URL"
    return (
        f"Stored {format_count(incident_count, 'incident')}. To open the console{remark}:\n"
        f"  flowsieve console --store {shlex.quote(store_name)}"
    )
