"""The flow meter that files and interfaces share: blocks of frames in, tables of flows out."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from flowsieve.common import FlowsieveError, InputError
from flowsieve.flows.schema import Networks, Repair
from flowsieve.flows.sources.capture import flow_cache
from flowsieve.flows.sources.capture.engine import create_engine
from flowsieve.flows.sources.capture.flow_columns import export_flows
from flowsieve.flows.sources.capture.frames import FrameBlock
from flowsieve.flows.sources.capture.lru_table import get_size
from flowsieve.flows.sources.capture.normalizer import PacketNormalizer
from flowsieve.flows.sources.capture.packets import END_OF_TIME, PACKET_DTYPE

_MAX_FRAGMENT_TIMEOUT = 30.0
"""Linux's default, in seconds."""
_TIMEOUT_RANGE = (0.001, 1e9)
_EXPORT_ROWS = 4096
"""The structs of this many flows fit in the CPU's cache while they are converted to columns."""


@dataclass(frozen=True)
class MeterSettings:
    """When flows end, and which tunnels are decapsulated. Timeouts are in seconds."""

    idle_timeout: float = 120.0
    active_timeout: float = 1800.0
    """A flow that lasts longer ends, and another continues it in the same direction."""
    transient_timeout: float | None = None
    """Replaces `idle_timeout` for TCP that is closed, reset or half open, and for up to 3 packets without a reply."""
    tcp_timeout: float | None = None
    """Replaces `idle_timeout` for other TCP flows."""
    max_flows: int = 500_000
    """The number of open flows, of about 1.5 kB each, past which one ends early."""
    tunnel_endpoints: Networks | None = None
    """A tunnel is decapsulated if both of its addresses are in these networks. None allows all."""

    def __post_init__(self) -> None:
        minimum, maximum = _TIMEOUT_RANGE
        for name in ("idle_timeout", "active_timeout", "transient_timeout", "tcp_timeout"):
            timeout = getattr(self, name)
            if timeout is not None and not minimum <= timeout <= maximum:
                raise InputError(f"{name} must be from {minimum} to {maximum:,.0f} seconds, not {timeout}")
        if self.max_flows < 1:
            raise InputError(f"max_flows must be at least 1, not {self.max_flows}")


DEFAULT_METER_SETTINGS = MeterSettings()


class CaptureMeter:
    """Counts each frame in a flow, or in `take_repairs`. Tables of flows have the columns of the `nfstream` format.

    Use it from one thread at a time, and as a context manager: open flows hold memory that Python does not manage.

    Raises:
        InputError: nfstream is not installed.
    """

    def __init__(self, settings: MeterSettings = DEFAULT_METER_SETTINGS) -> None:
        self._max_flows = settings.max_flows
        self._engine = create_engine()
        idle_timeouts = [
            timeout or settings.idle_timeout
            for timeout in (settings.transient_timeout, settings.tcp_timeout, settings.idle_timeout)
        ]
        self._cache = flow_cache.create_cache(
            settings.max_flows, *(round(1000 * timeout) for timeout in (settings.active_timeout, *idle_timeouts))
        )
        # A held fragment must be released while its flow is still open.
        fragment_timeout = min(_MAX_FRAGMENT_TIMEOUT, min(idle_timeouts) / 2)
        self._normalizer = PacketNormalizer(fragment_timeout, settings.tunnel_endpoints)
        self._empty_table = export_flows(self._engine, np.empty(0, flow_cache.FLOW_DTYPE), 0)
        self._exported_packet_count = 0
        self.frame_count = 0
        self.flow_count = 0
        """The number of flows that have ended."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if get_size(self._cache.table):
            self._meter_packets(np.empty(0, PACKET_DTYPE), END_OF_TIME)

    def add_frames(self, block: FrameBlock) -> pl.DataFrame:
        """Count the frames of `block`, and return the flows that have ended by their time."""
        self.frame_count += len(block.frames)
        return self._meter_packets(self._normalizer.normalize_block(block))

    def advance_clock(self, now_us: int) -> pl.DataFrame:
        """Return the flows that have ended by `now_us`, a time on the frames' clock, without further frames."""
        return self._meter_packets(self._normalizer.expire_fragments(now_us), now_us // 1000)

    def flush(self) -> pl.DataFrame:
        """End all flows, and return them in the order of their first packets.

        Raises:
            FlowsieveError: The packets in flows and the undecoded frames do not add up to `frame_count`.
        """
        flows = self._meter_packets(self._normalizer.expire_fragments(), END_OF_TIME)
        if self._exported_packet_count + self._normalizer.undecoded_count != self.frame_count:
            raise FlowsieveError(
                f"The flow meter miscounted: of {self.frame_count:,} packets, {self._exported_packet_count:,} are in "
                f"flows and {self._normalizer.undecoded_count:,} were not decoded. Please report this as a bug"
            )
        return flows

    def take_repairs(self) -> list[Repair]:
        """Return the counts since the previous call: of undecoded frames, tunnel packets and flows that ended early."""
        repairs = self._normalizer.take_repairs()
        if evicted_count := self._cache.header["evicted_count"].item():
            repairs.append(Repair(f"flows ended early, at the limit of {self._max_flows:,} open flows", evicted_count))
            self._cache.header["evicted_count"] = 0
        return repairs

    def _meter_packets(self, packets: np.ndarray, now_ms: int | None = None) -> pl.DataFrame:
        """Count `packets`, let the time pass to `now_ms`, and return the flows that end."""
        cache = self._cache
        ended_flows = np.empty(get_size(cache.table) + len(packets), flow_cache.FLOW_DTYPE)
        cache.header["ended_count"] = 0
        flow_cache.add_packets(cache, self._engine, packets, ended_flows)
        if now_ms is not None:
            flow_cache.advance_clock(cache, now_ms, ended_flows)
        ended_flows = ended_flows[: cache.header["ended_count"].item()]
        if not len(ended_flows):
            return self._empty_table
        if now_ms == END_OF_TIME:
            ended_flows = ended_flows[np.argsort(ended_flows["start_number"])]
        flows = pl.concat(
            export_flows(self._engine, ended_flows[start : start + _EXPORT_ROWS], self.flow_count + start)
            for start in range(0, len(ended_flows), _EXPORT_ROWS)
        )
        self.flow_count += flows.height
        self._exported_packet_count += int(flows["src2dst_packets"].sum()) + int(flows["dst2src_packets"].sum())
        return flows
