"""The block list that processes share through a store."""

import threading
import time
from contextlib import ExitStack
from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import delete

from flowsieve.alerts import FitVerdict
from flowsieve.incidents import service as service_module
from flowsieve.incidents.storage import StoreClient
from flowsieve.store import (
    SharedBlock,
    merge_shared_blocks,
    open_store,
    read_block_changes,
    save_block_changes,
    schema,
    set_triage_state,
    write_records,
)
from tests.alerts.samples import ATTACKER_IP, make_burst, make_finding, make_withdrawal, write_json_lines
from tests.cli.support import invoke_command
from tests.incidents.support import (
    create_block_list,
    create_service,
    get_recent_second,
    list_stored_incidents,
    read_blocked_addresses,
    send_records,
)
from tests.store.support import build_incidents, list_ids
from tests.support import run_service, wait_until, wait_until_equal
from tests.tcp_proxy import proxy_database

OTHER_IP = "198.51.100.7"
RECENT_SECOND = get_recent_second()


class ListProcess:
    """The block list of one process, which the test flushes in place of a consumer loop."""

    def __init__(self, path, store_client, clock_offset, rules):
        self.path = path
        self.store_client = store_client
        self.block_list = create_block_list(path, store_client, **rules)
        self._clock_offset = clock_offset

    def get_time(self):
        return time.time() + self._clock_offset

    def apply_report(self, report, scope=""):
        self.block_list.apply_report(report, self.get_time(), scope)

    def flush_list(self, force=False):
        """Update the files without waiting for the store, and return the listed addresses."""
        self.block_list.write_files(self.get_time(), force)
        return read_blocked_addresses(self.path)

    def synchronize_list(self):
        """Complete an exchange with the store, and return the listed addresses."""
        self.block_list.close(self.get_time())
        return read_blocked_addresses(self.path)


@pytest.fixture(autouse=True)
def join_exchanges():
    """Keep an exchange that is still running from writing to the next test's database."""
    yield
    for thread in threading.enumerate():
        if thread.name == "block-list":
            thread.join()


@pytest.fixture
def start_process(tmp_path):
    """A function that returns a `ListProcess`. Calling it again with the same `name` is a restart."""
    with ExitStack() as stack:

        def start(name, location, clock_offset=0, **rules):
            client = stack.enter_context(StoreClient(location, poll_interval=0.02))
            client.connect(tolerate_outage=True)
            return ListProcess(tmp_path / f"{name}.txt", client, clock_offset, rules)

        yield start


def make_report(source=ATTACKER_IP, alert_count=40, **fields):
    (report,) = build_incidents(make_burst(alert_count, source, RECENT_SECOND, **fields))
    return report


def set_state(store, report, state):
    write_records(store, [report])
    set_triage_state(store, [report.id], state, None, "analyst")


def wait_until_listed(processes, expected_addresses):
    expected = [sorted(expected_addresses)] * len(processes)
    wait_until_equal(lambda: [process.flush_list() for process in processes], expected)


def test_false_positive_lifts_only_its_own_block_until_it_is_undone(store, store_location, start_process):
    first, second = start_process("first", store_location), start_process("second", store_location)
    scan, flood, other = make_report(), make_report(category="DoS"), make_report(OTHER_IP)
    first.apply_report(scan)
    second.apply_report(flood)
    second.apply_report(other)
    wait_until_listed([first, second], [ATTACKER_IP, OTHER_IP])
    set_state(store, scan, "false_positive")
    set_state(store, other, "false_positive")
    set_state(store, flood, "resolved")
    wait_until_listed([first, second], [ATTACKER_IP])
    set_state(store, flood, "false_positive")
    wait_until_listed([first, second], [])
    first.apply_report(make_report(alert_count=60))
    assert first.synchronize_list() == []
    restarted = start_process("second", store_location)  # it has none of the incidents
    assert restarted.synchronize_list() == []
    set_state(store, other, "new")
    wait_until_listed([first, restarted], [OTHER_IP])


def test_lifted_block_does_not_return_from_an_old_file(store_location, start_process):
    owner, stopped = start_process("owner", store_location), start_process("stopped", store_location)
    owner.apply_report(make_report())
    wait_until_listed([owner, stopped], [ATTACKER_IP])
    owner.apply_report(make_report(alert_count=2))
    assert owner.synchronize_list() == []
    restarted = start_process("stopped", store_location)
    assert [restarted.synchronize_list(), owner.synchronize_list()] == [[], []]
    owner.apply_report(make_report())
    wait_until_listed([owner, restarted], [ATTACKER_IP])


