import gzip
import ipaddress
import time

import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from flowsieve.alerts import parse_address
from flowsieve.behavior import IndicatorList
from flowsieve.behavior.indicators import feeds, index
from flowsieve.common import InputError, Monitor

PROBES = ["192.0.2.7", "192.0.2.8", "198.51.100.200", "2001:db8::7", "bad.example", "www.bad.example", "feed.example"]
ADDRESS, _, RANGE_ADDRESS, IPV6_ADDRESS, DOMAIN, SUBDOMAIN, _ = PROBES
ORDINARY_TRAFFIC = [
    *("10.1.2.3", "192.168.1.1", "172.16.0.1", "100.64.0.1", "127.0.0.1", "0.0.0.0", "169.254.169.253", "8.8.8.8"),
    *("224.0.0.251", "255.255.255.255", "::1", "fe80::1", "ff02::1", "fd00::1", "2001:db8::1"),
    *("example.com", "example.co.uk", "someone.github.io", "localhost.localdomain"),
]
FEEDS = {
    "plain": ("# title\n192.0.2.7\n\n  bad.example  # note\n; end\n", [ADDRESS, DOMAIN, SUBDOMAIN]),
    "bom and crlf": ("\ufeff192.0.2.7\r\nBAD.Example.\r\n", [ADDRESS, DOMAIN, SUBDOMAIN]),
    "drop": ("; DROP List\n198.51.100.0/24 ; SBL1\n2001:db8::/32 ; SBL2\n", [RANGE_ADDRESS, IPV6_ADDRESS]),
    "drop json": ('{"cidr":"198.51.100.0\\/24","sblid":"SBL1"}\n{"type":"metadata","size":1}\n', [RANGE_ADDRESS]),
    "json array": ('[{"ip_address": "192.0.2.7", "port": 443, "hostname": "feed.example"}]', [ADDRESS]),
    "hosts": (
        "127.0.0.1 localhost\n::1 localhost\n0.0.0.0 0.0.0.0\n0.0.0.0 other.example www.bad.example\n",
        [SUBDOMAIN],
    ),
    "hosts with tabs": ("127.0.0.1\tbad.example\n", [DOMAIN, SUBDOMAIN]),
    "adblock": ("[Adblock Plus]\n! by feed.example\n||bad.example^\n", [DOMAIN, SUBDOMAIN]),
    "wildcard": ("*.bad.example", [DOMAIN, SUBDOMAIN]),
    "ports": ("192.0.2.7:443\n[2001:db8::7]:443\nwww.bad.example:80\n", [ADDRESS, IPV6_ADDRESS, SUBDOMAIN]),
    "urls": (
        "http://192.0.2.7:81/a,b.exe\nhttps://user:pw@bad.example/?u=http://feed.example\nhttp://[2001:db8::7]/",
        [ADDRESS, IPV6_ADDRESS, DOMAIN],
    ),
    "defanged": ("192.0.2[.]7\nhxxps[://]www[.]bad(dot)example/x\n", [ADDRESS, SUBDOMAIN]),
    "counts": ("# IP\tnumber of lists\n192.0.2.7\t9\n", [ADDRESS]),
    "range": ("198.51.100.190 - 198.51.100.201\n192.0.2.1-192.0.2.7", [ADDRESS, RANGE_ADDRESS]),
    "netmask": ("198.51.100.0/255.255.255.0", [RANGE_ADDRESS]),
    "host bits": ("198.51.100.7/24\n192.0.2.7/12", [ADDRESS, RANGE_ADDRESS]),
    "dshield": (
        "Start\tEnd\tNetblock\tAttacks\temail\n198.051.100.000\t198.051.100.255\t24\t9\tabuse@feed.example\n",
        [RANGE_ADDRESS],
    ),
    "one line": ("192.0.2.7, 2001:db8::7, www.bad.example", [ADDRESS, IPV6_ADDRESS, SUBDOMAIN]),
    "no header": ("2031-03-25 10:00:00,192.0.2.7,443,https://feed.example/1\n", [ADDRESS]),
    "title": ("Indicators from feed.example\n192.0.2.7 a scanner\n", [ADDRESS]),
    "quoted header": ('#\n"first_seen_utc","dst_ip","dst_port"\n"2031-03-25","192.0.2.7","443"\n# END', [ADDRESS]),
    "comment header": (
        '# "first_seen_utc","ioc_value","ioc_type","fk_malware","reference"\n'
        '"2031-03-25", "192.0.2.7:443", "ip:port", "feed.example", "https://feed.example/1"\n'
        f'"2031-03-25", "{"ab" * 16}", "md5_hash", "feed.example", ""\n'
        '"2031-03-25", "www.bad.example", "domain", "feed.example", ""\n',
        [ADDRESS, SUBDOMAIN],
    ),
    "url column": ('# id,url,link\n"1","http://bad.example/a","https://feed.example/1"\n', [DOMAIN]),
    "ioc as description": ("#ip,ioc\n192.0.2.7,Possible C2\n", [ADDRESS]),
    "two columns": ("Domain;IP;URL\n;192.0.2.7;https://feed.example\nwww.bad.example;;\n", [ADDRESS, SUBDOMAIN]),
    "zeek": (
        "#fields\tindicator\tindicator_type\tmeta.source\n192.0.2.7\tIntel::ADDR\tfeed.example\n"
        "198.51.100.0/24\tIntel::SUBNET\t-\nbad.example/a\tIntel::URL\t-\nfeed.example\tIntel::FILE_NAME\t-\n"
        "someone@feed.example\tIntel::EMAIL\t-\n",
        [ADDRESS, RANGE_ADDRESS, DOMAIN],
    ),
    "header-like comment": ("# ip, domain\n192.0.2.7\n# domain\nwww.bad.example\n", [ADDRESS, SUBDOMAIN]),
    "header only": ("first_seen,dst_ip\n", []),
    "empty": ("", []),
}
NETWORKS = st.builds(
    lambda octet, prefix: ipaddress.ip_network((f"192.0.2.{octet}", prefix), strict=False),
    st.integers(0, 255),
    st.integers(24, 32),
)
property_settings = settings(
    max_examples=30, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@pytest.fixture
def load_list(tmp_path):
    def load(text):
        path = tmp_path / "feed.txt"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return IndicatorList([path])

    return load


def match_values(indicators, values):
    """Return the entry for each of the addresses and names in `values` that is listed."""
    addresses = [value for value in values if parse_address(value) >= 0]
    packed_addresses = np.array([parse_address(address).to_bytes(16) for address in addresses], "S16")
    matches = {addresses[row]: indicator for row, indicator in indicators.match_addresses(packed_addresses).items()}
    return matches | indicators.match_names(pl.Series(values, dtype=pl.String))


@pytest.mark.parametrize(("text", "expected_matches"), FEEDS.values(), ids=FEEDS)
def test_feed_format_yields_its_indicators_and_nothing_else(load_list, text, expected_matches):
    assert set(match_values(load_list(text), [*PROBES, "notbad.example", "127.0.0.1"])) == set(expected_matches)


def test_match_states_list_entry_and_note(load_list):
    indicators = load_list("192.0.2.0/24 ; SBL1\n192.0.2.7 # C2\x1b[0m\nbücher.example\n")
    assert match_values(indicators, ["192.0.2.7", "192.0.2.0", "a.xn--bcher-kva.example"]) == {
        "192.0.2.7": ("feed.txt", "192.0.2.7", "C2 [0m", "", False, False),
        "192.0.2.0": ("feed.txt", "192.0.2.0/24", "SBL1", "", False, True),
        "a.xn--bcher-kva.example": ("feed.txt", "bücher.example", "", "xn--bcher-kva.example", False, False),
    }
    assert match_values(load_list("ip,malware\n192.0.2.7,Emotet"), [ADDRESS])[ADDRESS].note == "Emotet"


def test_entries_that_match_ordinary_traffic_are_skipped_with_warning(load_list, caplog):
    entries = [
        *("0.0.0.0/0", "::/0", "::/8", "8.0.0.0/7", "0.0.0.0/8", "10.0.0.0/8", "10.1.0.0/16", "100.64.0.0/10"),
        *("127.0.0.1", "0.0.0.0", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16", "224.0.0.0/3", "fc00::/7"),
        *("255.255.255.255", "::1", "fe80::/10", "ff02::1", "1.0.0.0-223.0.0.0", "*.com", ".com", "co.uk", "github.io"),
    ]
    indicators = load_list("\n".join([*entries, "com", "localhost.localdomain", ADDRESS]))
    assert list(match_values(indicators, [*ORDINARY_TRAFFIC, ADDRESS])) == [ADDRESS]
    assert f"skipped {len(entries)} values (line 1: '0.0.0.0/0')" in caplog.text


def test_deliberate_private_entries_and_provider_suffixes_are_kept(load_list):
    virtual_machine = "ec2-192-0-2-7.compute-1.amazonaws.com"
    indicators = load_list(f"192.168.0.4\n10.9.9.0/24\n*.duckdns.org\nsomeone.github.io\n{virtual_machine}")
    values = ["192.168.0.4", "10.9.9.1", "a.duckdns.org", "someone.github.io", virtual_machine]
    assert set(match_values(indicators, values)) == set(values)


def test_host_of_many_listed_urls_is_shared_unless_itself_listed(load_list):
    urls = [f"https://{host}.example/{number}" for host in ("files", "bad") for number in range(5)]
    indicators = load_list("\n".join([*urls, "bad.example", *["https://single.example/a"] * 5]))
    matches = match_values(indicators, ["files.example", "bad.example", "single.example"])
    assert {name for name, indicator in matches.items() if indicator.is_shared_host} == {"files.example"}
    assert len(matches) == 3


def test_line_numbers_continue_across_chunks(load_list, caplog, monkeypatch):
    monkeypatch.setattr(feeds, "_CHUNK_ROWS", 2)
    assert len(load_list("192.0.2.1\n192.0.2.2\n192.0.2.1\n# note\n192.0.2.300\na.example")) == 3
    assert "line 5:" in caplog.text


def test_invalid_line_is_reported_and_other_lines_apply(load_list, caplog):
    indicators = load_list("192.0.2.7\n192.0.2.300\n192.0.2.0/33\nbad.example\n")
    assert set(match_values(indicators, PROBES)) == {ADDRESS, DOMAIN, SUBDOMAIN}
    assert "skipped 2 lines (line 2: '192.0.2.300')" in caplog.text


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("<html>\n<h1>429 Too Many Requests</h1>\n</html>", "line 1: '<html>'"),
        ('{"type": "bundle", "objects": []}', "not a list of records"),
        ('[{"ip": "192.0.2.7"', "cannot be used"),
        ('ip,note\n192.0.2.7,"unclosed\n192.0.2.8,a\n', "check the quotes"),
        (gzip.compress(b"192.0.2.7", mtime=0), "extract it"),
        ("192.0.2.7".encode("utf-16"), "save it as UTF-8"),
        ("\n" * (index.MAX_LINES + 1), "2,000,000 lines"),
    ],
    ids=["html", "stix", "truncated", "quote", "gzip", "utf-16", "long"],
)
def test_unusable_file_is_refused_with_cause(load_list, content, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_list(content)


@property_settings
@given(st.lists(NETWORKS, max_size=8))
def test_overlapping_ranges_agree_with_linear_search(load_list, networks):
    addresses = list(ipaddress.ip_network("192.0.2.0/23"))
    matches = match_values(load_list("\n".join(map(str, networks))), list(map(str, addresses)))
    assert set(matches) == {str(address) for address in addresses if any(address in network for network in networks)}
    assert all(ipaddress.ip_address(key) in ipaddress.ip_network(match.entry) for key, match in matches.items())


@property_settings
@given(st.lists(st.sampled_from([*'0./:-,;#"\n\t []{}*é²', "ip", "1.2.3.4", "com", "http://"]), max_size=30))
def test_arbitrary_text_is_refused_or_matches_no_ordinary_traffic(load_list, fragments):
    try:
        indicators = load_list("".join(fragments))
    except InputError:
        return
    assert not match_values(indicators, ORDINARY_TRAFFIC)


def test_each_file_reloads_and_keeps_its_last_good_version(tmp_path, caplog):
    paths = [tmp_path / "first.txt", tmp_path / "second.txt"]
    paths[0].write_text(ADDRESS)
    paths[1].write_text("")
    monitor = Monitor("detector")
    indicators = IndicatorList(paths, monitor, poll_interval=0, settle_time=0, in_background=False)

    paths[0].unlink()
    indicators.reload_if_changed()
    assert indicators.version == 0 and monitor.get_total("indicator_lists_broken") == 1
    assert "Keeping the last good list" in caplog.text

    paths[1].write_text(f"{ADDRESS}\n{IPV6_ADDRESS}")
    indicators.reload_if_changed()
    assert indicators.version == 1 and monitor.get_total("indicator_entries") == 3
    list_names = {value: match.list_name for value, match in match_values(indicators, PROBES).items()}
    assert list_names == {ADDRESS: "first.txt", IPV6_ADDRESS: "second.txt"}


def test_truncated_file_keeps_last_good_version_and_comment_clears_it(tmp_path):
    path = tmp_path / "feed.txt"
    path.write_text(ADDRESS)
    indicators = IndicatorList([path], poll_interval=0, settle_time=0, in_background=False)
    for text, expected_count in (("", 1), ("# none", 0)):
        path.write_text(text)
        indicators.reload_if_changed()
        assert len(indicators) == expected_count


def test_background_reload_takes_effect_in_a_later_call(tmp_path):
    path = tmp_path / "feed.txt"
    path.write_text("")
    indicators = IndicatorList([path], poll_interval=0, settle_time=0)
    path.write_text(ADDRESS)
    deadline = time.monotonic() + 30
    while indicators.version == 0 and time.monotonic() < deadline:
        indicators.reload_if_changed()
        time.sleep(0.01)
    assert list(match_values(indicators, PROBES)) == [ADDRESS]
