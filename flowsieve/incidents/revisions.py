"""The revision numbers and the LLM's summary, which incidents from alerts and from findings share."""

from typing import TYPE_CHECKING, NamedTuple

from msgspec import UNSET, Struct, UnsetType

from flowsieve.records import TriageSummary


class ReportedVersion(NamedTuple):
    revision: int
    severity_level: int


class AttachedSummary(Struct, gc=False):
    """An incident's latest summary. The field names are part of the checkpoint format."""

    triage: TriageSummary
    count: int = 1
    """The incident's summaries so far. Each has counted as one change."""
    reported_count: int = 0
    """The value of `count` at the incident's last report."""


class RevisionMixin:
    """Derives the revision of an incident's state from the fields below, which the subclass defines."""

    if not TYPE_CHECKING:  # the subclass has the slots
        __slots__ = ()

    id: str
    change_count: int
    is_closed: bool
    last_report: ReportedVersion | None
    summary: AttachedSummary | UnsetType

    @property
    def is_empty(self) -> bool:
        """Whether all alerts or findings have been withdrawn or merged into another incident."""
        raise NotImplementedError

    @property
    def revision(self) -> int:
        """A version number that counts changes and not reports, so that reprocessing after a crash reproduces it."""
        return self.open_revision + self.is_closed

    @property
    def open_revision(self) -> int:
        """The revision of the current content while the incident is open. It is even; closing adds one."""
        return 2 * self.change_count

    @property
    def is_report_current(self) -> bool:
        return self.last_report is not None and self.last_report.revision == self.revision

    @property
    def unreported_summary_count(self) -> int:
        return self.summary.count - self.summary.reported_count if self.summary else 0

    @property
    def has_only_summary_changed(self) -> bool:
        """Whether the current revision differs from the last report in `triage` and in nothing else."""
        if not self.summary or not self.last_report:
            return False
        return 0 < 2 * self.unreported_summary_count == self.revision - self.last_report.revision

    def get_triage(self) -> TriageSummary | None:
        """Return the value for the report's `triage`. An empty incident has none, since its evidence is gone."""
        return self.summary.triage if self.summary and not self.is_empty else None

    def attach_summary(self, summary: AttachedSummary) -> None:
        """Replace the summary and advance the revision, without reopening the incident or restarting its timeout."""
        if self.summary:
            summary.reported_count = self.summary.reported_count
        self.change_count += summary.count - (self.summary.count if self.summary else 0)
        self.summary = summary

    def record_report(self, severity_level: int) -> None:
        """Record that the current revision has been reported with `severity_level`."""
        self.last_report = ReportedVersion(self.revision, severity_level)
        if self.summary:
            self.summary.reported_count = self.summary.count
            if self.is_empty:  # later evidence under the same id needs its own summary
                self.summary = UNSET
