"""The interface through which a lookup reads past incidents, alerts and judgments."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from flowsieve.records import AlertView, Incident, JudgmentView

JsonObject = dict[str, Any]

NO_TIMESTAMP = 0
"""The timestamp of an alert in a file whose flow had no time."""


class ArchivedRecord(NamedTuple):
    record: AlertView | JudgmentView
    text: bytes | str
    """The complete record as it was written, in any output format."""
    fallback_timestamp: int
    """The time of an alert that has none, in microseconds since 1970."""


@dataclass(frozen=True)
class LookupResult:
    incident: Incident | None
    """None if the id is that of an alert."""
    alerts: list[JsonObject]
    """Complete native records, each at its latest revision. An incident from findings has none."""


class Archive(Protocol):
    """A source of past records that can be read repeatedly."""

    @property
    def incidents(self) -> Mapping[str, Incident]:
        """The latest revision of each incident by id, most severe first."""

    def read_alerts(self, record_ids: Collection[str]) -> Iterator[ArchivedRecord]:
        """Yield all revisions of the alerts in `record_ids`, and of the alerts of the incidents in it.

        Other alerts may be included.
        """

    def read_judgments(self) -> Iterator[ArchivedRecord]:
        """Yield all judgments."""
