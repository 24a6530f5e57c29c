"""Which columns and cells identify a person or a host."""

import ipaddress

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.flows import ReadOptions
from flowsieve.flows.dataset import read_dataset
from flowsieve.flows.dataset.identifiers import find_identifiers
from flowsieve.flows.mapping.redaction import REDACTED, redact_identifiers

ROW_COUNT = 600
RNG = np.random.default_rng(0)
PRIVATE_ADDRESSES = np.concatenate([0x0A010200 + np.arange(255), 0xC0A80100 + np.arange(255)])


def read_column(name, values, options=ReadOptions()):  # noqa: B008
    """Return the data set of a table with one measurement and a column that repeats `values` in random order."""
    rng = np.random.default_rng(0)
    column = pl.Series(list(values))[rng.permutation(ROW_COUNT) % len(values)]
    table = pl.DataFrame({"sent": rng.integers(1500, size=ROW_COUNT), name: column})
    return read_dataset(table, options, labelled=False)


IDENTIFYING_TEXT = {
    "windows account": ["CORP\\bob", "CORP\\alice"],
    "e-mail": ["bob@corp", "alice@corp"],
    "first.last": ["bob.smith", "alice.jones"],
    "workstation": ["WS-0142", "DESKTOP-7HF2K"],
    "domain name": ["DB1.CORP.EXAMPLE.COM", "Mail.Example.Org"],
    "IPv4 in text": ["10.1.2.6 (db)", "via 10.1.2.7"],
    "IPv6 in text": ["[fe80::1]:443", "peer 2001:db8::7"],
    "MAC in text": ["nic 00:1b:44:11:3a:b7", "001b.4411.3ab8"],
    "bare MAC": ["001B44113AB7", "001B44113AB8"],
    "SID": ["S-1-5-21-1004", "S-1-5-21-1005"],
}


@pytest.mark.parametrize("name", ["c7", "service"])
@pytest.mark.parametrize("kind", IDENTIFYING_TEXT)
def test_identifier_syntax_excludes_column_under_any_name(name, kind):
    assert list(read_column(name, IDENTIFYING_TEXT[kind]).features) == ["sent"]


@pytest.mark.parametrize(
    "values", [["alice", "bob"], ["jsmith"], ["zeus", "hera", "tcp"], ["web-01", "web-02"], ["U620", "U621"], ["田中"]]
)
@pytest.mark.parametrize("name", ["c7", "num_c7", "service_account", "user_code"])
def test_bare_names_are_excluded_with_remedy_in_note(name, values):
    dataset = read_column(name, values)
    assert list(dataset.features) == ["sent"]
    assert name in dataset.notes[0] and "`categories`" in dataset.notes[0]


@pytest.mark.parametrize(
    "values",
    [
        PRIVATE_ADDRESSES,
        [0, *PRIVATE_ADDRESSES[:3]],
        PRIVATE_ADDRESSES.astype(np.uint32).view(np.int32),
        PRIVATE_ADDRESSES.astype(np.uint32).byteswap(),
        PRIVATE_ADDRESSES.astype(float),
        [hex(address) for address in PRIVATE_ADDRESSES],
        RNG.integers(1 << 24, 224 << 24, ROW_COUNT),
        0x001B44000000 + RNG.integers(1 << 24, size=40),
        [str(int(ipaddress.ip_address(f"2001:db8:{n}::1"))) for n in range(9)],
    ],
    ids=["private", "with zero", "signed", "little-endian", "float", "hexadecimal", "public", "MAC", "IPv6"],
)
def test_integer_addresses_are_excluded(values):
    assert list(read_column("c7", values).features) == ["sent"]


@pytest.mark.parametrize("name", ["src_ip_int", "ip_dst_octet3", "account", "employee_no", "seen_10.1.2.6"])
def test_identifying_name_excludes_small_numbers(name):
    assert list(read_column(name, [1, 2, 3]).features) == ["sent"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("c7", ["tcp", "udp", "-"]),
        ("c7", ["a", "b"]),
        ("app_proto", ["bittorrent", "TLS.Google"]),
        ("ssl_version", ["TLSv1.2", "TLSv1.3"]),
        ("resp_mime_types", ["application/vnd.ms-excel", "text/html"]),
        ("c7", RNG.integers(1 << 32, size=ROW_COUNT)),  # TCP sequence numbers
        ("c7", (10 ** RNG.uniform(1, 10, ROW_COUNT)).round()),  # byte counts
        ("duration_ns", RNG.integers(10**8, 10**10, ROW_COUNT)),
        ("src_ip_bytes", RNG.integers(10**8, 10**9, ROW_COUNT)),
        ("bytes_to_server", [1, 2, 3]),
    ],
)
def test_measurements_and_protocol_values_are_features(name, values):
    dataset = read_column(name, values)
    assert name in dataset.features
    assert not dataset.frame[name].has_nulls()


def test_mapping_declares_category_column(tmp_path):
    (tmp_path / "mapping.toml").write_text('categories = ["colour"]')
    assert "colour" in read_column("colour", ["red", "green"], ReadOptions(mapping=tmp_path / "mapping.toml")).features


def test_single_identifier_is_read_as_missing():
    dataset = read_column("service", ["http", "dns", "ssh", "proxy 10.1.2.6"])
    assert set(dataset.frame["service"]) == {"http", "dns", "ssh", None}
    assert dataset.notes == ["150 identifying values of service read as missing"]


@given(st.ip_addresses(), st.sampled_from(["{}", "peer {} (db)", "[{}]:443", "to={},x"]))
def test_address_in_text_is_found_and_redacted(address, template):
    text = template.format(address)
    if not str(address).startswith("::"):  # loopback and unspecified addresses identify nobody
        assert find_identifiers(pl.Series([text])).all()
        assert redact_identifiers(text) == template.format(REDACTED)
