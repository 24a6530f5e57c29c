"""Detection rates of simulated beacons, slow scans and exfiltration that are injected into real benign traffic.

usage: python benchmarks/behavior_injection.py CAPTURES_DIRECTORY [beacons|delays|scans|exfiltration]... [--repeats N]

Each trial adds one attack to the busiest clean host of a day-long capture, from which the known threats are removed.
The trials take the captures in turn. An attack is detected by a finding of its category, of medium severity or above.
The backgrounds have one host or a few, and no name records, so they give little help in telling a rare destination.
"""

import argparse
import itertools
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl
from reference import print_table

from flowsieve.behavior import BehaviorEngine, BehaviorSettings
from flowsieve.features import select_activity
from flowsieve.flows.sources import read_batches

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.behavior.captures import Capture, load_captures
from tests.behavior.harness import (
    LOG_TIME,
    SensorLog,
    convert_traffic,
    create_settings,
    run_engine,
    select_current,
    select_matches,
)
from tests.behavior.scenarios import DAY, HOUR, MINUTE, START_TIME, Expected, Traffic

PERIODS = (5, 15, MINUTE, 5 * MINUTE, 15 * MINUTE, 30 * MINUTE, HOUR, 2 * HOUR, 4 * HOUR)
JITTERS = (0, 0.1, 0.25, 0.5, 0.75, 1)
DISTRIBUTIONS = ("uniform", "shorter", "longer", "normal", "exponential")
"""`Traffic.generate_periodic_times` defines them."""
SIZE_SIGMAS = {"fixed sizes": 0, "varying sizes": 0.5}
"""The standard deviation of the logarithm of a connection's size."""
SCHEDULES = {"all day": (0, DAY), "office hours": (9 * HOUR, 17 * HOUR)}
PROBE_GAPS = (0.1, 1, 15, MINUTE, 5 * MINUTE, 15 * MINUTE)
PROBE_COUNTS = (25, 50, 90, 250)
UPLOAD_MEGABYTES = (20, 50, 100, 300, 1000, 5000)
UPLOAD_SHAPES = {
    "1 flow, 10 min": (1, 10 * MINUTE),
    "200 flows, 1 h": (200, HOUR),
    "1,000 flows, 10 h": (1000, 10 * HOUR),
}
EVALUATION_DELAYS = (
    *(minutes * MINUTE for minutes in (1, 2, 5, 10, 15, 20, 30, 45, 60, 90)),
    *(hours * HOUR for hours in (2, 3, 4, 6, 8, 12, 16, 20)),
)
"""The event times after the start of an attack at which the detectors are evaluated, to measure the delay."""
ATTACK_OFFSET = 2 * HOUR
"""Seconds of a capture before a timed attack begins."""
MIN_CAPTURE_HOURS = 20
MAX_CAPTURE_FLOWS = 100_000
"""Larger captures are left out, since every trial reads its whole capture."""


@dataclass(frozen=True)
class Background:
    """A capture's benign flows, moved in time to begin at START_TIME, and the host that the attacks come from."""

    flows: pl.DataFrame
    host_ip: str
    settings: BehaviorSettings


Attack = Callable[[Traffic, str], Expected]
"""Adds an attack by the given host to the traffic."""


def load_background(capture: Capture) -> Background:
    flows = pl.concat(
        batch.frame for batch in read_batches([capture.directory], select_activity()) if batch.frame.height
    )
    flows = flows.filter(~pl.col("@src_ip").is_in([threat.source for threat in capture.threats]))
    microseconds = pl.col("@time").dt.epoch("us")
    microseconds += int(START_TIME * 1e6) - microseconds.quantile(0.01).cast(pl.Int64)
    flows = flows.with_columns(
        microseconds.cast(flows.schema["@time"]),
        (microseconds / 1e6 + pl.col("activity.duration").fill_null(0)).alias(LOG_TIME),
    )
    host_ip = flows.filter(pl.col("@src_ip").is_in(capture.clean_ips))["@src_ip"].mode().min()
    return Background(flows, host_ip, create_settings(home_networks=[capture.home] if capture.home else []))


