"""Create the tables, and on PostgreSQL the views that Grafana reads."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, SmallInteger, Text, false

revision = "1"
down_revision = None

_INITIAL_SETTINGS = {"change_number": 0, "triage_number": 0, "mark_number": 0, "block_number": 0, "retention_days": 90}
_VIEWS = (
    """
    CREATE VIEW ranked_hosts AS
    SELECT host, risk, severity, role, evidence, incident_count, top_incident_id, sensor, replay,
        to_timestamp(last_seen / 1e6) AS last_seen
    FROM hosts
    """,
    """
    CREATE VIEW open_incidents AS
    SELECT id, level, (ARRAY['informational', 'low', 'medium', 'high', 'critical'])[level + 1] AS severity, state,
        category, source, target, summary, sensor,
        to_timestamp(first_seen / 1e6) AS first_seen, to_timestamp(last_seen / 1e6) AS last_seen
    FROM incidents JOIN incident_documents USING (id)
    WHERE NOT is_empty AND status = 'open' AND state IN ('new', 'acknowledged')
    """,
)
# If grafana/read-only-role.sql ran before the views existed, it left an explicit CONNECT privilege on this database.
_GRANT_VIEWS = """
    DO $$ BEGIN
        IF EXISTS (
            SELECT FROM pg_database, aclexplode(datacl)
            WHERE datname = current_database() AND grantee = to_regrole('grafana') AND privilege_type = 'CONNECT'
        ) THEN
            GRANT SELECT ON ranked_hosts, open_incidents TO grafana;
        END IF;
    END $$
