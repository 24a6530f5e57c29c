"""The `feedback` command on an incident store, where a false incident is the same as a false positive."""

from collections.abc import Sequence
from typing import NamedTuple

from flowsieve.common import InputError
from flowsieve.store.alert_samples import get_alert, list_alerts
from flowsieve.store.archive import Archive, LookupResult
from flowsieve.store.connection import Store
from flowsieve.store.incident_queries import StoredIncident, get_incident
from flowsieve.store.marks import create_marks
from flowsieve.store.stored_marks import delete_record_marks, write_marks
from flowsieve.store.triage import set_triage_state


class FeedbackOutcome(NamedTuple):
    """The number of written or removed marks, and the incidents that became or ceased to be false positives."""

    mark_count: int
    incident_ids: list[str]


def mark_records(
    store: Store,
    record_ids: Sequence[str],
    *,
    is_attack: bool,
    category: str | None,
    comment: str | None,
    author: str,
    max_alerts: int,
    archive: Archive | None = None,
) -> FeedbackOutcome:
    """Mark alerts and incidents as true or false. If an id is unknown or cannot be marked, nothing is changed.

    Args:
        store: Receives the marks, and is searched first.
        record_ids: A stored incident that is false becomes a false positive. A false positive that is true becomes new.
        is_attack: True for true attacks, and False for false alarms.
        category: The attacks' class, or None for each alert's own.
        comment: The analyst's reason.
        author: Who acted, for the history.
        max_alerts: The number of alerts to mark for each incident.
        archive: Where to find the records that are not in `store`.
    """
    incidents = _find_incidents(store, record_ids)
    other_ids = [record_id for record_id in dict.fromkeys(record_ids) if record_id not in incidents]
    results = _find_other_records(store, other_ids, max_alerts, archive)
    changed_ids = []
    for stored in {stored.incident.id: stored for stored in incidents.values()}.values():
        alerts = list_alerts(store, stored.incident, max_alerts)
        if not is_attack or stored.state == "false_positive":
            changed_ids.append(stored.incident.id)
            alerts = [alert for alert in alerts if alert.get("flow")]
            if not alerts:  # the change of state is all that there is to do
                continue
        results.append(LookupResult(stored.incident, alerts))
    marks = create_marks(results, is_attack, category, comment)
    if changed_ids:
        set_triage_state(
            store, changed_ids, "new" if is_attack else "false_positive", comment, author, max_marks=max_alerts
        )
    with store.begin_write() as connection:
        write_marks(connection, marks)
    return FeedbackOutcome(len(marks), changed_ids)


def forget_records(store: Store, record_ids: Sequence[str], comment: str | None, author: str) -> FeedbackOutcome:
    """Remove the marks on `record_ids`, and return the false positives among them to the state `new`.

    If an id is no false positive and has no mark, nothing is changed and InputError is raised.
    """
    incidents = _find_incidents(store, record_ids)
    false_positive_ids = {stored.incident.id for stored in incidents.values() if stored.state == "false_positive"}
    deleted_counts: dict[str, int] = {}
    with store.begin_write() as connection:
        for record_id in record_ids:
            merged_id = incidents[record_id].incident.id if record_id in incidents else record_id
            for marked_id in {record_id, merged_id} - deleted_counts.keys():
                deleted_counts[marked_id] = delete_record_marks(connection, marked_id)
            if not deleted_counts[record_id] + deleted_counts[merged_id] and merged_id not in false_positive_ids:
                raise InputError(f"{store.name} has no mark on {record_id!r}, so nothing was removed")
    if false_positive_ids:
        set_triage_state(store, sorted(false_positive_ids), "new", comment, author)
    return FeedbackOutcome(sum(deleted_counts.values()), sorted(false_positive_ids))


def _find_incidents(store: Store, record_ids: Sequence[str]) -> dict[str, StoredIncident]:
    return {record_id: stored for record_id in record_ids if (stored := get_incident(store, record_id))}


def _find_other_records(
    store: Store, record_ids: Sequence[str], max_alerts: int, archive: Archive | None
) -> list[LookupResult]:
    """Return a result for each of `record_ids`, none of which is a stored incident."""
    alerts = {record_id: get_alert(store, record_id) for record_id in record_ids}
    results = [LookupResult(None, [alert]) for alert in alerts.values() if alert]
    missing_ids = [record_id for record_id, alert in alerts.items() if not alert]
    if not missing_ids:
        return results
    if archive is None:
        raise InputError(
            f"The store {store.name} has no incident or alert {missing_ids[0]!r}; nothing was marked. It keeps only a"
            " sample of the alerts: for another, add --alerts FILE or --bootstrap HOST:PORT"
        )
    from flowsieve.store.lookup import find_records  # imports the readers, which are slow to load

    return results + find_records(archive, missing_ids, max_alerts)
