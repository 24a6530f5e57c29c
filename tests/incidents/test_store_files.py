"""`incidents FILE --store`."""

import sqlite3
from contextlib import closing
from functools import partial

import pytest

from flowsieve import store as stores
from flowsieve.common import FlowsieveError, InputError
from flowsieve.incidents.storage import StoreClient, StoreLimits, StoreSink, sink, writer
from flowsieve.store import IncidentQuery, StoreUnavailableError, open_store
from tests.alerts.samples import (
    ATTACKER_IP,
    aggregate_records,
    make_alert,
    make_burst,
    make_finding,
    make_judgment,
    make_withdrawal,
    parse_json_lines,
    write_json_lines,
)
from tests.incidents.support import dump_tables, list_stored_incidents, write_to_sink
from tests.support import call_cli, wait_until_equal
from tests.tcp_proxy import proxy_database


def test_run_stores_incidents_sample_and_judgments_and_rerun_changes_nothing(store, store_location, tmp_path, capfd):
    alerts = make_burst(300)
    judgment = make_judgment(alerts[1], "A scan.")
    allowed_alert = make_alert("allowed", 5, dst_port=123)
    records = [
        make_withdrawal(alerts[2]),
        *alerts,
        allowed_alert,
        make_withdrawal(alerts[3]),
        judgment,
        make_finding(1),
    ]
    allow_path = tmp_path / "allow.csv"
    allow_path.write_text("port\n123\n")
    arguments = ["incidents", write_json_lines(tmp_path / "alerts", records), "--allow", allow_path]
    call_cli(*arguments)
    printed_without_store = capfd.readouterr().out
    call_cli(*arguments, "--store", store_location, "--store-retention", 7)
    assert capfd.readouterr().out == printed_without_store

    from_alerts, from_findings = sorted(list_stored_incidents(store), key=lambda item: item.evidence is not None)
    assert {from_alerts.id, from_findings.id} == {report["id"] for report in parse_json_lines(printed_without_store)}
    assert from_alerts.alerts == sum(from_alerts.timeline.counts) == 298
    sample = stores.list_alerts(store, from_alerts, 1000)
    assert sample[:3] == [alerts[0], alerts[1] | {"judgment": judgment}, alerts[4]]
    assert 100 < len(sample) < 200
    assert stores.get_alert(store, "allowed") is None
    assert stores.get_retention(store) == 7

    stores.set_triage_state(store, [from_alerts.id], "resolved", "Patched.", "analyst")
    expected = dump_tables(store)
    call_cli(*arguments, "--store", store_location)
    assert dump_tables(store) == expected


def test_consecutive_logs_keep_the_earlier_evidence(store, store_location, tmp_path):
    for finding in make_finding(1, 20_000, severity="critical"), make_finding(2, 24_000, severity="low"):
        call_cli("incidents", write_json_lines(tmp_path / "findings", [finding]), "--store", store_location)
    (incident,) = list_stored_incidents(store)
    assert (incident.severity, [entry["id"] for entry in incident.evidence]) == ("critical", ["1", "2"])


def test_unusual_text_is_stored(store, store_location, tmp_path):
    alerts = [make_alert("nul\0", sensor="a\0b", category="'; --"), make_alert("large", flow={"text": "x" * 70_000})]
    call_cli("incidents", write_json_lines(tmp_path / "alerts", alerts), "--store", store_location)
    assert stores.count_incidents(store, IncidentQuery()) == 2
    assert [stores.get_alert(store, alert["id"]) for alert in alerts] == [alerts[0], None]


