"""Aggregating files of alerts and findings into incidents.

Unlike a stream, a file can be sorted, so its incidents depend neither on the order of its lines nor on the distance
between duplicates. The sort uses temporary files, which bounds the memory use.
"""

import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import TYPE_CHECKING

from flowsieve.alerts import MAX_VERDICTS, FitVerdict, InputRecord, NetworkSet, record_verdict, select_verdict_alerts
from flowsieve.common import FlowsieveError, format_count
from flowsieve.incidents.aggregator import IncidentAggregator
from flowsieve.incidents.aggregator_state import AggregationLimits, AggregatorState
from flowsieve.incidents.alert_scanner import ScannedAlerts, select_alerts
from flowsieve.incidents.alert_sorter import AlertSorter, TemporaryFileError
from flowsieve.incidents.alert_summary import Note
from flowsieve.incidents.file_summaries import SummaryTable
from flowsieve.incidents.findings.file_aggregation import FindingSorter
from flowsieve.incidents.findings.reports import build_finding_report
from flowsieve.incidents.incident_state import IncidentState
from flowsieve.incidents.record_files import RecordFiles
from flowsieve.incidents.reports import build_report
from flowsieve.incidents.sinks.base import IncidentUpdate, Sink
from flowsieve.incidents.sort_encoding import pack_value, unpack_report
from flowsieve.incidents.suppression import drop_allowed_alerts
from flowsieve.ranking import HostRanker, get_alert_ranking_key
from flowsieve.records import AlertView, Finding, Incident, JudgmentView, SummaryMessage

if TYPE_CHECKING:
    from flowsieve.alerts.allowlist import AllowList

_INPUT_BATCH_SIZE = 512
"""The records of a larger batch do not fit in the CPU's cache."""
_MAX_QUERY_PARAMETERS = 999
_OUTPUT_BATCH_SIZE = 1000
_CREATE_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE notes (id PRIMARY KEY, text, verdict);
    CREATE TABLE incidents (severity_rank, surprise_rank, alert_count_rank, id, report);
