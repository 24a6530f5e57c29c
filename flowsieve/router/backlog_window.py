"""The part of one backlog partition that is in memory, and the commit that describes it."""

import base64
from contextlib import suppress

from flowsieve.router.pending import PendingFlow

MAX_FLOWS = 256
"""A partition is paused while this many of its flows are in memory. The last batch may exceed it."""
MAX_SPAN = 8192
"""A partition is also paused this many offsets after its oldest flow, which bounds the commit's metadata."""
_MAX_MASK_BYTES = 1536
"""Enough for MAX_SPAN and the last batches, and within the 4,096 bytes of metadata that a broker accepts by default."""


class BacklogWindow:
    """Flows finish in order of certainty, so the commit has a bit mask of the finished offsets after the oldest flow.

    Args:
        first_offset: The offset of the first message that was read.
        commit_metadata: From `encode_commit_metadata`, at the commit from which the partition is read. Any other text
            is ignored.

    Attributes:
        flows: By offset, ascending.
    """

    def __init__(self, first_offset: int, commit_metadata: str) -> None:
        self.flows: dict[int, PendingFlow] = {}
        self._next_offset = self._mask_start = first_offset
        self._finished_mask = 0
        with suppress(ValueError):
            start_text, mask_text = commit_metadata.split(":")
            if 0 <= (skipped_count := first_offset - int(start_text)) < 8 * _MAX_MASK_BYTES:
                self._finished_mask = int.from_bytes(base64.b64decode(mask_text), "little") >> skipped_count

    @property
    def start_offset(self) -> int:
        """The first offset that must be read again after a crash."""
        return next(iter(self.flows), self._next_offset)

    @property
    def is_full(self) -> bool:
        return len(self.flows) >= MAX_FLOWS or self._next_offset - self.start_offset >= MAX_SPAN

    def accept_offset(self, offset: int) -> bool:
        """Record that `offset` was read, and return False if an earlier owner of the partition has finished it."""
        self._next_offset = offset + 1
        return not self._finished_mask >> (offset - self._mask_start) & 1

    def finish_offset(self, offset: int) -> None:
        """Record that the flow at `offset` has its last judgment."""
        self.flows.pop(offset, None)
        if (index := offset - self._mask_start) < 8 * _MAX_MASK_BYTES:
            self._finished_mask |= 1 << index

    def advance_mask(self) -> None:
        """Discard the bits before `start_offset`. Every accepted offset must be in `flows`, or be finished."""
        self._finished_mask >>= self.start_offset - self._mask_start
        self._mask_start = self.start_offset

    def encode_commit_metadata(self) -> str:
        """Return the text for the commit of `start_offset`."""
        self.advance_mask()
        mask_bytes = self._finished_mask.to_bytes((self._finished_mask.bit_length() + 7) // 8, "little")
        return f"{self._mask_start}:{base64.b64encode(mask_bytes).decode()}"
