"""The sink that maintains a block list, and checkpoints its blocks."""

import logging
import time
from collections.abc import Collection, Mapping, Sequence

from flowsieve.alerts import FitVerdict
from flowsieve.common import format_count
from flowsieve.incidents.sinks.base import CheckpointedSink, IncidentUpdate, LiftedBlock, SinkEvent, SinkState
from flowsieve.incidents.sinks.block_list import BlockList
from flowsieve.incidents.sinks.metrics import SinkMetrics

log = logging.getLogger(__name__)


class BlockListSink(CheckpointedSink):
    """Applies reports and fit verdicts to `block_list`, and tells the other processes of the blocks that it lifts."""

    requires_ranking = False

    def __init__(self, block_list: BlockList, metrics: SinkMetrics) -> None:
        self._block_list = block_list
        self._metrics = metrics
        self._lifted_blocks: list[LiftedBlock] = []
        self._has_write_failed = False
        self._shard_indexes: dict[str, int] = {}
        """The shard of each incident that may still have a block."""

    def write_updates(self, updates: Sequence[IncidentUpdate], now: float) -> None:
        for update in updates:
            if update.is_triage_only:  # the block of an incident without a valid time would count from `now` again
                continue
            is_lifted = self._block_list.apply_report(update.report, now, update.scope)
            if update.shard_index is not None:
                self._shard_indexes[update.report.id] = update.shard_index
                if is_lifted:
                    self._lifted_blocks.append(LiftedBlock(update.report.id))

    def handle_event(self, event: SinkEvent, now: float) -> None:
        if isinstance(event, FitVerdict):
            self._block_list.apply_verdict(event, now)
        else:
            self._block_list.lift_block(event.incident_id)

    def flush(self, now: float, force: bool) -> list[LiftedBlock]:
        """Write the files. A failure does not stop the service: it is logged once, and the next flush retries."""
        try:
            self._block_list.write_files(now, force)
        except OSError as error:
            if not self._has_write_failed:
                log.error("Cannot write the block list, and will keep trying: %s", error)
            self._has_write_failed = True
        else:
            self._has_write_failed = False
        self._metrics.update_block_list(self._block_list.address_count)
        lifted_blocks = self._lifted_blocks
        self._lifted_blocks = []
        return lifted_blocks

    def close(self) -> None:
        block_list = self._block_list
        block_list.close(time.time())
        summary = f"The block list has {block_list.address_count:,} addresses"
        if block_list.expired_count:
            summary += f"; {block_list.expired_count:,} severe incidents ended longer ago than --block-for"
        log.info("%s", summary)
        if block_list.misfit_count:
            log.warning(
                "Not blocking %s: an earlier run found that the model does not fit this network",
                format_count(block_list.misfit_count, "severe incident"),
            )

    def restore_state(self, shard_index: int, state: SinkState) -> None:
        self._block_list.add_blocks(state.blocks)
        self._shard_indexes |= {block.incident_id: shard_index for block in state.blocks}

    def save_states(self, states: Mapping[int, SinkState]) -> None:
        blocks = self._block_list.blocks.values()
        self._shard_indexes = {block.incident_id: self._shard_indexes[block.incident_id] for block in blocks}
        for shard_index, state in states.items():
            state.blocks = [block for block in blocks if self._shard_indexes[block.incident_id] == shard_index]

    def drop_shards(self, shard_indexes: Collection[int]) -> None:
        incident_ids = {incident_id for incident_id, index in self._shard_indexes.items() if index in shard_indexes}
        self._block_list.release_incidents(incident_ids)
