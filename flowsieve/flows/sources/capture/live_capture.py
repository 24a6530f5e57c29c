"""Metering an interface in a thread, so that a slow consumer does not make the kernel drop frames."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from flowsieve.common import FlowsieveError, Throttle, require_extra
from flowsieve.flows.sources.capture.capture_meter import CaptureMeter, MeterSettings
from flowsieve.flows.sources.capture.frames import FRAME_DTYPE, FrameBlock
from flowsieve.flows.sources.capture.interface import LinkState, check_interface, get_link_state, open_interface
from flowsieve.flows.sources.capture.libpcap import BLOCK_TIMEOUT_SECONDS, PcapError, PcapHandle
from flowsieve.flows.sources.capture.live_connections import OwnConnections
from flowsieve.flows.sources.capture.live_queue import FlowQueue
from flowsieve.flows.sources.capture.live_statistics import CaptureStatistics, LossLogger

log = logging.getLogger(__name__)

LIVE_METER_SETTINGS = MeterSettings(transient_timeout=10.0, tcp_timeout=1800.0, max_flows=200_000)
"""A probe is reported within seconds, and an open connection survives the pauses between its keep-alives."""

_MICROSECONDS_PER_SECOND = 10**6
_MAX_FRAME_DELAY_SECONDS = 3 * BLOCK_TIMEOUT_SECONDS
"""The longest that the kernel keeps a frame before it hands it over, with a margin."""
_DRAIN_TIMEOUT_SECONDS = 5.0


@dataclass(frozen=True)
class CaptureSettings:
    """The timeouts and resource limits of a `LiveCapture`. Intervals are in seconds."""

    meter: MeterSettings = LIVE_METER_SETTINGS
    buffer_bytes: int = 64 << 20
    """The size of the kernel's buffer of frames."""
    max_queued_flows: int = 200_000
    poll_interval: float = 0.5
    """Between updates of the drop counts and the link's state, and on a silent link of the meter's clock."""
    log_interval: float = 60.0
    omit_own_connections: bool = False
    """Whether to leave out this machine's connections to the services that this process is connected to."""


