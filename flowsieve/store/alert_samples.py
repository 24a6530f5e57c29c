"""The stored alerts and judgments. They are returned as JSON objects, with every field that their producer wrote.

An alert belongs to the incident that has its sensor, source and category and spans its time. So it can be stored
before its incident exists, and it follows a merge.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import Connection, Table, select

from flowsieve.records import AlertView, Incident
from flowsieve.store import schema
from flowsieve.store.archive import NO_TIMESTAMP, ArchivedRecord, JsonObject
from flowsieve.store.connection import Store, split_values, upsert_rows
from flowsieve.store.keys import compute_group_key, compute_record_key


def list_alerts(store: Store, incident: Incident, limit: int) -> list[JsonObject]:
    """Return a stable sample of up to `limit` alerts of `incident` in time order, each with its `judgment` if any."""
    with store.begin_read() as connection:
        return _attach_judgments(connection, read_alert_sample(connection, incident, limit))


def get_alert(store: Store, alert_id: str) -> JsonObject | None:
    """Return the latest revision of the alert `alert_id` with its `judgment` if any, or None if it is not stored."""
    with store.begin_read() as connection:
        alerts = _read_documents(connection, schema.alerts, [compute_record_key(alert_id)])
        return next(iter(_attach_judgments(connection, list(alerts.values()))), None)


def get_judgment(store: Store, alert_id: str) -> JsonObject | None:
    """Return the current judgment on the flow `alert_id`, or None."""
    record_key = compute_record_key(alert_id)
    with store.begin_read() as connection:
        return _read_documents(connection, schema.judgments, [record_key]).get(record_key)


def read_alert_sample(connection: Connection, incident: Incident, limit: int) -> list[JsonObject]:
    """Like `list_alerts`, within a transaction and without the judgments. An incident from findings has none."""
    if incident.evidence is not None:
        return []
    columns = schema.alerts.c
    sources = [source.ip for source in incident.top_sources] if incident.top_sources else [incident.src_ip]
    source_keys = [compute_group_key(incident.sensor, incident.replay, ip, incident.category) for ip in sources]
    is_in_period = columns.time.between(incident.first_seen or NO_TIMESTAMP, incident.last_seen or NO_TIMESTAMP)
    # The period's rows are materialized first, or the planner might walk the whole table in the order of its keys.
    candidates = select(columns.time, columns.record_key).where(columns.source_key.in_(source_keys), is_in_period)
    period = candidates.cte().prefix_with("MATERIALIZED")
    rows = connection.execute(select(period).order_by(period.c.record_key).limit(limit)).all()
    record_keys = [record_key for _, record_key in sorted(map(tuple, rows))]
    alerts = _read_documents(connection, schema.alerts, record_keys)
    return [alerts[record_key] for record_key in record_keys if record_key in alerts]


def write_alerts(connection: Connection, alerts: Iterable[ArchivedRecord], now: int) -> None:
    """Store each of `alerts`, unless the same or a later revision is stored."""
    rows: dict[bytes, dict[str, Any]] = {}
    for archived in alerts:
        alert = archived.record
        assert isinstance(alert, AlertView)
        source_key = compute_group_key(alert.sensor, bool(alert.replay), alert.src_ip, alert.category)
        row: dict[str, Any] = _build_row(archived, now) | {
            "revision": alert.revision,
            "source_key": source_key if alert.verdict == "attack" else None,
            "time": alert.get_timestamp(archived.fallback_timestamp),
        }
        if rows.setdefault(row["record_key"], row)["revision"] < alert.revision:
            rows[row["record_key"]] = row
    upsert_rows(connection, schema.alerts, list(rows.values()), if_greater="revision")


def write_judgments(connection: Connection, judgments: Iterable[ArchivedRecord], now: int) -> None:
    """Store each of `judgments` in place of an earlier one on the same flow, unless that has a higher revision."""
    ascending = sorted(judgments, key=lambda archived: archived.record.revision)
    current = {compute_record_key(archived.record.id): archived for archived in ascending}
    stored = _read_documents(connection, schema.judgments, list(current))
    rows = [
        _build_row(archived, now)
        for record_key, archived in current.items()
        if archived.record.revision >= stored.get(record_key, {}).get("revision", 0)
    ]
    upsert_rows(connection, schema.judgments, rows)


def _build_row(archived: ArchivedRecord, now: int) -> dict[str, Any]:
    from flowsieve.alerts import extract_native_record  # slow to import, and a lookup writes nothing

    text = extract_native_record(archived.text)
    document = text if isinstance(text, str) else text.decode(errors="replace")
    return {"record_key": compute_record_key(archived.record.id), "stored_at": now, "document": document}


def _attach_judgments(connection: Connection, alerts: list[JsonObject]) -> list[JsonObject]:
    record_keys = [compute_record_key(alert["id"]) for alert in alerts]
    judgments = _read_documents(connection, schema.judgments, record_keys)
    return [
        alert | {"judgment": judgments[record_key]} if record_key in judgments else alert
        for alert, record_key in zip(alerts, record_keys, strict=True)
    ]


def _read_documents(connection: Connection, table: Table, record_keys: Sequence[bytes]) -> dict[bytes, JsonObject]:
    statement = select(table.c.record_key, table.c.document)
    return {
        record_key: json.loads(document)
        for chunk in split_values(record_keys)
        for record_key, document in connection.execute(statement.where(table.c.record_key.in_(chunk)))
    }
