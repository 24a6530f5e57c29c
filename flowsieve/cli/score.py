import sys
from typing import Annotated

import typer
from typer import Option

from flowsieve.cli._alerts import Allow, Format, Home
from flowsieve.cli._options import FalseAlarms, Files, MappingFile, ModelDirectory, Sensor, Timezone, TunnelEndpoints
from flowsieve.common import format_count, raise_malloc_thresholds


def run_command(
    model: ModelDirectory,
    files: Files,
    every_flow: Annotated[bool, Option("--all", help="Print benign flows too, in input order.")] = False,
    format: Format = "native",
    allow: Allow = None,
    false_alarms: FalseAlarms = None,
    sensor: Sensor = None,
    home: Home = None,
    mapping: MappingFile = None,
    timezone: Timezone = None,
    tunnel_endpoint: TunnelEndpoints = None,
) -> None:
    """Score flow files and print a JSON line for each alert."""
    from flowsieve.alerts import AlertWriter
    from flowsieve.detector import FileScorer
    from flowsieve.flows import ReadOptions
    from flowsieve.flows.sources import parse_tunnel_endpoints, read_batches
    from flowsieve.model import load
    from flowsieve.records import DEFAULT_SENSOR

    raise_malloc_thresholds()
    options = ReadOptions(mapping=mapping, timezone=timezone, tunnel_endpoints=parse_tunnel_endpoints(tunnel_endpoint))
    loaded_model = load(model, false_alarms)
    writer = AlertWriter(format, allow)
    if writer.allowlist:
        writer.allowlist.check_categories(loaded_model.attack_classes)
    scorer = FileScorer(loaded_model, sensor or DEFAULT_SENSOR, include_benign=every_flow, home_cidrs=home)
    for batch in read_batches(files, loaded_model.plan.column_selection, options):
        for alerts in scorer.score_batch(batch).split_alerts():
            sys.stdout.buffer.write(writer.encode_lines(alerts, keep_suppressed=every_flow))
        sys.stdout.buffer.flush()

    flow_count = scorer.read_statistics.flow_count
    suppressed_note = f" ({writer.suppressed_count:,} on the allow-list)" if allow else ""
    typer.echo(
        f"Scored {format_count(flow_count, 'flow')}: {scorer.attack_count:,} attack{suppressed_note},"
        f" {flow_count - scorer.attack_count:,} benign",
        err=True,
    )
    for note in scorer.read_statistics.format_notes():
        typer.echo(note, err=True)
    for verdict in scorer.fit_assessor.get_misfits():
        typer.echo(verdict.format_warning(), err=True)
