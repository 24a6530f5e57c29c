"""The attacks that are planted in the office's day: one for each category of finding, on four workstations."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from flowsieve.demo.office.network import (
    FILE_SERVER,
    INTERNET_CLIENT_PREFIX,
    RESOLVER,
    SERVER_PREFIX,
    SERVICE_PREFIX,
    WEB_SERVER,
)
from flowsieve.demo.office.schedule import (
    DAY,
    HOUR,
    MINUTE,
    concat_schedules,
    draw_periodic_times,
    schedule_flows,
    schedule_lookups,
)
from flowsieve.demo.profiles import FlowProfile, format_addresses
from flowsieve.records import FindingCategory

LISTED_ADDRESS = f"{SERVICE_PREFIX}166"
"""The address that the simulated indicator list contains."""
_BEACON_SERVER = f"{SERVICE_PREFIX}101"
_BEACON_NAME = "sync.example.org"
_SHELL_SERVER = f"{SERVICE_PREFIX}122"
_EXFILTRATION_SERVER = f"{SERVICE_PREFIX}143"
_FLOOD_VICTIM = f"{SERVICE_PREFIX}180"
_TUNNEL_DOMAIN = "example.net"

_CHECK_IN = FlowProfile("Backdoor", "tcp", "ssl", 443, 14, 120, 260, 0.15, 0.99, 0.03, spread=0.4)
_REMOTE_SHELL = FlowProfile("Backdoor", "tcp", "-", 8443, 5000, 140, 90, 5, 1, 0, spread=0.3)
_PAYLOAD_DOWNLOAD = FlowProfile("Exploits", "tcp", "http", 80, 60, 70, 1200, 0.02, 1, 0)
_PROBE = FlowProfile("Reconnaissance", "tcp", "-", 0, 1, 44, 40, 0.001, 0.1, 0.95, spread=0.3)
_LOGIN_ATTEMPT = FlowProfile("Brute force", "tcp", "ssh", 22, 16, 115, 160, 0.1, 1, 0.05, spread=0.15)
_LOGIN_SESSION = FlowProfile("Brute force", "tcp", "ssh", 22, 2500, 100, 400, 0.3, 1, 0, spread=0.3)
_SYN = FlowProfile("DoS", "tcp", "-", 80, 1, 60, 40, 0.02, 0.05, 1, spread=0.3)
_BULK_UPLOAD = FlowProfile("Exfiltration", "tcp", "ssl", 443, 40_000, 1400, 52, 0.0005, 1, 0, spread=0.3)
_TUNNEL_QUERY = FlowProfile("Exfiltration", "udp", "dns", 53, 1, 110, 190, 0.05, 0.995, 0, spread=0.5)

_SCANNED_PORTS = (22, 445, 3389)
_LOGIN_ATTEMPT_COUNT = 400
_FLOOD_FLOW_COUNT = 8000
_FLOOD_SECONDS = 20
_UPLOAD_COUNT = 30
_TUNNEL_QUERY_COUNT = 1200
_TUNNEL_BYTES_PER_QUERY = 28
_REPEATED_ATTACK_SECONDS = 5 * MINUTE
_OUTSIDE_ATTACK_INTERVAL_MINUTES = 3
_OUTSIDE_ATTACKER_NUMBERS = (30, 100)


class PlantedBehavior(NamedTuple):
    """What a detector should report: `host` shows `category` towards `peer`, which is an address, range or domain."""

    category: FindingCategory
    host: str
    peer: str


_Attack = tuple[PlantedBehavior, pl.DataFrame]


def schedule_attacks(rng: np.random.Generator, workstations: pl.Series) -> tuple[list[PlantedBehavior], pl.DataFrame]:
    """Compromise four of `workstations`, and return what they do and its schedule."""
    intruder, uploader, tunneler, bot = workstations.gather(rng.choice(len(workstations), 4, replace=False))
    attacks = [
        _schedule_beacon(rng, intruder),
        _schedule_scan(rng, intruder),
        _schedule_brute_force(rng, intruder),
        _schedule_long_connection(rng, uploader),
        _schedule_exfiltration(rng, uploader),
        _schedule_listed_contact(rng, tunneler),
        _schedule_dns_tunnel(rng, tunneler),
        _schedule_flood(rng, bot),
    ]
    return [behavior for behavior, _ in attacks], concat_schedules([schedule for _, schedule in attacks])


def schedule_continued_attacks(
    rng: np.random.Generator, planted_behaviors: Sequence[PlantedBehavior], minute_index: int
) -> pl.DataFrame:
    """Return the attacks that begin in one minute after the day. `start` counts from the beginning of that minute.

    The beacon checks in, and the compromised hosts take turns to repeat the beginning of an attack. Every few
    minutes, an outside address starts to guess the web server's SSH password, without success.
    """
    hosts = {behavior.category: behavior.host for behavior in planted_behaviors}
    repeatable_attacks = (
        (_schedule_scan, hosts["Scan"]),
        (_schedule_listed_contact, hosts["Indicator"]),
        (_schedule_exfiltration, hosts["Exfiltration"]),
        (_schedule_dns_tunnel, hosts["DNS tunnel"]),
        (_schedule_flood, hosts["Flood"]),
    )
    schedule_attack, host = repeatable_attacks[minute_index % len(repeatable_attacks)]
    attacks = [schedule_attack(rng, host)[1]]
    if minute_index % _OUTSIDE_ATTACK_INTERVAL_MINUTES == 0:
        attacker = f"{INTERNET_CLIENT_PREFIX}{rng.integers(*_OUTSIDE_ATTACKER_NUMBERS)}"
        attacks.append(_schedule_brute_force(rng, attacker)[1].with_columns(destination=pl.lit(WEB_SERVER)))
    start = pl.col("start")
    beginnings = [
        attack.with_columns(start - start.min()).filter(start < _REPEATED_ATTACK_SECONDS) for attack in attacks
    ]
    check_in = schedule_flows(_CHECK_IN, rng.uniform(0.45, 0.55, 1) * MINUTE, hosts["Beacon"], _BEACON_SERVER)
    return concat_schedules([check_in, *beginnings])


def _draw_start(rng: np.random.Generator, hour: int) -> float:
    return (hour + rng.random()) * HOUR


def _schedule_beacon(rng: np.random.Generator, host: str) -> _Attack:
    times = draw_periodic_times(rng, _draw_start(rng, 8), DAY, MINUTE, jitter=0.1)
    lookups = schedule_lookups(times[::60] - 0.05, host, _BEACON_NAME, _BEACON_SERVER)
    check_ins = schedule_flows(_CHECK_IN, times, host, _BEACON_SERVER)
    return PlantedBehavior("Beacon", host, _BEACON_SERVER), concat_schedules([lookups, check_ins])


def _schedule_scan(rng: np.random.Generator, host: str) -> _Attack:
    host_numbers = np.repeat(np.arange(1, 255), len(_SCANNED_PORTS))
    times = _draw_start(rng, 11) + rng.exponential(0.1, len(host_numbers)).cumsum()
    probes = schedule_flows(_PROBE, times, host, format_addresses(SERVER_PREFIX, host_numbers))
    ports = np.resize(_SCANNED_PORTS, len(host_numbers))
    return PlantedBehavior("Scan", host, f"{SERVER_PREFIX}0/24"), probes.with_columns(port=ports)


def _schedule_brute_force(rng: np.random.Generator, host: str) -> _Attack:
    """The last attempt succeeds, and becomes a long session."""
    times = _draw_start(rng, 13) + rng.uniform(1, 4, _LOGIN_ATTEMPT_COUNT).cumsum()
    attempts = schedule_flows(_LOGIN_ATTEMPT, times[:-1], host, FILE_SERVER)
    session = schedule_flows(_LOGIN_SESSION, times[-1:], host, FILE_SERVER)
    return PlantedBehavior("Brute force", host, FILE_SERVER), concat_schedules([attempts, session])


def _schedule_long_connection(rng: np.random.Generator, host: str) -> _Attack:
    shell = schedule_flows(_REMOTE_SHELL, np.array([_draw_start(rng, 5)]), host, _SHELL_SERVER)
    return PlantedBehavior("Long connection", host, _SHELL_SERVER), shell.with_columns(duration=17.0 * HOUR)


def _schedule_exfiltration(rng: np.random.Generator, host: str) -> _Attack:
    times = _draw_start(rng, 20) + rng.uniform(30, 120, _UPLOAD_COUNT).cumsum()
    uploads = schedule_flows(_BULK_UPLOAD, times, host, _EXFILTRATION_SERVER)
    return PlantedBehavior("Exfiltration", host, _EXFILTRATION_SERVER), uploads


def _schedule_listed_contact(rng: np.random.Generator, host: str) -> _Attack:
    times = _draw_start(rng, 9) + rng.uniform(1, 30, 3).cumsum()
    downloads = schedule_flows(_PAYLOAD_DOWNLOAD, times, host, LISTED_ADDRESS)
    return PlantedBehavior("Indicator", host, LISTED_ADDRESS), downloads


def _schedule_dns_tunnel(rng: np.random.Generator, host: str) -> _Attack:
    """The queries go through the office's resolver, so their flows have no unusual destination."""
    times = _draw_start(rng, 10) + rng.exponential(15, _TUNNEL_QUERY_COUNT).cumsum()
    names = pl.Series([f"{rng.bytes(_TUNNEL_BYTES_PER_QUERY).hex()}.t.{_TUNNEL_DOMAIN}" for _ in times])
    queries = schedule_flows(_TUNNEL_QUERY, times, host, RESOLVER).with_columns(query=names, query_type=pl.lit("TXT"))
    return PlantedBehavior("DNS tunnel", host, _TUNNEL_DOMAIN), queries


def _schedule_flood(rng: np.random.Generator, host: str) -> _Attack:
    times = _draw_start(rng, 16) + rng.uniform(0, _FLOOD_SECONDS, _FLOOD_FLOW_COUNT)
    return PlantedBehavior("Flood", host, _FLOOD_VICTIM), schedule_flows(_SYN, times, host, _FLOOD_VICTIM)