def test_owner_overrides_a_late_lift_from_a_clock_that_is_ahead(store_location, start_process):
    owner, other = start_process("owner", store_location), start_process("other", store_location, clock_offset=3600)
    report = make_report()
    owner.apply_report(report)
    wait_until_listed([owner, other], [ATTACKER_IP])
    other.block_list.lift_block(report.id)
    assert other.synchronize_list() == []
    wait_until_listed([owner, other], [ATTACKER_IP])


def test_misfit_verdict_and_its_retraction_reach_other_processes(store_location, start_process):
    first, second = start_process("first", store_location), start_process("second", store_location)
    misfit, retraction = (FitVerdict("abc", 0.01, "default", False, is_misfit, 12, 14) for is_misfit in (True, False))
    first.apply_report(make_report(), misfit.scope)
    wait_until_listed([first, second], [ATTACKER_IP])
    second.block_list.apply_verdict(misfit, second.get_time())
    wait_until_listed([first, second], [])
    first.apply_report(make_report("192.0.2.1"), misfit.scope)
    assert first.synchronize_list() == []
    second.block_list.apply_verdict(retraction, second.get_time())
    second.synchronize_list()
    wait_until(lambda: first.flush_list() == [] and "# misfit" not in first.path.with_suffix(".nft").read_text())
    first.apply_report(make_report(OTHER_IP), misfit.scope)
    wait_until_listed([first, second], [OTHER_IP])


def test_protected_network_applies_only_to_the_files_of_its_process(store_location, start_process):
    first, second = start_process("first", store_location), start_process("second", store_location)
    first.apply_report(make_report())
    first.apply_report(make_report(OTHER_IP))
    wait_until_listed([first, second], [ATTACKER_IP, OTHER_IP])
    assert start_process("second", store_location, protected_networks=[OTHER_IP]).synchronize_list() == [ATTACKER_IP]
    assert start_process("third", store_location).synchronize_list() == [OTHER_IP, ATTACKER_IP]


def test_plain_list_is_shared_and_superseded_by_incidents(store, store_location, start_process):
    first, second = start_process("first", store_location, duration=1000), start_process("second", store_location)
    first.path.write_text(f"{ATTACKER_IP}\n{OTHER_IP}\n")
    wait_until_listed([first, second], [ATTACKER_IP, OTHER_IP])
    second.apply_report(make_report())
    set_state(store, make_report(), "false_positive")
    wait_until_listed([first, second], [OTHER_IP])


def test_outage_and_restart_lose_no_block_lift_or_false_positive(postgres_url, start_process):
    with open_store(postgres_url) as store, proxy_database(postgres_url) as (proxy, proxied_url):
        isolated, connected = start_process("isolated", proxied_url), start_process("connected", postgres_url)
        dismissed = make_report("192.0.2.1")
        set_state(store, dismissed, "false_positive")
        isolated.apply_report(dismissed)
        isolated.apply_report(make_report())
        wait_until_listed([isolated, connected], [ATTACKER_IP])
        isolated.synchronize_list()

        proxy.pause_forwarding()  # a flush that waited for the store would now hang
        isolated.apply_report(make_report(alert_count=2))
        isolated.apply_report(make_report(OTHER_IP))
        assert isolated.flush_list() == isolated.flush_list(force=True) == [OTHER_IP]
        proxy.drop_connections()
        restarted = start_process("isolated", proxied_url)
        restarted.apply_report(dismissed)
        assert restarted.flush_list(force=True) == [OTHER_IP]

        connected.apply_report(make_report("192.0.2.2"))
        assert connected.synchronize_list() == ["192.0.2.2", ATTACKER_IP]
        proxy.resume_forwarding()
        wait_until_listed([restarted, connected], ["192.0.2.2", OTHER_IP])


def test_store_that_returns_without_its_blocks_is_refilled(postgres_url, start_process):
    with open_store(postgres_url) as store, proxy_database(postgres_url) as (proxy, proxied_url):
        process = start_process("first", proxied_url)
        process.apply_report(make_report())
        process.synchronize_list()
        proxy.drop_connections()
        with store.begin_write() as connection:
            connection.execute(delete(schema.blocks))
        assert process.synchronize_list() == [ATTACKER_IP]
        proxy.resume_forwarding()
        wait_until_listed([process, start_process("second", postgres_url)], [ATTACKER_IP])


def test_invalid_and_expired_rows_never_reach_the_files(store, store_location, start_process):
    now = time.time()
    valid = SharedBlock("valid", ATTACKER_IP, now + 1000, "", False, now)
    blocks = [
        valid._replace(id="address", address="1.1.1.1 }; flush ruleset"),
        valid._replace(id="id\nflush ruleset"),
        valid._replace(id="scope", scope="\nflush ruleset"),
        valid._replace(id="endless", expiry_time=float("inf")),
        valid._replace(id="expired", address=OTHER_IP, expiry_time=now - 1),
    ]
    save_block_changes(store, [valid, *blocks], [], now)
    assert read_block_changes(store, None, 0).blocks == [valid]
    process = start_process("first", store_location)
    assert process.synchronize_list() == [ATTACKER_IP]
    assert "ruleset" not in process.path.with_suffix(".nft").read_text()


