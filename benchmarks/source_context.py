"""The CPU time that the sources' contexts add to the detector, without Kafka, on simulated flows.

usage: python benchmarks/source_context.py
"""

import time

import numpy as np
import polars as pl
from reference import print_table

from flowsieve.demo import simulate_flows
from flowsieve.detector.source_context import ContextTracker, TopicProgress
from flowsieve.features import FlowColumns, has_context_columns, hash_flows, select_activity
from flowsieve.flows import FlowTable
from flowsieve.flows.sources import read_batches

FLOW_COUNT = 200_000
BORDERLINE_INTERVAL = 50
PARTITION_COUNT = 6
MAX_BATCH_COUNT = 500
REPEAT_COUNT = 3


def measure_batch_seconds(flows, batch_size):
    """Return the least mean CPU time for a batch, over several passes."""
    batches = []
    for start in range(0, flows.height, batch_size)[:MAX_BATCH_COUNT]:
        batch = FlowTable.from_frame(flows.slice(start, batch_size))
        indices = np.arange(start, start + batch.row_count)
        partitions = (indices % PARTITION_COUNT).astype(np.int32)
        batches.append((batch, hash_flows(batch), partitions, np.flatnonzero(indices % BORDERLINE_INTERVAL == 0)))
    durations = []
    for _ in range(REPEAT_COUNT):
        tracker = ContextTracker(lambda: TopicProgress(has_all_partitions=True, unread_partitions=()))
        start_time = time.process_time()
        for batch, hashes, partitions, rows in batches:
            if has_context_columns(batch):
                streams = np.zeros(batch.row_count, np.int64)
                tracker.add_flows(FlowColumns.from_table(batch, hashes, streams, streams > 0), partitions, rows)
        durations.append(time.process_time() - start_time)
    return min(durations) / len(batches)


def main():
    flows = pl.concat([batch.frame for batch in read_batches(simulate_flows(FLOW_COUNT), select_activity())]).rechunk()
    inputs = {
        "no addresses": flows.drop("@src_ip", "@dst_ip"),
        "400 sources": flows,
        "a new source for each flow": flows.with_columns(pl.int_range(pl.len()).cast(pl.String).alias("@src_ip")),
    }
    print_table(
        [
            {
                "Flows": name,
                "µs per batch of 10": f"{measure_batch_seconds(frame, 10) * 1e6:.0f}",
                "ns per flow, in batches of 5,000": f"{measure_batch_seconds(frame, 5000) / 5000 * 1e9:.0f}",
            }
            for name, frame in inputs.items()
        ]
    )


if __name__ == "__main__":
    main()
