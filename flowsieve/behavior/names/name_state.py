"""Everything that a window knows from name records."""

import msgspec
import numpy as np
import polars as pl

from flowsieve.behavior.indicators import IndicatorList
from flowsieve.behavior.names.address_names import AddressNames
from flowsieve.behavior.names.domain_window import DomainWindow
from flowsieve.behavior.state.event_clock import EventClock
from flowsieve.common import take_rows


class NameState:
    """The names of addresses, and the lookups by domain.

    Args:
        max_names: The size limit of each of the two.
        data: The result of `encode`, to restore the state.

    Attributes:
        clock: The event time of the name records, which can be far from that of the flows when files are read in turn.
    """

    def __init__(self, max_names: int, data: bytes = b"") -> None:
        self.addresses = AddressNames(max_names)
        self.domains = DomainWindow(max_names)
        self.clock = EventClock()
        if data:
            addresses, domains, clock = msgspec.msgpack.decode(data, type=tuple[bytes, bytes, list[bytes]])
            self.addresses = AddressNames.decode(addresses)
            self.domains = DomainWindow.decode(domains)
            self.clock = EventClock(*clock)

    def set_size_limit(self, max_names: int) -> None:
        self.addresses.set_size_limit(max_names)
        self.domains.set_size_limit(max_names)

    def add_lookups(self, lookups: pl.DataFrame, indicators: IndicatorList | None, max_isolation: float) -> None:
        """Add the `lookups` that have a time within `max_isolation` seconds of another's."""
        times = lookups["time"].to_numpy()
        rows = np.flatnonzero(np.isfinite(times))
        rows = rows[self.clock.observe_times(times[rows], max_isolation)]
        self.domains.add_lookups(lookups if len(rows) == lookups.height else take_rows(lookups, rows), indicators)

    def expire(self, horizon_seconds: float) -> None:
        """Forget what happened before the time `horizon_seconds`, in seconds since the epoch."""
        self.addresses.expire(horizon_seconds)
        self.domains.expire(horizon_seconds)
        self.clock.expire_minutes(horizon_seconds)

    def encode(self) -> bytes:
        return msgspec.msgpack.encode((self.addresses.encode(), self.domains.encode(), self.clock.encode()))
