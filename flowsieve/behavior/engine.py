"""Behavior detection in one process: a single shard, fed directly from batches of flows."""

import time

from flowsieve.behavior.coverage import Coverage
from flowsieve.behavior.observations import extract_observations
from flowsieve.behavior.settings import BehaviorSettings
from flowsieve.behavior.shard import BehaviorShard
from flowsieve.common import Clock
from flowsieve.flows import FlowBatch, FlowTable
from flowsieve.records import DEFAULT_SENSOR, Finding


class BehaviorEngine:
    """Turns batches that were read with `features.select_activity` into revisions of findings.

    Args:
        settings: The home networks, thresholds and indicators.
        sensor: The sensor of a record that names none.
        clock: The wall-clock time, from which revisions are derived.

    Attributes:
        coverage: What the batches so far have provided.
    """

    def __init__(self, settings: BehaviorSettings, sensor: str = DEFAULT_SENSOR, clock: Clock = time.time) -> None:
        self._sensor = sensor
        self._clock = clock
        self.shard = BehaviorShard(settings)
        self.coverage = Coverage(settings)

    def add_batch(self, batch: FlowBatch) -> list[Finding]:
        """Add `batch`. If state is then due to be expired or evicted, return the result of `evaluate`."""
        self.coverage.add_records(batch.frame, batch.names)
        for observations in extract_observations(batch.table, batch.names, self._sensor, replay=False):
            self.shard.add_observations(observations)
        if batch.snapshots is not None:
            for observations in extract_observations(
                FlowTable.from_frame(batch.snapshots), None, self._sensor, replay=False
            ):
                self.shard.add_observations(observations)
        return self.evaluate() if self.shard.is_evaluation_urgent else []

    def evaluate(self) -> list[Finding]:
        """Return the revisions since the last evaluation. Each replaces the earlier ones with its id."""
        if not self.shard.needs_evaluation:
            return []
        for observations in self.shard.collect_profiles():
            self.shard.add_observations(observations)
        return self.shard.evaluate(self._clock())
