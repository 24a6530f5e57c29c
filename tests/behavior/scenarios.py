"""Seeded, simulated traffic for the behavior detectors' tests and benchmarks.

`Traffic` records connections as Zeek would log them. attacks/ and scenarios_benign.py build on it. They
describe real tools and networks, and deliberately use nothing from `flowsieve.behavior`.
"""

import ipaddress
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

START_TIME = 1_767_571_200.0
"""Monday, 5 January 2026, 00:00 UTC. The `time` parameters of this module are seconds after it."""
MINUTE = 60
HOUR = 3600
DAY = 24 * HOUR
HOME_NETWORKS = ("10.0.0.0/8", "2001:db8::/32")
SEGMENT_BYTES = 1400
BASE32_ALPHABET = "abcdefghijklmnopqrstuvwxyz234567"

_PUBLIC_FIRST_OCTETS = (*range(23, 100), *range(128, 169), *range(173, 192), *range(199, 203))
_TRANSPORT_HEADER_BYTES = {"tcp": 32, "udp": 8, "icmp": 8}


class Flow(NamedTuple):
    """One connection. `state` and `history` are Zeek's, and `src_bytes` and `dst_bytes` count IP bytes."""

    time: float
    src_ip: str
    src_port: int
    dst_ip: str
    dst_port: int
    proto: str
    state: str
    history: str
    duration: float
    src_packets: int
    dst_packets: int
    src_payload: int
    dst_payload: int
    src_bytes: int
    dst_bytes: int

    @property
    def end_time(self) -> float:
        return self.time + self.duration


class Query(NamedTuple):
    """One DNS query. `answers` holds only addresses."""

    time: float
    src_ip: str
    dst_ip: str
    name: str
    query_type: str
    answers: tuple[str, ...]


@dataclass(frozen=True)
class Expected:
    """The finding that an attack must cause. An attribute that is None is not checked.

    Attributes:
        flows: The number of simulated flows, or of DNS queries, that make up the attack.
        measurements: The simulated value of each measurement, as a number or as `(minimum, maximum)`.
        start_time: When the attack begins, if it must be reported within `deadline` seconds of that.
    """

    category: str
    src_ip: str | None = None
    dst_ip: str | None = None
    dst_port: int | None = None
    flows: int | None = None
    measurements: Mapping[str, float | tuple[float, float]] = field(default_factory=dict)
    spoofable: bool | None = None
    min_severity: str = "medium"
    start_time: float | None = None
    deadline: float | None = None


