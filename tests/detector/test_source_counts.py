import numpy as np
import polars as pl

from flowsieve.detector.source_counts import SourceFlowCounter
from flowsieve.features import hash_flows
from flowsieve.flows import FlowTable


def test_counter_counts_flows_since_last_alert_across_batches():
    counter = SourceFlowCounter()
    hashes = hash_flows(FlowTable.from_frame(pl.DataFrame({"@src_ip": ["a", "b", "a", None, "a", "a"]})))
    streams = np.array([0, 0, 0, 0, 0, 1])
    assert counter.count_flows(hashes, streams, np.array([0, 0, 1, 0, 0, 0], bool)).tolist() == [1, 1, 2, 1, 1, 1]
    assert counter.count_flows(hashes, streams, np.ones(6, bool)).tolist() == [2, 2, 1, 2, 1, 2]
