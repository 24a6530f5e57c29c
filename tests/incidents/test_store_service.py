"""The incident service on Kafka with a store, which the tests take away through a proxy."""

import math
from contextlib import contextmanager, suppress
from functools import partial

import pytest

from flowsieve import store as stores
from flowsieve.common import InputError
from flowsieve.incidents import service as service_module
from flowsieve.incidents import shard
from flowsieve.incidents.storage import StoreClient, StoreLimits, client, sink, writer
from flowsieve.kafka.consumer import ConsumerLoop
from flowsieve.records import convert_to_json_object, get_current_timestamp
from flowsieve.store import open_store
from tests.alerts.samples import (
    ATTACKER_IP,
    aggregate_records,
    make_alert,
    make_burst,
    make_finding,
    make_judgment,
    make_withdrawal,
    write_json_lines,
)
from tests.incidents.support import (
    HOME_NETWORKS,
    convert_to_view,
    create_service,
    create_shard,
    get_recent_second,
    list_stored_incidents,
    omit_fields,
    read_blocked_addresses,
    read_latest_incidents,
    send_records,
    wait_until_aggregated,
)
from tests.support import run_service, wait_until, wait_until_equal
from tests.tcp_proxy import proxy_database


@pytest.fixture(autouse=True)
def shorten_intervals(monkeypatch):
    monkeypatch.setattr(service_module, "_REPORT_INTERVAL", 0.05)
    monkeypatch.setattr(writer, "_MAX_RETRY_DELAY", 0.25)


@contextmanager
def create_store_service(location, limits=None, **options):
    with StoreClient(location, poll_interval=0.05) as store_client:
        store_client.connect(tolerate_outage=True)
        yield create_service(store_client=store_client, store_limits=limits, **options)


def wait_until_stored(store, records):
    """Wait until the stored incidents equal those of `records` in a file."""

    def normalize_incidents(incidents):
        return sorted(omit_fields(incidents, "revision", "status", "timeline"), key=lambda incident: incident["id"])

    wait_until_equal(
        lambda: normalize_incidents(map(convert_to_json_object, list_stored_incidents(store))),
        normalize_incidents(aggregate_records(records)),
    )


def wait_until_alerts_stored(store, alerts):
    wait_until_equal(lambda: [stores.get_alert(store, alert["id"]) for alert in alerts], alerts)


def test_two_members_store_forwarded_alerts_revisions_judgments_and_findings(broker, store, store_location):
    alerts = [alert for host in range(12) for alert in make_burst(3, f"192.0.2.{host}", borderline=True)]
    withdrawal, judgment, finding = make_withdrawal(alerts[1]), make_judgment(alerts[2], "A scan."), make_finding(1)
    with (
        create_store_service(store_location) as first_service,
        create_store_service(store_location) as second_service,
        run_service(first_service, broker),
        run_service(second_service, broker),
    ):
        send_records(broker, alerts, key="one partition")
        wait_until_alerts_stored(store, alerts)
        send_records(broker, [withdrawal], key="another partition")
        send_records(broker, [judgment], "judgments", alerts[2]["src_ip"])
        send_records(broker, [finding], "findings")
        wait_until_stored(store, [*alerts, withdrawal, judgment, finding])
        wait_until_alerts_stored(store, [withdrawal, alerts[2] | {"judgment": judgment}])
    incident = next(item for item in list_stored_incidents(store) if item.src_ip == alerts[0]["src_ip"])
    assert [alert["id"] for alert in stores.list_alerts(store, incident, 10)] == [alerts[0]["id"], alerts[2]["id"]]
    assert incident.timeline.counts == (1, 0, 1)


def test_growth_is_stored_while_its_reports_back_off(broker, tmp_path, monkeypatch):
    monkeypatch.setattr(shard, "_MAX_REPORT_INTERVAL", math.inf)
    monkeypatch.setattr(shard, "_INITIAL_BACKOFF", shard._ReportBackoff(0, math.inf))
    findings = [make_finding(1), make_finding(2)]
    path = tmp_path / "incidents.db"
    with open_store(path, create=True) as store, create_store_service(path) as service, run_service(service, broker):
        for count in (1, 2):
            send_records(broker, findings[:count], "findings")
            wait_until_stored(store, findings[:count])
        assert [incident["alerts"] for incident in wait_until(lambda: read_latest_incidents(broker))] == [1]


def test_new_store_receives_the_incidents_of_earlier_checkpoints(broker, tmp_path, monkeypatch):
    monkeypatch.setattr(sink, "_MAX_REFRESHES", 2)
    alerts = [make_alert(index, src_ip=f"192.0.2.{index}") for index in range(20)]
    send_records(broker, alerts)
    ConsumerLoop(create_service(), broker).run(idle_timeout=0)
    with create_store_service(tmp_path / "incidents.db") as service:
        ConsumerLoop(service, broker).run(idle_timeout=0)
    with open_store(tmp_path / "incidents.db") as store:
        assert len(list_stored_incidents(store)) == 20


def test_gauge_omits_false_positives_and_silenced_incidents(broker, tmp_path):
    path = tmp_path / "incidents.db"
    with open_store(path, create=True) as store, create_store_service(path) as service, run_service(service, broker):
        get_open_count = partial(service.monitor.get_total, "open_incidents")
        alerts = [make_alert(index, src_ip=f"192.0.2.{index}") for index in range(3)]
        send_records(broker, alerts)
        wait_until_stored(store, alerts)
        wait_until_equal(get_open_count, 3)
        first, second, _ = list_stored_incidents(store)
        stores.set_triage_state(store, [first.id], "false_positive", None, "analyst")
        wait_until_equal(get_open_count, 2)
        stores.set_triage_state(store, [second.id], "silenced", None, "analyst", get_current_timestamp() + 10**10)
        wait_until_equal(get_open_count, 1)
        stores.set_triage_state(store, [first.id, second.id], "new", None, "analyst")
        wait_until_equal(get_open_count, 3)