BLOCK_VERSIONS = st.builds(
    SharedBlock,
    id=st.just("id"),
    address=st.sampled_from([ATTACKER_IP, OTHER_IP]),
    expiry_time=st.integers(1, 4),
    scope=st.just(""),
    is_lifted=st.booleans(),
    update_time=st.integers(0, 9),
)


@given(st.lists(BLOCK_VERSIONS, min_size=1, unique_by=lambda block: block.update_time))
def test_latest_change_wins_in_any_order(versions):
    merged = reduce(merge_shared_blocks, versions)
    latest = max(versions, key=lambda block: block.update_time)
    assert merged._replace(expiry_time=0) == latest._replace(expiry_time=0)
    assert merged.expiry_time >= latest.expiry_time


@given(BLOCK_VERSIONS, BLOCK_VERSIONS)
def test_two_replicas_agree_after_one_exchange(first, second):
    merged = merge_shared_blocks(first, second)
    assert merged == merge_shared_blocks(second, first) == merge_shared_blocks(first, merged)


def test_runs_over_files_share_blocks_and_honor_false_positives(store, store_location, tmp_path):
    def run_incidents(list_name, records):
        input_path = write_json_lines(tmp_path / "records", records)
        invoke_command("incidents", input_path, "--store", store_location, "--block-list", tmp_path / list_name)
        return read_blocked_addresses(tmp_path / list_name)

    beacon = make_finding(1, RECENT_SECOND - 600, src_ip=OTHER_IP)
    assert run_incidents("first.txt", make_burst(40, second=RECENT_SECOND)) == [ATTACKER_IP]
    assert run_incidents("second.txt", [beacon]) == [OTHER_IP, ATTACKER_IP]
    invoke_command("feedback", "false", *list_ids(store), "--store", store_location)
    assert run_incidents("second.txt", [beacon]) == []
    new_destination = beacon | {"id": "2", "dst_ip": "10.0.0.2"}
    assert run_incidents("first.txt", [beacon, new_destination]) == [OTHER_IP]


def test_services_write_one_list_across_rebalances_and_restarts(broker, store, store_location, tmp_path, monkeypatch):
    monkeypatch.setattr(service_module, "_REPORT_INTERVAL", 0.05)
    sources = sorted(f"203.0.113.{host}" for host in range(12))
    bursts = [make_burst(33, source, RECENT_SECOND) for source in sources]

    def start_service(stack, name):
        client = stack.enter_context(StoreClient(store_location, poll_interval=0.05))
        client.connect()
        stack.enter_context(run_service(create_service(tmp_path / name, store_client=client), broker))

    def wait_for_lists(names, expected):
        wait_until_equal(lambda: [read_blocked_addresses(tmp_path / name) for name in names], [expected] * len(names))

    with ExitStack() as stack:
        start_service(stack, "first")
        start_service(stack, "second")
        send_records(broker, [alert for burst in bursts for alert in burst[:32]])
        wait_for_lists(["first", "second"], sources)
        wait_until_equal(lambda: len(list_ids(store)), len(sources))
        dismissed_ids = [item.id for item in list_stored_incidents(store) if item.src_ip in sources[:6]]
        invoke_command("triage", "false-positive", *dismissed_ids, "--store", store_location)
        send_records(broker, [make_withdrawal(bursts[6][0])])
        wait_for_lists(["first", "second"], sources[7:])
    with ExitStack() as stack:
        start_service(stack, "third")
        send_records(broker, [burst[32] for burst in bursts])
        wait_for_lists(["third"], sources[6:])
        invoke_command("triage", "undo", *dismissed_ids, "--store", store_location)
        wait_for_lists(["third"], sources)


def test_service_without_partitions_writes_the_list(broker, store_location, start_process, tmp_path, monkeypatch):
    monkeypatch.setattr(service_module, "_REPORT_INTERVAL", 0.05)
    monkeypatch.setattr(service_module.IncidentService, "assign_partitions", lambda *_: None)
    process = start_process("owner", store_location)
    process.apply_report(make_report())
    process.synchronize_list()
    with run_service(create_service(tmp_path / "standby", store_client=process.store_client), broker):
        wait_until_equal(lambda: read_blocked_addresses(tmp_path / "standby"), [ATTACKER_IP])