"""
_SELECT_RANKED_REPORTS = "SELECT report FROM incidents ORDER BY severity_rank, surprise_rank, alert_count_rank, id"


@dataclass
class AggregationStatistics:
    alert_count: int = 0
    suppressed_count: int = 0
    """The number of suppressed alerts."""
    finding_count: int = 0
    suppressed_finding_count: int = 0
    incident_count: int = 0
    verdicts: dict[str, FitVerdict] = field(default_factory=dict)
    """By scope, the misfit verdicts that discount alerts."""

    def format_summary(self) -> str:
        """Return the closing line, with the counts of records, incidents and suppressed records."""
        records = format_count(self.alert_count, "alert")
        if self.finding_count or self.suppressed_finding_count:
            records += f" and {format_count(self.finding_count, 'finding')}"
        summary = f"Grouped {records} into {format_count(self.incident_count, 'incident')}"
        suppressed_count = self.suppressed_count + self.suppressed_finding_count
        return f"{summary}; {suppressed_count:,} more were suppressed" if suppressed_count else summary


def aggregate_to_sinks(
    records: Iterable[InputRecord] | RecordFiles,
    limits: AggregationLimits,
    home_networks: NetworkSet,
    allowlist: "AllowList | None",
    sinks: Sequence[Sink],
) -> AggregationStatistics:
    """Write the incidents of `records` to `sinks`, and return the statistics. The caller closes the sinks.

    The other parameters are those of `aggregate_records`.
    """
    statistics = AggregationStatistics()
    write_ranked_reports(aggregate_records(records, limits, home_networks, allowlist, statistics, sinks), sinks)
    return statistics


def write_ranked_reports(reports: Iterable[Incident], sinks: Sequence[Sink]) -> None:
    """Write `reports`, which come from `aggregate_records`, to those of `sinks` that have `requires_ranking`."""
    iterator = iter(reports)
    while updates := [IncidentUpdate(report) for report in islice(iterator, _OUTPUT_BATCH_SIZE)]:
        for sink in sinks:
            if sink.requires_ranking:
                sink.write_updates(updates, time.time())


def aggregate_records(
    records: Iterable[InputRecord] | RecordFiles,
    limits: AggregationLimits,
    home_networks: NetworkSet,
    allowlist: "AllowList | None",
    statistics: AggregationStatistics,
    sinks: Sequence[Sink] = (),
) -> Iterator[Incident]:
    """Yield the incidents of `records`, most severe first.

    Args:
        records: Alerts, findings, their revisions, judgments and summaries, in any order.
        limits: The session gap and the incident limit.
        home_networks: They determine the direction of an incident.
        allowlist: The alerts and findings that it matches are suppressed.
        statistics: It is complete when the first incident is yielded.
        sinks: Before that, all of them receive the fit verdicts, and those without `requires_ranking` the incidents.

    Raises:
        FlowsieveError: A temporary file cannot be written.
    """
    try:
        with closing(sqlite3.connect("")) as database, closing(AlertSorter()) as alert_sorter:
            database.executescript(_CREATE_TABLES)
            finding_sorter = FindingSorter(database, allowlist)
            summary_table = SummaryTable(database)
            batches = records.read_batches(allowlist) if isinstance(records, RecordFiles) else _split_batches(records)
            verdict_history = _insert_records(
                database, alert_sorter, finding_sorter, summary_table, batches, allowlist, statistics
            )
            statistics.verdicts = _resolve_verdicts(verdict_history)
            for verdict in verdict_history:
                for sink in sinks:
                    sink.handle_event(verdict, time.time())
            has_timelines = any(sink.requires_timelines for sink in sinks)
            alert_updates = (
                IncidentUpdate(
                    build_report(incident, home_networks),
                    scope=incident.get_main_scope(),
                    alert_timeline=incident.build_timeline(),
                )
                for incident in summary_table.attach_summaries(
                    _aggregate_sorted_alerts(database, alert_sorter, limits, statistics, has_timelines)
                )
            )
            finding_updates = (
                IncidentUpdate(build_finding_report(incident, home_networks))
                for incident in summary_table.attach_summaries(finding_sorter.aggregate_findings(limits))
            )
            unranked_sinks = [sink for sink in sinks if not sink.requires_ranking]
            reports = _write_updates(chain(alert_updates, finding_updates), unranked_sinks)
            rows = ((*get_alert_ranking_key(report), pack_value(report)) for report in reports)
            cursor = database.executemany("INSERT INTO incidents VALUES (?, ?, ?, ?, ?)", rows)
            statistics.incident_count = cursor.rowcount
            statistics.finding_count = finding_sorter.finding_count
            statistics.suppressed_finding_count = finding_sorter.suppressed_count
            if statistics.finding_count:
                yield from _read_reports_by_host_rank(database)
            else:
                for (encoded_report,) in database.execute(_SELECT_RANKED_REPORTS):
                    yield unpack_report(encoded_report)
    except (sqlite3.OperationalError, TemporaryFileError) as error:
        raise FlowsieveError(
            f"Cannot sort the alerts on disk ({error}); set TMPDIR to a directory with more free space"
        ) from None


def _split_batches(records: Iterable[InputRecord]) -> Iterator[list[InputRecord]]:
    iterator = iter(records)
    while batch := list(islice(iterator, _INPUT_BATCH_SIZE)):
        yield batch


def _insert_records(
    database: sqlite3.Connection,
    alert_sorter: AlertSorter,
    finding_sorter: FindingSorter,
    summary_table: SummaryTable,
    batches: Iterable[Sequence[InputRecord]],
    allowlist: "AllowList | None",
    statistics: AggregationStatistics,
) -> list[FitVerdict]:
    """Insert the records in `batches` into the sorters and the tables, and return their fit verdicts in time order."""
    verdict_alerts: list[AlertView] = []
    for batch in batches:
        alerts, columns = select_alerts(batch)
        verdict_alerts += columns.select_verdict_candidates(alerts)
        if len(verdict_alerts) > 2 * MAX_VERDICTS:
            verdict_alerts = select_verdict_alerts(verdict_alerts)
        if len(alerts) < len(batch) and not isinstance(batch, ScannedAlerts):
            note_rows = [
                (record.id, record.note, record.llm_verdict)
                for record in batch
                if isinstance(record, JudgmentView) and record.note
            ]
            database.executemany("INSERT OR IGNORE INTO notes VALUES (?, ?, ?)", note_rows)
            finding_sorter.add_findings([record for record in batch if isinstance(record, Finding)])
            summary_table.add_summaries(record for record in batch if isinstance(record, SummaryMessage))
        unsuppressed = drop_allowed_alerts(alerts, columns, allowlist)
        statistics.suppressed_count += len(alerts) - unsuppressed.row_count
        if unsuppressed.row_count:
            alert_sorter.add_alerts(unsuppressed)
    return [FitVerdict.from_alert(alert) for alert in select_verdict_alerts(verdict_alerts)]


def _resolve_verdicts(history: Iterable[FitVerdict]) -> dict[str, FitVerdict]:
    """Return the verdicts that apply to the files, by scope. `history` is in time order."""
    verdicts: dict[str, FitVerdict] = {}
    for verdict in history:
        record_verdict(verdicts, verdict)
        misfit = verdicts.get(verdict.scope)
        if misfit and not verdict.is_misfit and verdict.hosts_over_budget >= misfit.hosts_over_budget:
            del verdicts[verdict.scope]  # no host improved: the detector saw the attackers before the other hosts
    return verdicts


def _aggregate_sorted_alerts(
    database: sqlite3.Connection,
    alert_sorter: AlertSorter,
    limits: AggregationLimits,
    statistics: AggregationStatistics,
    has_timelines: bool,
) -> Iterator[IncidentState]:
    """Yield the incidents of the alerts in `alert_sorter` and the notes in `database`, each in its final state."""
    aggregator = IncidentAggregator(limits, AggregatorState(verdicts=statistics.verdicts), has_timelines=has_timelines)
    has_notes = database.execute("SELECT 1 FROM notes LIMIT 1").fetchone() is not None
    now = time.time()
    for alerts in alert_sorter.read_sorted():
        alerts.assign_arrival_indexes(statistics.alert_count)
        statistics.alert_count += alerts.row_count
        notes = _select_notes(database, alerts.ids) if has_notes else {}
        aggregator.add_unique_alerts(alerts, now, notes)
        yield from aggregator.pop_retired_incidents()
    aggregator.update_incidents(now)
    yield from aggregator.pop_retired_incidents()
    yield from aggregator.state.incidents.values()


def _select_notes(database: sqlite3.Connection, alert_ids: Sequence[str]) -> dict[str, Note]:
    """Return the notes on `alert_ids`, by id."""
    notes: dict[str, Note] = {}
    for start in range(0, len(alert_ids), _MAX_QUERY_PARAMETERS):
        parameters = alert_ids[start : start + _MAX_QUERY_PARAMETERS]
        query = f"SELECT id, text, verdict FROM notes WHERE id IN ({', '.join('?' * len(parameters))})"
        notes |= {alert_id: Note(text, verdict) for alert_id, text, verdict in database.execute(query, parameters)}
    return notes


def _write_updates(updates: Iterable[IncidentUpdate], sinks: Sequence[Sink]) -> Iterator[Incident]:
    """Yield the report of each of `updates`, after `sinks` have assigned its id and received it."""
    iterator = iter(updates)
    while batch := list(islice(iterator, _OUTPUT_BATCH_SIZE)):
        for sink in sinks:
            batch = sink.assign_ids(batch)
        for sink in sinks:
            sink.write_updates(batch, time.time())
        yield from (update.report for update in batch)


def _read_reports_by_host_rank(database: sqlite3.Connection) -> Iterator[Incident]:
    """Yield the reports in `database` in the order of `sort_incidents`, with only their sort keys in memory."""
    ranker = HostRanker()
    for (encoded_report,) in database.execute("SELECT report FROM incidents"):
        ranker.add_incident(unpack_report(encoded_report))
    rows = database.execute("SELECT rowid, report FROM incidents")
    for _, row_id in sorted((ranker.get_incident_sort_key(unpack_report(report)), row_id) for row_id, report in rows):
        (encoded_report,) = database.execute("SELECT report FROM incidents WHERE rowid = ?", [row_id]).fetchone()
        yield unpack_report(encoded_report)
