"""Hashes of a flow's addresses, for state that is keyed by host."""

from typing import NamedTuple

import numpy as np

from flowsieve.common import hash_spans
from flowsieve.flows import FlowTable


class FlowHashes(NamedTuple):
    """An int64 hash for each flow, which is 0 where the flow has no value."""

    source: np.ndarray
    destination: np.ndarray


def hash_flows(flows: FlowTable) -> FlowHashes:
    """Hash the addresses of `flows`. The result for an address is the same in every process."""
    indices = flows.layout.text_indices
    return FlowHashes(
        hash_spans(flows.text, flows.spans[indices["@src_ip"]]), hash_spans(flows.text, flows.spans[indices["@dst_ip"]])
    )
