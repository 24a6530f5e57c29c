"""Locations, migrations, and the errors of opening a store."""

import shutil
import socket
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from flowsieve.common import InputError
from flowsieve.store import (
    StoreUnavailableError,
    get_alert,
    is_incident_store,
    open_store,
    read_marks,
    schema,
    set_triage_state,
    sqlite,
    write_records,
)
from flowsieve.store.location import VERSION_TABLE
from flowsieve.store.migrations import CURRENT_REVISION
from tests.alerts.samples import make_burst
from tests.store.support import archive_records, list_ids, make_incident, store_records

RELEASED_FEEDBACK_STORE = Path(__file__).parents[1] / "model/formats/1/marks.sqlite"


def test_migrations_give_current_schema(store):
    with store.begin_read() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == str(CURRENT_REVISION)


def test_newer_store_is_refused(store, store_location):
    with store.begin_write() as connection:
        connection.exec_driver_sql(f"UPDATE {VERSION_TABLE} SET version_num = '{CURRENT_REVISION + 1}'")
    with pytest.raises(InputError, match="from a newer flowsieve"):
        open_store(store_location)


def test_released_feedback_store_becomes_store_and_keeps_marks(tmp_path):
    path = Path(shutil.copy(RELEASED_FEEDBACK_STORE, tmp_path))
    released_marks = read_marks(path)
    assert released_marks
    assert not is_incident_store(path)
    with open_store(path) as store:
        (incident,) = store_records(store, make_burst(3))
        set_triage_state(store, [incident.id], "false_positive", None, "analyst")
    assert is_incident_store(path)
    marks = read_marks(path)
    assert [mark for mark in marks if mark.incident != incident.id] == released_marks
    assert [mark.flow for mark in marks if mark.incident == incident.id] == [{"rate": 3.0, "state": "open"}] * 3


@pytest.mark.parametrize("prefix", ["", "sqlite:///"])
def test_new_file_and_its_log_are_private(tmp_path, prefix):
    with open_store(f"{prefix}{tmp_path}/a b?#%41.db", create=True) as store:
        write_records(store, [make_incident()])
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert modes == {f"a b?#%41.db{suffix}": 0o600 for suffix in ("", "-wal", "-shm")}


def test_other_files_are_refused_and_unchanged(tmp_path):
    (tmp_path / "conn.log").write_text("#separator \\x09\n" * 100)
    with closing(sqlite3.connect(tmp_path / "other.db")) as connection:
        connection.execute("CREATE TABLE hosts (name)")
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name, create, message in [
        ("conn.log", True, "not a SQLite database"),
        ("other.db", True, "another program's database"),
        (".", True, "not a regular file"),
        ("absent/store.db", True, "Cannot create the store"),
        ("absent.db", False, "There is no store"),
    ]:
        assert not is_incident_store(tmp_path / name)
        with pytest.raises(InputError, match=message):
            open_store(tmp_path / name, create)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents


@pytest.mark.parametrize(
    ("url", "error_type"),
    [
        ("postgresql://user:secret@127.0.0.1:{port}/db", StoreUnavailableError),
        ("postgres://user@127.0.0.1:{port}/db?password=secret", StoreUnavailableError),
        ("postgresql://user:a@secret@127.0.0.1:{port}/db", InputError),
        ("postgresql://user:secret/db", InputError),
        ("postgresql:/user:secret@127.0.0.1:{port}/db", InputError),
        ("user:secret@127.0.0.1:{port}/db", InputError),
        ("host=127.0.0.1 port={port} password=secret", InputError),
        ("mysql://user:secret@127.0.0.1:{port}/db", InputError),
    ],
)
def test_errors_do_not_show_password(url, error_type):
    with socket.socket() as unconnectable_socket:
        unconnectable_socket.bind(("127.0.0.1", 0))
        with pytest.raises(error_type) as raised:
            open_store(url.format(port=unconnectable_socket.getsockname()[1]), create=True)
    assert "secret" not in str(raised.value)


def test_locked_file_can_be_read_and_is_written_later(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_TIMEOUT", 0.01)
    incident = make_incident()
    with open_store(tmp_path / "store.db", create=True) as store:
        with store.begin_write():
            assert list_ids(store) == []
            with pytest.raises(StoreUnavailableError, match="locked"):
                write_records(store, [incident])
        write_records(store, [incident])
        assert list_ids(store) == [incident.id]


def test_failed_transaction_writes_nothing(store):
    def fail_merge(stored, new):
        raise ValueError("merge failed")

    (incident,) = store_records(store, make_burst(1))
    with pytest.raises(ValueError, match="merge failed"):
        write_records(store, [incident], archive_records(make_burst(2)), merge=fail_merge)
    assert get_alert(store, make_burst(2)[1]["id"]) is None
