"""A checkpoint of each format version must keep opening. Never regenerate the files in formats/.

They hold the shard that results from the first six hours of `add_traffic`, which is simulated.
"""

import hashlib
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import zstandard

from flowsieve.behavior import BehaviorSettings, BehaviorShard, extract_observations
from flowsieve.flows import NAME_SCHEMA
from tests.behavior.flow_rows import HOUR, START_TIME, create_flows, evaluate_flows

FORMATS_DIRECTORY = Path(__file__).with_name("formats")


def add_traffic(shard, start_hour, stop_hour):
    """Add a named beacon and a DNS tunnel, each with a record a minute, and return the findings by category."""
    offsets = np.arange(start_hour * HOUR, stop_hour * HOUR, 60)
    tunnel_names = [f"{hashlib.sha256(b'%d' % offset).hexdigest()[:50]}.example.net" for offset in offsets]
    records = {
        "@time": ((START_TIME + np.r_[offsets, offsets[0]]) * 1e6).astype(np.int64),
        "name": [*tunnel_names, f"hour{start_hour}.example.org"],
        "answers": [None] * len(offsets) + [["203.0.113.7"]],
    }
    constants = {"@src_ip": "10.0.0.5", "@dst_ip": "10.0.0.2", "@sensor": None, "protocol": "dns", "query_type": "TXT"}
    names = pl.DataFrame(records).with_row_index("@record")
    names = names.with_columns(pl.lit(value).alias(name) for name, value in constants.items()).cast(dict(NAME_SCHEMA))
    for observations in extract_observations(None, names, "default", replay=False):
        shard.add_observations(observations)
    findings = evaluate_flows(shard, create_flows("10.0.0.5", "203.0.113.7", offsets))
    return {finding.category: finding for finding in findings}


@pytest.mark.parametrize("version", ["1"])
def test_stored_shard_continues_its_findings(version):
    shard = BehaviorShard(BehaviorSettings())
    paths = (FORMATS_DIRECTORY / version / name for name in ("windows.zst", "registry.zst"))
    shard.restore(*(zstandard.decompress(path.read_bytes()) for path in paths))
    assert shard.get_statistics().finding_count == 2
    findings = add_traffic(shard, 6, 7)
    assert {category: finding.flows for category, finding in findings.items()} == {"Beacon": 420, "DNS tunnel": 420}
    assert findings["Beacon"].names == ("hour0.example.org", "hour6.example.org")
    assert sum(findings["Beacon"].timeline.counts) == 420
    assert shard.get_statistics().finding_count == 2
