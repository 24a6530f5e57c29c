"""The options that send notifications, for `incidents` and `analyze`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from flowsieve.cli._alerts import Severity
from flowsieve.common import FlowsieveError, InputError, require_extra

if TYPE_CHECKING:
    from flowsieve.common import Monitor
    from flowsieve.incidents.sinks import Destination, Sink
    from flowsieve.incidents.storage import RunMode, StoreClient

NotifyTest = Annotated[bool, Option("--notify-test", help="Send a test message to each --notify URL, and exit.")]

_FOLLOW_STORE_NAME = "notifications.db"
_PLAIN_ARGUMENT = re.compile(r"[\w./:,-]{1,200}", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class NotifyOptions:
    """The option group that selects the destinations of readable messages."""

    notify: Annotated[
        list[str] | None,
        Option(
            metavar="URL",
            envvar="FLOWSIEVE_NOTIFY",
            help="Tell this Apprise URL (Slack, Teams, Discord, e-mail...) of serious incidents; repeatable.",
        ),
    ] = None
    notify_severity: Annotated[
        Severity, Option(envvar="FLOWSIEVE_NOTIFY_SEVERITY", help="The minimum severity to notify.")
    ] = "medium"
    notify_replays: Annotated[
        bool,
        Option("--notify-replays", envvar="FLOWSIEVE_NOTIFY_REPLAYS", help="Also notify of replayed traffic."),
    ] = False
    console_url: Annotated[
        str | None,
        Option(
            metavar="URL",
            envvar="FLOWSIEVE_CONSOLE_URL",
            help="The console that notifications link to. [default: http://127.0.0.1:8080 with --store]",
        ),
    ] = None

    def create_sink(
        self,
        monitor: "Monitor",
        store_client: "StoreClient | None",
        run_mode: "RunMode",
        lookup_arguments: Sequence[str] = (),
    ) -> "Sink | None":
        """Return the sink, or None without --notify.

        Args:
            monitor: Receives the metrics.
            store_client: The store, if there is one.
            run_mode: It decides how the sink's state survives a restart, and whether a full queue blocks.
            lookup_arguments: The options with which `lookup` finds this run's incidents, if there is no console.

        Raises:
            InputError: A URL is invalid, or Apprise is not installed.
        """
        if not self.notify:
            return None
        destinations = self._create_destinations()
        from flowsieve.incidents import sinks

        arguments = " ".join(text if _PLAIN_ARGUMENT.fullmatch(text) else "..." for text in lookup_arguments)
        composer = sinks.MessageComposer(self._resolve_console_url(has_store=store_client is not None), arguments)
        rules = sinks.NotificationRules(self.notify_severity, self.notify_replays, backpressure=run_mode == "files")
        if store_client is None and run_mode == "follow":
            store_client = _create_follow_store_client()
        sink = sinks.NotificationSink(destinations, rules, composer, monitor, store_client)
        if run_mode != "kafka":
            sink.resume_from_store()
        return sink

    def check_paths(self, paths: Sequence[str]) -> None:
        """Raise InputError for a second URL after one --notify, which an error about a missing file would quote."""
        if self.notify and any("://" in path for path in paths):
            raise InputError("An input path is a URL; repeat --notify before each URL")

    def send_test_messages(self, has_store: bool) -> None:
        """Send one message to each URL, and print each result. Raise FlowsieveError unless all were delivered."""
        if not self.notify:
            raise InputError("--notify-test needs --notify URL, or FLOWSIEVE_NOTIFY")
        destinations = self._create_destinations()
        from flowsieve.incidents.sinks import DeliveryError, MessageComposer

        message = MessageComposer(self._resolve_console_url(has_store)).compose_test_message()
        failed_names = []
        for destination in destinations:
            try:
                failure = None if destination.send_message(message) else "only some of the recipients accepted it"
            except DeliveryError as error:
                failure = str(error)
            typer.echo(f"{destination.name}: {f'not delivered: {failure}' if failure else 'delivered'}")
            if failure:
                failed_names.append(destination.name)
        if failed_names:
            raise FlowsieveError(f"The test message did not reach {', '.join(failed_names)}")

    def _create_destinations(self) -> "list[Destination]":
        require_extra("console", "--notify")
        from flowsieve.incidents.sinks import create_destinations

        return create_destinations(self.notify or ())

    def _resolve_console_url(self, has_store: bool) -> str | None:
        """Return the base of the links, or None if there is no console to link to."""
        from flowsieve.common.http import parse_console_url

        return parse_console_url(self.console_url) if self.console_url or has_store else None


def _create_follow_store_client() -> "StoreClient":
    """Return a store for the delivered messages alone. A restarted --follow rereads its logs, and would repeat them."""
    from flowsieve.common import get_default_state_directory
    from flowsieve.incidents.storage import StoreClient

    state_directory = get_default_state_directory()
    with suppress(OSError):  # the sink logs a warning, and notifies without the file
        state_directory.mkdir(parents=True, exist_ok=True)
    return StoreClient(state_directory / _FOLLOW_STORE_NAME)