class TrialRunner:
    """Runs each attack `repeat_count` times, with the next background and the next seed each time."""

    def __init__(self, backgrounds: list[Background], repeat_count: int) -> None:
        self._trials = enumerate(itertools.cycle(backgrounds))
        self._repeat_count = repeat_count

    def measure_rate(self, attacks: Iterable[Attack]) -> float:
        """Return the share of trials whose attack is reported at the end of the day."""
        return statistics.mean(
            bool(select_matches(select_current(run_engine(engine, log.split_evenly(1))), expected))
            for engine, log, expected in self._prepare_trials(attacks)
        )

    def measure_delay(self, attacks: Iterable[Attack]) -> float:
        """Return the median of the first of EVALUATION_DELAYS at which a trial is reported; infinity means never."""
        delays = []
        for engine, log, expected in self._prepare_trials(attacks):
            batches = log.split_by_time(START_TIME + ATTACK_OFFSET + delay for delay in EVALUATION_DELAYS)
            report_delays = (
                delay
                for delay, batch in zip((*EVALUATION_DELAYS, DAY), batches, strict=True)
                if select_matches(select_current(run_engine(engine, [batch])), expected)
            )
            delays.append(next(report_delays, float("inf")))
        return statistics.median_high(delays)

    def _prepare_trials(self, attacks: Iterable[Attack]) -> Iterator[tuple[BehaviorEngine, SensorLog, Expected]]:
        for attack in attacks:
            for seed, background in itertools.islice(self._trials, self._repeat_count):
                traffic = Traffic(seed, site=250)
                expected = attack(traffic, background.host_ip)
                injected = convert_traffic(traffic)
                flows = pl.concat([background.flows, injected.flows], how="diagonal_relaxed").sort(LOG_TIME)
                yield BehaviorEngine(background.settings), SensorLog(flows, injected.names), expected


def create_beacon(period: float, jitter: float, distribution: str, sigma: float, span: tuple[float, float]) -> Attack:
    def add_beacon(traffic: Traffic, host_ip: str) -> Expected:
        server_ip = traffic.create_remote_ip()
        start = span[0] + traffic.random.uniform(0, min(period, MINUTE))
        for time in traffic.generate_periodic_times(period, start, span[1], jitter, distribution):
            sent, received = traffic.sample_lognormal(1100, sigma), traffic.sample_lognormal(1900, sigma)
            traffic.add_session(time, host_ip, server_ip, 443, sent, received, traffic.vary_value(0.25, 0.3), 3)
        return Expected("Beacon", host_ip, server_ip)

    return add_beacon


def create_scan(gap: float, probe_count: int, is_vertical: bool) -> Attack:
    def add_scan(traffic: Traffic, host_ip: str) -> Expected:
        ports = traffic.random.sample(range(1, 10_000), probe_count)
        times = traffic.generate_periodic_times(gap, ATTACK_OFFSET, DAY, jitter=0.2)
        subnet_prefix = host_ip.rpartition(".")[0]
        target_ips = [f"{subnet_prefix}.{host}" for host in range(1, 255) if f"{subnet_prefix}.{host}" != host_ip]
        for time, port, target_ip in zip(times, ports, target_ips, strict=False):
            if is_vertical:
                traffic.add_refused(time, host_ip, target_ips[0], port)
            else:
                traffic.add_unanswered(time, host_ip, target_ip, 445)
        return Expected("Scan", host_ip)

    return add_scan


