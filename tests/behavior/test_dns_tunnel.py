"""The tunnel detector on simulated lookups, which imitate the name formats of the tools and services."""

import base64
import random
import string
import uuid
from itertools import accumulate

import pytest
from msgspec.structs import replace

from flowsieve.behavior import BehaviorSettings
from tests.behavior.lookup_support import CLIENT_IP, RESOLVER_IP, ShardGroup, create_lookup

HOUR = 3600
WORDS = "account billing cluster gateway images login media metrics portal private production search staging".split()  # noqa: SIM905
SETTINGS = BehaviorSettings()


def create_hex(generator, length):
    return generator.randbytes(length).hex()[:length]


def create_base32(generator, length):
    return base64.b32encode(generator.randbytes(length)).decode().lower()[:length]


def create_letters(generator, length):
    return "".join(generator.choices(string.ascii_lowercase, k=length))


def create_phrase(generator, word_count):
    return "-".join(generator.choices(WORDS, k=word_count))


def create_octets(generator):
    return ".".join(map(str, generator.randbytes(4)))


def simulate_lookups(create_name, count, gap, is_steady, query_types, seed=0):
    """Return `count` lookups of `create_name(generator, index)`, on a jittered timer or at random times."""
    generator = random.Random(seed)
    gaps = (gap * (generator.uniform(0.7, 1.3) if is_steady else generator.expovariate(1)) for _ in range(count))
    return [
        create_lookup(time, create_name(generator, index), generator.choice(query_types.split()))
        for index, time in enumerate(accumulate(gaps))
    ]


def detect_tunnels(lookups):
    return ShardGroup(SETTINGS, "DNS tunnel").add_records(lookups).evaluate_shards()


def create_idle_dnscat2_name(generator, _):
    return f"{create_hex(generator, 4)}01a7c3e1f20b44.c.tunnel.example"


def create_iodine_name(generator, _):
    return ".".join(create_base32(generator, 57) for _ in range(3)) + ".t.tunnel.example"


def create_escaped_iodine_name(generator, _):
    """Zeek escapes the high bytes of Base128, and the reader keeps the end of the overlong name."""
    labels = ("".join(f"\\x{byte | 0xC0:x}" for byte in generator.randbytes(57)) for _ in range(3))
    return f"{'.'.join(labels)}.t.tunnel.example"[-253:]


def create_beacon_post_name(generator, index):
    return f"post.2{create_hex(generator, 56)}.{create_hex(generator, 56)}.{index:x}5e1c40aa.19997cf2.tunnel.example"


def create_hex_text_name(generator, _):
    record = f"{create_letters(generator, 6)},{generator.choice(WORDS)},{generator.randrange(10**16)},2031-03-25"
    return f"{record[:30].encode().hex()}.tunnel.example"


