"""The simulated office's addresses. Every external one is in a documentation range of RFC 5737."""

import numpy as np
import polars as pl

from flowsieve.demo.profiles import format_addresses

RESOLVER = "10.0.0.2"
FILE_SERVER = "10.0.0.3"
WEB_SERVER = "10.0.0.4"
MONITORING_SERVER = "10.0.0.5"
SERVER_PREFIX = "10.0.0."

SERVICE_PREFIX = "192.0.2."
"""Services that the whole office uses have host numbers below 100, and the attacker's servers the others."""
WEBSITE_PREFIX = "198.51.100."
INTERNET_CLIENT_PREFIX = "203.0.113."
"""Scanners have host numbers below 100, and the web server's visitors the others."""

_WORKSTATIONS_PER_SUBNET = 200
_FIRST_WORKSTATION_NUMBER = 10


def list_workstations(workstation_count: int) -> pl.Series:
    """Return `workstation_count` addresses, from 10.0.1.10 upwards."""
    subnet_indices, host_indices = np.divmod(np.arange(workstation_count), _WORKSTATIONS_PER_SUBNET)
    return format_addresses("10.0.", subnet_indices + 1) + format_addresses(
        ".", host_indices + _FIRST_WORKSTATION_NUMBER
    )
