"""The two implementations of `store.Archive`: files of alerts, and the Kafka topics within their retention."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from flowsieve.alerts import (
    DECODE_ERRORS,
    NetworkSet,
    decode_record,
    extract_native_record,
    get_message_timestamp,
    read_record_files,
    search_record_files,
)
from flowsieve.common import InputError
from flowsieve.incidents.aggregator_state import AggregationLimits
from flowsieve.incidents.file_aggregation import AggregationStatistics, aggregate_records
from flowsieve.incidents.record_files import RecordFiles
from flowsieve.incidents.sinks.topic_sink import parse_start_offsets
from flowsieve.kafka import INCIDENTS_TOPIC, Broker, read_topic
from flowsieve.ranking import sort_incidents
from flowsieve.records import AlertView, Incident, JudgmentView, decode_incident
from flowsieve.store import NO_TIMESTAMP, Archive, ArchivedRecord

_RecordType = type[AlertView] | type[JudgmentView]


class FileArchive(Archive):
    """The records in the files `paths`, and the incidents that `limits` and `home_networks` give."""

    def __init__(self, paths: Sequence[str], limits: AggregationLimits, home_networks: NetworkSet) -> None:
        if "-" in paths:
            raise InputError(
                "--alerts cannot be - (standard input): a lookup reads the alerts more than once, so save them in a"
                " file first"
            )
        self._paths = paths
        self._limits = limits
        self._home_networks = home_networks
        self._incidents: dict[str, Incident] = {}
        """Empty until `incidents` is read, which the lookup of an alert does not need."""

    @cached_property
    def incidents(self) -> dict[str, Incident]:
        records = RecordFiles(self._paths)
        reports = aggregate_records(records, self._limits, self._home_networks, None, AggregationStatistics())
        self._incidents = {report.id: report for report in reports}
        return self._incidents

    def read_alerts(self, record_ids: Collection[str]) -> Iterator[ArchivedRecord]:
        strings = [string for record_id in record_ids for string in self._list_search_strings(record_id)]
        has_match = False
        if all(strings):
            for record, text in search_record_files(self._paths, set(strings)):
                if isinstance(record, AlertView):
                    has_match = True
                    yield ArchivedRecord(record, text, NO_TIMESTAMP)
        if not has_match:  # this also raises the error for a file without alerts
            for record, text in read_record_files(self._paths, quiet=True):
                if isinstance(record, AlertView):
                    yield ArchivedRecord(record, text, NO_TIMESTAMP)

    def read_judgments(self) -> Iterator[ArchivedRecord]:
        for record, text in search_record_files(self._paths, ["tree_verdict"]):
            if isinstance(record, JudgmentView):
                yield ArchivedRecord(record, text, NO_TIMESTAMP)

    def _list_search_strings(self, record_id: str) -> list[str]:
        """Return strings of which each alert of `record_id` has one. An empty string stands for any alert."""
        incident = self._incidents.get(record_id)
        if incident is None:
            return [record_id]
        return [source.ip for source in incident.top_sources] if incident.top_sources else [incident.src_ip or ""]


class TopicArchive(Archive):
    """The `incidents`, `alerts` and `judgments` topics of `broker`."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._start_offsets: dict[str, dict[int, int]] = {}
        """By incident id, the offset of its first alert in each partition. Reading `incidents` fills it."""

    @cached_property
    def incidents(self) -> dict[str, Incident]:
        # The message key is the incident's id, so the last message of a key has the latest revision.
        latest_messages = {
            message.key(): message for batch in read_topic(self._broker, INCIDENTS_TOPIC) for message in batch
        }
        reports = []
        for message in latest_messages.values():
            with suppress(*DECODE_ERRORS, KeyError, TypeError, ValueError):  # a message from another producer
                report = decode_incident(extract_native_record(message.value() or b""))
                self._start_offsets[report.id] = parse_start_offsets(message)
                reports.append(report)
        return {report.id: report for report in sort_incidents(reports)}

    def read_alerts(self, record_ids: Collection[str]) -> Iterator[ArchivedRecord]:
        if not self._start_offsets.keys() >= set(record_ids):
            return self._read_records("alerts", AlertView)
        start_offsets: dict[int, int] = {}
        for incident_id in record_ids:
            for partition, offset in self._start_offsets[incident_id].items():
                start_offsets[partition] = min(offset, start_offsets.get(partition, offset))
        return self._read_records("alerts", AlertView, start_offsets)

    def read_judgments(self) -> Iterator[ArchivedRecord]:
        return self._read_records("judgments", JudgmentView)

    def _read_records(
        self, topic_name: str, record_type: _RecordType, start_offsets: dict[int, int] | None = None
    ) -> Iterator[ArchivedRecord]:
        """Yield the records of `record_type` in the topic, or only in the partitions in `start_offsets`."""
        for batch in read_topic(self._broker, topic_name, start_offsets or {}, partition_numbers=start_offsets):
            for message in batch:
                text = message.value() or b""
                try:
                    record = decode_record(text)
                except DECODE_ERRORS:
                    continue  # the incident service sends such a message to the dead-letter topic
                if isinstance(record, record_type):
                    yield ArchivedRecord(record, text, get_message_timestamp(message))