TUNNELS = {
    "idle dnscat2": (create_idle_dnscat2_name, 300, 1, True, "TXT CNAME MX"),
    "idle dnscat2 over A": (create_idle_dnscat2_name, 1500, 1, True, "A"),
    "iodine": (create_iodine_name, 50, 0.1, False, "NULL"),
    "iodine base128": (create_escaped_iodine_name, 200, 0.1, False, "QUERY-65399"),
    "cobalt strike post": (create_beacon_post_name, 80, 0.2, False, "A"),
    "cobalt strike task": (lambda _, index: f"api.{index:x}2b7e91c4.19997cf2.tunnel.example", 300, 0.1, False, "TXT"),
    "slow hex": (lambda generator, _: f"{create_hex(generator, 60)}.tunnel.example", 140, 600, False, "A"),
    "slow letters": (lambda generator, _: f"{create_letters(generator, 50)}.tunnel.example", 140, 600, False, "A"),
    "slow text": (create_hex_text_name, 300, 120, False, "A"),
    "slow short chunks": (lambda generator, _: f"{create_base32(generator, 32)}.tunnel.example", 200, 300, True, "A"),
    "numbered digest-sized chunks": (
        lambda generator, index: f"{index}.{create_hex(generator, 32)}.tunnel.example",
        200,
        60,
        False,
        "AAAA",
    ),
    "disguised as a block list": (
        lambda generator, _: f"1.2.3.4.{create_hex(generator, 48)}.tunnel.example",
        200,
        60,
        False,
        "A",
    ),
}
BENIGN_NAMES = {
    "cdn distributions": (lambda generator, _: f"d{create_base32(generator, 13)}.cdn.example", "A AAAA HTTPS"),
    "video caches": (lambda generator, _: f"rr{generator.randrange(9)}---sn-{create_hex(generator, 8)}.v.example", "A"),
    "advertising frames": (lambda generator, _: f"{create_hex(generator, 32)}.safeframe.ads.example", "A"),
    "telemetry uuid": (lambda generator, _: f"{uuid.UUID(bytes=generator.randbytes(16))}.probe.app.example", "A"),
    "connectivity nonce": (lambda generator, _: f"{create_hex(generator, 8)}-check-ds.metric.os.example", "AAAA"),
    "load balancers": (
        lambda generator, _: f"{create_phrase(generator, 4)}-{generator.randrange(10**10)}.us-east-1.elb.cloud.example",
        "A",
    ),
    "reverse ipv4": (lambda generator, _: f"{create_octets(generator)}.in-addr.arpa", "PTR"),
    "reverse ipv6": (lambda generator, _: f"{'.'.join(create_hex(generator, 32))}.ip6.arpa", "PTR"),
    "block list": (lambda generator, _: f"{create_octets(generator)}.zen.list.example", "A TXT"),
    "block list with key": (lambda generator, _: f"{create_octets(generator)}.{'k3y' * 14}.dq.list.example", "A TXT"),
    "domain block list": (lambda generator, _: f"{create_phrase(generator, 3)}.com.dbl.list.example", "A TXT"),
    "md5 reputation": (lambda generator, _: f"{create_hex(generator, 32)}.hash.av.example", "TXT"),
    "sha1 reputation": (lambda generator, _: f"{create_hex(generator, 40)}.hash.av.example", "A TXT"),
    "sha256 reputation": (
        lambda generator, _: f"{create_hex(generator, 32)}.{create_hex(generator, 32)}.hash.av.example",
        "TXT",
    ),
    "base32 reputation": (
        lambda generator, _: (
            f"a-0.19-a{create_hex(generator, 7)}.{generator.randrange(10**7)}.1644.0"
            f".{create_base32(generator, 26)}.files.av.example"
        ),
        "A",
    ),
    "dkim selectors": (lambda generator, _: f"{create_base32(generator, 24)}._domainkey.mail.example", "TXT"),
    "browser probes": (lambda generator, _: create_letters(generator, generator.randint(7, 15)), "A"),
    "browser probes with suffix": (
        lambda generator, _: f"{create_letters(generator, generator.randint(7, 15))}.office.corp.example",
        "A",
    ),
    "search suffix": (
        lambda generator, _: f"{create_phrase(generator, 3)}.{create_phrase(generator, 2)}.com.office.corp.example",
        "A AAAA",
    ),
    "mdns": (lambda generator, _: f"speaker-{create_hex(generator, 48)}._cast._tcp.local", "TXT SRV"),
    "numbered hosts": (lambda _, index: f"server{index:05}.rack.corp.example", "A MX"),
}


@pytest.mark.parametrize("arguments", TUNNELS.values(), ids=TUNNELS)
def test_tunnel_is_reported(arguments):
    lookups = simulate_lookups(*arguments)
    (finding,) = detect_tunnels(lookups)
    assert finding.severity != "low"
    assert (finding.src_ip, finding.names, finding.flows) == (CLIENT_IP, ("tunnel.example",), len(lookups))
    assert [(target.ip, target.flows) for target in finding.top_targets] == [(RESOLVER_IP, len(lookups))]
    assert finding.measurements["subdomains"] == pytest.approx(len({lookup[4] for lookup in lookups}), rel=0.05)


@pytest.mark.parametrize(("gap", "is_steady"), [(2, False), (30, True)], ids=["random", "timer"])
@pytest.mark.parametrize(("create_name", "query_types"), BENIGN_NAMES.values(), ids=BENIGN_NAMES)
def test_generated_names_of_ordinary_services_stay_low(create_name, query_types, gap, is_steady):
    findings = detect_tunnels(simulate_lookups(create_name, 2000, gap, is_steady, query_types))
    assert all(finding.severity == "low" for finding in findings)