def test_rejected_record_does_not_block_the_others(tmp_path, caplog):
    path = tmp_path / "incidents.db"
    alerts = [make_alert(f"alert-{index}", src_ip=f"192.0.2.{index}") for index in range(20)]
    with open_store(path, create=True) as store:
        with store.begin_write() as connection:
            connection.exec_driver_sql(
                "CREATE TRIGGER reject_alert BEFORE INSERT ON alerts WHEN NEW.document LIKE '%alert-13%'"
                " BEGIN SELECT RAISE(ABORT, 'refused'); END"
            )
        with pytest.raises(FlowsieveError, match="rejected 1 record"):
            call_cli("incidents", write_json_lines(tmp_path / "alerts", alerts), "--store", path)
        assert [alert["id"] for alert in alerts if not stores.get_alert(store, alert["id"])] == ["alert-13"]
        assert len(list_stored_incidents(store)) == 20
    assert "rejected the record 'alert-13'" in caplog.text


def test_unusable_store_fails_before_the_input_is_read(postgres_url, tmp_path):
    arguments = ["incidents", tmp_path / "missing-input", "--store"]
    with proxy_database(postgres_url) as (proxy, url), pytest.raises(StoreUnavailableError):
        proxy.drop_connections()
        call_cli(*arguments, url)
    with pytest.raises(InputError, match="not a store"):
        call_cli(*arguments, write_json_lines(tmp_path / "alerts", make_burst(5)))
    with pytest.raises(InputError, match="--store-retention needs --store"):
        call_cli("incidents", tmp_path / "alerts", "--store-retention", 1)


@pytest.mark.parametrize("max_queued_count", [2, 2000])
def test_store_that_fails_later_costs_no_other_output(max_queued_count, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(sink, "StoreLimits", partial(StoreLimits, file_timeout=0.1))
    monkeypatch.setattr(sink, "_MAX_QUEUED_FROM_FILES", max_queued_count)
    path = tmp_path / "incidents.db"
    with open_store(path, create=True) as store, store.begin_write() as connection:
        connection.exec_driver_sql("DROP TABLE alerts")
    alerts = make_burst(40)
    options = ["--store", path, "--block-list", tmp_path / "blocked.txt"]
    with pytest.raises(FlowsieveError, match="Could not store 41 records"):
        call_cli("incidents", write_json_lines(tmp_path / "alerts", alerts), *options)
    assert parse_json_lines(capfd.readouterr().out) == aggregate_records(alerts)
    assert (tmp_path / "blocked.txt").exists()


def test_locked_file_is_reported_once_and_written_after_its_release(tmp_path, caplog):
    def flush_and_read_log():
        store_sink.flush(0, force=False)
        return [message for message in caplog.messages if "store" in message]

    caplog.set_level("INFO", "flowsieve")
    path = tmp_path / "incidents.db"
    with StoreClient(path) as client, closing(sqlite3.connect(path)) as connection:
        client.connect()
        connection.execute("BEGIN IMMEDIATE")
        store_sink = StoreSink(client, "follow", 3600, limits=StoreLimits(response_timeout=0.05))
        write_to_sink(store_sink, make_burst(3))
        wait_until_equal(lambda: len(flush_and_read_log()), 1)
        assert "is locked" in flush_and_read_log()[0]
        with pytest.raises(FlowsieveError, match="Could not store 4 records"):
            store_sink.close()
        connection.rollback()
        wait_until_equal(lambda: [item.src_ip for item in list_stored_incidents(client.get_store())], [ATTACKER_IP])
        wait_until_equal(lambda: "available again" in flush_and_read_log()[-1], True)


def test_writer_ends_expired_silences(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MAINTENANCE_INTERVAL", 0.01)
    with StoreClient(tmp_path / "incidents.db") as client:
        store_sink = StoreSink(client, "files", 3600)
        write_to_sink(store_sink, make_burst(3))
        store_sink.close()
        store = client.get_store()
        (incident,) = list_stored_incidents(store)
        stores.set_triage_state(store, [incident.id], "silenced", None, "analyst", until=2**57)
        with store.begin_write() as connection:
            connection.exec_driver_sql("UPDATE silences SET until = 1")
        wait_until_equal(lambda: stores.list_history(store, incident.id)[-1].state, "new")
