"""Finding incidents and alerts by id, with their flows and judgments.

Alerts and judgments are returned as plain JSON objects, so that they include every field that their producer wrote.
"""

import re
import zlib
from collections.abc import Sequence

from flowsieve.alerts import decode_all_fields
from flowsieve.common import InputError
from flowsieve.records import AlertView, Incident, convert_to_json_object
from flowsieve.store.archive import NO_TIMESTAMP, Archive, ArchivedRecord, JsonObject, LookupResult

_INCIDENT_ID = re.compile("inc-[0-9a-f]{16}")


class _AlertSampler:
    """Selects up to `sample_size` alerts of `incident` by a hash of their ids, so the sample is uniform and stable."""

    def __init__(self, incident: Incident, sample_size: int) -> None:
        self.incident = incident
        self._sample_size = sample_size
        self._pruned_size = 2 * sample_size + 50  # the surplus replaces alerts that are withdrawn later
        self._first_timestamp = incident.first_seen or NO_TIMESTAMP
        self._last_timestamp = incident.last_seen or NO_TIMESTAMP
        self._candidates: dict[str, tuple[int, bytes | str]] = {}
        """The timestamp and the text of each alert, by id."""
        self._withdrawn_ids: set[str] = set()

    def add_alert(self, alert: AlertView, archived: ArchivedRecord) -> None:
        """Consider `alert`, which has the sensor and one of the sources of the incident."""
        if alert.verdict == "benign":
            if alert.revision:
                self._withdrawn_ids.add(alert.id)
                self._candidates.pop(alert.id, None)
            return
        timestamp = alert.get_timestamp(archived.fallback_timestamp)
        if self._is_in_incident(alert, timestamp) and alert.id not in self._withdrawn_ids:
            self._candidates[alert.id] = timestamp, archived.text
            if len(self._candidates) > 2 * self._pruned_size:
                retained_ids = self._select_ids(self._pruned_size)
                self._candidates = {alert_id: self._candidates[alert_id] for alert_id in retained_ids}

    def decode_sample(self) -> list[JsonObject]:
        """Return the selected alerts in time order."""
        alert_ids = self._select_ids(self._sample_size)
        alert_ids.sort(key=lambda alert_id: (self._candidates[alert_id][0], alert_id))
        return [decode_all_fields(self._candidates[alert_id][1]) for alert_id in alert_ids]

    def _is_in_incident(self, alert: AlertView, timestamp: int) -> bool:
        return (
            alert.category == self.incident.category
            and bool(alert.replay) == self.incident.replay
            and self._first_timestamp <= timestamp <= self._last_timestamp
        )

    def _select_ids(self, count: int) -> list[str]:
        return sorted(self._candidates, key=lambda alert_id: zlib.crc32(alert_id.encode()))[:count]


def find_records(archive: Archive, record_ids: Sequence[str], max_alerts: int) -> list[LookupResult]:
    """Return a result for each id, in one pass over the alerts.

    Args:
        archive: Where to search.
        record_ids: Ids of incidents or alerts. The id of a merged incident leads to the incident that absorbed it.
        max_alerts: The size of the sample of each incident's alerts.

    Raises:
        InputError: An id is not in `archive`.
    """
    samplers = {
        record_id: _AlertSampler(_resolve_incident(archive, record_id), max_alerts)
        for record_id in record_ids
        if _INCIDENT_ID.fullmatch(record_id)
    }
    alert_ids = set(record_ids) - samplers.keys()
    alert_samplers = [sampler for sampler in samplers.values() if sampler.incident.evidence is None]
    alert_texts = _scan_alerts(archive, alert_ids, alert_samplers) if alert_ids or alert_samplers else {}
    if missing_ids := sorted(alert_ids - alert_texts.keys()):
        message = f"Found no alert with the id {missing_ids[0]!r}"
        raise InputError(f"{message}, or {len(missing_ids) - 1} more" if len(missing_ids) > 1 else message)
    results = []
    for record_id in record_ids:
        if sampler := samplers.get(record_id):
            results.append(LookupResult(sampler.incident, sampler.decode_sample()))
        else:
            results.append(LookupResult(None, [decode_all_fields(alert_texts[record_id])]))
    return results


def describe_record(archive: Archive, record_id: str, max_alerts: int) -> JsonObject:
    """Return the alert `record_id`, or the incident `record_id` with up to `max_alerts` of its alerts as `flows`.

    Each alert that was judged has its `judgment`. If the alert of an incident's note is not among `flows`, the
    incident has that judgment. An incident from findings has its `evidence`, and its `flows` are empty.
    """
    (result,) = find_records(archive, [record_id], max_alerts)
    if result.incident and result.incident.evidence is not None:
        return convert_to_json_object(result.incident) | {"flows": []}
    judgment_targets = {alert["id"]: alert for alert in result.alerts}
    incident_object = convert_to_json_object(result.incident) if result.incident else {}
    if result.incident and result.incident.note_alert:
        judgment_targets.setdefault(result.incident.note_alert, incident_object)
    judgments = (archived for archived in archive.read_judgments() if archived.record.id in judgment_targets)
    for archived in sorted(judgments, key=lambda archived: archived.record.revision):
        judgment_targets[archived.record.id]["judgment"] = decode_all_fields(archived.text)
    return incident_object | {"flows": result.alerts} if result.incident else result.alerts[0]


def _resolve_incident(archive: Archive, incident_id: str) -> Incident:
    """Return the incident `incident_id`, or the one into which it was merged."""
    incident = archive.incidents.get(incident_id)
    if incident is None:
        raise InputError(
            f"Found no incident {incident_id}. In files, incident ids depend on --gap: pass the value that produced"
            " this id"
        )
    return _resolve_incident(archive, incident.merged_into) if incident.merged_into else incident


def _scan_alerts(archive: Archive, alert_ids: set[str], samplers: list[_AlertSampler]) -> dict[str, bytes | str]:
    """Feed the alerts of `archive` to `samplers`, and return the text of the latest revision of each of `alert_ids`."""
    samplers_by_source: dict[tuple[str, str | None], list[_AlertSampler]] = {}
    for sampler in samplers:
        for source in _get_sources(sampler.incident):
            samplers_by_source.setdefault((sampler.incident.sensor, source), []).append(sampler)
    latest_revisions = dict.fromkeys(alert_ids, -1)
    texts = {}
    for archived in archive.read_alerts([*alert_ids, *(sampler.incident.id for sampler in samplers)]):
        if isinstance(alert := archived.record, AlertView):
            if alert.id in latest_revisions and alert.revision > latest_revisions[alert.id]:
                latest_revisions[alert.id] = alert.revision
                texts[alert.id] = archived.text
            for sampler in samplers_by_source.get((alert.sensor, alert.src_ip), ()):
                sampler.add_alert(alert, archived)
    return texts


def _get_sources(incident: Incident) -> list[str | None]:
    if incident.top_sources:
        return [source.ip for source in incident.top_sources]
    return [incident.src_ip]
