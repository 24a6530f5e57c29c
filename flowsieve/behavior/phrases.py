"""The phrases of a finding's summary."""

import numpy as np

from flowsieve.behavior.addresses import format_address
from flowsieve.behavior.findings import get_protocol_name
from flowsieve.behavior.window import Window


def format_service(pair: np.void) -> str:
    """Return the port and protocol of `pair`, such as `443/tcp` or `icmp`."""
    return f"{pair['port']}/{get_protocol_name(pair)}" if pair["port"] else get_protocol_name(pair)


def format_destination(window: Window, pair: np.void) -> str:
    """Return the destination of `pair`, followed by its first name if it has one."""
    names = window.directory.get_names(int(pair["dst_key"]))
    return format_address(pair["dst"]) + (f" ({names[0]})" if names else "")


def format_prevalence(host_count: int) -> str:
    """Return how many local hosts use a destination, as a clause."""
    return f"{host_count:,} local hosts use it" if host_count > 1 else "no other local host uses it"