def test_severity_and_technique_follow_evidence():
    upload, channel, bulk_channel = (
        detect_tunnels(simulate_lookups(create_iodine_name, count, 1, False, query_type))[0]
        for count, query_type in ((120, "A"), (120, "NULL"), (1000, "NULL"))
    )
    assert (upload.severity, upload.technique.id) == ("medium", "T1048.003")
    assert (channel.severity, channel.technique.id) == ("high", "T1071.004")
    assert bulk_channel.severity == "critical"
    assert upload.measurements["encoded_bytes"] == pytest.approx(120 * 3 * 57 * 5 / 8, rel=0.1)
    assert upload.measurements["entropy_bits"] == pytest.approx(5, abs=0.05)


def test_repeated_check_ins_do_not_hide_data():
    check_ins = [create_lookup(20 * index, "19997cf2.tunnel.example") for index in range(4000)]
    assert detect_tunnels(check_ins) == []
    (finding,) = detect_tunnels(check_ins + simulate_lookups(*TUNNELS["cobalt strike post"]))
    assert finding.severity == "medium"


def test_names_that_are_queried_again_carry_no_data():
    lookups = simulate_lookups(*TUNNELS["slow hex"])
    assert detect_tunnels([(time + 60 * repeat, *rest) for time, *rest in lookups for repeat in range(10)]) == []


def test_connections_to_the_names_withdraw_finding():
    lookups = simulate_lookups(*TUNNELS["slow hex"])
    shards = ShardGroup(SETTINGS, "DNS tunnel")
    assert shards.add_records(lookups).evaluate_shards()
    visits = [(time + 0.1, source, "192.0.2.1", "tls", name, None) for time, source, _, _, name, _ in lookups]
    assert shards.add_records(visits).evaluate_shards() == []


def test_random_subdomain_attack_on_home_server_is_no_tunnel():
    lookups = simulate_lookups(*TUNNELS["iodine base128"])
    findings = detect_tunnels([(time, "192.0.2.1", *rest) for time, _, *rest in lookups])
    assert [finding.severity for finding in findings] == ["low"]


@pytest.mark.parametrize("has_queries", [True, False])
def test_separately_logged_responses_count_once(has_queries):
    lookups = simulate_lookups(*TUNNELS["iodine"])
    responses = [(time + 0.01, *rest, None) for time, *rest, _ in lookups]
    (finding,) = detect_tunnels(responses + lookups * has_queries)
    assert finding.flows == len(lookups)


def test_result_is_independent_of_shards_order_repeats_and_restarts():
    lookups = simulate_lookups(create_idle_dnscat2_name, 5000, 1, True, "TXT")
    (expected,) = detect_tunnels(lookups)
    shuffled_lookups = random.Random(0).sample(lookups * 2, 2 * len(lookups))
    shards = ShardGroup(SETTINGS, "DNS tunnel", shard_count=3)
    for start in range(0, len(shuffled_lookups), 2000):
        findings = shards.add_records(shuffled_lookups[start : start + 2000]).evaluate_shards()
        shards.restart_shards()
    assert [replace(finding, revision=expected.revision) for finding in findings] == [expected]


def test_lookups_expire_without_flows_and_finding_stays():
    shards = ShardGroup(SETTINGS, "DNS tunnel")
    (finding,) = shards.add_records(simulate_lookups(*TUNNELS["iodine"])).evaluate_shards()
    for day in (2, 4, 6):
        lookups = [create_lookup(day * 24 * HOUR + index, f"host-{index}.tunnel.example") for index in range(200)]
        assert [revision.severity for revision in shards.add_records(lookups).evaluate_shards()] == [finding.severity]
    later_lookups = [(time + 6 * 24 * HOUR, *rest) for time, *rest in simulate_lookups(*TUNNELS["iodine"], seed=1)]
    (later_finding,) = shards.add_records(later_lookups).evaluate_shards()
    assert later_finding.first_seen > finding.last_seen
