"""The block list that several processes share. Times are seconds since 1970, as in the block list's files.

Processes save their changes late and in any order after an outage, so the result must not depend on that order: the
latest change of an entry wins, and a lifted block stays as a tombstone until it would have expired.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, select

from flowsieve.alerts import normalize_address
from flowsieve.records import MAX_TIMESTAMP, MICROSECONDS_PER_SECOND
from flowsieve.store import schema
from flowsieve.store.connection import Store, split_values, upsert_rows
from flowsieve.store.counters import increment_counter, read_setting

_BLOCK_NUMBER = "block_number"
"""The counter that grows with every change of the blocks or the verdicts."""
_BLOCK_ID = re.compile(r"[!-~]+")
_SCOPE = re.compile(r"\w*", re.ASCII)
_MAX_TIME = MAX_TIMESTAMP / MICROSECONDS_PER_SECOND


class SharedBlock(NamedTuple):
    """An entry of the block list, and the time of its latest change."""

    id: str
    address: str
    expiry_time: float
    scope: str
    is_lifted: bool
    update_time: float


class SharedMisfit(NamedTuple):
    """The latest verdict that the model of `scope` does not fit, or its retraction."""

    scope: str
    expiry_time: float
    is_retracted: bool

    def is_later_than(self, other: "SharedMisfit | None") -> bool:
        """Compare the expiry times, since every verdict has the same lifetime. Any verdict is later than None."""
        return other is None or self > other


class BlockChanges(NamedTuple):
    """The result of `read_block_changes`.

    Attributes:
        number: The argument of the next call.
        misfits: All verdicts, if anything has changed.
        is_complete: Whether `blocks` has every stored block, and not only the changed ones.
    """

    number: int
    blocks: list[SharedBlock]
    misfits: list[SharedMisfit]
    is_complete: bool


def merge_shared_blocks(known: SharedBlock | None, new: SharedBlock) -> SharedBlock:
    """Return the later of two versions of one block. Only a lift or a change of address can shorten a block."""
    if known is None:
        return new
    earlier, later = sorted([known, new], key=lambda block: (block.update_time, block.is_lifted, block))
    is_continued = not earlier.is_lifted and earlier.address == later.address
    if (later.is_lifted or is_continued) and earlier.expiry_time > later.expiry_time:
        return later._replace(expiry_time=earlier.expiry_time)
    return later


def save_block_changes(
    store: Store, blocks: Sequence[SharedBlock], misfits: Sequence[SharedMisfit], now: float
) -> None:
    """Merge `blocks` and `misfits` into the store, and delete what has expired by `now`. It is safe to repeat."""
    if misfits:
        with store.begin_write() as connection:
            stored_misfits = {misfit.scope: misfit for misfit in _read_misfits(connection, now)}
            rows = [misfit._asdict() for misfit in misfits if misfit.is_later_than(stored_misfits.get(misfit.scope))]
            upsert_rows(connection, schema.misfits, rows)
            connection.execute(delete(schema.misfits).where(schema.misfits.c.expiry_time <= now))
            increment_counter(connection, _BLOCK_NUMBER)
    for chunk in split_values(blocks):  # short transactions, because each one blocks all other writers
        with store.begin_write() as connection:
            _merge_blocks(connection, chunk)
            connection.execute(delete(schema.blocks).where(schema.blocks.c.expiry_time <= now))


def read_block_changes(store: Store, previous_number: int | None, now: float) -> BlockChanges:
    """Return the unexpired entries that changed since the call that returned `previous_number`, or all for None."""
    number = read_setting(store, _BLOCK_NUMBER)  # read first, so that a concurrent change is returned again later
    if number == previous_number:
        return BlockChanges(number, [], [], is_complete=False)
    is_complete = previous_number is None or number < previous_number
    columns = schema.blocks.c
    statement = select(*columns[SharedBlock._fields]).where(
        columns.change_number > (0 if is_complete else previous_number), columns.expiry_time > now
    )
    with store.begin_read() as connection:
        blocks = list(filter(_is_valid_block, map(SharedBlock._make, connection.execute(statement))))
        return BlockChanges(number, blocks, _read_misfits(connection, now), is_complete)


def _merge_blocks(connection: Connection, blocks: Sequence[SharedBlock]) -> None:
    columns = schema.blocks.c
    statement = select(*columns[SharedBlock._fields]).where(columns.id.in_([block.id for block in blocks]))
    stored_blocks = {row.id: SharedBlock._make(row) for row in connection.execute(statement)}
    change_number = increment_counter(connection, _BLOCK_NUMBER)
    rows = [
        merge_shared_blocks(stored_blocks.get(block.id), block)._asdict() | {"change_number": change_number}
        for block in blocks
    ]
    upsert_rows(connection, schema.blocks, rows)


def _read_misfits(connection: Connection, now: float) -> list[SharedMisfit]:
    columns = schema.misfits.c
    rows = connection.execute(select(*columns[SharedMisfit._fields]).where(columns.expiry_time > now))
    return [SharedMisfit._make(row) for row in rows if _SCOPE.fullmatch(row.scope) and row.expiry_time < _MAX_TIME]


def _is_valid_block(block: SharedBlock) -> bool:
    """Return whether `block` can be written into the nftables script, which root runs on every machine."""
    has_valid_text = _BLOCK_ID.fullmatch(block.id) and _SCOPE.fullmatch(block.scope)
    return bool(has_valid_text) and block.address == normalize_address(block.address) and block.expiry_time < _MAX_TIME