"""


def upgrade() -> None:
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    settings = op.create_table(
        "settings",
        Column("name", Text, primary_key=True),
        Column("value", BigInteger, nullable=False),
    )
    op.create_table(
        "incidents",
        Column("id", Text, primary_key=True),
        Column("is_empty", Boolean, nullable=False),
        Column("state", Text, nullable=False),
        Column("level", SmallInteger, nullable=False),
        Column("category", Text, nullable=False),
        Column("sensor", Text, nullable=False),
        Column("status", Text, nullable=False),
        Column("first_seen", BigInteger, nullable=False),
        Column("last_seen", BigInteger, nullable=False),
        Column("updated_at", BigInteger, nullable=False),
        Column("behavior_key", BigInteger, nullable=False),
        Column("search_text", Text, nullable=False),
        Column("address_text", Text, nullable=False),
        Column("state_changed_at", BigInteger),
        Column("reviewed_peers", Text),
    )
    op.create_index("incidents_by_behavior", "incidents", ["behavior_key"])
    op.create_index(
        "incidents_by_facets",
        "incidents",
        ["is_empty", "state", "level", "category", "sensor", "status", "first_seen", "last_seen"],
    )
    op.create_index(
        "incidents_by_severity", "incidents", ["level", "last_seen", "id", "is_empty", "state", "first_seen"]
    )
    op.create_index("incidents_by_time", "incidents", ["last_seen", "id", "is_empty", "state", "level", "first_seen"])
    op.create_index(
        "incidents_by_text",
        "incidents",
        [
            *("is_empty", "state", "level", "category", "sensor", "status", "first_seen", "last_seen"),
            *("id", "address_text", "search_text"),
        ],
        postgresql_where=false(),
    )
    op.create_index("incidents_by_update", "incidents", ["updated_at"])
    op.create_table(
        "incident_documents",
        Column("id", Text, primary_key=True),
        Column("source", Text),
        Column("target", Text),
        Column("summary", Text, nullable=False),
        Column("document", Text, nullable=False),
    )
    op.create_table(
        "incident_addresses",
        Column("address_key", LargeBinary, primary_key=True),
        Column("incident_id", Text, primary_key=True),
        sqlite_with_rowid=False,
    )
    op.create_index("incident_addresses_by_incident", "incident_addresses", ["incident_id"])
    op.create_table(
        "involvements",
        Column("host_key", BigInteger, primary_key=True),
        Column("incident_id", Text, primary_key=True),
        Column("ordinal", SmallInteger, primary_key=True),
        Column("state", Text, nullable=False),
        Column("sensor", Text, nullable=False),
        Column("replay", Boolean, nullable=False),
        Column("address", Text, nullable=False),
        Column("is_target", Boolean, nullable=False),
        Column("level", SmallInteger, nullable=False),
        Column("weight", Double, nullable=False),
        Column("piece", Text, nullable=False),
        Column("category", Text, nullable=False),
        Column("incident_level", SmallInteger, nullable=False),
        Column("surprise", Double, nullable=False),
        Column("alert_count", BigInteger, nullable=False),
        Column("first_seen", BigInteger, nullable=False),
        Column("last_seen", BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("involvements_by_incident", "involvements", ["incident_id"])
    op.create_index("involvements_by_level", "involvements", ["level", "last_seen", "first_seen", "state", "host_key"])
    op.create_table(
        "hosts",
        Column("host_key", BigInteger, primary_key=True, autoincrement=False),
        Column("address_key", LargeBinary, nullable=False),
        Column("risk", Double, nullable=False),
        Column("surprise", Double, nullable=False),
        Column("alert_count", BigInteger, nullable=False),
        Column("top_incident_id", Text, nullable=False),
        Column("host", Text, nullable=False),
        Column("sensor", Text, nullable=False),
        Column("replay", Boolean, nullable=False),
        Column("severity", Text, nullable=False),
        Column("role", Text, nullable=False),
        Column("evidence", Text, nullable=False),
        Column("incident_count", Integer, nullable=False),
        Column("last_seen", BigInteger, nullable=False),
        Column("document", Text, nullable=False),
    )
    op.create_index("hosts_by_address", "hosts", ["address_key"])
    op.create_index("hosts_by_risk", "hosts", ["risk", "surprise", "alert_count"])
    op.create_table(
        "alerts",
        Column("record_key", LargeBinary, primary_key=True),
        Column("revision", Integer, nullable=False),
        Column("source_key", BigInteger),
        Column("time", BigInteger, nullable=False),
        Column("stored_at", BigInteger, nullable=False),
        Column("document", Text, nullable=False),
    )
    op.create_index("alerts_by_age", "alerts", ["stored_at"])
    op.create_index("alerts_by_source", "alerts", ["source_key", "time", "record_key"])
    op.create_table(
        "judgments",
        Column("record_key", LargeBinary, primary_key=True),
        Column("stored_at", BigInteger, nullable=False),
        Column("document", Text, nullable=False),
    )
    op.create_index("judgments_by_age", "judgments", ["stored_at"])
    op.create_table(
        "triage_events",
        Column("number", Integer, primary_key=True),
        Column("incident_id", Text, nullable=False),
        Column("time", BigInteger, nullable=False),
        Column("state", Text, nullable=False),
        Column("author", Text),
        Column("comment", Text),
        Column("until", BigInteger),
    )
    op.create_index("triage_events_by_incident", "triage_events", ["incident_id"])
    op.create_table(
        "silences",
        Column("behavior_key", BigInteger, primary_key=True, autoincrement=False),
        Column("until", BigInteger, nullable=False),
        Column("document", Text, nullable=False),
    )
    op.create_table(
        "notifications",
        Column("incident_id", Text, primary_key=True),
        Column("destination", Text, primary_key=True),
        Column("notified_level", SmallInteger, nullable=False),
        Column("queued_report", Text),
        Column("claim_owner", Text),
        Column("claim_expiry", BigInteger),
        Column("updated_at", BigInteger, nullable=False),
    )
    op.create_table(
        "marks",
        Column("alert", Text, primary_key=True),
        Column("incident", Text),
        Column("attack", Integer, nullable=False),
        Column("category", Text, nullable=False),
        Column("marked", Text, nullable=False),
        Column("comment", Text),
        Column("model", Text),
        Column("score", Double, nullable=False),
        Column("flow", Text, nullable=False),
        if_not_exists=is_sqlite,  # a feedback store has it
    )
    op.create_index("marks_by_incident", "marks", ["incident"])
    op.create_table(
        "blocks",
        Column("id", Text, primary_key=True),
        Column("address", Text, nullable=False),
        Column("expiry_time", Double, nullable=False),
        Column("scope", Text, nullable=False),
        Column("is_lifted", Boolean, nullable=False),
        Column("update_time", Double, nullable=False),
        Column("change_number", BigInteger, nullable=False),
    )
    op.create_index("blocks_by_change", "blocks", ["change_number"])
    op.create_index("blocks_by_expiry", "blocks", ["expiry_time"])
    op.create_table(
        "misfits",
        Column("scope", Text, primary_key=True),
        Column("expiry_time", Double, nullable=False),
        Column("is_retracted", Boolean, nullable=False),
    )
    op.bulk_insert(settings, [{"name": name, "value": value} for name, value in _INITIAL_SETTINGS.items()])
    if not is_sqlite:
        for view in _VIEWS:
            op.execute(view)
        op.execute(_GRANT_VIEWS)