class LiveCapture:
    """Captures on an interface from the start of a `with` block, and queues the flows as they end.

    Args:
        interface_name: A network interface, or `any`.
        settings: The defaults if None.

    Attributes:
        statistics: The totals so far.

    Raises:
        InputError: The interface does not exist, or the `pcap` extra is missing. Entering raises it if the interface is
            down, or the process lacks the privilege.
    """

    def __init__(self, interface_name: str, settings: CaptureSettings | None = None) -> None:
        require_extra("pcap", "Capturing on an interface")
        check_interface(interface_name)
        self.interface_name = interface_name
        self.statistics = CaptureStatistics(interface_name)
        self._settings = settings or CaptureSettings()
        self._queue = FlowQueue(self._settings.max_queued_flows)
        self._loss_logger = LossLogger(self.statistics, self._settings.log_interval)
        self._own_connections = OwnConnections() if self._settings.omit_own_connections else None
        self._link_state: LinkState = "up"
        self._is_stop_requested = False
        self._resources = ExitStack()
        self._future: Future[None] = Future()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            handle = stack.enter_context(closing(open_interface(self.interface_name, self._settings.buffer_bytes)))
            meter = stack.enter_context(CaptureMeter(self._settings.meter))
            meter.add_frames(FrameBlock(np.frombuffer(b"", np.uint8), np.empty(0, FRAME_DTYPE)))  # compiles the kernels
            executor = stack.enter_context(ThreadPoolExecutor(1, "capture"))
            stack.callback(self.request_stop)
            log.info("Capturing on %s", self.interface_name)
            self._future = executor.submit(self._run_capture, handle, meter)
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @property
    def is_finished(self) -> bool:
        """Whether the capture has ended, on request or by a failure, and every flow has been taken."""
        return self._future.done() and not self._queue

    @property
    def queued_flow_count(self) -> int:
        return len(self._queue)

    def request_stop(self) -> None:
        """Make the capture read the frames that have arrived, queue every open flow, and end.

        This is safe in a signal handler and in another thread.
        """
        self._is_stop_requested = True

    def take_flows(self) -> pl.DataFrame | None:
        """Return the oldest queued flows, in nfstream's columns, or None if there are none now."""
        return self._queue.take_flows()

    def raise_if_failed(self) -> None:
        """Raise FlowsieveError if the capture has ended because the interface failed or disappeared."""
        if self._future.done():
            self._future.result()

    def _run_capture(self, handle: PcapHandle, meter: CaptureMeter) -> None:
        try:
            self._read_until_stopped(handle, meter)
        except PcapError as error:
            if get_link_state(self.interface_name) == "missing":
                raise FlowsieveError(f"The interface {self.interface_name} has disappeared") from None
            raise FlowsieveError(f"The capture on {self.interface_name} failed: {error}") from None
        finally:
            with suppress(PcapError):  # a failed capture may still have frames in its buffer
                self._count_drops(handle)
                self._drain_frames(handle, meter)
            self._scan_own_connections()
            self._queue_flows(meter.flush(), may_drop=False)
            self.statistics.add_repairs(meter.take_repairs())

    def _read_until_stopped(self, handle: PcapHandle, meter: CaptureMeter) -> None:
        poll_throttle = Throttle(self._settings.poll_interval)
        clock_throttle = Throttle(self._settings.poll_interval)
        while not self._is_stop_requested:
            read_time = time.time()
            is_drained = self._meter_frames(handle, meter) is None
            if is_drained and clock_throttle.try_acquire():  # under a backlog, the packets advance the clock
                self._queue_flows(meter.advance_clock(_to_microseconds(read_time - _MAX_FRAME_DELAY_SECONDS)))
            if poll_throttle.try_acquire():
                self._scan_own_connections()
                self._count_drops(handle)
                self.statistics.add_repairs(meter.take_repairs())
                self._loss_logger.log_growth()
                self._log_link_state()
            if is_drained:
                handle.wait_for_frames(self._settings.poll_interval)

    def _drain_frames(self, handle: PcapHandle, meter: CaptureMeter) -> None:
        """Meter the frames that have arrived so far. This ends even if more keep arriving."""
        stop_timestamp = _to_microseconds(time.time())
        deadline = time.monotonic() + _DRAIN_TIMEOUT_SECONDS
        time.sleep(_MAX_FRAME_DELAY_SECONDS)
        while time.monotonic() < deadline:
            last_timestamp = self._meter_frames(handle, meter)
            if last_timestamp is None or last_timestamp > stop_timestamp:
                return

    def _meter_frames(self, handle: PcapHandle, meter: CaptureMeter) -> int | None:
        """Meter some of the available frames. Return the last one's time in microseconds, or None without any."""
        last_timestamp = None
        for block in handle.read_blocks():
            self._queue_flows(meter.add_frames(block))
            self.statistics.frame_count += len(block.frames)
            last_timestamp = int(block.frames["timestamp_us"][-1])
        return last_timestamp

    def _queue_flows(self, flows: pl.DataFrame, may_drop: bool = True) -> None:
        if flows.is_empty():
            return
        if self._own_connections:
            other_flows = self._own_connections.remove_flows(flows)
            self.statistics.own_flow_count += flows.height - other_flows.height
            flows = other_flows
        self.statistics.flow_count += flows.height
        self.statistics.queue_drop_count += self._queue.add_flows(flows, may_drop)

    def _scan_own_connections(self) -> None:
        if self._own_connections:
            self._own_connections.scan_sockets()

    def _count_drops(self, handle: PcapHandle) -> None:
        drop_counts = handle.take_drop_counts()
        self.statistics.kernel_drop_count += drop_counts.kernel
        self.statistics.interface_drop_count += drop_counts.interface

    def _log_link_state(self) -> None:
        previous_state, self._link_state = self._link_state, get_link_state(self.interface_name)
        if self._link_state == previous_state:
            return
        if self._link_state == "up":
            log.info("The interface %s is up again", self.interface_name)
        elif self._link_state != "missing":  # libpcap reports that on the next read
            condition = "is down" if self._link_state == "down" else "has no carrier"
            log.warning("Warning: the interface %s %s; waiting for it to come up", self.interface_name, condition)


def _to_microseconds(seconds: float) -> int:
    return round(seconds * _MICROSECONDS_PER_SECOND)
