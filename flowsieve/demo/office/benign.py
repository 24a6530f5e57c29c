"""The office's ordinary traffic. Much of it is periodic, long-lived or failing, as attacks are."""

from typing import NamedTuple

import numpy as np
import polars as pl

from flowsieve.demo.office.network import (
    FILE_SERVER,
    INTERNET_CLIENT_PREFIX,
    MONITORING_SERVER,
    RESOLVER,
    SERVICE_PREFIX,
    WEB_SERVER,
    WEBSITE_PREFIX,
)
from flowsieve.demo.office.schedule import (
    DAY,
    DNS_QUERY,
    HOUR,
    MINUTE,
    concat_schedules,
    draw_periodic_times,
    schedule_flows,
    schedule_lookups,
)
from flowsieve.demo.profiles import BENIGN_LABEL, FlowProfile, format_addresses

_HTTPS = FlowProfile(BENIGN_LABEL, "tcp", "ssl", 443, 16, 170, 800, 0.09, 0.99, 0.08, spread=1.3)
_HTTP = FlowProfile(BENIGN_LABEL, "tcp", "http", 80, 10, 110, 700, 0.05, 0.99, 0.05)
_DOWNLOAD = FlowProfile(BENIGN_LABEL, "tcp", "ssl", 443, 40_000, 54, 1450, 0.001, 1, 0.03)
_UPLOAD = FlowProfile(BENIGN_LABEL, "tcp", "ssl", 443, 900, 1100, 60, 0.005, 1, 0.03)
_NTP = FlowProfile(BENIGN_LABEL, "udp", "ntp", 123, 1, 76, 76, 0.02, 0.98, 0, spread=0)
_TELEMETRY = FlowProfile(BENIGN_LABEL, "tcp", "ssl", 443, 10, 210, 420, 0.04, 0.995, 0.02, spread=0.4)
_MAIL_POLL = FlowProfile(BENIGN_LABEL, "tcp", "ssl", 993, 18, 110, 380, 0.05, 0.995, 0.02, spread=0.5)
_PUSH = FlowProfile(BENIGN_LABEL, "tcp", "ssl", 443, 600, 90, 120, 25, 1, 0.3, spread=0.5)
_FILE_SHARE = FlowProfile(BENIGN_LABEL, "tcp", "smb", 445, 120, 260, 700, 0.05, 0.995, 0.2, spread=1.5)
_SSH_SESSION = FlowProfile(BENIGN_LABEL, "tcp", "ssh", 22, 60, 100, 240, 0.4, 0.99, 0.03, spread=1.5)
_HEALTH_CHECK = FlowProfile(BENIGN_LABEL, "tcp", "http", 80, 5, 75, 130, 0.001, 1, 0, spread=0.1)
_BACKGROUND_PROBE = FlowProfile("Reconnaissance", "tcp", "-", 0, 1, 44, 40, 0.002, 0.3, 1)


class _SharedService(NamedTuple):
    """An external service that every workstation contacts every `interval` seconds, plus or minus `jitter` of that."""

    name: str
    address: str
    profile: FlowProfile
    interval: float
    jitter: float


_SHARED_SERVICES = (
    _SharedService("time.example.com", f"{SERVICE_PREFIX}10", _NTP, 1024, 0.001),
    _SharedService("telemetry.example.com", f"{SERVICE_PREFIX}11", _TELEMETRY, 15 * MINUTE, 0.05),
    _SharedService("updates.example.com", f"{SERVICE_PREFIX}12", _TELEMETRY, HOUR, 0.2),
    _SharedService("mail.example.com", f"{SERVICE_PREFIX}13", _MAIL_POLL, 10 * MINUTE, 0.01),
)
_PUSH_NAME = "push.example.com"
_PUSH_SERVER = f"{SERVICE_PREFIX}14"
_UPSTREAM_RESOLVER = f"{SERVICE_PREFIX}53"

