"""Running shards on simulated name records and flows, without a reader."""

import numpy as np
import polars as pl

from flowsieve.behavior import BehaviorShard, Observations, split_observations
from flowsieve.behavior.addresses import pack_address_texts
from flowsieve.behavior.flow_rows import FLOW_DTYPE, Protocol

START_TIME = 1_900_000_800
CLIENT_IP = "10.0.0.1"
RESOLVER_IP = "10.0.0.53"
LOOKUP_SCHEMA = {"time": pl.Float64, **dict.fromkeys(("src_ip", "dst_ip", "protocol", "name", "query_type"), pl.String)}


def create_lookup(time, name, query_type="A", protocol="dns", src_ip=CLIENT_IP, dst_ip=RESOLVER_IP):
    return START_TIME + float(time), src_ip, dst_ip, protocol, name, query_type


def create_flow(src_ip, dst_ip, outcome, time=0, size=500, proto=Protocol.TCP):
    flow = np.zeros(1, FLOW_DTYPE)
    flow["src"], flow["dst"] = pack_address_texts([src_ip, dst_ip])
    fields = {"time": START_TIME + time, "src_bytes": size, "port": 443, "proto": proto, "outcome": outcome}
    for name, value in fields.items():
        flow[name] = value
    return flow


class ShardGroup:
    """The shards of one category's detector, and the findings that they have published and not withdrawn."""

    def __init__(self, settings, category, shard_count=1):
        self._settings = settings
        self._category = category
        self._shards = [BehaviorShard(settings, index, shard_count) for index in range(shard_count)]
        self._findings = {}

    def add_records(self, lookups=(), flows=(), address_names=None):
        frame = pl.DataFrame(list(lookups), LOOKUP_SCHEMA, orient="row")
        flow_rows = np.concatenate([np.zeros(0, FLOW_DTYPE), *flows])
        self._deliver_observations(Observations("default", False, flow_rows, frame, address_names))
        return self

    def evaluate_shards(self):
        """Return the current findings."""
        if any(shard.needs_evaluation for shard in self._shards):
            for profiles in [profiles for shard in self._shards for profiles in shard.collect_profiles()]:
                self._deliver_observations(profiles)
            self._findings |= {finding.id: finding for shard in self._shards for finding in shard.evaluate(0)}
        findings = self._findings.values()
        return [finding for finding in findings if finding.category == self._category and not finding.withdrawn]

    def restart_shards(self):
        for index, shard in enumerate(self._shards):
            self._shards[index] = BehaviorShard(self._settings, index, len(self._shards))
            self._shards[index].restore(shard.encode_windows(), shard.encode_registry())

    def _deliver_observations(self, observations):
        for index, part in split_observations(observations, len(self._shards)).items():
            self._shards[index].add_observations(part)
