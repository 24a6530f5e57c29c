"""Selecting the sample flows of a finding. Each is a stored record, and none depends on the order of arrival."""

import numpy as np

from flowsieve.behavior.addresses import format_address
from flowsieve.behavior.flow_rows import Outcome, Protocol, to_timestamp
from flowsieve.behavior.names import Series
from flowsieve.behavior.state.pairs import MAX_INBOUND_EVENTS, PairTable
from flowsieve.records import FlowSample

_PROTOCOL_NAMES = {protocol.value: protocol.name.lower() for protocol in Protocol}
_OUTCOME_NAMES = {outcome.value: outcome.name.lower() for outcome in Outcome}


def sample_latest_flows(
    table: PairTable, pairs: np.ndarray, limit: int, is_inbound: bool = False
) -> tuple[FlowSample, ...]:
    """Return up to `limit` flows in time order: the latest of each top pair, then the second latest, and so on.

    Args:
        table: The table that has `pairs` as rows.
        pairs: They are ranked by their flow counts, and then by their order.
        limit: The maximum number of samples.
        is_inbound: Whether the finding belongs to the destination's shard. Only the events that such a shard always has
            are used, so that the result does not depend on the shard count.
    """
    pairs = _select_top_pairs(pairs, "flows", limit)
    event_counts = pairs["event_count"].tolist()
    end_offsets = (pairs["event_offset"] + pairs["event_count"]).tolist()
    depth_limit = min(MAX_INBOUND_EVENTS if is_inbound else limit, max(event_counts, default=0))
    selected = [
        (pair_index, end_offsets[pair_index] - 1 - depth)
        for depth in range(depth_limit)
        for pair_index, event_count in enumerate(event_counts)
        if depth < event_count
    ][:limit]
    pair_indices, event_offsets = np.array(selected[::-1], np.int64).reshape(-1, 2).T
    return build_samples(pairs.take(pair_indices), table.events.take(event_offsets))


def sample_largest_flows(
    table: PairTable, pairs: np.ndarray, limit: int, pair_field: str, event_field: str
) -> tuple[FlowSample, ...]:
    """Return the `limit` flows with the highest `event_field`, in time order, of the top `pairs` by `pair_field`."""
    pairs = _select_top_pairs(pairs, pair_field, limit)
    events = table.get_events(pairs)
    pair_indices = np.repeat(np.arange(len(pairs)), pairs["event_count"])
    rows = np.lexsort((events["time"], events[event_field]))[-limit:]
    return build_samples(pairs.take(pair_indices[rows]), events.take(rows))


def sample_lookups(series: Series, limit: int) -> tuple[FlowSample, ...]:
    """Return up to `limit` lookups in time order: the earliest of the longest names in `series.earliest_samples`."""
    rows = series.earliest_samples
    lengths = np.array([len(series.texts[name_hash]) for name_hash in rows["name_hash"].tolist()], np.int64)
    rows = rows[np.sort(np.argsort(-lengths, kind="stable")[:limit])]
    source = format_address(series.src)
    return tuple(
        FlowSample(time=to_timestamp(time), src_ip=source, dst_ip=_find_server(series, time), name=series.texts[key])
        for time, key in zip(rows["first_time"].tolist(), rows["name_hash"].tolist(), strict=True)
    )


def build_samples(pairs: np.ndarray, events: np.ndarray) -> tuple[FlowSample, ...]:
    """Return a sample for each of `events`, whose pair is the row of `pairs` at the same index, in time order."""
    endpoints = zip(*(pairs[name].tolist() for name in ("src", "dst", "port", "proto")), strict=True)
    samples = []
    for (src, dst, port, proto), event in zip(endpoints, events.tolist(), strict=True):
        time, duration, src_bytes, dst_bytes, src_port, outcome = event
        has_ports = proto in (Protocol.TCP, Protocol.UDP)
        has_bytes = bool(src_bytes or dst_bytes)  # a missing number is stored as 0
        is_outcome_known = outcome != Outcome.ANSWERED or dst_bytes > 0  # ANSWERED is also the default
        sample = FlowSample(
            time=to_timestamp(time),
            src_ip=format_address(src),
            src_port=src_port if has_ports and src_port else None,
            dst_ip=format_address(dst),
            dst_port=port if has_ports and port else None,
            proto=_PROTOCOL_NAMES[proto] if proto != Protocol.OTHER else None,
            duration_seconds=float(f"{duration:.7g}") or None,  # the precision of a 32-bit float
            sent_bytes=round(src_bytes) if has_bytes else None,
            received_bytes=round(dst_bytes) if has_bytes else None,
            outcome=_OUTCOME_NAMES[outcome] if is_outcome_known else None,
        )
        samples.append(sample)
    return tuple(sorted(samples, key=lambda sample: sample.time))


def _select_top_pairs(pairs: np.ndarray, field: str, limit: int) -> np.ndarray:
    return pairs if len(pairs) == 1 else pairs.take(np.argsort(-pairs[field], kind="stable")[:limit])


def _find_server(series: Series, time: float) -> str | None:
    """Return the server of the lookup at `time`, or None unless `series` was using exactly one server then."""
    counts = series.counts
    servers = set(counts["dst"][(counts["first_time"] <= time) & (counts["last_time"] >= time)].tolist())
    return format_address(server) if len(servers) == 1 and (server := servers.pop()) else None
