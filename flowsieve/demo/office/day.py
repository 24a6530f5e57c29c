"""Simulating the office's day, and writing it as files."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from flowsieve.common import InputError, open_atomically, write_atomically
from flowsieve.demo.office.attacks import LISTED_ADDRESS, PlantedBehavior, schedule_attacks
from flowsieve.demo.office.benign import schedule_browsing, schedule_routine_traffic
from flowsieve.demo.office.departments import iterate_schedule_periods
from flowsieve.demo.office.network import list_workstations
from flowsieve.demo.office.schedule import concat_schedules
from flowsieve.demo.office.zeek_logs import FLOW_END, LABEL_FIELD, build_logs, encode_logs
from flowsieve.demo.profiles import BENIGN_LABEL

DEFAULT_OFFICE_FLOWS = 100_000
MIN_OFFICE_FLOWS = 20_000
"""The attacks and the routine traffic of the smallest office leave a few thousand of these flows for browsing."""
_DEFAULT_MIDNIGHT = 1_767_571_200  # Monday, 2026-01-05
_MAX_DEPARTMENT_FLOWS = 100_000
_ROUNDING_MARGIN_SECONDS = 0.001
_MIN_WORKSTATIONS = 10
_FLOWS_PER_WORKSTATION = 2500
_INDICATORS_HEADER = b"# Written by flowsieve simulate\n"
_INDICATOR_LIST = _INDICATORS_HEADER + f"{LISTED_ADDRESS}\n".encode()

_Logs = tuple[pl.DataFrame, pl.DataFrame]
"""Records of the conn log and of the dns log."""


@dataclass(frozen=True)
class OfficeDay:
    """A simulated day.

    Attributes:
        flows: Zeek's conn log, ordered by the flows' ends, with the class of each flow in `attack_cat`.
        dns_records: Zeek's dns log.
        planted_behaviors: What the compromised hosts do.
        workstations: The addresses of the office's clients.
    """

    flows: pl.DataFrame
    dns_records: pl.DataFrame
    planted_behaviors: list[PlantedBehavior]
    workstations: pl.Series

    def list_attack_sources(self) -> list[str]:
        """Return the sources of the flows with an attack label: the compromised hosts and the outside scanners."""
        return self.flows.filter(pl.col(LABEL_FIELD) != BENIGN_LABEL)["id.orig_h"].unique().sort().to_list()

    def encode_records(self) -> pl.Series:
        """Return the flows and the DNS records as JSON objects, in the order in which a sensor would log them."""
        return encode_logs(self.flows, self.dns_records)["line"]

    def write_files(self, output_directory: Path) -> tuple[Path, Path]:
        """Write the day as `OfficeSimulation.write_files` does."""
        return _write_logs([(self.flows, self.dns_records)], output_directory)

    def write_indicators(self, path: Path) -> None:
        """Write an indicator list with the address that one compromised host contacts."""
        write_atomically(path, _INDICATOR_LIST)


def is_simulated_indicator_list(path: Path) -> bool:
    """Return whether `path` is a file that `OfficeDay.write_indicators` wrote."""
    return path.is_file() and path.read_bytes().startswith(_INDICATORS_HEADER)


class OfficeSimulation:
    """A day of exactly `flow_count` flows, which is generated a period at a time.

    More flows mean more workstations, and the same attacks. `seed` determines every record, and which workstations are
    compromised. The day begins at `midnight`, in seconds since the epoch.

    Attributes:
        planted_behaviors: What the compromised hosts do.
        workstations: The addresses of the office's clients.
        dns_record_count: The number of DNS records that have been generated.

    Raises:
        InputError: `flow_count` is below MIN_OFFICE_FLOWS.
    """

    def __init__(self, flow_count: int, seed: int = 0, midnight: float = _DEFAULT_MIDNIGHT) -> None:
        if flow_count < MIN_OFFICE_FLOWS:
            raise InputError(f"an office day needs at least {MIN_OFFICE_FLOWS:,} flows, not {flow_count:,}")
        self._midnight = midnight
        self._rng = rng = np.random.default_rng(seed)
        department_count = math.ceil(flow_count / _MAX_DEPARTMENT_FLOWS)
        department_size = max(_MIN_WORKSTATIONS, flow_count // department_count // _FLOWS_PER_WORKSTATION)
        self.workstations = list_workstations(department_count * department_size)
        departments = [
            self.workstations.slice(index * department_size, department_size) for index in range(department_count)
        ]
        self.planted_behaviors, attacks = schedule_attacks(rng, departments[0])
        self.dns_record_count = 0

        routine_traffic = schedule_routine_traffic(rng, departments[0])
        workstation_traffic = routine_traffic.filter(pl.col("source").is_in(departments[0].implode()))
        shared_flow_count = attacks.height + routine_traffic.height - workstation_traffic.height
        department_flow_count, remainder = divmod(flow_count - shared_flow_count, department_count)
        browsing_flow_count = department_flow_count - workstation_traffic.height
        browsing = schedule_browsing(rng, departments[0], browsing_flow_count + remainder)
        self._periods = iterate_schedule_periods(
            concat_schedules([attacks, routine_traffic, browsing]),
            concat_schedules([workstation_traffic, browsing.head(browsing_flow_count)]),
            departments,
            rng,
        )

    def generate_logs(self) -> Iterator[_Logs]:
        """Yield consecutive parts of the conn log and of the dns log. Call it, or `write_files`, only once."""
        open_flows: list[pl.DataFrame] = []
        for schedule, end_seconds in self._periods:
            new_flows, dns_records = build_logs(schedule, self._rng, self._midnight)
            flows = pl.concat([*open_flows, new_flows]).sort(FLOW_END, maintain_order=True)
            has_ended = self._midnight + end_seconds - _ROUNDING_MARGIN_SECONDS > FLOW_END
            # A filtered string column keeps the buffers of all its former rows, and a concatenation has its own.
            open_flows = [flows.filter(~has_ended).with_columns(pl.col(pl.String) + "")]
            self.dns_record_count += dns_records.height
            yield flows.filter(has_ended), dns_records

    def write_files(self, output_directory: Path) -> tuple[Path, Path]:
        """Write logs/conn.log and logs/dns.log, as JSON lines, and indicators.txt to `output_directory`.

        Returns:
            The directory of the logs, and the path of the indicator list.

        Raises:
            InputError: One of the files exists, and is not from an earlier simulation.
        """
        return _write_logs(self.generate_logs(), output_directory)


def simulate_office_day(flow_count: int, seed: int = 0, midnight: float = _DEFAULT_MIDNIGHT) -> OfficeDay:
    """Return all records of the `OfficeSimulation` with these arguments."""
    simulation = OfficeSimulation(flow_count, seed, midnight)
    flows, dns_records = (pl.concat(parts, rechunk=True) for parts in zip(*simulation.generate_logs(), strict=True))
    return OfficeDay(flows, dns_records, simulation.planted_behaviors, simulation.workstations)


def _write_logs(parts: Iterable[_Logs], output_directory: Path) -> tuple[Path, Path]:
    log_directory = output_directory / "logs"
    indicators_path = output_directory / "indicators.txt"
    conn_path = log_directory / "conn.log"
    dns_path = log_directory / "dns.log"
    is_simulated = is_simulated_indicator_list(indicators_path)
    for path in (conn_path, dns_path, indicators_path):
        if path.exists() and not is_simulated:
            raise InputError(f"{path} exists and is not simulated; choose another directory")
    log_directory.mkdir(parents=True, exist_ok=True)
    write_atomically(indicators_path, _INDICATOR_LIST)
    with open_atomically(conn_path) as conn_file, open_atomically(dns_path) as dns_file:
        for flows, dns_records in parts:
            for file, records in ((conn_file, flows), (dns_file, dns_records)):
                for record_slice in records.iter_slices():
                    file.write(record_slice.write_ndjson().encode())
    return log_directory, indicators_path
