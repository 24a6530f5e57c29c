"""Detecting the logs that Zeek and Suricata write beside their flow log, such as `dns.log` and `stats.log`."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Protocol

from flowsieve.common import InputError, format_count
from flowsieve.flows.mapping import ParsedChunk, RawRecordBatch, may_have_names
from flowsieve.flows.schema import Repair
from flowsieve.flows.sources.log_names import strip_rotation_suffixes

_ZEEK_FLOW_COLUMNS = ("conn_state", "orig_pkts", "orig_bytes")
_FLOW_LOG_NAME = re.compile(r"(\w+_)?conn\.log(\.\w+)?|eve\.json")
_MAX_LISTED_LOGS = 5
_REPORT_NAMES = frozenset({"conn-summary.log", "stderr.log", "stdout.log", "fast.log", "stats.log", "suricata.log"})
"""Logs of free text, which cannot be recognized by their columns."""
_AUXILIARY_LOG_MESSAGE = "it is a sensor's log of events other than flows"


class NoFlowsError(InputError):
    """A file is intact but has nothing to read: it is empty, or a sensor's log of other events."""


class NamedFile(Protocol):
    """A file in a directory or in an archive."""

    @property
    def file_name(self) -> str: ...

    def list_sibling_log_names(self) -> Iterable[str]: ...


class SkippedLogs:
    """Counts the files that had a `NoFlowsError`, of which a sensor's directory has hundreds."""

    def __init__(self) -> None:
        self._file_counts: Counter[str] = Counter()

    @property
    def log_names(self) -> set[str]:
        return set(self._file_counts)

    def add_file(self, file_name: str) -> None:
        self._file_counts[strip_rotation_suffixes(file_name)] += 1

    def pop_summary(self) -> str | None:
        """Return one line about the files since the last call, or None if there were none."""
        file_counts, self._file_counts = self._file_counts, Counter()
        if not file_counts:
            return None
        names = [name for name, _ in file_counts.most_common(_MAX_LISTED_LOGS)]
        if other_count := len(file_counts) - len(names):
            names.append(f"and {other_count:,} more")
        return f"Left out {format_count(file_counts.total(), 'file')} with no flows: {', '.join(names)}"


def check_is_not_report(file: NamedFile) -> None:
    """Raise NoFlowsError if `file` is one of the free-text logs that a sensor writes beside its flow log."""
    if strip_rotation_suffixes(file.file_name) in _REPORT_NAMES and _has_flow_log_sibling(file):
        raise NoFlowsError(_AUXILIARY_LOG_MESSAGE)


def check_is_flow_log(file: NamedFile, chunk: ParsedChunk, with_names: bool = False) -> None:
    """Raise NoFlowsError if `chunk`, the first records of `file`, shows that it is an auxiliary log.

    If `with_names`, a name log passes. So does a shipper's output, in which flows can come later.
    """
    raw_batches = [] if chunk.has_envelopes else chunk.raw_batches
    is_auxiliary = bool(raw_batches) and all(
        _is_auxiliary_log(file, raw_batch, with_names) for raw_batch in raw_batches
    )
    if is_auxiliary and not (with_names and any(map(may_have_names, raw_batches))):
        raise NoFlowsError(_AUXILIARY_LOG_MESSAGE)


class MalformedLineFilter:
    """Reports the malformed lines of a name log as repairs. A rejection would stand for a lost flow."""

    def __init__(self) -> None:
        self._has_flow_records = False
        self._has_other_records = False

    def filter_chunk(self, chunk: ParsedChunk) -> ParsedChunk:
        """Return `chunk`, the next of one file, without its rejections if the file has had only other logs' records."""
        self._has_flow_records |= any(raw_batch.format.has_flows for raw_batch in chunk.raw_batches)
        self._has_other_records |= bool(chunk.raw_batches)
        if not chunk.rejections or self._has_flow_records or not self._has_other_records:
            return chunk
        first_rejection = min(chunk.rejections, key=lambda rejection: rejection.record)
        repair = Repair("malformed lines of a name log left out", len(chunk.rejections), first_rejection.line)
        return replace(chunk, rejections=[], repairs=[*chunk.repairs, repair])


def _is_auxiliary_log(file: NamedFile, raw_batch: RawRecordBatch, with_names: bool) -> bool:
    log_name = strip_rotation_suffixes(file.file_name)
    column_names = raw_batch.column_names
    if raw_batch.format.name == "zeek":  # such as dns.log, which also has the connection's endpoints
        has_flow_columns = any(name in column_names for name in _ZEEK_FLOW_COLUMNS)
        may_mix_logs = "path" in column_names or (with_names and "stream" in column_names)
        return not has_flow_columns and not log_name.startswith("conn") and not may_mix_logs
    if raw_batch.format.name != "table" or not (raw_batch.log_name or log_name.endswith(".log")):
        return False
    if any(name in column_names for name in raw_batch.format.get_field_columns("src_ip")):
        return False
    return _has_flow_log_sibling(file)


def _has_flow_log_sibling(file: NamedFile) -> bool:
    log_name = strip_rotation_suffixes(file.file_name)
    return any(name != log_name and _FLOW_LOG_NAME.fullmatch(name) for name in file.list_sibling_log_names())
