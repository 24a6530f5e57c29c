"""Sending endless demonstration traffic to Kafka: the simulated office in real time, or a user's flows in a loop."""

import logging
import math
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

from flowsieve.common import Clock, InputError, write_atomically
from flowsieve.demo.office import LiveOffice, is_simulated_indicator_list
from flowsieve.demo.traffic import INDICATORS_FILE, REPLAY_FILE
from flowsieve.flows import DEFAULT_READ_OPTIONS, ReadOptions
from flowsieve.kafka import Broker, StopSignal
from flowsieve.replay import ReplayService, ReplaySettings

log = logging.getLogger(__name__)

OFFICE_SENSOR = "simulated-office"
REPLAY_SENSOR = "replay"
_POSITION_FILE = "office-position.txt"
_SEND_INTERVAL = 1.0
_MAX_OFFICE_RATE = 5000
"""A minute of the office is simulated at once, which takes about 2 kB of memory for each flow."""
_CATCH_UP_RATE = 5000
"""Records per second on top of the flow rate, while the office's day or a burst is outstanding."""


class TrafficFeed:
    """Sends traffic to the `flows` topic of `broker`, marked as replayed, at `flow_rate` flows per second.

    A `flow_rate` of 0 is the maximum. `clock` returns seconds since the epoch, and `sleep` blocks for seconds of it.

    Attributes:
        stop: Call it, from any thread or a signal handler, to end the feed.
    """

    def __init__(
        self, broker: Broker, flow_rate: float, clock: Clock = time.time, sleep: Callable[[float], object] = time.sleep
    ) -> None:
        self._broker = broker
        self._flow_rate = flow_rate
        self._clock = clock
        self._sleep = sleep
        self._services: list[ReplayService] = []
        self.stop = StopSignal()

    @property
    def sent_record_count(self) -> int:
        """The number of flows and name records that have been handed to the Kafka producer."""
        return sum(service.sent_count + service.sent_name_count for service in self._services)

    def send_exported_traffic(self, directory: Path) -> None:
        """Send the traffic that `export_traffic` wrote to `directory`, until `stop` is called.

        When a later export replaces simulated traffic by a user's flows, or the reverse, the feed follows it.
        """
        indicators_path = directory / INDICATORS_FILE
        if not indicators_path.is_file():
            raise InputError(f"{directory} has no {INDICATORS_FILE}; write it with flowsieve traffic DATA --out DIR")
        while not self.stop.is_requested:
            is_simulated = is_simulated_indicator_list(indicators_path)
            log.info("Sending %s", "the simulated office" if is_simulated else directory / REPLAY_FILE)
            for _ in self.send_office(directory) if is_simulated else self.send_loop(directory / REPLAY_FILE):
                if is_simulated_indicator_list(indicators_path) != is_simulated:
                    break

    def send_loop(self, path: Path, read_options: ReadOptions = DEFAULT_READ_OPTIONS) -> Generator[object, None, None]:
        """Send the flows at `path` in random order and repeatedly, as the caller iterates."""
        settings = ReplaySettings(
            self._flow_rate, loop=True, shuffle=True, sensor=REPLAY_SENSOR, read_options=read_options
        )
        return self._create_service(settings).send_files([path])

    def send_office(self, state_directory: Path) -> Generator[object, None, None]:
        """Send the office's last 24 hours and then its current traffic, as the caller iterates.

        A file in `state_directory` records the position. After a restart, a second copy of the day with other times
        would double the evidence and break the beacon's rhythm.
        """
        service = self._create_service(ReplaySettings(sensor=OFFICE_SENSOR))
        return service.send_passes(self._write_office_batches(state_directory / _POSITION_FILE))

    def _create_service(self, settings: ReplaySettings) -> ReplayService:
        service = ReplayService(self._broker, settings)
        service.stop = self.stop
        self._services.append(service)
        return service

    def _write_office_batches(self, position_path: Path) -> Iterator[list[Path]]:
        """Yield a temporary file of the records that are due, every _SEND_INTERVAL seconds."""
        flow_rate = min(self._flow_rate or _MAX_OFFICE_RATE, _MAX_OFFICE_RATE)
        if flow_rate != self._flow_rate:
            log.info("The simulated office is limited to %d flows per second", _MAX_OFFICE_RATE)
        office = LiveOffice(self._clock(), flow_rate, _read_position(position_path))
        max_count = round((_CATCH_UP_RATE + 2 * flow_rate) * _SEND_INTERVAL)
        with tempfile.TemporaryDirectory(prefix="flowsieve-feed-") as directory:
            batch_path = Path(directory, "office.jsonl")
            while not self.stop.is_requested:
                now = self._clock()
                lines, end_time = office.pop_records(now, max_count)
                if len(lines):
                    write_atomically(position_path, f"{end_time}\n".encode())
                    batch_path.write_text("\n".join(lines) + "\n")
                    yield [batch_path]
                self._sleep(min(max(now + _SEND_INTERVAL - self._clock(), 0), _SEND_INTERVAL))


def _read_position(path: Path) -> float:
    """Return the log time up to which an earlier run has sent the office's records, or 0 if there was none."""
    try:
        position = float(path.read_bytes())
    except FileNotFoundError:
        return 0
    except ValueError:
        position = math.nan
    if not math.isfinite(position):
        raise InputError(f"{path} does not hold a time; delete it to send the simulated day again")
    return position
