import random

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowsieve.behavior.names import AddressNames, DomainWindow, match_queries, measure_rhythm, measure_subdomains
from flowsieve.behavior.names.lookups import hash_texts
from flowsieve.behavior.names.suffixes import find_registered_domain
from tests.behavior.lookup_support import LOOKUP_SCHEMA

HOUR = 3600
ADDRESS_SCHEMA = {"time": pl.Float64, "address": pl.String, "name": pl.String}
ADDRESS_RECORDS = st.tuples(
    st.integers(0, 20).map(float),
    st.sampled_from(["192.0.2.1", "2001:db8::1"]),
    st.builds("{}.{}.example".format, st.sampled_from("abcd"), st.sampled_from("tuvwxyz")),
)


def add_address_records(address_names, records):
    address_names.add_records(pl.DataFrame(records, ADDRESS_SCHEMA, orient="row"))


def create_tunnel_lookups(count, gap=1.0, start=0.0):
    generator = random.Random(start)
    names = [f"{generator.randbytes(24).hex()}.tunnel.example" for _ in range(count)]
    rows = [(start + index * gap, "10.0.0.1", "10.0.0.53", "dns", name, "TXT") for index, name in enumerate(names)]
    return pl.DataFrame(rows, LOOKUP_SCHEMA, orient="row")


def describe_tunnel(window):
    """Return the query count, the statistics and the rhythm of the series from `create_tunnel_lookups`."""
    table = window.subdomains
    all_series = table.iterate_series(table.get_all_keys(), min_sample_rows=40)
    series = next(series for series in all_series if series.domain == "tunnel.example")
    query_count = series.counts["count"][match_queries(series.counts["kind"])].sum()
    return query_count, measure_subdomains(series, 6, 40), measure_rhythm(series)


@pytest.mark.parametrize(
    ("name", "expected_domain"),
    [
        ("a.b.example.com", "example.com"),
        ("a.example.co.uk", "example.co.uk"),
        ("a.someone.github.io", "github.io"),
        ("a.b.unlisted-tld", "b.unlisted-tld"),
        ("co.uk", None),
        ("wpad", None),
    ],
)
def test_find_registered_domain(name, expected_domain):
    assert find_registered_domain(name) == expected_domain


def test_name_hash_is_fixed():
    assert hash_texts(["example.com"])[0] == 0x13C51305C1CF2666


def test_address_names_cover_distinct_domains_first():
    address_names = AddressNames(10)
    records = [(index, "2001:0db8:0:0::1", f"www{index}.busy.example") for index in range(1, 100)]
    add_address_records(address_names, [(0, "2001:db8::1", "rare.example"), *records])
    assert address_names.get_names("2001:db8::1")[:3] == ("rare.example", "www96.busy.example", "www97.busy.example")
    assert address_names.get_names("192.0.2.1") == ()


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(ADDRESS_RECORDS, max_size=40), st.randoms())
def test_address_names_ignore_order_batching_and_repeats(records, generator):
    expected = AddressNames(10)
    add_address_records(expected, records)
    address_names = AddressNames(10)
    for record in generator.sample(records * 2, 2 * len(records)):
        add_address_records(address_names, [record])
        address_names = AddressNames.decode(address_names.encode())
    assert address_names.encode() == expected.encode()


def test_address_changes_only_with_new_name_and_names_expire():
    address_names = AddressNames(10)
    add_address_records(address_names, [(1, "192.0.2.1", "a.example"), (1, "192.0.2.2", "b.example")])
    assert address_names.pop_changed_addresses() == {"192.0.2.1", "192.0.2.2"}
    add_address_records(address_names, [(5, "192.0.2.1", "a.example"), (3, "192.0.2.2", "c.example")])
    assert address_names.pop_changed_addresses() == {"192.0.2.2"}
    address_names.expire(2)
    assert address_names.get_names("192.0.2.2") == ("c.example",)
    address_names.expire(4)
    assert len(address_names) == 1


def test_address_names_evict_oldest_addresses():
    address_names = AddressNames(100)
    add_address_records(address_names, [(index, f"10.0.{index // 250}.{index % 250}", "a.b") for index in range(1000)])
    assert len(address_names) <= 100 and len(address_names.pop_changed_addresses()) <= 100
    assert address_names.get_names("10.0.3.249") == ("a.b",)


@pytest.mark.parametrize(("count", "tolerance"), [(900, 0), (9000, 0.06)])
def test_domain_window_ignores_order_batching_repeats_and_restores(count, tolerance):
    lookups = create_tunnel_lookups(count)
    expected = DomainWindow(100_000)
    expected.add_lookups(lookups, None)
    window = DomainWindow(7000)  # the samples are trimmed along the way
    for batch in pl.concat([lookups, lookups]).sample(fraction=1, shuffle=True, seed=1).iter_slices(count // 5):
        window.add_lookups(batch, None)
        window = DomainWindow.decode(window.encode())
    assert describe_tunnel(window) == describe_tunnel(expected)
    query_count, statistics, rhythm = describe_tunnel(window)
    assert (query_count, rhythm.interval) == (count, 1)
    assert statistics.subdomain_count == pytest.approx(count, rel=tolerance)


def test_domain_window_expires_whole_hours():
    window = DomainWindow(100_000)
    window.add_lookups(create_tunnel_lookups(180, gap=60), None)
    window.expire(1.5 * HOUR)
    assert describe_tunnel(window)[0] == 120
    window.expire(3 * HOUR)
    assert len(window) == 0 and b"tunnel.example" not in window.encode()


@pytest.mark.parametrize(
    ("source_count", "domain_count"), [(1, 1), (1, 30_000), (30_000, 1), (1, 100), (300, 1), (1, 5000)]
)
def test_tunnel_survives_flood_of_names(source_count, domain_count):
    window = DomainWindow(3000)
    index = pl.int_range(30_000)
    flood = pl.select(
        time=index / 10,
        src_ip=pl.format("10.0.{}.{}", index % source_count // 250, index % source_count % 250 + 1),
        dst_ip=pl.lit("10.0.0.53"),
        protocol=pl.lit("dns"),
        name=pl.format(
            "{}.flood{}.example", pl.Series(np.random.default_rng(1).integers(2**62, size=30_000)), index % domain_count
        ),
        query_type=pl.lit("A"),
    )
    for batch in pl.concat([flood, create_tunnel_lookups(300, gap=10)]).sort("time").iter_slices(3000):
        window.add_lookups(batch, None)
        assert len(window) <= 3000
    query_count, statistics, _ = describe_tunnel(window)
    assert query_count >= 270
    assert statistics.subdomain_count == pytest.approx(300, rel=0.35)
    assert len(window.encode()) < 500_000