_WEBSITE_COUNT = 250
_CDN_SITE_COUNT = 3
"""The most popular sites are a content delivery network, with many generated host names."""
_CDN_NAME_COUNT = 400
_HTTP_SITE_STRIDE = 8
"""One site in this many has no TLS."""
_MEAN_CONNECTIONS_PER_VISIT = 4
_CACHE_MISS_PROBABILITY = 0.2
_LOOKUP_LEAD_SECONDS = 0.05

_SCANNER_COUNT = 25
_SCANNED_PORTS = (21, 22, 23, 25, 445, 1433, 3306, 3389, 5900, 8080)


def schedule_routine_traffic(rng: np.random.Generator, workstations: pl.Series) -> pl.DataFrame:
    """Return the schedule of everything except browsing and the planted attacks."""
    health_check_times = draw_periodic_times(rng, 0, DAY, 2 * MINUTE, 0.002)
    return concat_schedules(
        [
            *(_schedule_shared_service(rng, workstations, service) for service in _SHARED_SERVICES),
            _schedule_push_connections(rng, workstations),
            _schedule_occasional_flows(rng, _FILE_SHARE, workstations, FILE_SERVER, flows_per_client=30),
            _schedule_occasional_flows(rng, _SSH_SESSION, workstations.head(3), WEB_SERVER, flows_per_client=12),
            _schedule_occasional_flows(rng, _DOWNLOAD, workstations, f"{WEBSITE_PREFIX}1", flows_per_client=2),
            _schedule_occasional_flows(rng, _UPLOAD, workstations, f"{WEBSITE_PREFIX}5", flows_per_client=5),
            _schedule_occasional_flows(
                rng, _HTTPS, format_addresses(INTERNET_CLIENT_PREFIX, np.arange(100, 250)), WEB_SERVER, 8
            ),
            schedule_flows(_HEALTH_CHECK, health_check_times, MONITORING_SERVER, WEB_SERVER),
            _schedule_background_scans(rng),
        ]
    )


def schedule_steady_browsing(
    rng: np.random.Generator, workstations: pl.Series, flow_count: int, seconds: float
) -> pl.DataFrame:
    """Return a schedule of `flow_count` flows of visits, spread evenly over `seconds`.

    The sites are equally popular and the resolver has them cached, so that no one server sees a flood at a high rate.
    """
    visits = schedule_browsing(rng, workstations, flow_count, zipf_exponent=0, cache_miss_probability=0)
    return visits.with_columns(pl.col("start") % seconds)


def schedule_browsing(
    rng: np.random.Generator,
    workstations: pl.Series,
    flow_count: int,
    zipf_exponent: float = 1,
    cache_miss_probability: float = _CACHE_MISS_PROBABILITY,
) -> pl.DataFrame:
    """Return a schedule of exactly `flow_count` flows of visits to websites, whose popularity follows Zipf's law.

    A visit is a lookup, the resolver's own query on a cache miss, and a burst of connections.
    """
    visit_count = flow_count // 2 + 1  # enough, because a visit has at least two flows
    connection_counts = rng.geometric(1 / _MEAN_CONNECTIONS_PER_VISIT, visit_count)
    is_cache_miss = rng.random(visit_count) < cache_miss_probability
    visit_count = int(np.searchsorted((1 + is_cache_miss + connection_counts).cumsum(), flow_count)) + 1

    popularity = 1 / np.arange(1, _WEBSITE_COUNT + 1) ** zipf_exponent
    site_numbers = 1 + rng.choice(_WEBSITE_COUNT, visit_count, p=popularity / popularity.sum())
    addresses = format_addresses(WEBSITE_PREFIX, site_numbers)
    clients = workstations.gather(rng.integers(len(workstations), size=visit_count))
    times = _draw_working_times(rng, visit_count)
    lookups = schedule_lookups(times - _LOOKUP_LEAD_SECONDS, clients, _draw_site_names(rng, site_numbers), addresses)
    upstream_lookups = lookups.filter(is_cache_miss[:visit_count]).with_columns(
        pl.col("start") + DNS_QUERY.packet_interval_seconds / 10,
        source=pl.lit(RESOLVER),
        destination=pl.lit(_UPSTREAM_RESOLVER),
    )
    schedules = [lookups, upstream_lookups]
    visit_indices = np.repeat(np.arange(visit_count), connection_counts[:visit_count])
    is_http = site_numbers[visit_indices] % _HTTP_SITE_STRIDE == 0
    for profile, indices in ((_HTTP, visit_indices[is_http]), (_HTTPS, visit_indices[~is_http])):
        start_seconds = times[indices] + rng.exponential(1.5, len(indices))
        schedules.append(schedule_flows(profile, start_seconds, clients.gather(indices), addresses.gather(indices)))
    return concat_schedules(schedules).head(flow_count)


