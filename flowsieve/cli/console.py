"""`flowsieve console`"""

import gc
import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from flowsieve.cli._registration import accept_settings
from flowsieve.cli._service import handle_stop_signals, limit_thread_pools
from flowsieve.common import InputError, require_extra

log = logging.getLogger(__name__)


@accept_settings
def run_command(
    store: Annotated[
        str,
        Option(metavar="FILE|URL", help="The SQLite file or postgresql:// URL that `incidents` or `analyze` fills."),
    ],
    listen: Annotated[
        str,
        Option(
            metavar="HOST:PORT",
            help="Where to listen; port 0 selects a free one. Beyond loopback, a password or token is required.",
        ),
    ] = "127.0.0.1:8080",
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A host name by which the console is reached. Repeatable.")
    ] = None,
    password_file: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            readable=False,
            help="A file with the password for signing in. [default: FLOWSIEVE_CONSOLE_PASSWORD]",
        ),
    ] = None,
    token_file: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            readable=False,
            help="A file with the bearer token for the API. [default: FLOWSIEVE_CONSOLE_TOKEN]",
        ),
    ] = None,
    create_store: Annotated[
        bool, Option("--create-store", help="Create a missing SQLite file, to start before the service that fills it.")
    ] = False,
) -> None:
    """Serve the web console and the JSON API for a store."""
    require_extra("console", "The console")
    limit_thread_pools()
    from flowsieve.console import ConsoleServer, ConsoleSettings, parse_listen_address, read_secret
    from flowsieve.store import get_store_path, is_store_url, open_store

    host, port = parse_listen_address(listen)
    settings = ConsoleSettings(
        host=host,
        port=port,
        allowed_hosts=tuple(name.strip() for names in allow_host or () for name in names.split(",") if name.strip()),
        password=read_secret("password", password_file),
        token=read_secret("token", token_file),
    )
    if not (create_store or is_store_url(store) or get_store_path(store).exists()):
        raise InputError(
            f"There is no store at {store}; `analyze` or `incidents` creates one with --store. "
            "To start the console before them, pass --create-store"
        )
    with open_store(store, create=create_store) as opened_store:
        server = ConsoleServer(opened_store, settings)
        handle_stop_signals(server.request_stop)
        gc.freeze()  # a full collection of the start-up objects would delay a request
        with server:
            log.info("Console at %s for %s", server.url, opened_store.name)
            if settings.allowed_hosts and not settings.secrets:
                log.warning("No password is set, so anyone who reaches the console through a proxy has full access")
            server.wait_until_stopped()
