"""Merges the two directions of a flow, and decides which one began it."""

from typing import NamedTuple

import numpy as np

from flowsieve.flows.mapping import TCP_ACK, TCP_SYN

_MICROSECONDS_PER_SECOND = 1_000_000
_PORT_RANGE_STARTS = np.array([1024, 32768])
"""The first user port, and the first that Linux gives a client."""
_RESET_BYTES = 40
"""An IPv4 and a TCP header without options."""
_MAX_SYN_BYTES = 64


class MergedFlows(NamedTuple):
    """Flows in the order of their first records. Each attribute has an element for each flow.

    Attributes:
        first_records: The index of the earlier record.
        last_records: The index of the later record. For an unanswered flow it equals the earlier one.
        initiators: The row of RECORD_DTYPE of the direction that began the flow.
        replies: That of the other direction. For an unanswered flow it equals the initiator's.
        durations: The seconds that the two directions span together.
    """

    first_records: np.ndarray
    last_records: np.ndarray
    initiators: np.ndarray
    replies: np.ndarray
    durations: np.ndarray

    def take_rows(self, rows: np.ndarray) -> "MergedFlows":
        """Return the flows at the indices `rows`."""
        return MergedFlows(*(column.take(rows) for column in self))


def merge_directions(records: np.ndarray, first_rows: np.ndarray) -> MergedFlows:
    """Return the flows whose first records are at `first_rows` in `records`, a table that has their partners too."""
    first = records.take(first_rows)
    partner_rows = first_rows + first["partner_distance"]
    partner = records.take(partner_rows)
    delay = _compute_proven_delay(first, partner)
    is_partner_initiator = _find_partner_initiators(first, partner, delay)
    durations = np.maximum(first["duration"], delay + partner["duration"]) - np.minimum(delay, 0)
    return MergedFlows(
        first_records=first["record"],
        last_records=partner["record"],
        initiators=records.take(np.where(is_partner_initiator, partner_rows, first_rows)),
        replies=records.take(np.where(is_partner_initiator, first_rows, partner_rows)),
        durations=durations.round(6),
    )


def _compute_proven_delay(first: np.ndarray, partner: np.ndarray) -> np.ndarray:
    """Return the seconds by which each partner must have started after the first record, or negative for before."""
    delay = (partner["start_microseconds"] - first["start_microseconds"]) / _MICROSECONDS_PER_SECOND
    fractions = (side["start_microseconds"] % _MICROSECONDS_PER_SECOND for side in (first, partner))
    has_whole_seconds = sum(fractions) == 0
    return np.sign(delay) * np.maximum(np.abs(delay) - np.maximum(first["precision"], has_whole_seconds), 0)


def _find_partner_initiators(first: np.ndarray, partner: np.ndarray, delay: np.ndarray) -> np.ndarray:
    """Return a mask of the flows that the partner began. The first rule that tells the two records apart decides."""
    first_range, partner_range = (
        _PORT_RANGE_STARTS.searchsorted(side["port"], side="right") for side in (first, partner)
    )
    is_partner_request = _find_requests(partner)
    rules: list[tuple[np.ndarray, np.ndarray | bool]] = [
        (_find_requests(first) != is_partner_request, is_partner_request),
        (delay != 0, delay < 0),
        (_find_refused_probes(first, partner), False),
        (_find_refused_probes(partner, first), True),
        (first["is_request_first"] & (first_range == partner_range), False),
    ]
    conditions, results = zip(*rules, strict=True)
    return np.select(conditions, results, partner["port"] > first["port"])


def _find_refused_probes(probe: np.ndarray, reply: np.ndarray) -> np.ndarray:
    """Return a mask of the TCP flows without flags in which a bare reset answers each packet of the size of a SYN."""
    is_answered_by_resets = (reply["packets"] == probe["packets"]) & (reply["bytes"] == _RESET_BYTES * reply["packets"])
    has_syn_size = (probe["bytes"] > reply["bytes"]) & (probe["bytes"] <= _MAX_SYN_BYTES * probe["packets"])
    return probe["is_tcp"] & (probe["flags"] | reply["flags"] == 0) & is_answered_by_resets & has_syn_size


def _find_requests(records: np.ndarray) -> np.ndarray:
    """Return a mask of the `records` that have a SYN without an ACK, or are ICMP requests."""
    return (records["flags"] & (TCP_SYN | TCP_ACK) == TCP_SYN) | records["is_icmp_request"]
