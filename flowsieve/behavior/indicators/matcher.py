"""Matching addresses and names against indicator files that are reloaded when they change."""

import logging
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from flowsieve.behavior.indicators.index import Indicator, IndicatorIndex, load_index
from flowsieve.common import Clock, InputError, Monitor, Reloader, get_file_version, is_file_settled

log = logging.getLogger(__name__)


class IndicatorList:
    """The last valid version of each of the indicator files at `paths`. Where several match, the first applies.

    Args:
        paths: The files. docs/behavior.md describes their formats.
        monitor: Receives the gauges `indicator_entries` and `indicator_lists_broken`.
        poll_interval: Minimum seconds between checks for a change.
        settle_time: Seconds for which a file must be unchanged before a reload, so that no partial write is read.
        in_background: Whether reloads run in a separate thread, since a large file takes seconds.
        clock: Measures `poll_interval`.

    Attributes:
        version: Increases with each successful reload. It has no meaning outside this object.

    Raises:
        InputError: A file is unreadable or invalid, and there is no earlier version to use.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        monitor: Monitor | None = None,
        *,
        poll_interval: float = 0.5,
        settle_time: float = 0.3,
        in_background: bool = True,
        clock: Clock = time.monotonic,
    ) -> None:
        self.version = 0
        self._reloaders = {
            path: Reloader(
                partial(load_index, path),
                partial(get_file_version, path),
                poll_interval,
                is_settled=partial(is_file_settled, path, settle_time),
                in_background=in_background,
                clock=clock,
            )
            for path in dict.fromkeys(paths)
        }
        if monitor:
            entries_gauge = monitor.create_gauge("indicator_entries", "Addresses, ranges and domains in the lists.")
            entries_gauge.set_function(self.__len__)
            broken_gauge = monitor.create_gauge(
                "indicator_lists_broken", "Indicator files that are unusable, and whose last good version applies."
            )
            broken_gauge.set_function(lambda: sum(reloader.error is not None for reloader in self._reloaders.values()))

    def __len__(self) -> int:
        return sum(len(reloader.current) for reloader in self._reloaders.values())

    def __bool__(self) -> bool:
        """Return True: a list that is empty now may gain entries, so `if indicators` must not skip it."""
        return True

    def reload_if_changed(self) -> None:
        """Reload the files that changed, and log the results. This is cheap enough to call for every batch.

        Only this method changes the entries, so the matches between two calls are consistent.
        """
        for path, reloader in self._reloaders.items():
            if not reloader.poll_for_update(partial(_reject_empty_file, path)):
                continue
            if reloader.error:
                log.warning("%s. Keeping the last good list, of %d entries.", reloader.error, len(reloader.current))
            else:
                self.version += 1
                log.info("Reloaded the indicator list %s: %d entries", path, len(reloader.current))

    def match_addresses(self, addresses: np.ndarray) -> dict[int, Indicator]:
        """Return the entry for each listed address, by its index in `addresses`, which are packed in 16 bytes."""
        matches: dict[int, Indicator] = {}
        for reloader in self._reloaders.values():
            for index, indicator in reloader.current.match_addresses(addresses).items():
                if index not in matches or (matches[index].is_range and not indicator.is_range):
                    matches[index] = indicator
        return matches

    def match_names(self, names: pl.Series) -> dict[str, Indicator]:
        """Return the entry for each of `names`, which are in lower case, that is a listed domain or is under one."""
        matches: dict[str, Indicator] = {}
        unique_names = names.drop_nulls().unique()
        for reloader in self._reloaders.values():
            for name, indicator in reloader.current.match_names(unique_names).items():
                if name not in matches or (matches[name].is_shared_host and not indicator.is_shared_host):
                    matches[name] = indicator
        return matches


def _reject_empty_file(path: Path, index: IndicatorIndex) -> IndicatorIndex:
    """Return the reloaded `index`, or raise InputError if its file has no bytes, as after a failed download."""
    if not len(index) and (version := get_file_version(path)) and version.size == 0:
        raise InputError(f"The indicator list {path} is empty; to clear it, leave a comment line in it")
    return index
