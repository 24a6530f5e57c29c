"""The current tables of a store. Change them together with a migration. Times are microseconds since 1970.

A `document` is a complete record as JSON, and the other columns of its row are derived from it. `keys` defines the
columns whose names end in `_key`.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    SmallInteger,
    Table,
    Text,
    TypeDecorator,
    false,
)
from sqlalchemy.types import TypeEngine

_MAX_LABEL_LENGTH = 250
"""In characters. PostgreSQL limits an index entry, which has up to two labels, to about 2,700 bytes."""


def clean_text(text: str) -> str:
    """Return `text` with replacements for NUL and lone surrogates, which the databases refuse."""
    return text.encode(errors="replace").decode().replace("\0", "\ufffd")


class SafeText(TypeDecorator[str]):
    """Text that passes through `clean_text`."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and clean_text(value)


class Label(SafeText):
    """Text that is truncated to fit an index."""

    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return super().process_bind_param(value and value[:_MAX_LABEL_LENGTH], dialect)


def _require(name: str, column_type: type[TypeEngine[Any]]) -> Column[Any]:
    return Column(name, column_type, nullable=False)


metadata = MetaData()

settings = Table(
    "settings",
    metadata,
    Column("name", Text, primary_key=True),
    _require("value", BigInteger),
)
"""The counters of `counters`, and the retention."""

incidents = Table(
    "incidents",
    metadata,
    Column("id", Label, primary_key=True),
    _require("is_empty", Boolean),  # withdrawn, or merged into another
    _require("state", Text),
    _require("level", SmallInteger),
    _require("category", Label),
    _require("sensor", Label),
    _require("status", Text),
    _require("first_seen", BigInteger),  # if the record has no times, when it was first stored
    _require("last_seen", BigInteger),
    _require("updated_at", BigInteger),
    _require("behavior_key", BigInteger),
    _require("search_text", SafeText),
    _require("address_text", Text),  # see `address_search`
    Column("state_changed_at", BigInteger),
    Column("reviewed_peers", Text),  # of a false positive, as JSON
    Index(
        "incidents_by_facets", "is_empty", "state", "level", "category", "sensor", "status", "first_seen", "last_seen"
    ),
    Index("incidents_by_severity", "level", "last_seen", "id", "is_empty", "state", "first_seen"),
    Index("incidents_by_time", "last_seen", "id", "is_empty", "state", "level", "first_seen"),
    # SQLite scans this to count the matches of a search by facet without sorting them. In PostgreSQL it stays empty:
    # that groups by hashing, and limits the size of an index entry.
    Index(
        "incidents_by_text",
        *("is_empty", "state", "level", "category", "sensor", "status", "first_seen", "last_seen"),
        *("id", "address_text", "search_text"),
        postgresql_where=false(),
    ),
    Index("incidents_by_behavior", "behavior_key"),
    Index("incidents_by_update", "updated_at"),
)
"""What queries filter and sort by. The records are in another table, so that a scan of this one is short."""

incident_documents = Table(
    "incident_documents",
    metadata,
    Column("id", Label, primary_key=True),
    Column("source", SafeText),  # this column and the next two are for the view `open_incidents`
    Column("target", SafeText),
    _require("summary", SafeText),
    _require("document", Text),
)

incident_addresses = Table(
    "incident_addresses",
    metadata,
    Column("address_key", LargeBinary, primary_key=True),
    Column("incident_id", Label, primary_key=True),
    Index("incident_addresses_by_incident", "incident_id"),
    sqlite_with_rowid=False,
)
"""Every address that an incident lists, in any role."""

involvements = Table(
    "involvements",
    metadata,
    Column("host_key", BigInteger, primary_key=True),
    Column("incident_id", Label, primary_key=True),
    Column("ordinal", SmallInteger, primary_key=True),
    _require("state", Text),  # the incident's
    _require("sensor", SafeText),
    _require("replay", Boolean),
    _require("address", SafeText),
    _require("is_target", Boolean),
    _require("level", SmallInteger),
    _require("weight", Double),
    _require("piece", SafeText),
    _require("category", SafeText),
    _require("incident_level", SmallInteger),
    _require("surprise", Double),
    _require("alert_count", BigInteger),
    _require("first_seen", BigInteger),
    _require("last_seen", BigInteger),
    Index("involvements_by_incident", "incident_id"),
    Index("involvements_by_level", "level", "last_seen", "first_seen", "state", "host_key"),
    sqlite_with_rowid=False,
)
"""Rows of `ranking.Involvement`."""