@pytest.mark.parametrize("fault", ["drop_connections", "pause_forwarding"])
def test_other_outputs_continue_during_an_outage_and_the_store_catches_up(fault, broker, postgres_url, tmp_path):
    alerts = make_burst(40, second=get_recent_second())
    block_list_path = tmp_path / "blocked.txt"
    with (
        open_store(postgres_url) as store,
        proxy_database(postgres_url) as (proxy, url),
        create_store_service(url, StoreLimits(response_timeout=0.5), block_list_path=block_list_path) as service,
        run_service(service, broker),
    ):
        get_metric = service.monitor.get_total
        getattr(proxy, fault)()
        send_records(broker, alerts)
        wait_until_aggregated(broker, alerts)
        wait_until_equal(lambda: read_blocked_addresses(block_list_path), [ATTACKER_IP])
        wait_until_equal(lambda: (get_metric("store_up"), get_metric("store_pending_records")), (0, 41))
        proxy.resume_forwarding()
        wait_until_stored(store, alerts)
        wait_until_alerts_stored(store, alerts)
        wait_until_equal(lambda: (get_metric("store_up"), get_metric("store_pending_records")), (1, 0))
        wait_until(lambda: get_metric("store_records_total", outcome="written") >= 41)


def test_queue_survives_a_crash_a_stop_and_a_process_without_store(broker, postgres_url, monkeypatch):
    monkeypatch.setattr(client, "_STARTUP_TIMEOUT", 0.1)
    # The first alert's incident retires before any store is available, so only the queue has it.
    monkeypatch.setattr("flowsieve.incidents.incident_expiry._CLOSED_RETENTION", 0)
    alerts = [make_alert("early", -90_000), *make_burst(6)]
    with open_store(postgres_url) as store, proxy_database(postgres_url) as (proxy, url):
        proxy.pause_forwarding()
        with create_store_service(url, StoreLimits(flush_timeout=0.1)) as service, run_service(service, broker):
            send_records(broker, alerts[:4])
            wait_until_aggregated(broker, alerts[:4])
        ConsumerLoop(create_service(), broker).run(idle_timeout=0)
        proxy.drop_connections()
        with (
            pytest.raises(ZeroDivisionError),
            create_store_service(url, checkpoint_interval=math.inf) as service,
            run_service(service, broker) as future,
        ):
            send_records(broker, alerts[4:])
            wait_until_aggregated(broker, alerts)
            service.process_batch = lambda _messages: 1 / 0
            future.result()
        assert list_stored_incidents(store) == []
        with create_store_service(postgres_url) as service, run_service(service, broker):
            wait_until_stored(store, alerts)
            wait_until_alerts_stored(store, alerts)
        assert sorted(sum(incident.timeline.counts) for incident in list_stored_incidents(store)) == [1, 6]


def test_full_queue_pauses_the_input_until_the_store_returns(broker, postgres_url):
    alerts = [make_alert(index, src_ip=f"192.0.2.{index}") for index in range(100)]
    with open_store(postgres_url) as store, proxy_database(postgres_url) as (proxy, url):
        proxy.drop_connections()
        with create_store_service(url, StoreLimits(max_queued_bytes=10_000)) as service:
            service.batch_size = 5
            process_batch, empty_batches = service.process_batch, []

            def count_empty_batches(messages):
                if not messages and service.monitor.get_total("store_backpressure"):
                    empty_batches.append(messages)
                return process_batch(messages)

            service.process_batch = count_empty_batches
            send_records(broker, alerts)
            with run_service(service, broker, poll_timeout=0.01):
                wait_until(lambda: len(empty_batches) > 10)
                assert service.monitor.get_total("incident_alerts_total") < 20
                proxy.resume_forwarding()
                wait_until_stored(store, alerts)
                wait_until_alerts_stored(store, alerts)


def test_backfill_that_was_dropped_with_its_shard_is_queued_again(tmp_path):
    restored_shard = create_shard()
    restored_shard.add_finding(convert_to_view(make_finding(1)), 0)
    restored_shard.collect_updates(HOME_NETWORKS, 0, force=False)
    with StoreClient(tmp_path / "missing directory" / "incidents.db") as store_client:
        store_sink = sink.StoreSink(store_client, "kafka", 3600)
        for _ in range(2):
            store_sink.refresh_incidents([restored_shard], HOME_NETWORKS)
            state = restored_shard.get_sink_state()
            store_sink.save_states({0: state})
            assert len(state.unstored_records.incidents) == 1
            store_sink.drop_shards([0])


def test_calls_fail_at_once_while_a_timed_out_call_is_blocked(postgres_url):
    with proxy_database(postgres_url) as (proxy, url), StoreClient(url) as store_client:
        store_client.connect()
        proxy.pause_forwarding()
        for timeout in (0.05, 600):
            with pytest.raises(stores.StoreUnavailableError, match="does not respond"):
                store_client.call_with_timeout(stores.get_retention, timeout)
        proxy.resume_forwarding()

        def try_get_retention():
            with suppress(stores.StoreUnavailableError):
                return store_client.call_with_timeout(stores.get_retention)

        wait_until_equal(try_get_retention, 90)


def test_file_that_is_not_a_store_is_refused_at_startup(tmp_path):
    with (
        pytest.raises(InputError, match="not a store"),
        StoreClient(write_json_lines(tmp_path / "alerts", make_burst(5))) as store_client,
    ):
        store_client.connect(tolerate_outage=True)
