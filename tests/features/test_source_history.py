"""The source's context, against a naive reference."""

import tracemalloc
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowsieve.features import (
    CONTEXT_WINDOW_SECONDS,
    REPLY_PACKETS,
    FileContextBuilder,
    FlowColumns,
    SourceHistory,
    decode_contexts,
    hash_flows,
)
from flowsieve.features.source_history import MAX_CONTEXT_FLOWS
from flowsieve.flows import FlowTable

WINDOW = CONTEXT_WINDOW_SECONDS
DAY = 86_400


class Flow(NamedTuple):
    time: int | None
    source: str | None = "a"
    peer: str | None = "x"
    port: int | None = 80
    reply_packets: float | None = 1.0
    is_flagged: bool = False
    stream: int = 0


def build_frame(flows):
    names = "@time", "@src_ip", "@dst_ip", "@dst_port", REPLY_PACKETS, "is_flagged", "stream"
    dtypes = pl.Int64, pl.String, pl.String, pl.Int32, pl.Float64, pl.Boolean, pl.Int64
    frame = pl.DataFrame(flows, dict(zip(names, dtypes, strict=True)), orient="row")
    return frame.with_columns((pl.col("@time") * 10**6).cast(pl.Datetime("us", "UTC")))


def compute_contexts(flows, boundaries=(), capacity=4096):
    """Return the context of each of `flows`, which are added in batches that end at the indices `boundaries`."""
    frame = build_frame(flows)
    table = FlowTable.from_frame(frame)
    columns = FlowColumns.from_table(
        table, hash_flows(table), frame["stream"].to_numpy(), frame["is_flagged"].to_numpy()
    )
    history = SourceHistory(capacity)
    contexts = []
    for start, end in pairwise(sorted({0, *(index % len(flows) for index in boundaries), len(flows)})):
        contexts += history.add_flows(FlowColumns(*(column[start:end] for column in columns)), np.arange(end - start))
    return contexts


def compute_reference(flows, capacity):
    """Return the numbers of each flow's context, by scanning the earlier flows."""
    usable_flows = []
    results = []
    for flow in flows:
        if None in (flow.time, flow.source, flow.peer):
            results.append(None)
            continue
        window = [
            other
            for other in usable_flows[-(capacity - 1) :]
            if (other.source, other.stream) == (flow.source, flow.stream) and 0 <= flow.time - other.time < WINDOW
        ][-MAX_CONTEXT_FLOWS:]
        counts = len(window), len({other.peer for other in window}), len({other.port or 0 for other in window})
        totals = sum(other.reply_packets == 0 for other in window), sum(other.is_flagged for other in window)
        results.append((*counts, *(round(total / max(len(window), 1), 3) for total in totals)))
        usable_flows.append(flow)
    return results


def get_numbers(context):
    return context and (context.flows, context.peers, context.ports, context.unanswered_share, context.flagged_share)


def get_completeness(flows, **options):
    return [context.complete for context in compute_contexts(flows, **options)]


flow_lists = st.lists(
    st.builds(
        Flow,
        time=st.sampled_from([None, 0, WINDOW - 1, WINDOW, WINDOW + 1]) | st.integers(0, 4 * WINDOW),
        source=st.sampled_from(["a", "a", "a", "b", "c", None]),
        peer=st.sampled_from(["x", "y", "z", "a", None]),
        port=st.sampled_from([22, 80, 65_535, None]),
        reply_packets=st.sampled_from([0.0, 3.0, None]),
        is_flagged=st.booleans(),
        stream=st.sampled_from([0, 0, 1]),
    ),
    min_size=20,
    max_size=60,
)


@given(flow_lists, st.lists(st.integers(0, 60)), st.sampled_from([2, 8, 32, 4096]))
def test_contexts_match_reference_for_any_order_batches_and_capacity(flows, boundaries, capacity):
    contexts = compute_contexts(flows, boundaries, capacity)
    assert list(map(get_numbers, contexts)) == compute_reference(flows, capacity)
    assert contexts == compute_contexts(flows, (), capacity)


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(1, 20), st.sampled_from("abc")), min_size=60, max_size=90), st.integers(3, 6))
def test_complete_context_is_unaffected_by_eviction_and_restart(steps, capacity_exponent):
    times = np.cumsum([step for step, _ in steps]).tolist()
    flows = [Flow(time, source, port=time) for time, (_, source) in zip(times, steps, strict=True)]
    expected_numbers = compute_reference(flows, capacity=4096)[20:]
    contexts = compute_contexts(flows[20:], capacity=1 << capacity_exponent)
    for context, expected in zip(contexts, expected_numbers, strict=True):
        assert not context.complete or get_numbers(context) == expected


