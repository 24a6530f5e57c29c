"""Recent alert rates by source host, in fixed memory, and the hosts' vote on whether the model fits."""

from operator import add
from typing import NamedTuple

import numpy as np

from flowsieve.alerts import BUDGET_FACTOR, MIN_BUDGET, NetworkSet, compute_surprise
from flowsieve.common import jit_compile, jit_inline
from flowsieve.features import MAX_STREAMS, NO_STREAM, FlowHashes
from flowsieve.flows import FlowTable

MAX_TABLES = MAX_STREAMS
"""A table's index also identifies its origin in `SourceHistory`."""
NO_TABLE = NO_STREAM
"""The table index of a flow that is not counted."""
_SLOT_COUNT = 2048
"""Hosts in one table. The hosts of a larger network are sampled."""
_PROBE_COUNT = 4
_SERVICE_SLOT_COUNT = 1 << 18
_DECAY_INTERVAL = 1 << 21
"""Flows of a table after which its counts halve, which evicts inactive hosts."""
_WINDOW_ALERTS = 20
"""A host's counts halve when the budget allows this many alerts among its flows: at 2,000 flows for 1%."""

_MIN_FLOWS = 20
_MIN_SURPRISE = 1.3
"""Significance at 5% for one host. The vote needs several hosts, which makes the verdict far more certain."""
_FULL_VOTE_FLOWS = 50
# The signs of an ordinary host. A flood has one target, a detected attacker few benign flows, and a sweep few repeats.
_MIN_TARGETS = 3
_MIN_BENIGN_SHARE = 0.1
_MIN_REPEAT_SHARE = 0.25

_KEY, _FLOWS, _ALERTS, _REPEATS, _TARGETS, _IS_HOME = range(6)
"""A host's columns. A repeat is a flow to an address and port that the host has used before.
_TARGETS is a 64-bit sketch of the destination addresses."""
_OVER_BUDGET, _WITHIN_BUDGET = range(2)
"""The indices of the fields of `Votes`."""

_compute_surprise = jit_inline(compute_surprise)


class Votes(NamedTuple):
    """The hosts on each side. `within_budget` is fractional, because a host with few flows has part of a vote."""

    over_budget: float
    within_budget: float


class HostRates:
    """Up to MAX_TABLES independent hash tables of hosts. Only the tables in use take memory.

    Args:
        budget: The model's false-alarm budget, as a share of benign flows.
        home_networks: The hosts whose votes are also reported separately.
    """

    def __init__(self, budget: float, home_networks: NetworkSet) -> None:
        self._budget = max(budget, MIN_BUDGET)
        self._home_networks = home_networks
        self._tables = np.zeros((MAX_TABLES, _SLOT_COUNT, _IS_HOME + 1), np.int64)
        self._flow_counts = np.zeros(MAX_TABLES, np.int64)
        self._service_hashes = np.zeros(_SERVICE_SLOT_COUNT, np.int64)

    def add_flows(self, flows: FlowTable, hashes: FlowHashes, is_alert: np.ndarray, table_indices: np.ndarray) -> None:
        """Count each flow for its source host. A flow without a source is ignored.

        Args:
            flows: A reader's table.
            hashes: The result of `hash_flows(flows)`.
            is_alert: For each row, whether the model's verdict is an attack.
            table_indices: For each row, its table, or NO_TABLE.
        """
        if "@src_ip" not in flows.layout.schema:
            return
        window_flow_count = int(_WINDOW_ALERTS / self._budget)
        endpoints = hashes.source, hashes.destination, flows.integers[flows.layout.integer_indices["@dst_port"]]
        new_hosts = _count_flows(
            self._tables, self._flow_counts, self._service_hashes, table_indices, endpoints, is_alert, window_flow_count
        )
        if len(new_hosts):
            rows, slots = new_hosts.T
            spans = flows.spans[flows.layout.text_indices["@src_ip"], rows].tolist()
            is_home = [flows.text[start:end].tobytes().decode() in self._home_networks for start, end in spans]
            self._tables[table_indices[rows], slots, _IS_HOME] = is_home

    def count_votes(self, table_index: int) -> tuple[Votes, Votes]:
        """Return `(home_votes, all_votes)` for the table `table_index`."""
        outside_votes, home_votes = _count_votes(self._tables[table_index], self._budget).tolist()
        return Votes(*home_votes), Votes(*map(add, home_votes, outside_votes))


