"""Flow rows for tests of the windows, which start below the readers."""

import numpy as np

from flowsieve.behavior import BehaviorSettings, Observations, load_thresholds
from flowsieve.behavior.addresses import pack_address_texts
from flowsieve.behavior.flow_rows import FLOW_DTYPE, Outcome, Protocol

START_TIME = 1_750_000_000.5
HOUR = 3600


def create_flows(src, dst, offsets, port=443, outcome=Outcome.ESTABLISHED, **fields):
    """Return TCP flows at START_TIME plus `offsets`. `src` and `dst` are an address, or a list with one for each."""
    flows = np.zeros(len(offsets), FLOW_DTYPE)
    flows["time"] = START_TIME + np.asarray(offsets)
    for side, addresses in (("src", src), ("dst", dst)):
        flows[side] = pack_address_texts([addresses] if isinstance(addresses, str) else addresses)
    defaults = {"src_bytes": 900, "dst_bytes": 1500, "src_packets": 6, "dst_packets": 6, "duration": 0.25}
    defaults |= {"proto": Protocol.TCP, "src_port": 20_000 + np.arange(len(offsets)) % 40_000}
    for name, values in (defaults | {"port": port, "outcome": outcome} | fields).items():
        flows[name] = values
    return flows


def create_settings(**window_limits):
    thresholds = load_thresholds()
    window = thresholds.window.model_copy(update=window_limits)
    return BehaviorSettings(thresholds=thresholds.model_copy(update={"window": window}))


def evaluate_flows(shard, *flow_arrays, now=0):
    """Add `flow_arrays` to `shard`, and return the revisions of one evaluation."""
    for flows in flow_arrays:
        shard.add_observations(Observations("default", False, flows))
    for observations in shard.collect_profiles():
        shard.add_observations(observations)
    return shard.evaluate(now)
