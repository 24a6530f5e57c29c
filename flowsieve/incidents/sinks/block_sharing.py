"""The block list of processes that share a store.

The store has every block, even of a false positive, and each process leaves the false positives out of its files.
Undoing one therefore restores the block without the incident. `now` is the wall-clock time in seconds since 1970.
"""

import logging
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from flowsieve.alerts import MAX_VERDICTS, VERDICT_TTL, NetworkSet
from flowsieve.incidents.sinks.block_files import Block, BlockListContents
from flowsieve.incidents.sinks.block_list import EXPIRY_TOLERANCE, MAX_BLOCKS, BlockList, BlockRules
from flowsieve.incidents.sinks.block_replica import BlockReplica
from flowsieve.store import SharedBlock, SharedMisfit, StoreUnavailableError

if TYPE_CHECKING:
    from flowsieve.alerts.allowlist import AllowList

if TYPE_CHECKING:
    from flowsieve.incidents.storage import StoreClient

log = logging.getLogger(__name__)

_STARTUP_TIMEOUT = 10
"""Maximum seconds for which the first write is postponed until the store has been read."""
_FINAL_EXCHANGE_TIMEOUT = 60
_BLOCKS_PER_SECOND = 25_000
"""An update of the files takes time linear in the blocks of all processes, so a long list is updated less often."""
_MISFIT_RENEWAL_INTERVAL = 60
"""Seconds between two saves of an unchanged verdict, which every batch of alerts repeats."""
_TIME_DIGITS = 3
"""The files store milliseconds. Equal rounding keeps an entry that is read back from counting as a change."""
_TIME_STEP = 10**-_TIME_DIGITS