@jit_inline
def _find_slot(table: np.ndarray, key: int) -> int:
    """Return the slot of `key`, else a free slot, else -1. A flood of addresses therefore evicts no host."""
    free_slot = -1
    for probe in range(_PROBE_COUNT):
        slot = (key + probe) & (_SLOT_COUNT - 1)
        if table[slot, _FLOWS] == 0:
            free_slot = slot
        elif table[slot, _KEY] == key:
            return slot
    return free_slot


@jit_inline
def _halve_counts(table: np.ndarray, slot: int) -> None:
    for column in (_FLOWS, _ALERTS, _REPEATS):
        table[slot, column] >>= 1


@jit_compile
def _count_flows(
    tables: np.ndarray,
    flow_counts: np.ndarray,
    service_hashes: np.ndarray,
    table_indices: np.ndarray,
    endpoints: tuple[np.ndarray, np.ndarray, np.ndarray],
    is_alert: np.ndarray,
    window_flow_count: int,
) -> np.ndarray:
    """Return `(row, slot)` for each host that is new in its table. `endpoints` is sources, destinations, ports."""
    sources, destinations, ports = endpoints
    new_hosts = np.empty((len(is_alert), 2), np.int64)
    new_host_count = 0
    for row, table_index in enumerate(table_indices):
        source = sources[row]
        destination = destinations[row]
        if table_index == NO_TABLE or source == 0:
            continue
        table = tables[table_index]
        flow_counts[table_index] += 1
        if flow_counts[table_index] % _DECAY_INTERVAL == 0:
            for slot in range(_SLOT_COUNT):
                _halve_counts(table, slot)
        slot = _find_slot(table, source)
        if slot < 0:
            continue
        if table[slot, _FLOWS] == 0:
            table[slot, _KEY] = source
            table[slot, _TARGETS] = 0
            new_hosts[new_host_count, 0] = row
            new_hosts[new_host_count, 1] = slot
            new_host_count += 1
        # Distinct multipliers keep the two directions of a connection from colliding.
        service_hash = source + 3 * destination + 5 * max(ports[row], 0) + table_index
        service_slot = service_hash & (_SERVICE_SLOT_COUNT - 1)
        table[slot, _FLOWS] += 1
        table[slot, _ALERTS] += is_alert[row]
        table[slot, _REPEATS] += service_hashes[service_slot] == service_hash
        table[slot, _TARGETS] |= 1 << (destination & 63)
        service_hashes[service_slot] = service_hash
        if table[slot, _FLOWS] >= window_flow_count:
            _halve_counts(table, slot)
    return new_hosts[:new_host_count]


@jit_compile
def _count_votes(table: np.ndarray, budget: float) -> np.ndarray:
    """Return `Votes` as rows for the outside and the home hosts.

    A host above the budget abstains if chance could explain its alerts, or if it does not behave like an ordinary
    host. An outside host must show every sign of being ordinary, since anyone can be one. A home host abstains only
    if it looks like part of a flood.
    """
    votes = np.zeros((2, 2))
    for slot in range(_SLOT_COUNT):
        flow_count = table[slot, _FLOWS]
        alert_count = table[slot, _ALERTS]
        is_home = table[slot, _IS_HOME]
        if alert_count <= BUDGET_FACTOR * budget * flow_count:
            votes[is_home, _WITHIN_BUDGET] += min(1.0, flow_count / _FULL_VOTE_FLOWS)
        elif flow_count >= _MIN_FLOWS and _compute_surprise(alert_count, budget * flow_count) >= _MIN_SURPRISE:
            other_targets = table[slot, _TARGETS]
            for _ in range(_MIN_TARGETS - 1):
                other_targets &= other_targets - 1  # clears one bit
            has_targets = other_targets != 0
            has_benign_flows = flow_count - alert_count >= _MIN_BENIGN_SHARE * flow_count
            has_repeats = table[slot, _REPEATS] >= _MIN_REPEAT_SHARE * flow_count
            if is_home:
                votes[is_home, _OVER_BUDGET] += has_targets or has_benign_flows
            else:
                votes[is_home, _OVER_BUDGET] += has_targets and has_benign_flows and has_repeats
    return votes
