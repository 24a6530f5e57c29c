import random

import communityid
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.alerts import pack_address
from tests.alerts.siem_support import compute_community_id

GRE = 47
"""A protocol without ports."""


@pytest.mark.parametrize(
    ("flow_tuple", "expected"),
    [
        (("tcp", "128.232.110.120", "66.35.250.204", 34855, 80), "1:LQU9qZlK+B5F3KDmev6m5PMibrg="),
        (("udp", "192.168.1.52", "8.8.8.8", 54585, 53), "1:d/FP5EW3wiY1vCndhwleRRKHowQ="),
        (("icmp", "192.168.0.89", "192.168.0.1", 8, 0), "1:X0snYXpgwiv9TZtqg64sgzUn6Dk="),
        (("icmp", "3ffe:501:1800:2345::2", "3ffe:507:0:1:200:86ff:fe05:80da", 3, 0), "1:2ObVBgIn28oZvibYZhZMBgh7WdQ="),
        (("rsvp", "10.1.12.1", "10.1.12.2", None, None), "1:KHlLkgoJW7ifUTyTSgyVfkFHzKw="),
        (("tcp", "10.0.0.1", "10.0.0.2", None, 80), None),
        (("arp", "10.0.0.1", "10.0.0.2", 0, 0), None),
    ],
)
def test_community_id_matches_specification_vectors(flow_tuple, expected):
    assert compute_community_id(*flow_tuple) == expected


@given(st.sampled_from([(1, 4), (6, 4), (17, 6), (58, 6), (132, 4), (GRE, 6)]), st.data())
def test_community_id_matches_reference_library(protocol_and_ip_version, data):
    protocol, ip_version = protocol_and_ip_version
    addresses = [str(data.draw(st.ip_addresses(v=ip_version))) for _ in range(2)]
    ports = [None if protocol == GRE else data.draw(st.sampled_from([0, 3, 8, 14, 128, 129, 136])) for _ in range(2)]
    expected = communityid.CommunityID().calc(communityid.FlowTuple(protocol, *addresses, *ports))
    assert compute_community_id(str(protocol), *addresses, *ports) == expected


def test_address_is_accepted_and_packed_as_by_inet_pton():
    rng = random.Random(0)
    groups = ["0", "1", "db8", "FFFF", "00a"] * 4 + ["", "", "12345", "g", "1.2.3.4", "0.0.0.255"]
    octets = ["0", "1", "99", "255"] * 4 + ["", "01", "256", "a"]
    texts = [":".join(rng.choices(groups, k=rng.randint(2, 9))) for _ in range(3000)]
    texts += [".".join(rng.choices(octets, k=rng.randint(3, 5))) for _ in range(500)]
    for text in ["", "::", ":::", "::1", "1::", "::1.2.3.4", "1:2:3:4:5:6:7::", "1::3:4:5:6:7:8:9", *texts]:
        packed = pack_address(text)
        expected = communityid.CommunityID().calc(communityid.FlowTuple(GRE, packed, packed)) if packed else None
        assert compute_community_id(str(GRE), text, text, None, None) == expected, text
