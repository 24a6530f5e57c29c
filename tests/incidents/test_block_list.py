"""Which sources the block list has, and how long they stay: across runs, processes and releases."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from msgspec.structs import replace

from flowsieve.alerts import parse_home_networks
from flowsieve.alerts.allowlist import AllowList
from flowsieve.incidents.sinks import BlockList, BlockRules
from tests.alerts.samples import ATTACKER_IP, START_TIME, make_burst, make_finding, make_withdrawal, write_json_lines
from tests.incidents.support import (
    aggregate_to_reports,
    create_block_list,
    create_service,
    get_recent_second,
    read_blocked_addresses,
    send_records,
    wait_until_aggregated,
)
from tests.support import capture_cli, run_service, wait_until_at_least, wait_until_equal

FORMATS_DIRECTORY = Path(__file__).parent / "formats"
NOW = START_TIME + 100
SECONDS_PER_DAY = 86_400


@pytest.fixture
def path(tmp_path):
    return tmp_path / "blocked.txt"


def make_severe_bursts(*sources):
    return [alert for source in sources for alert in make_burst(40, source)]


def apply_alerts(block_list, alerts, now=NOW):
    for report in aggregate_to_reports(alerts):
        block_list.apply_report(report, now)
    block_list.write_files(now)


def simulate_run(path, alerts, now=NOW, allowlist=None, home_networks=None, **rules):
    """Update the list as one run of `incidents` would at the time `now`, and return the listed addresses."""
    apply_alerts(BlockList(path, BlockRules(**rules), parse_home_networks(home_networks), allowlist), alerts, now)
    return read_blocked_addresses(path)


def read_nft_file(path):
    return path.with_suffix(".nft").read_text()


def test_only_severe_findings_with_verified_live_source_block(path):
    def make_flood(finding_id, **fields):
        return make_finding(finding_id, category="Flood", dst_ip=f"198.51.100.{finding_id}", **fields)

    findings = [
        make_finding("blocked", src_ip="192.0.2.1"),
        make_finding("spoofable", src_ip="192.0.2.2", spoofable=True),
        make_finding("spoofable and severe", src_ip="192.0.2.3", severity="critical", spoofable=True),
        make_finding("verified and weak", src_ip="192.0.2.3", severity="medium"),
        make_finding("replayed", src_ip="192.0.2.4", replay=True),
        make_finding("background", src_ip="192.0.2.5", background=True),
        make_finding("internal", src_ip="10.0.0.6"),
        make_flood(1, src_ip=None),
        make_flood(2, src_ip="198.51.100.2"),
        make_flood(3, src_ip="192.0.2.7"),
        make_flood(4, src_ip="192.0.2.8", severity="critical", spoofable=True),
        make_flood(4, src_ip="192.0.2.9") | {"id": "another source"},
    ]
    assert simulate_run(path, findings) == ["192.0.2.1", "192.0.2.7"]


def test_weak_or_spoofable_findings_do_not_extend_block(path):
    findings = [
        make_finding(1, 0, 100),
        make_finding(2, 0, 5000, severity="low"),
        make_finding(3, 0, 5000, spoofable=True),
    ]
    assert simulate_run(path, findings, START_TIME + 1000, duration=1000) == [ATTACKER_IP]
    assert simulate_run(path, findings, START_TIME + 1101, duration=1000) == []


def test_block_follows_revisions_of_finding(path):
    block_list = create_block_list(path)
    flood = make_finding(1, category="Flood")
    for changes, expected in [({}, [ATTACKER_IP]), ({"src_ip": "192.0.2.1"}, ["192.0.2.1"]), ({"spoofable": True}, [])]:
        apply_alerts(block_list, [flood | changes])
        assert read_blocked_addresses(path) == expected


def test_block_list_has_only_severe_live_external_sources(path, tmp_path):
    exempt_sources = ["10.1.1.1", "127.0.0.1", "224.0.0.251", "255.255.255.255", "0.0.0.0", "::1", "fe80::1", "ff02::1"]
    exempt_sources += ["::ffff:192.168.0.1", "198.51.100.7", "192.0.2.1", "9.9.9.9", "1.1.1.1 }; flush ruleset"]
    (tmp_path / "allow").write_text("source,port\n9.9.9.0/24,53")
    alerts = make_severe_bursts(ATTACKER_IP, "2001:db8::9", *exempt_sources)
    alerts += make_burst(5, "8.8.8.8") + make_burst(40, "8.8.4.4", replay=True)
    addresses = simulate_run(
        path,
        alerts,
        allowlist=AllowList(tmp_path / "allow"),
        home_networks=["198.51.100.0/24"],
        protected_networks=["192.0.2.1"],
    )
    assert addresses == ["2001:db8::9", ATTACKER_IP]


def test_unprotect_overrides_defaults_but_not_protect_or_loopback(path):
    alerts = make_severe_bursts("10.0.0.1", "10.0.0.2", "127.0.0.1")
    addresses = simulate_run(path, alerts, unprotected_networks=["0.0.0.0/0"], protected_networks=["10.0.0.1"])
    assert addresses == ["10.0.0.2"]


def test_block_ends_at_expiry_or_when_severity_drops(path, tmp_path):
    block_list = create_block_list(path, duration=1000)
    apply_alerts(block_list, make_severe_bursts(ATTACKER_IP, "8.8.8.8"))
    assert len(read_blocked_addresses(path)) == 2
    assert f"{ATTACKER_IP} timeout 939s" in read_nft_file(path)
    apply_alerts(block_list, make_burst(5, "8.8.8.8"))
    assert read_blocked_addresses(path) == [ATTACKER_IP]
    block_list.write_files(NOW + 939)
    assert path.read_text() == ""
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["blocked.nft", "blocked.txt"]


def test_allowlist_edit_lifts_block(path, tmp_path):
    allowlist_path = tmp_path / "allow"
    allowlist_path.write_text("")
    block_list = BlockList(path, BlockRules(), parse_home_networks(None), AllowList(allowlist_path))
    apply_alerts(block_list, make_burst(40))
    assert read_blocked_addresses(path) == [ATTACKER_IP]

    def write_and_read_list():
        block_list.write_files(NOW)
        return path.read_text()

    allowlist_path.write_text(ATTACKER_IP)
    wait_until_equal(write_and_read_list, "")


@pytest.mark.parametrize("sources", [[], [ATTACKER_IP, "8.8.8.8", "2001:db8::9", "::ffff:8.8.8.8"]])
def test_nft_file_passes_nft_check(path, sources):
    if not (nft_path := shutil.which("nft", path=f"{os.environ['PATH']}:/usr/sbin")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install nftables")
    simulate_run(path, make_severe_bursts(*sources), duration=366 * SECONDS_PER_DAY)
    # Even a check queries the kernel, which requires root. Other users get it in a new user and network namespace.
    command_prefix = [] if os.geteuid() == 0 else ["unshare", "-rn"]
    command = [*command_prefix, nft_path, "-c", "-f", path.with_suffix(".nft")]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_command_retains_blocks_of_earlier_runs(path, tmp_path):
    for source in (ATTACKER_IP, "8.8.8.8"):
        alerts_path = write_json_lines(tmp_path / "alerts", make_burst(40, source, get_recent_second()))
        capture_cli("incidents", alerts_path, "--block-list", path)
    assert read_blocked_addresses(path) == [ATTACKER_IP, "8.8.8.8"]


def test_block_lasts_exactly_its_duration_across_runs(path):
    expiry_time = START_TIME + 39 + SECONDS_PER_DAY
    simulate_run(path, make_burst(40))
    assert simulate_run(path, make_burst(2)) == [ATTACKER_IP]  # the next file has a less severe part of the incident
    assert simulate_run(path, [], expiry_time - 5) == [ATTACKER_IP]
    assert f"{ATTACKER_IP} timeout 5s" in read_nft_file(path)
    assert simulate_run(path, [], expiry_time) == []


def test_older_file_does_not_shorten_block(path):
    simulate_run(path, make_burst(90))
    simulate_run(path, make_burst(40))
    assert simulate_run(path, [], START_TIME + 80 + SECONDS_PER_DAY) == [ATTACKER_IP]


def test_protect_and_allowlist_lift_stored_blocks(path, tmp_path):
    simulate_run(path, make_severe_bursts(ATTACKER_IP, "8.8.8.8", "2001:db8::9"))
    assert simulate_run(path, [], protected_networks=["8.8.8.0/24"]) == ["2001:db8::9", ATTACKER_IP]
    (tmp_path / "allow").write_text(ATTACKER_IP)
    assert simulate_run(path, [], allowlist=AllowList(tmp_path / "allow")) == ["2001:db8::9"]
    assert ATTACKER_IP not in read_nft_file(path)


@pytest.mark.parametrize(
    ("file_names", "remaining_seconds"), [(["blocked.txt", "blocked.nft"], 86_335), (["blocked.txt"], SECONDS_PER_DAY)]
)
def test_version_1_list_is_continued(path, tmp_path, file_names, remaining_seconds):
    for file_name in file_names:
        os.utime(shutil.copy(FORMATS_DIRECTORY / "1" / file_name, tmp_path), (NOW, NOW))
    assert simulate_run(path, make_burst(40, "8.8.8.8"), duration=SECONDS_PER_DAY) == [ATTACKER_IP, "8.8.8.8"]
    assert ATTACKER_IP in simulate_run(path, [], NOW + remaining_seconds - 1)
    assert ATTACKER_IP not in simulate_run(path, [], NOW + remaining_seconds)


def test_version_2_list_is_rewritten_with_same_comments(path, tmp_path):
    fixture_directory = FORMATS_DIRECTORY / "2"
    shutil.copy(fixture_directory / "blocked.nft", tmp_path)
    expected_comments = read_nft_file(path).partition("#")[2]
    fixture_time = json.loads((fixture_directory / "checkpoints.json").read_text())["time"]
    simulate_run(path, [], fixture_time)
    assert path.read_bytes() == (fixture_directory / "blocked.txt").read_bytes()
    assert read_nft_file(path).partition("#")[2] == expected_comments


def test_invalid_stored_address_is_discarded(path):
    path.with_suffix(".nft").write_bytes(b"\xff\n    };flush timeout 9s\n# block a };b until 99999999999 scope \n")
    assert simulate_run(path, []) == []
    assert "};" not in read_nft_file(path)


def test_two_processes_share_one_list(path):
    first_list = create_block_list(path)
    second_list = create_block_list(path)
    apply_alerts(first_list, make_burst(40))
    apply_alerts(second_list, make_burst(40, "8.8.8.8"))
    assert read_blocked_addresses(path) == [ATTACKER_IP, "8.8.8.8"]
    first_list.apply_report(aggregate_to_reports(make_burst(2))[0], NOW)
    for block_list in (first_list, second_list, first_list):
        block_list.write_files(NOW, force=True)
        assert read_blocked_addresses(path) == ["8.8.8.8"]


def test_reused_incident_id_does_not_lift_block(path):
    block_list = create_block_list(path)
    block_list.apply_report(replace(aggregate_to_reports(make_burst(40))[0], change="closed"), NOW)
    for change in ("opened", "closed"):
        block_list.apply_report(replace(aggregate_to_reports(make_burst(1))[0], change=change), NOW)
    block_list.write_files(NOW)
    assert read_blocked_addresses(path) == [ATTACKER_IP]


def test_blocks_move_with_shards_and_are_lifted_in_all_lists(broker, path, tmp_path):
    sources = sorted(f"203.0.113.{host}" for host in range(12))
    alerts = [alert for source in sources for alert in make_burst(32, source, get_recent_second())]
    send_records(broker, alerts)
    first_service = create_service(path)
    service_without_list = create_service()
    with run_service(first_service, broker):
        wait_until_equal(lambda: read_blocked_addresses(path), sources)
        with run_service(service_without_list, broker):
            send_records(broker, alerts)  # duplicates, which make the second service checkpoint its shards
            monitor = service_without_list.monitor
            wait_until_at_least(lambda: monitor.get_total("incident_alerts_total", outcome="repeat"), 1)
            assert read_blocked_addresses(path) == sources
    assert first_service.monitor.get_total("blocked_addresses") == 12

    new_path = tmp_path / "new.txt"
    with run_service(create_service(new_path), broker):
        wait_until_equal(lambda: read_blocked_addresses(new_path), sources)
        with run_service(create_service(path), broker):
            withdrawals = [make_withdrawal(alert) for alert in alerts[::32]]
            send_records(broker, withdrawals)
            wait_until_aggregated(broker, alerts + withdrawals)
            wait_until_equal(lambda: [read_blocked_addresses(path), read_blocked_addresses(new_path)], [[], []])
