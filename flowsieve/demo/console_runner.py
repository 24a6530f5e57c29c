"""The demo with the console: every service and an endless feed, in one process. It needs the `console` extra."""

import os
import sys
import threading
import time
import webbrowser
from contextlib import ExitStack
from dataclasses import replace

from flowsieve.common import InputError, Monitor
from flowsieve.console import ConsoleServer, ConsoleSettings
from flowsieve.demo.feed import TrafficFeed
from flowsieve.demo.services import (
    MAX_BACKLOG,
    OUTPUT_TOPICS,
    DemoOptions,
    DemoSetup,
    get_counter,
    prepare_demo,
    raise_service_errors,
    run_services,
)
from flowsieve.incidents import AggregationLimits, IncidentService
from flowsieve.incidents.sinks import TopicSink
from flowsieve.incidents.storage import StoreClient, StoreSink
from flowsieve.kafka import build_retention_settings
from flowsieve.kafka.consumer import ConsumerLoop
from flowsieve.kafka.repartition import PARTITIONER
from flowsieve.router.summaries import SummaryScheduler, SummaryService
from flowsieve.store import Store

_FLOW_RATE = 100
_STORE_RETENTION_DAYS = 1
_TOPIC_SETTINGS = build_retention_settings(retention_ms=3_600_000, retention_bytes=50 << 20)
_BACKLOG_POLL_INTERVAL = 0.02
_MAX_BACKLOG_WAIT = 30
"""Seconds after which the feed continues regardless, so that a miscounted message cannot stall it."""
_BROWSER_VARIABLES = ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")


def run_console_demo(options: DemoOptions) -> None:
    """Train, then feed traffic through the services into a temporary store, and serve the console.

    It ends only by an exception, normally KeyboardInterrupt, and then stops every service and deletes its files.
    """
    with ExitStack() as stack:
        setup = stack.enter_context(prepare_demo(options, _TOPIC_SETTINGS))
        store_client = stack.enter_context(StoreClient(setup.directory / "store.db", _STORE_RETENTION_DAYS))
        store_client.connect()
        incident_service = _create_incident_service(setup, store_client)
        incident_broker = replace(setup.broker, properties={"partitioner": PARTITIONER})
        loops = [ConsumerLoop(service, setup.broker) for service in (setup.detector, setup.router)]
        if options.summarizer:
            scheduler = stack.enter_context(SummaryScheduler(options.summarizer))
            loops.append(ConsumerLoop(SummaryService(scheduler, Monitor("router")), setup.broker))
        futures = stack.enter_context(run_services([*loops, ConsumerLoop(incident_service, incident_broker)]))
        raise_service_errors(futures)

        url = _start_console(store_client.get_store(), stack).url
        print(f"The console is at {url}")
        print(f"It shows {setup.traffic.description}, which keeps flowing. Ctrl-C stops the demo and deletes its data.")
        _open_browser(url)

        feed = TrafficFeed(setup.broker, _FLOW_RATE)
        if setup.traffic.office_day:
            progress = feed.send_office(setup.directory)
        else:
            progress = feed.send_loop(setup.traffic.replay_path, setup.traffic.read_options)
        stack.callback(progress.close)
        stack.callback(feed.stop)
        for _ in progress:
            deadline = time.monotonic() + _MAX_BACKLOG_WAIT
            raise_service_errors(futures)
            while _get_backlog(feed, setup, incident_service) > MAX_BACKLOG and time.monotonic() < deadline:
                time.sleep(_BACKLOG_POLL_INTERVAL)


def _create_incident_service(setup: DemoSetup, store_client: StoreClient) -> IncidentService:
    monitor = Monitor("incidents")
    limits = AggregationLimits()
    sinks = [TopicSink("native"), StoreSink(store_client, "kafka", limits.gap, monitor)]
    return IncidentService(monitor, limits, setup.behavior.home_networks, None, sinks)


def _start_console(store: Store, stack: ExitStack) -> ConsoleServer:
    """Serve on the console's default loopback port, or on any free one if that is in use."""
    try:
        return stack.enter_context(ConsoleServer(store, ConsoleSettings()))
    except InputError:
        return stack.enter_context(ConsoleServer(store, ConsoleSettings(port=0)))


def _open_browser(url: str) -> None:
    """Without a desktop, `webbrowser` would start a text browser in this terminal. Some launchers block until exit."""
    if sys.platform in ("darwin", "win32") or any(map(os.environ.get, _BROWSER_VARIABLES)):
        threading.Thread(target=webbrowser.open, args=[url], name="browser", daemon=True).start()


def _get_backlog(feed: TrafficFeed, setup: DemoSetup, incident_service: IncidentService) -> int:
    """Return the count of unread messages of the detector or of the incident service, whichever is greater."""
    unread_flow_count = feed.sent_record_count - get_counter(setup.detector, "messages_in")
    output_count = sum(
        get_counter(service, "messages_out", topic=topic)
        for service in (setup.detector, setup.router)
        for topic in OUTPUT_TOPICS
    )
    return max(unread_flow_count, output_count - get_counter(incident_service, "messages_in"))
