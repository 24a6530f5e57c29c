"""Counting the flows behind each alert, so that an incident can be compared with its host's expected false alarms."""

import numpy as np

from flowsieve.common import jit_compile
from flowsieve.features import FlowHashes

_SLOT_COUNT = 1 << 20


class SourceFlowCounter:
    """Counts each source's flows from one of its alerts to the next, for the alert field `source_flows`.

    These counts can be summed, whichever process produced them and in whatever order they arrive. Sources share a
    fixed-size table by hash, so a flood of addresses uses no more memory.
    """

    def __init__(self) -> None:
        self._flow_counts = np.zeros(_SLOT_COUNT, np.int64)

    def count_flows(self, hashes: FlowHashes, streams: np.ndarray, is_attack: np.ndarray) -> np.ndarray:
        """Return, for each flow, the number of flows from its source since that source's last alert, including itself.

        Args:
            hashes: The result of `hash_flows` for a batch.
            streams: For each flow of the batch, a number for its sensor. Each sensor's flows are counted apart.
            is_attack: For each flow, whether it alerts.
        """
        return _update_flow_counts(self._flow_counts, hashes.source, streams, is_attack)


@jit_compile
def _update_flow_counts(
    flow_counts: np.ndarray, sources: np.ndarray, streams: np.ndarray, is_attack: np.ndarray
) -> np.ndarray:
    counts_since_alert = np.empty(len(sources), np.int64)
    for row, source in enumerate(sources):
        slot = (source + streams[row]) & (_SLOT_COUNT - 1)
        counts_since_alert[row] = flow_counts[slot] + 1
        flow_counts[slot] = 0 if is_attack[row] else counts_since_alert[row]
    return counts_since_alert
