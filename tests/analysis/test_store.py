"""`analyze --store`, in batch and live mode, and `flowsieve.analyze(store=...)`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from unittest.mock import Mock

from msgspec.structs import replace

import flowsieve
from flowsieve import store as stores
from flowsieve.analysis import LiveAnalysis, load_settings
from flowsieve.incidents.storage import StoreClient, StoreLimits, StoreSink
from flowsieve.records import SECONDS_PER_DAY, get_current_timestamp
from flowsieve.store import open_store
from tests.alerts.samples import parse_json_lines
from tests.analysis.samples import (
    BEACON_IP,
    SCANNER_IP,
    START_TIME,
    encode_records,
    list_behaviors,
    make_beacon,
    make_scan,
    write_log,
)
from tests.analysis.test_live import FAST_SCHEDULE
from tests.http_server import build_response, serve_http
from tests.incidents.support import dump_tables, list_stored_incidents
from tests.support import call_cli, wait_until, wait_until_at_least, wait_until_equal
from tests.tcp_proxy import proxy_database


@contextmanager
def follow_directory(directory, location, limits=None, model=None):
    """Run a live analysis with a store in a thread, and yield its sink and the list of its announcements."""
    announcements = []
    with StoreClient(location) as client, ThreadPoolExecutor(1) as executor:
        client.connect(tolerate_outage=True)
        store_sink = StoreSink(client, "follow", 3600, limits=limits or StoreLimits(flush_timeout=60))
        analysis = LiveAnalysis([directory], load_settings(model=model), "medium", FAST_SCHEDULE, sinks=[store_sink])
        future = executor.submit(analysis.run_until_stopped, lambda incident, _change: announcements.append(incident))
        try:
            yield store_sink, announcements
        finally:
            analysis.request_stop()
        future.result()
        store_sink.close()


def test_api_stores_incidents_with_flows_and_rerun_changes_nothing(conn_log, probe_model, store, store_location):
    incidents = flowsieve.analyze(conn_log, model=probe_model, store=store_location)
    stored_incidents = {incident.id: incident for incident in list_stored_incidents(store)}
    assert stored_incidents.keys() == {incident.id for incident in incidents}
    for incident in incidents:
        assert replace(stored_incidents[incident.id], timeline=incident.timeline) == incident
    model_incident = next(item for item in stored_incidents.values() if item.evidence is None)
    assert sum(model_incident.timeline.counts) == model_incident.alerts == 600
    sample = stores.list_alerts(store, model_incident, 1000)
    assert 50 < len(sample) < 300
    assert all(alert["flow"] for alert in sample)
    expected = dump_tables(store)
    flowsieve.analyze(conn_log, model=probe_model, store=store_location)
    assert dump_tables(store) == expected


def test_table_and_report_omit_dismissed_incidents_and_json_keeps_them(conn_log, tmp_path, capfd):
    path, report_path = tmp_path / "my store.db", tmp_path / "report.html"
    call_cli("analyze", conn_log, "--store", path)
    output = capfd.readouterr()
    assert SCANNER_IP in output.out
    assert output.err.endswith(f"flowsieve console --store '{path}'\n")
    with open_store(path) as store:
        ids = {incident.src_ip: incident.id for incident in list_stored_incidents(store)}
        stores.set_triage_state(store, [ids[SCANNER_IP]], "false_positive", None, "analyst")
        stores.set_triage_state(store, [ids[BEACON_IP]], "silenced", None, "analyst", get_current_timestamp() + 10**10)
    call_cli("analyze", conn_log, "--store", path, "--report", report_path)
    for text in capfd.readouterr().out, report_path.read_text():
        assert "1 false positive and 1 silenced incident" in text
        assert SCANNER_IP not in text and BEACON_IP not in text
    call_cli("analyze", conn_log, "--store", path, "--json")
    assert {incident["id"] for incident in parse_json_lines(capfd.readouterr().out)} == set(ids.values())


def test_batch_run_notifies_once_and_follow_does_not_repeat_it(conn_log, tmp_path, monkeypatch):
    monkeypatch.setattr("flowsieve.cli.analyze.handle_stop_signals", lambda request_stop: request_stop())
    monkeypatch.setattr("flowsieve.incidents.storage.sink.StoreLimits", partial(StoreLimits, flush_timeout=60))
    scan_path = write_log(tmp_path / "conn.log", make_scan(600))
    titles = []

    def record_title(request):
        titles.append(request.body["title"])
        return build_response(200)

    with serve_http(record_title) as server:
        options = ["--store", tmp_path / "incidents.db", "--notify", server.url.replace("http", "json")]
        call_cli("analyze", scan_path, *options)
        call_cli("analyze", conn_log, "--follow", *options)
    assert [(SCANNER_IP in title, BEACON_IP in title) for title in titles] == [(True, False), (False, True)]


def test_restarted_follow_keeps_the_evidence_of_a_rotated_log(store, store_location, tmp_path):
    directory = tmp_path / "logs"
    directory.mkdir()
    for expected_count, scan in enumerate([make_scan(600), make_scan(7200)], 1):
        with follow_directory(directory, store_location):
            write_log(directory / "conn.log", scan)
            wait_until_equal(lambda: [item.alerts for item in list_stored_incidents(store)], [expected_count])
        (directory / "conn.log").unlink()


def test_restarted_follow_continues_a_false_positive_on_the_next_date(tmp_path):
    location, directory = str(tmp_path / "incidents.db"), tmp_path / "logs"
    directory.mkdir()
    midnight = SECONDS_PER_DAY - START_TIME % SECONDS_PER_DAY
    (incident,) = flowsieve.analyze(write_log(tmp_path / "conn.log", make_scan(midnight - 3600)), store=location)
    with open_store(location) as store:
        stores.set_triage_state(store, [incident.id], "false_positive", None, "analyst")
        with follow_directory(directory, location):
            write_log(directory / "conn.log", make_scan(midnight + 3600))
            wait_until_equal(lambda: sum(item.alerts for item in list_stored_incidents(store)), 2)
        assert [item.id for item in list_stored_incidents(store)] == [incident.id]
        assert stores.list_hosts(store) == []


def test_follow_announces_during_an_outage_and_pauses_when_its_queue_is_full(postgres_url, probe_model, tmp_path):
    limits = StoreLimits(max_queued_bytes=20_000, flush_timeout=60)
    with open_store(postgres_url) as store, proxy_database(postgres_url) as (proxy, url):
        proxy.drop_connections()
        with follow_directory(tmp_path, url, limits, probe_model) as (store_sink, announcements):
            write_log(tmp_path / "conn.log", make_scan(600))
            wait_until(lambda: announcements and store_sink.is_full)
            with (tmp_path / "conn.log").open("a") as log_file:
                log_file.write(encode_records(make_beacon()))
            store_sink.flush = Mock(wraps=store_sink.flush)
            wait_until_at_least(lambda: store_sink.flush.call_count, 10)
            assert BEACON_IP not in {incident.src_ip for incident in announcements}
            proxy.resume_forwarding()
            expected = {(SCANNER_IP, "Scan"), (BEACON_IP, "Beacon")}
            wait_until(lambda: expected <= set(list_behaviors(list_stored_incidents(store))))
        model_incident = next(item for item in list_stored_incidents(store) if item.evidence is None)
        assert len(stores.list_alerts(store, model_incident, 50)) == 50