def _draw_site_names(rng: np.random.Generator, site_numbers: np.ndarray) -> pl.Series:
    cdn_names = pl.Series([f"e{rng.bytes(4).hex()}.cdn.example" for _ in range(_CDN_NAME_COUNT)])
    site_names = "www.site" + pl.Series(site_numbers).cast(pl.String) + ".example"
    drawn_cdn_names = cdn_names.gather(rng.integers(_CDN_NAME_COUNT, size=len(site_numbers)))
    return drawn_cdn_names.zip_with(pl.Series(site_numbers <= _CDN_SITE_COUNT), site_names)


def _draw_working_times(rng: np.random.Generator, count: int) -> np.ndarray:
    """Return seconds after midnight, with a peak in the morning and one in the afternoon."""
    return (rng.normal(rng.choice([10.3, 15], count), 1.3) * HOUR).clip(HOUR, DAY - HOUR)


def _schedule_occasional_flows(
    rng: np.random.Generator, profile: FlowProfile, clients: pl.Series, server: str, flows_per_client: int
) -> pl.DataFrame:
    flow_count = flows_per_client * len(clients)
    sources = clients.gather(rng.integers(len(clients), size=flow_count))
    return schedule_flows(profile, _draw_working_times(rng, flow_count), sources, server)


def _schedule_shared_service(
    rng: np.random.Generator, workstations: pl.Series, service: _SharedService
) -> pl.DataFrame:
    times_by_host = [draw_periodic_times(rng, 1, DAY, service.interval, service.jitter) for _ in workstations]
    sources = workstations.gather(np.repeat(np.arange(len(workstations)), [len(times) for times in times_by_host]))
    lookup_times = np.array([times[0] for times in times_by_host]) - _LOOKUP_LEAD_SECONDS
    return concat_schedules(
        [
            schedule_lookups(lookup_times, workstations, service.name, service.address),
            schedule_flows(service.profile, np.concatenate(times_by_host), sources, service.address),
        ]
    )


def _schedule_push_connections(rng: np.random.Generator, workstations: pl.Series) -> pl.DataFrame:
    """Each workstation holds one connection open for the working day."""
    start_seconds = rng.uniform(7 * HOUR, 9.5 * HOUR, len(workstations))
    connections = schedule_flows(_PUSH, start_seconds, workstations, _PUSH_SERVER)
    return concat_schedules(
        [
            schedule_lookups(start_seconds - _LOOKUP_LEAD_SECONDS, workstations, _PUSH_NAME, _PUSH_SERVER),
            connections.with_columns(duration=rng.uniform(7 * HOUR, 11 * HOUR, len(workstations))),
        ]
    )


def _schedule_background_scans(rng: np.random.Generator) -> pl.DataFrame:
    """Each scanner probes the web server's closed ports for a few seconds."""
    scanner_indices = np.repeat(np.arange(_SCANNER_COUNT), rng.geometric(1 / 8, _SCANNER_COUNT))
    probe_count = len(scanner_indices)
    start_seconds = rng.uniform(0, DAY - MINUTE, _SCANNER_COUNT)[scanner_indices] + rng.uniform(0, 20, probe_count)
    scanners = format_addresses(INTERNET_CLIENT_PREFIX, scanner_indices + 1)
    probes = schedule_flows(_BACKGROUND_PROBE, start_seconds, scanners, WEB_SERVER)
    return probes.with_columns(port=rng.choice(_SCANNED_PORTS, probe_count))