def test_busy_source_is_described_by_its_latest_flows():
    flows = [Flow(index // 5, peer=str(index), port=index % 300, is_flagged=index > 700) for index in range(800)]
    contexts = compute_contexts(flows)
    assert list(map(get_numbers, contexts)) == compute_reference(flows, 4096)
    assert contexts[-1].complete and contexts[-1].peers == MAX_CONTEXT_FLOWS


def test_context_is_complete_one_window_after_the_start():
    is_complete = get_completeness([Flow(time) for time in range(2 * WINDOW)])
    assert not any(is_complete[:WINDOW]) and all(is_complete[WINDOW + 10 :])


@pytest.mark.parametrize("wrong_time", [0, 1000 * DAY])
@pytest.mark.parametrize(("index", "flow_count"), [(0, 1000), (500, 3000)])
def test_one_wrong_timestamp_affects_no_later_context(wrong_time, index, flow_count):
    flows = [Flow(DAY + time) for time in range(flow_count)]
    contexts = compute_contexts([*flows[:index], Flow(wrong_time), *flows[index:]])
    assert not contexts[index].complete and not any(context.complete for context in contexts[:WINDOW])
    assert all(context.complete and context.flows == WINDOW - 1 for context in contexts[501:])


@pytest.mark.parametrize("offset", [-DAY, DAY])
def test_capture_from_another_day_starts_incomplete(offset):
    flows = [Flow(start + time) for start in (DAY, DAY + offset) for time in range(300)]
    is_complete = get_completeness(flows)
    assert not any(is_complete[300 : 300 + WINDOW]) and is_complete[-1]


def test_repeated_capture_is_incomplete():
    is_complete = get_completeness([Flow(time) for time in range(300)] * 2)
    assert is_complete[299] and not any(is_complete[300:])


def test_shuffled_capture_is_incomplete():
    times = np.random.default_rng(0).permutation(1800).tolist()
    assert not any(get_completeness([Flow(time) for time in times])[100:])


def test_late_flow_gets_the_context_of_its_own_time():
    context = compute_contexts([*(Flow(time) for time in range(0, 1000, 2)), Flow(301)])[-1]
    assert context.complete and context.flows == WINDOW // 2


def test_late_flow_behind_thousands_of_later_ones_is_incomplete():
    flows = [Flow(index // 4, port=index % 4) for index in range(4000)]
    assert not compute_contexts([*flows, Flow(301)])[-1].complete


def test_flow_without_reply_counter_is_incomplete():
    assert not any(get_completeness([Flow(time, reply_packets=None) for time in range(300)]))


def test_spoofed_sources_take_no_memory_and_make_contexts_incomplete():
    batch_size = 100_000
    rng = np.random.default_rng(0)
    history = SourceHistory()

    def add_batch(time):
        sources, peers = rng.integers(-(2**63), 2**63 - 1, (2, batch_size))
        zeros = np.zeros(batch_size, np.int64)
        columns = FlowColumns(zeros + time * 10**6, zeros, sources, peers, zeros, zeros.astype(float), zeros > 0)
        return history.add_flows(columns, np.array([batch_size - 1]))[0]

    assert [add_batch(time).complete for time in (0, WINDOW)] == [False, True]
    tracemalloc.start()
    contexts = [add_batch(WINDOW + second) for second in range(20)]
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained_bytes < 100_000
    assert not contexts[-1].complete and not any(context.flows for context in contexts)


def test_file_contexts_separate_sensors_and_skip_batches_without_addresses():
    frame = build_frame([Flow(time) for time in range(6)]).with_columns(pl.Series("@sensor", ["a", "b", None] * 2))
    builder = FileContextBuilder()
    contexts = []
    for batch in (frame[:2], frame[:1].drop("@src_ip"), frame[2:]):
        contexts += decode_contexts(builder.add_flows(batch, np.zeros(batch.height, bool), np.arange(batch.height)))
    assert [context and context.flows for context in contexts] == [0, 0, None, 0, 1, 1, 1]
