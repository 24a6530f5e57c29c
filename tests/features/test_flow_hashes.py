import numpy as np
import polars as pl

from flowsieve.features import hash_flows
from flowsieve.flows import FlowTable


def test_hashes_depend_only_on_the_address_and_spread_over_both_halves():
    addresses = [f"{prefix}.{index // 256}.{index % 256}" for prefix in ("10.0", "192.168") for index in range(4096)]
    frame = pl.DataFrame({"@src_ip": [*addresses, None], "@dst_ip": [None, *reversed(addresses)]})
    source_hashes, destination_hashes = hash_flows(FlowTable.from_frame(frame))
    assert source_hashes.tolist() == destination_hashes[::-1].tolist()
    assert source_hashes[-1] == 0
    assert len(set(source_hashes.tolist())) == frame.height
    for shift in (0, 32, 58):
        bucket_counts = np.bincount(source_hashes >> shift & 63)
        assert 80 < bucket_counts.min() <= bucket_counts.max() < 180
