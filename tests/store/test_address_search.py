"""Both ways of matching an address range give the incidents that list an address in it."""

import random
from ipaddress import ip_address, ip_network

import pytest
from msgspec.structs import replace

from flowsieve.store import IncidentQuery, address_search, iterate_incidents, write_records
from tests.store.support import make_incident

_RNG = random.Random(0)
_NEIGHBORS = [
    ip_address(base) + _RNG.getrandbits(bit_count)
    for base in ("10.0.0.0", "2001:db8::")
    for bit_count in range(0, 28, 2)
]
ADDRESSES = {*_NEIGHBORS, *map(ip_address, ("0.0.0.0", "255.255.255.255", "::1", "a00::", "::a00:0"))}
NETWORKS = [
    *(ip_network(("10.0.0.1", length), strict=False) for length in (0, 1, 6, 8, 11, 17, 24, 29, 31, 32)),
    *(ip_network(("2001:db8::", length), strict=False) for length in (3, 32, 105, 116, 126, 128)),
]


@pytest.mark.parametrize("max_indexed_matches", [0, 10_000], ids=["scan", "index"])
def test_range_selects_its_addresses(store, monkeypatch, max_indexed_matches):
    monkeypatch.setattr(address_search, "MAX_INDEXED_MATCHES", max_indexed_matches)
    sources = [*map(str, ADDRESSES), "pseudonym"]
    template = replace(make_incident(), dst_ip=None, top_targets=[], top_sources=None, evidence=None)
    write_records(store, [replace(template, id=source, src_ip=source) for source in sources])
    expected_ids = {
        **{str(network): {str(address) for address in ADDRESSES if address in network} for network in NETWORKS},
        "::/0": set(map(str, ADDRESSES)),
        "::ffff:0:0/96": {str(address) for address in ADDRESSES if address.version == 4},
        "pseudonym": {"pseudonym"},
    }
    actual_ids = {
        host: {stored.incident.id for stored in iterate_incidents(store, IncidentQuery(host=host))}
        for host in expected_ids
    }
    assert actual_ids == expected_ids
