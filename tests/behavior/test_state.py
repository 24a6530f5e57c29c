"""Properties of the tables behind a window, against plain Python models."""

import ipaddress
from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.alerts import NetworkSet
from flowsieve.behavior.addresses import compute_shards, format_address, hash_addresses, pack_address_texts
from flowsieve.behavior.state.duplicates import DuplicateFilter
from flowsieve.behavior.state.event_clock import EventClock
from flowsieve.behavior.state.pairs import MAX_EVENTS, PairTable
from flowsieve.behavior.state.table import NOT_FOUND, KeySet
from tests.behavior.flow_rows import HOUR, START_TIME, create_flows

key_batches = st.lists(st.lists(st.integers(0, 200) | st.integers(0, 2**64 - 1), max_size=120), max_size=6)


@given(st.ip_addresses())
def test_address_survives_packing(address):
    expected = getattr(address, "ipv4_mapped", None) or address
    assert ipaddress.ip_address(format_address(pack_address_texts([str(address)])[0])) == expected


@given(st.lists(st.ip_addresses(), min_size=1, max_size=20), st.integers(0, 32))
def test_network_set_matches_columns_like_single_addresses(addresses, prefix_length):
    networks = NetworkSet.parse([str(ipaddress.ip_network((addresses[0], prefix_length), strict=False))], "--home")
    texts = list(map(str, addresses))
    assert networks.match_addresses(pack_address_texts(texts)).tolist() == [text in networks for text in texts]


def test_shards_of_one_subnet_are_balanced():
    keys = hash_addresses(pack_address_texts([f"10.0.{index // 250}.{index % 250}" for index in range(6000)]))
    assert np.bincount(compute_shards(keys, 6)).min() > 900


@given(key_batches, st.integers(2, 5))
def test_keyed_table_indexes_like_a_dict(batches, modulus):
    table = KeySet()
    expected = {}
    for batch in batches:
        row_indices, _ = table.insert_keys(np.array(batch, np.uint64))
        assert row_indices.tolist() == [expected.setdefault(key, len(expected)) for key in batch]
    table.retain_rows(np.arange(len(table)) % modulus == 0)
    restored_indices = KeySet(table.encode()).find_keys(np.array(list(expected), np.uint64))
    assert restored_indices.tolist() == [
        NOT_FOUND if index % modulus else index // modulus for index in expected.values()
    ]


@given(key_batches)
def test_duplicate_filter_passes_each_key_once(batches):
    duplicates = DuplicateFilter()
    passed_keys = []
    for batch in batches:
        keys = np.array(batch, np.uint64)
        passed_keys += keys[duplicates.select_new(keys, capacity=10_000)].tolist()
        duplicates = DuplicateFilter(duplicates.encode())
    assert passed_keys == list(dict.fromkeys(key for batch in batches for key in batch))


def test_duplicate_filter_is_bounded_and_covers_half_its_capacity():
    duplicates = DuplicateFilter()
    for start in range(0, 10_000, 100):
        duplicates.select_new(np.arange(start, start + 100, dtype=np.uint64), capacity=1000)
        assert len(duplicates) <= 1000
    assert len(duplicates.select_new(np.arange(9500, 10_000, dtype=np.uint64), capacity=1000)) == 0


@given(st.integers(0, 2**32), st.integers(1, 1500), st.integers(1, 8))
def test_pair_table_holds_totals_and_latest_events_in_any_order(seed, flow_count, batch_count):
    random = np.random.default_rng(seed)
    pair_keys = random.zipf(2, flow_count).astype(np.uint64)
    flows = create_flows("10.0.0.1", "203.0.113.1", random.uniform(0, 30 * HOUR, flow_count))
    flows["src_bytes"] = random.integers(0, 10_000, flow_count)
    table = PairTable()
    for rows in np.array_split(np.arange(flow_count), batch_count):
        pair_indices, new_pairs = table.insert_pairs(flows[rows], *[pair_keys[rows]] * 3)
        new_pairs["is_src_owned"] = True
        table.add_flows(flows[rows], pair_indices)
        table = PairTable(*table.encode())
    assert dict(zip(table.rows["key"].tolist(), table.rows["flows"].tolist(), strict=True)) == Counter(
        pair_keys.tolist()
    )
    for index, pair in enumerate(table.rows):
        expected = flows[pair_keys == pair["key"]]
        pairs = table.rows[index : index + 1]
        assert table.get_events(pairs)["time"].tolist() == sorted(expected["time"])[-MAX_EVENTS:]
        history = table.get_history(pairs)
        assert history["flows"].sum() == len(expected)
        assert history["src_bytes"].sum() == pair["src_bytes"] == expected["src_bytes"].sum()
        assert history["time"].min() == pair["first_time"] == expected["time"].min()


@given(st.floats(0, 4e9).filter(lambda time: abs(time - START_TIME) > 50 * HOUR))
def test_event_clock_ignores_one_wrong_time(wrong_time):
    clock = EventClock()
    clock.observe_times(START_TIME + np.arange(200.0), 48 * HOUR)
    assert clock.observe_times(np.array([wrong_time, START_TIME + 200]), 48 * HOUR).tolist() == [False, True]
    assert abs(clock.time - START_TIME) <= 200


def test_event_clock_follows_an_older_capture():
    clock = EventClock()
    clock.observe_times(START_TIME + np.arange(200.0), 48 * HOUR)
    assert clock.observe_times(np.arange(200.0), 48 * HOUR).all()
    assert clock.time < 200
