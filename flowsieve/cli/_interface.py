"""The --interface option of `analyze` and `replay`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

if TYPE_CHECKING:
    from flowsieve.flows.sources.capture import LiveCapture


def _reject_repetition(names: list[str] | None) -> list[str] | None:
    """An option with a single value would silently ignore all but the last name."""
    if names and len(names) > 1:
        raise typer.BadParameter("name one interface; for several, use `any` or run a process for each")
    return names


Interface = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        callback=_reject_repetition,
        help="Capture live traffic on this network interface, until stopped. Needs CAP_NET_RAW.",
    ),
]
"""Has at most one name."""


def create_capture(name: str, tunnel_endpoint: list[str] | None, omit_own_connections: bool = False) -> "LiveCapture":
    """Return the capture for the values of --interface and --tunnel-endpoint."""
    from flowsieve.flows.sources import capture

    meter = replace(capture.LIVE_METER_SETTINGS, tunnel_endpoints=capture.parse_tunnel_endpoints(tunnel_endpoint))
    return capture.LiveCapture(name, capture.CaptureSettings(meter, omit_own_connections=omit_own_connections))
