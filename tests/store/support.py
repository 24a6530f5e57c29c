"""Factories for the records of a store, from the dicts of `tests.alerts.samples`."""

import json

from msgspec.structs import replace

from flowsieve.alerts import decode_record
from flowsieve.records import MICROSECONDS_PER_SECOND, AlertView, TriageSummary, decode_incident, get_current_timestamp
from flowsieve.store import NO_TIMESTAMP, ArchivedRecord, IncidentQuery, list_hosts, list_incidents, write_records
from tests.alerts.samples import aggregate_records, make_finding

HOUR = 3600 * MICROSECONDS_PER_SECOND


def build_incidents(records):
    """Return the `Incident`s of the alert, finding and judgment dicts in `records`."""
    return [decode_incident(json.dumps(report)) for report in aggregate_records(records)]


def make_incident(revision=1, **finding_fields):
    """Return the incident of one `make_finding`. Its id depends on the sensor, the category, the host and the day."""
    (incident,) = build_incidents([make_finding("finding", **finding_fields)])
    return replace(incident, revision=revision)


def add_llm_summary(incident, **summary_fields):
    """Return `incident` with a summary of its current evidence."""
    defaults = {
        "what_happened": "The host connected at regular intervals.",
        "benign_explanation": "An update check.",
        "next_steps": ("Find the process.", "Ask the owner."),
        "llm": "tiny-llm",
        "severity": incident.severity,
        "alerts": incident.alerts,
        "last_seen": incident.last_seen,
    }
    return replace(incident, triage=TriageSummary(**defaults | summary_fields))


def archive_records(records):
    """Return the alert or judgment dicts in `records` in the form that `write_records` takes."""
    return [ArchivedRecord(decode_record(text), text, NO_TIMESTAMP) for text in map(json.dumps, records)]


def store_records(store, records):
    """Write the incidents of `records` and all of their alerts and judgments, and return the incidents."""
    incidents = build_incidents(records)
    archived = archive_records(record for record in records if "verdict" in record)
    alerts = [item for item in archived if isinstance(item.record, AlertView)]
    write_records(store, incidents, alerts, [item for item in archived if not isinstance(item.record, AlertView)])
    return incidents


def list_ids(store, **filters):
    return [stored.incident.id for stored in list_incidents(store, IncidentQuery(**filters))]


def list_host_addresses(store):
    return [host.host for host in list_hosts(store)]


def get_future_timestamp(hours=1):
    return get_current_timestamp() + hours * HOUR