class SharedBlockList(BlockList):
    """Writes the blocks of all processes to the files, except those of false positives. Only `close` waits.

    The other arguments are those of `BlockList`. Protected networks and the allow-list apply to all blocks, but only
    in this process's files.

    Args:
        store_client: Supplies the store and the false positives.
    """

    def __init__(
        self,
        path: Path,
        rules: BlockRules,
        home_networks: NetworkSet,
        allowlist: "AllowList | None",
        store_client: "StoreClient",
    ) -> None:
        super().__init__(path, rules, home_networks, allowlist)
        self._store_client = store_client
        self._replica = BlockReplica(store_client.get_store)
        self._is_protected_cached = lru_cache(2 * MAX_BLOCKS)(self._is_protected)
        self._startup_deadline: float | None = None
        self._update_time = 0.0

    def write_files(self, now: float, force: bool = False) -> None:
        """Apply the changes that have arrived from the store, update the files, and start the next exchange."""
        self._replica.finish_exchange()
        try:
            min_interval = len(self._replica.blocks) // _BLOCKS_PER_SECOND
            if force or (not self._is_starting(now) and abs(now - self._update_time) >= min_interval):
                self._update_time = now
                super().write_files(now, force)
        finally:
            self._replica.start_exchange(now)

    def close(self, now: float) -> None:
        """Read the store, write the files, and wait until the store has this run's changes or has failed."""
        with suppress(StoreUnavailableError):  # this run's new evidence may have ended a false positive
            self._store_client.refresh_suppressions()
        self._replica.start_exchange(now)
        self._replica.finish_exchange(_FINAL_EXCHANGE_TIMEOUT)
        super().write_files(now)
        if self._replica.has_read_store:
            self._replica.start_exchange(now)
            self._replica.finish_exchange(_FINAL_EXCHANGE_TIMEOUT)
            super().write_files(now)
        if not self._replica.has_read_store or self._replica.error or self._replica.unsaved_block_ids:
            log.warning(
                "The block list is not synchronized with %s; the next run with these files catches up",
                self._store_client.name,
            )

    def _is_starting(self, now: float) -> bool:
        """Return whether to wait for the store, because the blocks in a checkpoint may include false positives."""
        if self._startup_deadline is None:
            self._startup_deadline = now + _STARTUP_TIMEOUT
        is_loaded = self._replica.has_read_store and self._store_client.suppressions is not None
        return self._write_time is None and not is_loaded and not self._replica.error and now < self._startup_deadline

    def _read_files(self) -> None:
        """Also add the files' entries to the replica. Their age is unknown, so any recorded change overrides them."""
        super()._read_files()
        for block in self._stored_contents.blocks.values():
            if not self._is_protected_cached(block.address):
                self._replica.add_block(_convert_to_shared(block, update_time=0))
        for block, lift_time in self._stored_contents.unsaved_lifts.items():
            self._replica.add_block(_convert_to_shared(block, lift_time)._replace(is_lifted=True))
        for scope, expiry_time in self._stored_contents.misfit_expiry_times.items():
            self._replica.add_misfit(SharedMisfit(scope, expiry_time, is_retracted=False))

    def _build_contents(self, now: float) -> BlockListContents:
        self._replica.remove_expired(now)
        misfit_expiry_times = self._share_misfits(now)
        self._discard_invalid_blocks(misfit_expiry_times, now)
        self._share_blocks(misfit_expiry_times, now)
        suppressions = self._store_client.suppressions
        false_positive_ids = (
            suppressions.false_positive_ids if suppressions else self._stored_contents.false_positive_ids
        )
        blocks = (
            _convert_to_block(block)
            for block in self._replica.blocks.values()
            if not block.is_lifted and not self._is_protected_cached(block.address)
        )
        unsaved_blocks = (self._replica.blocks[block_id] for block_id in self._replica.unsaved_block_ids)
        return BlockListContents(
            self._select_listed_blocks([block for block in blocks if block.incident_id not in false_positive_ids]),
            misfit_expiry_times,
            frozenset(false_positive_ids),
            {_convert_to_block(block): block.update_time for block in unsaved_blocks if block.is_lifted},
        )

    def _share_misfits(self, now: float) -> dict[str, float]:
        """Add this process's new verdicts to the replica, and return the expiry time of each misfit, by scope."""
        expiry_time = round(now + VERDICT_TTL, _TIME_DIGITS)
        for scope, local_expiry_time in self._misfit_updates.items():
            misfit = SharedMisfit(scope, expiry_time, is_retracted=not local_expiry_time)
            known_misfit = self._replica.misfits.get(scope)
            if known_misfit and known_misfit.is_retracted != misfit.is_retracted:
                later_time = _get_later_time(expiry_time, known_misfit.expiry_time)
                self._replica.add_misfit(misfit._replace(expiry_time=later_time))
            elif not known_misfit or expiry_time - known_misfit.expiry_time >= _MISFIT_RENEWAL_INTERVAL:
                self._replica.add_misfit(misfit)
        self._misfit_updates.clear()
        misfits = [misfit for misfit in self._replica.misfits.values() if not misfit.is_retracted]
        return {misfit.scope: misfit.expiry_time for misfit in misfits[-MAX_VERDICTS:]}

    def _share_blocks(self, misfit_scopes: Collection[str], now: float) -> None:
        """Record this process's blocks and lifts in the replica. An incident's owner overrides other processes."""
        shared_blocks = self._replica.blocks
        lifted_blocks = [
            block
            for block in map(shared_blocks.get, self._lifted_ids - self.blocks.keys())
            if block and not self._is_protected_cached(block.address)
        ]
        for block in self.blocks.values():
            # The files may have been read before the block that supersedes their entry without an incident existed.
            entry = shared_blocks.get(block.address)
            if entry and block.expiry_time > entry.expiry_time - EXPIRY_TOLERANCE:
                lifted_blocks.append(entry)
        if misfit_scopes:
            lifted_blocks += [block for block in shared_blocks.values() if block.scope in misfit_scopes]
        for lifted_block in lifted_blocks:
            if not lifted_block.is_lifted:
                lift_time = _get_later_time(now, lifted_block.update_time)
                self._replica.add_block(lifted_block._replace(is_lifted=True, update_time=lift_time))
        for block in self.blocks.values():
            known_block = shared_blocks.get(block.id)
            if not known_block or not _is_up_to_date(known_block, block):
                update_time = _get_later_time(now, known_block.update_time if known_block else 0)
                self._replica.add_block(_convert_to_shared(block, update_time))


def _is_up_to_date(shared_block: SharedBlock, block: Block) -> bool:
    return (
        not shared_block.is_lifted
        and shared_block.address == block.address
        and shared_block.scope == block.scope
        and shared_block.expiry_time >= block.expiry_time - _TIME_STEP
    )


def _get_later_time(time: float, previous_time: float) -> float:
    """Return `time`, or a time just after `previous_time` if that came from a clock that is ahead."""
    return round(max(time, previous_time + _TIME_STEP), _TIME_DIGITS)


def _convert_to_shared(block: Block, update_time: float) -> SharedBlock:
    expiry_time = round(block.expiry_time, _TIME_DIGITS)
    return SharedBlock(block.id, block.address, expiry_time, block.scope, is_lifted=False, update_time=update_time)


def _convert_to_block(block: SharedBlock) -> Block:
    return Block(block.id, block.address, block.expiry_time, block.scope)