class Traffic:
    """The flows and DNS queries of one simulated network.

    Args:
        seed: Determines every random choice.
        ip_version: 4 or 6.
        site: From 0 to 255. Networks of different sites share no home address.
    """

    def __init__(self, seed: int | str = 0, ip_version: int = 4, site: int = 0) -> None:
        self.random = random.Random(seed)
        self.ip_version = ip_version
        self.site = site
        self.flows: list[Flow] = []
        self.queries: list[Query] = []
        self.indicators: list[str] = []
        self.resolver_ip = self.get_home_ip(53, subnet=0)
        self._next_port = 0

    def sort_records(self) -> None:
        """Put the records in the order in which a sensor logs them: a flow when it ends."""
        self.flows.sort(key=lambda flow: flow.end_time)
        self.queries.sort()

    def get_home_ip(self, host: int, subnet: int = 1) -> str:
        """Return the address of `host`, from 1 to 254, in one of the home network's subnets."""
        if self.ip_version == 4:
            return f"10.{self.site}.{subnet}.{host}"
        return str(ipaddress.ip_address(f"2001:db8:{self.site:x}:{subnet:x}::{host:x}"))

    def create_remote_ip(self) -> str:
        """Return a random public address."""
        bits = self.random.getrandbits(64)
        if self.ip_version == 4:
            first_octet = _PUBLIC_FIRST_OCTETS[(bits >> 32) % len(_PUBLIC_FIRST_OCTETS)]
            return f"{first_octet}.{bits & 255}.{bits >> 8 & 255}.{(bits >> 16) % 254 + 1}"
        return f"2a0{bits & 7}:{bits >> 8 & 0xFFFF | 1:x}:{bits >> 24 & 0xFFFF | 1:x}::{bits >> 40 & 0xFFFF | 1:x}"

    def create_remote_ips(self, count: int) -> list[str]:
        return [self.create_remote_ip() for _ in range(count)]

    def vary_value(self, value: float, share: float = 0.1) -> float:
        """Return `value` changed at random by up to `share` of itself."""
        return value * self.random.uniform(1 - share, 1 + share)

    def sample_lognormal(self, median: float, sigma: float = 1.0) -> float:
        return self.random.lognormvariate(math.log(median), sigma)

    def generate_poisson_times(self, mean_gap: float, start: float, end: float) -> Iterator[float]:
        time = start
        while (time := time + self.random.expovariate(1 / mean_gap)) < end:
            yield time

    def generate_periodic_times(
        self, period: float, start: float, end: float, jitter: float = 0.0, distribution: str = "uniform"
    ) -> Iterator[float]:
        """Yield the times of a program that sleeps between actions, each of which takes up to 50 ms.

        Args:
            period: The configured sleep, in seconds.
            jitter: From 0 to 1.
            distribution: How `jitter` changes a sleep. `uniform`: by up to that share either way, as Empire does.
                `shorter`: by up to that share less, as Cobalt Strike does. `longer`: by up to that share more, as
                Sliver does. `normal`: with a standard deviation of half that share. `exponential`: that share of the
                sleep is exponentially distributed.
        """
        sample_factor = {
            "uniform": lambda: self.random.uniform(1 - jitter, 1 + jitter),
            "shorter": lambda: self.random.uniform(1 - jitter, 1),
            "longer": lambda: self.random.uniform(1, 1 + jitter),
            "normal": lambda: abs(self.random.gauss(1, jitter / 2)),
            "exponential": lambda: 1 - jitter + jitter * self.random.expovariate(1),
        }[distribution]
        time = start
        while time < end:
            yield time
            time += period * sample_factor() + self.random.uniform(0, 0.05)

    def allocate_port(self) -> int:
        """Return the next ephemeral port."""
        self._next_port += 1
        return 32768 + self._next_port % 28000

    def add_flow(
        self,
        time: float,
        src_ip: str,
        dst_ip: str,
        dst_port: int,
        state: str,
        history: str,
        packets: tuple[int, int],
        payload: tuple[float, float] = (0, 0),
        duration: float = 0.0,
        proto: str = "tcp",
        src_port: int | None = None,
    ) -> Flow:
        """Record a flow. `packets` and `payload`, in bytes, are each the source's and then the destination's."""
        header_bytes = (40 if ":" in src_ip else 20) + _TRANSPORT_HEADER_BYTES[proto]
        src_payload, dst_payload = round(payload[0]), round(payload[1])
        flow = Flow(
            round(START_TIME + time, 6),
            src_ip,
            self.allocate_port() if src_port is None else src_port,
            dst_ip,
            dst_port,
            proto,
            state,
            history,
            round(duration, 6),
            *packets,
            src_payload,
            dst_payload,
            src_payload + header_bytes * packets[0],
            dst_payload + header_bytes * packets[1],
        )
        self.flows.append(flow)
        return flow

    def add_session(
        self,
        time: float,
        src_ip: str,
        dst_ip: str,
        dst_port: int,
        sent: float,
        received: float,
        duration: float,
        exchanges: int = 1,
    ) -> Flow:
        """Record a complete TCP connection whose `sent` and `received` payload bytes take `exchanges` round trips."""
        src_segments, dst_segments = (max(exchanges, math.ceil(size / SEGMENT_BYTES)) for size in (sent, received))
        packets = (4 + src_segments + dst_segments // 2, 3 + dst_segments + src_segments // 2)
        return self.add_flow(time, src_ip, dst_ip, dst_port, "SF", "ShADadFf", packets, (sent, received), duration)

    def add_unanswered(
        self, time: float, src_ip: str, dst_ip: str, dst_port: int, syn_count: int = 1, src_port: int | None = None
    ) -> Flow:
        """Record a TCP attempt that gets no reply. Its SYN is sent `syn_count` times, with exponential backoff."""
        duration = 2 ** (syn_count - 1) - 1
        return self.add_flow(
            time, src_ip, dst_ip, dst_port, "S0", "S", (syn_count, 0), duration=duration, src_port=src_port
        )

    def add_refused(self, time: float, src_ip: str, dst_ip: str, dst_port: int, src_port: int | None = None) -> Flow:
        return self.add_flow(time, src_ip, dst_ip, dst_port, "REJ", "Sr", (1, 1), duration=0.001, src_port=src_port)

    def add_windows_refused(self, time: float, src_ip: str, dst_ip: str, dst_port: int) -> None:
        """Record a refused connection as Windows tries it: three times from one port, half a second apart."""
        src_port = self.allocate_port()
        for attempt in range(3):
            self.add_refused(time + attempt * self.vary_value(0.55, 0.05), src_ip, dst_ip, dst_port, src_port)

    def add_datagrams(
        self,
        time: float,
        src_ip: str,
        dst_ip: str,
        dst_port: int,
        sent: float,
        received: float = 0,
        duration: float = 0.0,
        packets: tuple[int, int] | None = None,
        src_port: int | None = None,
    ) -> Flow:
        """Record a UDP flow of `sent` and `received` payload bytes, by default in as few packets as possible."""
        packets = packets or (math.ceil(sent / SEGMENT_BYTES), math.ceil(received / SEGMENT_BYTES))
        state, history = ("SF", "Dd") if received else ("S0", "D")
        return self.add_flow(
            time, src_ip, dst_ip, dst_port, state, history, packets, (sent, received), duration, "udp", src_port
        )

    def add_ping(
        self, time: float, src_ip: str, dst_ip: str, is_answered: bool, size: int = 56, count: int = 1, gap: float = 1.0
    ) -> Flow:
        """Record `count` echo requests, `gap` seconds apart. Zeek logs the two ICMP types as the ports."""
        request_type, reply_type = (128, 129) if ":" in src_ip else (8, 0)
        packets = (count, count * is_answered)
        payload = (size * packets[0], size * packets[1])
        duration = (count - 1) * gap + 0.01 * is_answered
        return self.add_flow(
            time, src_ip, dst_ip, reply_type, "OTH", "-", packets, payload, duration, "icmp", request_type
        )

    def add_query(
        self,
        time: float,
        src_ip: str,
        name: str,
        answers: tuple[str, ...] = (),
        query_type: str | None = None,
        resolver_ip: str | None = None,
    ) -> None:
        """Record a DNS query and its UDP flow. By default it asks the home resolver for an address."""
        resolver_ip = resolver_ip or self.resolver_ip
        query_type = query_type or ("A" if self.ip_version == 4 else "AAAA")
        flow = self.add_datagrams(time, src_ip, resolver_ip, 53, 18 + len(name), 50 + len(name), 0.02)
        self.queries.append(Query(flow.time, src_ip, resolver_ip, name, query_type, answers))

    def create_label(self, length: int, alphabet: str = "0123456789abcdef") -> str:
        return "".join(self.random.choices(alphabet, k=length))

    def add_browsing(self, src_ip: str, site_ips: list[str], start: float, end: float, page_gap: float) -> None:
        """Record page loads about `page_gap` seconds apart. Early entries of `site_ips` are the popular ones."""
        for page_time in self.generate_poisson_times(page_gap, start, end):
            for _ in range(math.ceil(self.sample_lognormal(5, 0.8))):
                site_index = int(len(site_ips) ** self.random.random()) - 1
                site_ip, time = site_ips[site_index], page_time + self.random.expovariate(1)
                if self.random.random() < 0.3:
                    self.add_query(time - 0.03, src_ip, f"www.site{site_index}.example", (site_ip,))
                if self.random.random() < 0.03:
                    self.add_unanswered(time, src_ip, site_ip, 443, syn_count=3)
                    continue
                sent, received = self.sample_lognormal(1800, 0.7), self.sample_lognormal(20_000, 1.6)
                self.add_session(time, src_ip, site_ip, 443, sent, received, self.sample_lognormal(8, 1.3), 3)

    def add_office(self, start: float, end: float, host_count: int = 6) -> None:
        """Record light web browsing by `host_count` workstations, whose host numbers start at 100."""
        site_ips = self.create_remote_ips(150)
        for host in range(100, 100 + host_count):
            self.add_browsing(self.get_home_ip(host), site_ips, start, end, page_gap=(end - start) / 8)


Scenario = Callable[[Traffic], Expected | None]


class ScenarioRegistry(dict[str, Scenario]):
    """Scenarios by name: the function's name without `simulate_`."""

    def register_scenario(self, scenario: Scenario) -> Scenario:
        self[scenario.__name__.removeprefix("simulate_")] = scenario
        return scenario

    def run_scenario(
        self, name: str, ip_version: int = 4, site: int = 0, seed: int = 0
    ) -> tuple[Traffic, Expected | None]:
        """Return the scenario's traffic, in the order in which a sensor logs it, and the expected finding."""
        traffic = Traffic(f"{name} {site} {seed}", ip_version, site)
        expected = self[name](traffic)
        traffic.sort_records()
        return traffic, expected


def merge_traffic(parts: Iterable[Traffic]) -> Traffic:
    """Return what one sensor logs that sees all of `parts`."""
    merged = Traffic()
    for part in parts:
        merged.flows += part.flows
        merged.queries += part.queries
        merged.indicators += part.indicators
    merged.sort_records()
    return merged
