"""`flowsieve replay`"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from flowsieve.cli._interface import Interface, create_capture
from flowsieve.cli._kafka import KafkaOptions
from flowsieve.cli._options import MappingFile, Sensor, Timezone, TunnelEndpoints
from flowsieve.cli._registration import accept_settings
from flowsieve.cli._service import handle_stop_signals, limit_thread_pools
from flowsieve.common import FlowsieveError, InputError, format_count

if TYPE_CHECKING:
    from flowsieve.flows.sources.capture import LiveCapture
    from flowsieve.replay import ReplayService

_STDIN_ARGUMENT = "-"


@accept_settings
def run_command(
    kafka_options: KafkaOptions,
    files: Annotated[
        list[str] | None, Argument(metavar="FILE", help="Flow files, directories or globs; - is standard input.")
    ] = None,
    rate: Annotated[float | None, Option(metavar="N", min=0, help="Records per second. [default: no limit]")] = None,
    speed: Annotated[
        float | None, Option(metavar="X", min=0, help="Follow the flows' timestamps, X times faster; 1 is real time.")
    ] = None,
    loop: Annotated[bool, Option("--loop", help="Repeat the input, with new flow ids, until stopped.")] = False,
    shuffle: Annotated[bool, Option("--shuffle", help="Send in random order. Holds the flows in memory.")] = False,
    follow: Annotated[
        bool, Option("--follow", help="Send growing logs, patterns or directories as live traffic, until stopped.")
    ] = False,
    interface: Interface = None,
    state: Annotated[
        Path | None,
        Option(metavar="DIR", help="The directory of --follow's position files. [default: ~/.local/state/flowsieve]"),
    ] = None,
    lines: Annotated[int, Option(metavar="N", min=1, help="Flows per Kafka message.")] = 1,
    no_names: Annotated[bool, Option("--no-names", help="Do not send DNS, TLS and HTTP name records.")] = False,
    sensor: Sensor = None,
    mapping: MappingFile = None,
    timezone: Timezone = None,
    tunnel_endpoint: TunnelEndpoints = None,
) -> None:
    """Send flow files, or the flows on a network interface, to Kafka."""
    files = files or []
    if interface:
        if files or rate or speed or loop or shuffle:
            raise InputError(
                "--interface sends live traffic as it arrives, and cannot be combined with FILE, --rate, --speed, "
                "--loop or --shuffle"
            )
        limit_thread_pools()
    elif not files:
        raise InputError("Missing argument FILE: name the files to send, or capture with --interface NAME")
    from flowsieve.flows import ReadOptions
    from flowsieve.flows.sources import parse_tunnel_endpoints
    from flowsieve.replay import ReplayService, ReplaySettings

    if speed and (rate or shuffle):
        raise InputError("--speed keeps the flows' order and timing, and cannot be combined with --rate or --shuffle")
    if loop and _STDIN_ARGUMENT in files:
        raise InputError("--loop cannot be combined with standard input (-), which can be read only once")
    if follow and (loop or shuffle or speed or _STDIN_ARGUMENT in files):
        raise InputError("--follow reads growing logs, and cannot be combined with --loop, --shuffle, --speed or -")
    settings = ReplaySettings(
        rate=rate,
        speed=speed,
        loop=loop,
        shuffle=shuffle,
        flows_per_message=lines,
        sensor=sensor,
        read_options=ReadOptions(
            mapping=mapping, timezone=timezone, tunnel_endpoints=parse_tunnel_endpoints(tunnel_endpoint)
        ),
        with_names=not no_names,
    )
    broker = kafka_options.create_broker()
    topic = broker.get_topic_name("flows")
    service = ReplayService(broker, settings)
    handle_stop_signals(service.stop)
    if interface:
        _send_interface(service, create_capture(interface[0], tunnel_endpoint, omit_own_connections=True), topic)
    else:
        _send_files(service, files, topic, follow, state)
        if service.stop.is_requested and not (follow or loop):
            typer.echo("Stopped on request; the rest of the input was not sent", err=True)
        if (too_large_count := service.read_statistics.rejection_counts.get("too_large")) and not follow:
            raise FlowsieveError(f"{format_count(too_large_count, 'record')} could not be sent: over the size limit")


def _send_files(service: "ReplayService", files: list[str], topic: str, follow: bool, state: Path | None) -> None:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    try:
        with Progress(console=console, transient=True, disable=follow or not console.is_terminal) as progress_bar:
            task = progress_bar.add_task("", total=None)
            for progress in service.follow_logs(files, state) if follow else service.send_files(files):
                description = format_count(service.sent_count, "flow")
                total = None if progress is None else 1
                progress_bar.update(task, description=description, total=total, completed=progress)
    except InputError:
        if service.sent_count or service.sent_name_count:
            _print_summary(service, topic)
        raise
    _print_summary(service, topic)


def _send_interface(service: "ReplayService", capture: "LiveCapture", topic: str) -> None:
    try:
        service.send_capture(capture)
    except FlowsieveError as error:
        if service.sent_count or not isinstance(error, InputError):  # otherwise the sensor did not start
            _print_summary(service, topic, capture.statistics.format_notes())
        raise
    _print_summary(service, topic, capture.statistics.format_notes())


def _print_summary(service: "ReplayService", topic: str, capture_notes: Sequence[str] = ()) -> None:
    lines = [f"Sent {format_count(service.sent_count, 'flow')} to {topic}"]
    if service.sent_name_count:
        lines.append(f"Sent {format_count(service.sent_name_count, 'name record')} (DNS, TLS and HTTP) with them")
    if service.undelivered_count:
        lines.append(f"{format_count(service.undelivered_count, 'captured flow')} lost: not confirmed by Kafka")
    lines += [*capture_notes, *service.read_statistics.format_notes()]
    if service.lost_file_count:
        lines.append(f"{format_count(service.lost_file_count, 'log file')} lost or unreadable; see the errors above")
    for line in lines:
        typer.echo(line, err=True)