def create_exfiltration(megabytes: float, flow_count: int, seconds: float) -> Attack:
    def add_exfiltration(traffic: Traffic, host_ip: str) -> Expected:
        server_ip, gap = traffic.create_remote_ip(), seconds / flow_count
        for index in range(flow_count):
            time = 10 * HOUR + (index + traffic.random.random()) * gap
            traffic.add_session(time, host_ip, server_ip, 443, megabytes * 1e6 / flow_count, 5000, gap / 2)
        return Expected("Exfiltration", host_ip, server_ip)

    return add_exfiltration


def format_seconds(seconds: float) -> str:
    if seconds == float("inf"):
        return "never"
    unit, name = (HOUR, "h") if seconds >= HOUR else (MINUTE, "min") if seconds >= MINUTE else (1, "s")
    return f"{seconds / unit:g} {name}"


def print_beacon_rates(runner: TrialRunner) -> None:
    for (schedule, span), (sizes, sigma) in itertools.product(SCHEDULES.items(), SIZE_SIGMAS.items()):
        print(f"Beacons detected: {schedule}, {sizes}, over {len(DISTRIBUTIONS)} distributions of jitter\n")
        rows = []
        for period in PERIODS:
            rows.append({"Period": format_seconds(period)})
            for jitter in JITTERS:
                rate = runner.measure_rate(create_beacon(period, jitter, name, sigma, span) for name in DISTRIBUTIONS)
                rows[-1][f"{jitter:.0%} jitter"] = f"{rate:.0%}"
        print_table(rows)


def print_beacon_delays(runner: TrialRunner) -> None:
    print("Median event time until a beacon with fixed sizes is reported, rounded up\n")
    rows = []
    for period in PERIODS:
        rows.append({"Period": format_seconds(period)})
        for jitter in JITTERS[::2]:
            attacks = (create_beacon(period, jitter, name, 0, (ATTACK_OFFSET, DAY)) for name in DISTRIBUTIONS)
            rows[-1][f"{jitter:.0%} jitter"] = format_seconds(runner.measure_delay(attacks))
    print_table(rows)


def print_scan_rates(runner: TrialRunner) -> None:
    print("Scans detected, of one host's ports and of one port on the subnet's hosts. A scan ends with the day\n")
    rows = []
    for gap in PROBE_GAPS:
        rows.append({"Time between probes": format_seconds(gap)})
        for count in PROBE_COUNTS:
            rate = runner.measure_rate(create_scan(gap, count, is_vertical) for is_vertical in (True, False) * 3)
            rows[-1][f"{count} probes"] = f"{rate:.0%}"
        attacks = (create_scan(gap, max(PROBE_COUNTS), is_vertical) for is_vertical in (True, False) * 2)
        rows[-1]["Reported within"] = format_seconds(runner.measure_delay(attacks))
    print_table(rows)


def print_exfiltration_rates(runner: TrialRunner) -> None:
    print("Exfiltration detected\n")
    rows = []
    for megabytes in UPLOAD_MEGABYTES:
        rows.append({"MB": f"{megabytes:,}"})
        for title, shape in UPLOAD_SHAPES.items():
            rows[-1][title] = f"{runner.measure_rate([create_exfiltration(megabytes, *shape)] * 6):.0%}"
    print_table(rows)


CASES = {
    "beacons": print_beacon_rates,
    "delays": print_beacon_delays,
    "scans": print_scan_rates,
    "exfiltration": print_exfiltration_rates,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("captures_directory", type=Path)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--repeats", type=int, default=1, help="multiplies the number of trials")
    arguments = parser.parse_args()
    if unknown_cases := set(arguments.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(unknown_cases)}")
    backgrounds = {
        capture.name: background
        for capture in load_captures(arguments.captures_directory)
        if capture.clean_ips
        and capture.hours >= MIN_CAPTURE_HOURS
        and (background := load_background(capture)).flows.height <= MAX_CAPTURE_FLOWS
    }
    print(f"Backgrounds: {', '.join(backgrounds)}\n")
    for case in arguments.cases or CASES:
        CASES[case](TrialRunner(list(backgrounds.values()), arguments.repeats))


if __name__ == "__main__":
    main()
