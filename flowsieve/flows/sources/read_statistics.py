"""Counting the records that a reader accepted, rejected, repaired and skipped, in bounded memory."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from flowsieve.common import format_count
from flowsieve.flows.schema import FlowBatch, Rejection, RejectionCause, Repair


@dataclass
class ReadStatistics:
    """Totals over the batches that were passed to `add_batch`."""

    flow_count: int = 0
    skipped_count: int = 0
    name_counts: Counter[str] = field(default_factory=Counter)
    """The number of name records by protocol."""
    rejection_counts: dict[RejectionCause, int] = field(default_factory=dict)
    first_rejections: dict[RejectionCause, Rejection] = field(default_factory=dict)
    repairs: dict[str, Repair] = field(default_factory=dict)
    """By description: the total count, with the line of the first occurrence."""
    _first_sources: dict[str, str] = field(default_factory=dict)
    """The source in which each rejection cause and each repair description first occurred."""
    _sources: set[str] = field(default_factory=set)
    """The first two sources. A note names its file only if there is more than one."""

    def add_batch(self, batch: FlowBatch) -> None:
        """Add the flows, name records, rejections, repairs and skipped records of `batch` to the totals."""
        self.flow_count += batch.flow_count
        self.skipped_count += batch.skipped_count
        if batch.names is not None:
            self.name_counts.update(dict(batch.names["protocol"].value_counts().rows()))
        if len(self._sources) < 2:
            self._sources.add(batch.source)
        for rejection in batch.rejections:
            self.rejection_counts[rejection.cause] = self.rejection_counts.get(rejection.cause, 0) + 1
            self.first_rejections.setdefault(rejection.cause, rejection)
            self._first_sources.setdefault(rejection.cause, batch.source)
        for repair in batch.repairs:
            total = self.repairs.get(repair.description)
            self.repairs[repair.description] = replace(total, count=total.count + repair.count) if total else repair
            self._first_sources.setdefault(repair.description, batch.source)

    def describe_rejections(self) -> list[str]:
        """Return a sentence per rejection cause, with its count and first occurrence."""
        sentences = []
        for cause, rejection in self.first_rejections.items():
            location = format_location(rejection) + self._format_file_suffix(cause)
            count = self.rejection_counts[cause]
            sentences.append(f"{count:,} rejected as {cause} (first at {location}: {rejection.detail})")
        return sentences

    def format_notes(self) -> list[str]:
        """Return a sentence per rejection cause, per kind of repair, and for the skipped events if there are any."""
        notes = self.describe_rejections()
        for description, repair in self.repairs.items():
            location = f" (first at line {repair.line}{self._format_file_suffix(description)})" if repair.line else ""
            notes.append(f"{repair.count:,} {description}{location}")
        if self.skipped_count:
            notes.append(f"{format_count(self.skipped_count, 'event')} other than flows skipped")
        return notes

    def _format_file_suffix(self, cause_or_description: str) -> str:
        return f" of {PurePath(self._first_sources[cause_or_description]).name}" if len(self._sources) > 1 else ""


def format_location(rejection: Rejection) -> str:
    """Return "line N" for `rejection`, or "record N" if its source has no lines. Both count from 1."""
    return f"line {rejection.line}" if rejection.line else f"record {rejection.record + 1}"
