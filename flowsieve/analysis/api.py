"""`flowsieve.analyze`: the Python interface of the `analyze` command."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowsieve.analysis import summaries
from flowsieve.analysis.batch import analyze_inputs
from flowsieve.analysis.ranking_view import has_min_severity
from flowsieve.analysis.settings import OptionalPath, load_settings
from flowsieve.common import InputError
from flowsieve.incidents import AggregationLimits
from flowsieve.incidents.sinks import Sink, close_sinks
from flowsieve.incidents.storage import StoreClient, StoreSink
from flowsieve.presentation import escape_unprintable
from flowsieve.records import SEVERITIES, Incident, Severity

if TYPE_CHECKING:
    from flowsieve.model import Model

log = logging.getLogger(__name__)


def analyze(
    paths_or_frame: Any,
    *,
    model: "Model | OptionalPath" = None,
    home: str | Sequence[str] | None = None,
    allow: OptionalPath = None,
    indicators: OptionalPath | Sequence[str | os.PathLike[str]] = None,
    thresholds: OptionalPath = None,
    sensor: str | None = None,
    mapping: OptionalPath = None,
    timezone: str | None = None,
    tunnel_endpoint: str | Sequence[str] | None = None,
    min_severity: Severity = "informational",
    store: OptionalPath = None,
    llm: OptionalPath = None,
    site_notes: OptionalPath = None,
    llm_send_addresses: bool = False,
    llm_timeout: float = 60,
    llm_threads: int | None = None,
    llm_wait: float = 600,
) -> list[Incident]:
    """Return the incidents in flow logs, captures or frames, most severe first.

    The command's warnings, such as about a truncated file or unsuitable home networks, go to the `flowsieve` logger.

    Args:
        paths_or_frame: A file, directory or glob pattern; a pandas or polars frame with its source's own column
            names; or a sequence of these.
        model: A bundle's directory, or the result of `flowsieve.load`. Its alerts join the findings.
        home: The home networks, as CIDR ranges. By default, the private ranges.
        allow: An allow-list file.
        indicators: A file of known-bad addresses, ranges and domains, or several.
        thresholds: A TOML file that overrides some of the detectors' thresholds.
        sensor: The sensor's name, for flows that carry none.
        mapping: A mapping file for a format that is not built in.
        timezone: The zone of times that name none: an IANA name, `UTC` or an offset such as `+02:00`.
        tunnel_endpoint: The CIDR ranges between which a capture's tunnels are decapsulated, or `none`. By default, all.
        min_severity: Less severe incidents are left out.
        store: A SQLite file or a PostgreSQL URL, to which the incidents of every severity and a sample of their alerts
            are written. The result still includes the false positives and the silenced incidents of that store.
        llm: `auto`, a GGUF file, `hf:OWNER/REPO/FILE` or a server's URL. Each incident of medium severity or above gets
            its summary in `triage`. If the LLM fails or is interrupted, the incidents are returned without it.
        site_notes: A text file of notes on the network for `llm`, one on each line.
        llm_send_addresses: Whether an `llm` on another machine receives addresses and names, instead of placeholders.
        llm_timeout: Maximum seconds for one summary.
        llm_threads: The number of inference threads for a GGUF file. By default, half of the cores.
        llm_wait: Maximum seconds for all summaries.

    Raises:
        InputError: An argument is invalid, or no detector could use any record.
        FlowsieveError: `store` is unavailable.
    """
    if min_severity not in SEVERITIES:
        raise InputError(f"min_severity is {min_severity!r}; expected one of {', '.join(SEVERITIES)}")
    if site_notes and not llm:
        raise InputError("site_notes are read by an LLM; name one with llm")
    settings = load_settings(
        model=model,
        home=home,
        allow=allow,
        indicators=indicators,
        thresholds=thresholds,
        sensor=sensor,
        mapping=mapping,
        timezone=timezone,
        tunnel_endpoint=tunnel_endpoint,
    )
    with ExitStack() as stack:
        sinks: list[Sink] = []
        if store is not None:
            store_client = stack.enter_context(StoreClient(store))
            store_client.connect()
            sinks.append(StoreSink(store_client, "files", AggregationLimits().gap))
        connection = None
        if llm:
            llm_settings = summaries.LlmSettings(
                llm,
                timeout=llm_timeout,
                thread_count=llm_threads,
                site_notes_path=Path(site_notes) if site_notes else None,
                send_addresses=llm_send_addresses,
            )
            connection = stack.enter_context(summaries.LlmConnection(llm_settings))
        result = analyze_inputs(paths_or_frame, settings, sinks=sinks)
        if connection:
            batch_summaries = summaries.BatchSummaries(connection, result, sinks, llm_wait)
            batch_summaries.summarize_incidents(SEVERITIES[0] if sinks else min_severity)
            result = batch_summaries.build_result()
        close_sinks(sinks)
    for warning in result.summary.warnings:
        log.warning("%s", escape_unprintable(warning))
    return [incident for incident in result.incidents if has_min_severity(incident.severity, min_severity)]