hosts = Table(
    "hosts",
    metadata,
    Column("host_key", BigInteger, primary_key=True, autoincrement=False),
    _require("address_key", LargeBinary),
    _require("risk", Double),
    _require("surprise", Double),  # this column and the next two describe the strongest incident, and break ties
    _require("alert_count", BigInteger),
    _require("top_incident_id", Label),
    _require("host", SafeText),  # the columns from here to `last_seen` are for the view `ranked_hosts`
    _require("sensor", SafeText),
    _require("replay", Boolean),
    _require("severity", Text),
    _require("role", Text),
    _require("evidence", SafeText),
    _require("incident_count", Integer),
    _require("last_seen", BigInteger),
    _require("document", Text),
    Index("hosts_by_risk", "risk", "surprise", "alert_count"),
    Index("hosts_by_address", "address_key"),
)
"""The `HostRisk` of the involvements in ACTIVE_STATES. Every write keeps it current."""

alerts = Table(
    "alerts",
    metadata,
    Column("record_key", LargeBinary, primary_key=True),
    _require("revision", Integer),
    Column("source_key", BigInteger),  # NULL once the alert is withdrawn
    _require("time", BigInteger),
    _require("stored_at", BigInteger),
    _require("document", SafeText),
    Index("alerts_by_source", "source_key", "time", "record_key"),
    Index("alerts_by_age", "stored_at"),
)

judgments = Table(
    "judgments",
    metadata,
    Column("record_key", LargeBinary, primary_key=True),
    _require("stored_at", BigInteger),
    _require("document", SafeText),
    Index("judgments_by_age", "stored_at"),
)

triage_events = Table(
    "triage_events",
    metadata,
    Column("number", Integer, primary_key=True),
    _require("incident_id", Label),
    _require("time", BigInteger),
    _require("state", Text),
    Column("author", Label),
    Column("comment", SafeText),
    Column("until", BigInteger),
    Index("triage_events_by_incident", "incident_id"),
)

silences = Table(
    "silences",
    metadata,
    Column("behavior_key", BigInteger, primary_key=True, autoincrement=False),
    _require("until", BigInteger),
    _require("document", Text),
)

notifications = Table(
    "notifications",
    metadata,
    Column("incident_id", Label, primary_key=True),
    Column("destination", Text, primary_key=True),
    _require("notified_level", SmallInteger),
    Column("queued_report", Text),
    Column("claim_owner", Text),  # the process that is sending a message, until `claim_expiry`
    Column("claim_expiry", BigInteger),
    _require("updated_at", BigInteger),
)

marks = Table(
    "marks",
    metadata,
    Column("alert", Label, primary_key=True),
    Column("incident", Label),
    _require("attack", Integer),
    _require("category", SafeText),
    _require("marked", Text),
    Column("comment", SafeText),
    Column("model", SafeText),
    _require("score", Double),
    _require("flow", Text),
    Index("marks_by_incident", "incident"),
)
"""Rows of `marks.Mark`. It is the one table of version 1 of the feedback store."""

blocks = Table(
    "blocks",
    metadata,
    Column("id", Label, primary_key=True),
    _require("address", Text),
    _require("expiry_time", Double),
    _require("scope", Text),
    _require("is_lifted", Boolean),
    _require("update_time", Double),
    _require("change_number", BigInteger),
    Index("blocks_by_change", "change_number"),
    Index("blocks_by_expiry", "expiry_time"),
)
"""Rows of `blocks.SharedBlock`, whose times are seconds. They include the blocks of false positives."""

misfits = Table(
    "misfits",
    metadata,
    Column("scope", Label, primary_key=True),
    _require("expiry_time", Double),
    _require("is_retracted", Boolean),
)
"""Rows of `blocks.SharedMisfit`."""
