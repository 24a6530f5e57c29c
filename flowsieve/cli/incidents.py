"""The `incidents` command."""

import gc
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from flowsieve.cli._alerts import Allow, Format, Gap, Home, MaxIncidents, Severity
from flowsieve.cli._kafka import OptionalKafkaOptions
from flowsieve.cli._notify import NotifyOptions, NotifyTest
from flowsieve.cli._registration import accept_settings
from flowsieve.cli._service import ServiceOptions, limit_thread_pools, run_service
from flowsieve.cli._store_client import StoreOptions
from flowsieve.common import InputError

if TYPE_CHECKING:
    from flowsieve.alerts import NetworkSet
    from flowsieve.alerts.allowlist import AllowList
    from flowsieve.common import Monitor
    from flowsieve.incidents import AggregationLimits
    from flowsieve.incidents.sinks import Sink
    from flowsieve.incidents.storage import RunMode, StoreClient, StoreSink

CidrList = list[str] | None

_SECONDS_PER_DAY = 86_400
_DEFAULT_GAP = 3600


@dataclass(frozen=True, kw_only=True)
class SinkOptions:
    """The option group that selects the destinations of incidents."""

    format: Format = "native"
    append_to: Annotated[Path | None, Option(metavar="FILE", help="Also append each incident to this file.")] = None
    webhook: Annotated[str | None, Option(metavar="URL", help="Also post each incident to this URL.")] = None
    webhook_header: Annotated[str | None, Option(metavar="'NAME: VALUE'", help="A header for each post.")] = None
    webhook_severity: Annotated[Severity, Option(help="The minimum severity to post.")] = "informational"
    webhook_replays: Annotated[
        bool, Option("--webhook-replays", help="Also post the incidents of replayed traffic.")
    ] = False
    block_list: Annotated[
        Path | None, Option(metavar="FILE", help="List severe incidents' sources here, and in an .nft file beside it.")
    ] = None
    block_severity: Annotated[Severity, Option(help="The minimum severity to block.")] = "high"
    block_for: Annotated[
        int,
        Option(
            metavar="SECONDS",
            min=1,
            max=366 * _SECONDS_PER_DAY,
            help="How long a source stays listed after its last alert.",
        ),
    ] = _SECONDS_PER_DAY
    protect: Annotated[CidrList, Option(metavar="CIDR", help="More addresses never to block; repeatable.")] = None
    unprotect: Annotated[CidrList, Option(metavar="CIDR", help="Home or private addresses that may be blocked.")] = None

    def create_sinks(
        self,
        monitor: "Monitor",
        home_networks: "NetworkSet",
        allowlist: "AllowList | None",
        is_file_input: bool,
        store_client: "StoreClient | None" = None,
    ) -> "list[Sink]":
        """Return the selected sinks, and standard output if `is_file_input` or else the topic.

        Sinks are written, flushed and closed in this order. The webhook is the last, because it may wait or fail.
        """
        from flowsieve.incidents import sinks

        metrics = sinks.SinkMetrics(monitor)
        selected_sinks: list[Sink] = []
        if self.append_to:
            selected_sinks.append(sinks.FileSink(self.append_to, self.format))
        selected_sinks.append(sinks.StandardOutputSink(self.format) if is_file_input else sinks.TopicSink(self.format))
        if self.block_list:
            rules = sinks.BlockRules(self.block_severity, self.block_for, self.protect or (), self.unprotect or ())
            arguments = self.block_list, rules, home_networks, allowlist
            block_list = (
                sinks.SharedBlockList(*arguments, store_client) if store_client else sinks.BlockList(*arguments)
            )
            selected_sinks.append(sinks.BlockListSink(block_list, metrics))
        if self.webhook:
            client = sinks.WebhookClient(self.webhook, self.webhook_header, self.format)
            webhook_rules = sinks.WebhookRules(self.webhook_severity, self.webhook_replays)
            selected_sinks.append(sinks.WebhookSink(client, webhook_rules, metrics, backpressure=is_file_input))
        return selected_sinks


