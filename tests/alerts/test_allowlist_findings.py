import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.alerts.allowlist import AllowList
from flowsieve.alerts.allowlist.entries import Entry, parse_entries
from flowsieve.alerts.allowlist.index import AllowListIndex
from flowsieve.records import Finding, Technique, Timeline
from tests.alerts.samples import match_table

TIME = "2031-03-25T00:00:00Z"
DOMAINS = st.lists(st.sampled_from(["aa", "bb", "aa-bb", "aaa"]), min_size=2, max_size=4).map(".".join)


def create_finding(**fields):
    defaults = {
        "id": "1",
        "revision": 1,
        "category": "Beacon",
        "kind": "periodic",
        "severity": "medium",
        "score": 0.5,
        "summary": "",
        "technique": Technique("T1071", "Application Layer Protocol", "TA0011", "Command and Control"),
        "src_ip": "10.0.0.1",
        "first_seen": TIME,
        "last_seen": TIME,
        "flows": 1,
        "measurements": {},
        "timeline": Timeline(TIME, 60, (1,)),
    }
    return Finding(**defaults | fields)


@pytest.fixture
def create_allowlist(tmp_path):
    def load_allowlist(text):
        path = tmp_path / "allow.csv"
        path.write_text(text)
        return AllowList(path)

    return load_allowlist


@pytest.mark.parametrize("header", ["domain\n", "destination\n", ""])
@pytest.mark.parametrize(
    ("text", "expected_domain"),
    [
        *((text, "example.com") for text in ("example.com", "*.example.com", ".example.com", "Example.COM.")),
        ("Bücher.example", "xn--bcher-kva.example"),
        ("*.straße.example", "xn--strae-oqa.example"),
        ("_ldap._tcp.example.com", "_ldap._tcp.example.com"),
        ("*.internal", "internal"),
        ("163.com", "163.com"),
    ],
)
def test_parse_entries_normalizes_domain(header, text, expected_domain):
    assert parse_entries(header + text) == [Entry(domain=expected_domain)]


@pytest.mark.parametrize("column", ["domain", "destination"])
@pytest.mark.parametrize(
    "text",
    [
        *("10.0.0.300", "10.0.0", "10.0.0.xx", "10.0.0.1O", "l0.0.0.1", "10.0.0.*", "2001:db8::g"),
        *("com", "*.", "a..com", "a.*.com", "*example.com", "example.com:443", "https://example.com/", "a b.com"),
        *("a" * 64 + ".com", "abc." * 64 + "com", "b\ufffdcher.example"),
    ],
)
def test_parse_entries_rejects_text_that_is_neither_address_nor_domain(column, text):
    with pytest.raises(ValueError, match="line 2"):
        parse_entries(f"{column}\n{text}")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("source\nscanner.example.com", "belongs in the domain column"),
        ("domain\n10.0.0.1", "not a domain name"),
        ("destination,domain\na.example,b.example", "one row for each"),
    ],
)
def test_parse_entries_rejects_value_in_wrong_column(text, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        parse_entries(text)


@given(st.lists(st.tuples(DOMAINS, st.sampled_from([53, 443])), max_size=8), st.lists(DOMAINS, max_size=20))
def test_domain_index_agrees_with_linear_search(entry_rows, names):
    index = AllowListIndex([Entry(domain=domain, port=(port, port + 1)) for domain, port in entry_rows])
    table = pl.DataFrame({"domain": names, "dst_port": [53] * len(names)}, {"domain": pl.String, "dst_port": pl.Int32})
    expected = [any(f".{name}".endswith(f".{domain}") and port == 53 for domain, port in entry_rows) for name in names]
    assert match_table(index, table, now=0).tolist() == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("example.com",), True),
        (("a.b.example.com", "example.org"), True),
        (("a.example.com", "other.example"), False),
        (("badexample.com",), False),
        (("example.com.other.example",), False),
        ((), False),
    ],
)
def test_domain_entries_must_cover_all_names(create_allowlist, names, expected):
    allowlist = create_allowlist("domain\nexample.com\nexample.org")
    findings = [create_finding(), create_finding(names=names), create_finding(names=("example.org",))]
    assert allowlist.match_findings(findings) == [False, expected, True]


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("destination\n0.0.0.0/0", {"dst_ip": "192.0.2.1"}),
        ("port\n0-65535", {"dst_port": 0}),
        ("protocol\ntcp", {"proto": "tcp"}),
        ("category\nbrute-force", {"category": "Brute force"}),
        ("source\n10.0.0.2", {"src_ip": "10.0.0.2", "names": ("a.example", "b.example")}),
        ("source,domain\n10.0.0.2,example.com", {"src_ip": "10.0.0.2", "names": ("example.com",)}),
    ],
)
def test_entry_matches_only_finding_with_its_fields(create_allowlist, text, fields):
    findings = [
        create_finding(**fields),
        create_finding(**fields, withdrawn=True),
        create_finding(names=("example.com",)),
        create_finding(src_ip=None),
    ]
    assert create_allowlist(text).match_findings(findings) == [True, False, False, False]


def test_match_findings_accepts_empty_input(create_allowlist):
    assert create_allowlist("domain\nexample.com").match_findings([]) == []
    assert create_allowlist("").match_findings([create_finding()]) == [False]


def test_domain_entry_never_matches_alert(create_allowlist):
    allowlist = create_allowlist("source,domain\n,example.com\n10.0.0.1,example.org\n10.0.0.2,")
    table = pl.DataFrame({"src_ip": ["10.0.0.1", "10.0.0.2"], "dst_ip": ["example.com", "192.0.2.1"]})
    assert match_table(allowlist, table).tolist() == [False, True]
