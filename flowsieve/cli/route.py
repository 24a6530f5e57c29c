"""`flowsieve route`"""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from flowsieve.cli._alerts import Allow, Format
from flowsieve.cli._kafka import KafkaOptions
from flowsieve.cli._options import MappingFile, Timezone
from flowsieve.cli._registration import accept_settings
from flowsieve.cli._router import EnsembleOptions, Feedback
from flowsieve.cli._service import ServiceOptions, limit_thread_pools, run_service
from flowsieve.cli._summaries import SummaryOptions
from flowsieve.common import InputError, format_count

if TYPE_CHECKING:
    from flowsieve.common import Monitor
    from flowsieve.kafka.consumer import Service


@accept_settings
def run_command(
    ensemble_options: EnsembleOptions,
    summary_options: SummaryOptions,
    kafka_options: KafkaOptions,
    service_options: ServiceOptions,
    model: Annotated[
        Path | None,
        Argument(metavar="[MODEL]", help="A bundle's directory. Without one, the LLM only summarizes incidents."),
    ] = None,
    no_summaries: Annotated[bool, Option("--no-summaries", help="Do not have the LLM summarize incidents.")] = False,
    notes: Annotated[bool, Option("--notes", help="Have the LLM add a short note for the analyst.")] = False,
    queue: Annotated[
        int | None,
        Option(metavar="N", min=1, help="The maximum number of flows waiting for the LLM. [default: no limit]"),
    ] = None,
    wait: Annotated[
        float, Option(metavar="SECONDS", min=0.1, help="The maximum time a flow waits for the LLM.")
    ] = 3600,
    feedback: Feedback = None,
    format: Format = "native",
    allow: Allow = None,
    mapping: MappingFile = None,
    timezone: Timezone = None,
) -> None:
    """Give each borderline flow on Kafka a second opinion, and each serious incident a summary."""
    has_summaries = bool(ensemble_options.llm) and not no_summaries
    if model is None and not has_summaries:
        raise InputError("Name a MODEL to judge flows, or an --llm, without --no-summaries, to summarize incidents")
    if model is None and notes:
        raise InputError("--notes are written on the flows that a model finds borderline; name a MODEL")
    summary_options.check_llm(ensemble_options.llm)
    if notes and not ensemble_options.llm:
        raise InputError("--notes are written by an LLM; name one with --llm")
    limit_thread_pools()
    from flowsieve.common import Monitor
    from flowsieve.flows import ReadOptions
    from flowsieve.router import Router, RouterSettings, VerdictEnsemble, list_ensemble_files, open_feedback
    from flowsieve.router.summaries import SummaryScheduler, SummaryService

    broker = kafka_options.create_broker()
    settings = RouterSettings(
        queue_capacity=queue,
        max_wait=wait,
        read_options=ReadOptions(mapping=mapping, timezone=timezone),
        output_format=format,
        allowlist_path=allow,
    )
    with ExitStack() as stack:
        marks = stack.enter_context(open_feedback(feedback if model else None, watch=True))
        config = stack.enter_context(ensemble_options.open_config(with_notes=notes))
        summarizer = summary_options.create_summarizer(config.llm) if config.llm and has_summaries else None
        services: list[Service] = []
        if model:
            load_ensemble = partial(VerdictEnsemble.load, model, config, marks)
            services.append(Router(load_ensemble, list_ensemble_files(model), settings, feedback=marks))
        if summarizer:
            scheduler = stack.enter_context(SummaryScheduler(summarizer))
            monitor = services[0].monitor if services else Monitor("router")
            services.append(SummaryService(scheduler, monitor, is_secondary=bool(services)))
        format_summary = partial(_format_closing_line, has_judgments=bool(model), has_summaries=has_summaries)
        run_service(services[0], broker, service_options, format_summary, *services[1:])


def _format_closing_line(monitor: "Monitor", has_judgments: bool, has_summaries: bool) -> str:
    from flowsieve.router import format_router_summary
    from flowsieve.router.summaries import format_summary_counts

    if not has_judgments:
        dead_letters = format_count(monitor.get_total("dead_letters_total"), "dead letter")
        return f"{format_summary_counts(monitor)}; {dead_letters}"
    judgment_counts = format_router_summary(monitor)
    return f"{judgment_counts}; {format_summary_counts(monitor)}" if has_summaries else judgment_counts
