"""This process's copy of the block list in the store. A separate thread does all database work.

`now` is always the wall-clock time in seconds since 1970.
"""

import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import NamedTuple

from flowsieve.common import FlowsieveError
from flowsieve.store import (
    BlockChanges,
    SharedBlock,
    SharedMisfit,
    Store,
    merge_shared_blocks,
    read_block_changes,
    save_block_changes,
)

log = logging.getLogger(__name__)


class _Exchange(NamedTuple):
    """One round trip to the store, which saves `blocks` and `misfits` and then reads the changes of all processes."""

    blocks: list[SharedBlock]
    misfits: list[SharedMisfit]
    result: Future[BlockChanges]


class BlockReplica:
    """Changes apply to the copy at once, and are saved when the store is available. Use it from one thread.

    Args:
        get_store: Returns the store. It may block, or raise FlowsieveError.

    Attributes:
        blocks: By id, including the lifted blocks.
        misfits: By scope, including the retracted verdicts.
        unsaved_block_ids: The ids in `blocks` whose latest change the store has not confirmed.
        has_read_store: Whether any exchange has succeeded.
        error: Why the latest exchange failed, or None if it succeeded.
    """

    def __init__(self, get_store: Callable[[], Store]) -> None:
        self.blocks: dict[str, SharedBlock] = {}
        self.misfits: dict[str, SharedMisfit] = {}
        self.unsaved_block_ids: set[str] = set()
        self.has_read_store = False
        self.error: FlowsieveError | None = None
        self._get_store = get_store
        self._unsaved_scopes: set[str] = set()
        self._change_number: int | None = None
        """The store's number as of the last read. None requests the complete list."""
        self._exchange: _Exchange | None = None

    def add_block(self, block: SharedBlock) -> None:
        """Merge `block` into the copy, and queue the result for the store if it is a change."""
        known_block = self.blocks.get(block.id)
        merged_block = merge_shared_blocks(known_block, block)
        if merged_block != known_block:
            self.blocks[block.id] = merged_block
            self.unsaved_block_ids.add(block.id)

    def add_misfit(self, misfit: SharedMisfit) -> None:
        """Like `add_block`, for a verdict."""
        if misfit.is_later_than(self.misfits.get(misfit.scope)):
            self.misfits[misfit.scope] = misfit
            self._unsaved_scopes.add(misfit.scope)

    def remove_expired(self, now: float) -> None:
        for block_id in [block.id for block in self.blocks.values() if block.expiry_time <= now]:
            del self.blocks[block_id]
            self.unsaved_block_ids.discard(block_id)
        self.misfits = {scope: misfit for scope, misfit in self.misfits.items() if misfit.expiry_time > now}
        self._unsaved_scopes &= self.misfits.keys()

    def start_exchange(self, now: float) -> None:
        """Start to save the queued changes and to read those of other processes, unless an exchange is running."""
        if self._exchange:
            return
        blocks = [self.blocks[block_id] for block_id in self.unsaved_block_ids]
        misfits = [self.misfits[scope] for scope in self._unsaved_scopes]
        self._exchange = _Exchange(blocks, misfits, Future())
        arguments = self._exchange, self._change_number, now
        # An executor's thread is joined at exit, so a database that does not answer would keep the process alive.
        threading.Thread(target=self._run_exchange, args=arguments, name="block-list", daemon=True).start()

    def finish_exchange(self, timeout: float = 0) -> None:
        """Apply the result of the running exchange, if it ends within `timeout` seconds."""
        exchange = self._exchange
        if not exchange or not wait([exchange.result], timeout).done:
            return
        self._exchange = None
        try:
            changes = exchange.result.result()
        except FlowsieveError as error:
            log.debug("Cannot synchronize the block list: %s", error)
            self.error = error
            self._change_number = None  # the database may return from a backup, which lacks confirmed changes
            return
        self.unsaved_block_ids -= {block.id for block in exchange.blocks if self.blocks.get(block.id) == block}
        self._unsaved_scopes -= {item.scope for item in exchange.misfits if self.misfits.get(item.scope) == item}
        if changes.is_complete:
            self.unsaved_block_ids = set(self.blocks)
            self._unsaved_scopes = set(self.misfits)
        self._merge_stored_blocks(changes.blocks)
        self._merge_stored_misfits(changes.misfits)
        self._change_number = changes.number
        self.has_read_store = True
        self.error = None

    def _run_exchange(self, exchange: _Exchange, change_number: int | None, now: float) -> None:
        try:
            store = self._get_store()
            save_block_changes(store, exchange.blocks, exchange.misfits, now)
            exchange.result.set_result(read_block_changes(store, change_number, now))
        except Exception as error:  # noqa: BLE001 - `finish_exchange` raises it on the calling thread
            exchange.result.set_exception(error)

    def _merge_stored_blocks(self, stored_blocks: Iterable[SharedBlock]) -> None:
        for block in stored_blocks:
            self.blocks[block.id] = merge_shared_blocks(self.blocks.get(block.id), block)
            if self.blocks[block.id] == block:
                self.unsaved_block_ids.discard(block.id)
            else:
                self.unsaved_block_ids.add(block.id)

    def _merge_stored_misfits(self, stored_misfits: Iterable[SharedMisfit]) -> None:
        for misfit in stored_misfits:
            if misfit.is_later_than(self.misfits.get(misfit.scope)):
                self.misfits[misfit.scope] = misfit
            if self.misfits[misfit.scope] == misfit:
                self._unsaved_scopes.discard(misfit.scope)