@accept_settings
def run_command(
    sink_options: SinkOptions,
    store_options: StoreOptions,
    notify_options: NotifyOptions,
    kafka_options: OptionalKafkaOptions,
    service_options: ServiceOptions,
    files: Annotated[
        list[str] | None, Argument(metavar="FILE", help="Alerts or findings, as JSON lines; - is standard input.")
    ] = None,
    gap: Gap = _DEFAULT_GAP,
    max_incidents: MaxIncidents = 10_000,
    home: Home = None,
    allow: Allow = None,
    notify_test: NotifyTest = False,
) -> None:
    """Group alerts and findings into incidents, from files or on Kafka."""
    notify_options.check_paths(files or ())
    if notify_test:
        notify_options.send_test_messages(has_store=bool(store_options.store))
        return
    if not files and not kafka_options.bootstrap:
        raise InputError("Name a file of alerts or findings (- is standard input), or Kafka with --bootstrap")
    limit_thread_pools()
    import flowsieve.alerts.allowlist as allowlists
    from flowsieve.alerts import parse_home_networks
    from flowsieve.common import Monitor
    from flowsieve.incidents import AggregationLimits, storage

    monitor = Monitor("incidents")
    limits = AggregationLimits(gap, max_incidents)
    home_networks = parse_home_networks(home)
    allowlist = allowlists.AllowList(allow, monitor) if allow else None  # the package loads numba on first use
    run_mode: RunMode = "files" if files else "kafka"
    with store_options.connect_client(run_mode) as store_client:
        store_sink = storage.StoreSink(store_client, run_mode, gap, monitor) if store_client else None
        sinks: list[Sink] = [store_sink] if store_sink else []
        sinks += sink_options.create_sinks(monitor, home_networks, allowlist, bool(files), store_client)
        lookup_arguments = _list_lookup_arguments(files, gap, kafka_options)
        if notification_sink := notify_options.create_sink(monitor, store_client, run_mode, lookup_arguments):
            sinks.append(notification_sink)
        if files:
            _aggregate_files(files, limits, home_networks, allowlist, sinks, store_sink)
            return
        from flowsieve.incidents import IncidentService, format_summary
        from flowsieve.kafka.repartition import PARTITIONER

        broker = kafka_options.create_broker({"partitioner": PARTITIONER})
        service = IncidentService(monitor, limits, home_networks, allowlist, sinks)
        run_service(service, broker, service_options, format_summary)
        for verdict in service.misfits.values():
            typer.echo(verdict.format_warning(), err=True)


def _list_lookup_arguments(files: list[str] | None, gap: int, kafka_options: OptionalKafkaOptions) -> list[str]:
    """Return the options with which `lookup` finds the incidents of this run without a store."""
    if not files:
        return ["--bootstrap", kafka_options.bootstrap or "", "--prefix", kafka_options.prefix]
    arguments = [word for path in files for word in ("--alerts", path)]
    return arguments if gap == _DEFAULT_GAP else [*arguments, "--gap", str(gap)]


def _aggregate_files(
    paths: list[str],
    limits: "AggregationLimits",
    home_networks: "NetworkSet",
    allowlist: "AllowList | None",
    sinks: "list[Sink]",
    store_sink: "StoreSink | None",
) -> None:
    from flowsieve.incidents import RecordFiles, aggregate_to_sinks
    from flowsieve.incidents.sinks import close_sinks

    gc.freeze()  # a collection would visit all the objects of the imports
    try:
        statistics = aggregate_to_sinks(RecordFiles(paths, store_sink), limits, home_networks, allowlist, sinks)
    except BrokenPipeError:  # as with `head`; the unranked sinks already have every incident
        close_sinks(sink for sink in sinks if not sink.requires_ranking)
        raise
    typer.echo(statistics.format_summary(), err=True)
    for verdict in statistics.verdicts.values():
        typer.echo(verdict.format_warning(), err=True)
    close_sinks(sinks)
