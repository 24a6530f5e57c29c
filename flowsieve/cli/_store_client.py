"""The option group of the commands that write to an incident store."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from flowsieve.cli._store import OutputStoreLocation, StoreRetention
from flowsieve.common import InputError

if TYPE_CHECKING:
    from flowsieve.incidents.storage import RunMode, StoreClient

_GIL_SWITCH_INTERVAL = 0.0005
"""Seconds. A database driver releases the GIL for each row, and then waits this long for a busy main thread. With the
default of 5 ms, one transaction can hold the store's write lock for many seconds."""


@dataclass(frozen=True, kw_only=True)
class StoreOptions:
    store: OutputStoreLocation = None
    store_retention: StoreRetention = None

    @contextmanager
    def connect_client(self, run_mode: "RunMode") -> "Iterator[StoreClient | None]":
        """Yield a connected client, or None without --store. Only a run over files needs the store to be available."""
        if self.store is None:
            if self.store_retention is not None:
                raise InputError("--store-retention needs --store")
            yield None
            return
        from flowsieve.incidents.storage import StoreClient

        sys.setswitchinterval(_GIL_SWITCH_INTERVAL)
        with StoreClient(self.store, self.store_retention) as client:
            client.connect(tolerate_outage=run_mode != "files")
            yield client
