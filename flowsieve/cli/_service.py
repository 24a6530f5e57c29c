"""The options and process setup that the long-running commands share."""

import gc
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

if TYPE_CHECKING:
    from flowsieve.common import Monitor
    from flowsieve.kafka import Broker
    from flowsieve.kafka.consumer import Service

_METRICS_PORTS = {"detector": 9464, "router": 9465, "incidents": 9466}
_GC_ALLOCATION_THRESHOLD = 50_000
"""Above the objects of one batch, which reference counting frees. With Python's default, a collection visits each."""


@dataclass(frozen=True, kw_only=True)
class ServiceOptions:
    """An option group for a command that runs a consumer loop."""

    group: Annotated[str | None, Option(metavar="NAME", help="The consumer group. [default: PREFIX.SERVICE]")] = None
    until_idle: Annotated[
        float | None, Option(metavar="SECONDS", min=0, help="Exit after this long without input.")
    ] = None
    metrics: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT",
            help="Where to serve /metrics and /health. "
            "[default: 127.0.0.1, port 9464 for detect, 9465 for route and 9466 for incidents]",
        ),
    ] = None


def limit_thread_pools() -> None:
    """Limit polars and numpy to one thread. Call this before importing them.

    A service scales by processes, so their thread pools would only spin. Huge pages would make the unused
    capacity of its tables resident, so numpy is also told not to request them.
    """
    for variable in ("POLARS_MAX_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    os.environ.setdefault("NUMPY_MADVISE_HUGEPAGE", "0")


def handle_stop_signals(request_stop: Callable[[], None]) -> None:
    """Call `request_stop` on the first SIGINT or SIGTERM. A repeat of that signal ends the process immediately."""

    def handle_signal(signal_number: int, _frame: FrameType | None) -> None:
        signal.signal(signal_number, signal.SIG_DFL)
        request_stop()

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handle_signal)


def run_service(
    service: "Service",
    broker: "Broker",
    options: ServiceOptions,
    format_summary: "Callable[[Monitor], str]",
    *other_services: "Service",
) -> None:
    """Run `service` until it is idle, interrupted or terminated, then print `format_summary` of its metrics.

    `other_services`, which have the same monitor, run beside it.
    """
    from flowsieve.kafka.consumer import ConsumerLoop, GroupLagExporter, LoopGroup, format_loss_summary

    monitor = service.monitor
    loops = LoopGroup([ConsumerLoop(item, broker, options.group) for item in (service, *other_services)])
    lag_exporter = GroupLagExporter(broker, monitor, options.group)
    handle_stop_signals(loops.stop)
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    gc.freeze()  # a full collection of the start-up objects would delay a batch
    with monitor.serve_http(options.metrics, _METRICS_PORTS[monitor.service_name]), lag_exporter.poll_in_background():
        loops.run(options.until_idle)
    typer.echo(f"{format_summary(monitor)} {format_loss_summary(monitor)}".rstrip(), err=True)
