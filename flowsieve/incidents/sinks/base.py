"""The interface between the aggregation and the destinations of incidents.

`now` is always the wall-clock time in seconds since 1970.
"""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from msgspec import UNSET, Struct, UnsetType

from flowsieve.alerts import FitVerdict, OutputFormat, encode_incident
from flowsieve.common import FlowsieveError
from flowsieve.incidents.sinks.block_files import Block
from flowsieve.incidents.sinks.notifications.checkpoint import NotificationRecord
from flowsieve.records import Incident, Timeline

if TYPE_CHECKING:  # a run over files needs no Kafka client
    from flowsieve.kafka import OutputBatch


@dataclass(slots=True)
class IncidentUpdate:
    """A new revision of an incident, with the context that its record does not have.

    Attributes:
        report: The record.
        previous_level: The severity level of the incident's previous report, or None if there was none.
        scope: The scope of the fit verdicts that apply to most of its alerts. It is empty in a ranked update.
        shard_index: The shard that has the incident, or None in a run over files.
        start_offsets: The offset of its first alert in each partition of `alerts`.
        alert_timeline: The counts of its alerts over time, if a sink has `requires_timelines`. The report of an
            incident from alerts has no `timeline`.
        is_triage_only: Whether `report` differs from the incident's previous report only in `triage`.
    """

    report: Incident
    previous_level: int | None = None
    scope: str = ""
    shard_index: int | None = None
    start_offsets: Mapping[int, int] = field(default_factory=dict)
    alert_timeline: Timeline | None = None
    is_triage_only: bool = False
    _encoded_reports: dict[OutputFormat, bytes] = field(default_factory=dict, init=False, repr=False)

    def encode_report(self, output_format: OutputFormat) -> bytes:
        """Return `report` as one line of JSON. The result is cached, so all sinks get the same bytes."""
        if output_format not in self._encoded_reports:
            self._encoded_reports[output_format] = encode_incident(self.report, output_format)
        return self._encoded_reports[output_format]


class LiftedBlock(Struct, tag=True, gc=False):
    """Tells the previous owners of an incident, whose block lists may still have its source, to remove the block."""

    incident_id: str


SinkEvent = FitVerdict | LiftedBlock
"""What reaches the sinks of every process, whichever shard it concerns."""


class Sink(Protocol):
    """A destination of incidents. A subclass needs only `write_updates`.

    All methods are called from one thread. An exception ends the process without a commit, so after a restart a sink
    may receive an update again.

    Attributes:
        requires_ranking: Whether a run over files must write the most severe incident first. If it is False, the
            sink receives each incident as soon as it is complete.
        requires_timelines: Whether the sink reads `IncidentUpdate.alert_timeline`, which a ranked update lacks.
    """

    requires_ranking: bool = True
    requires_timelines: bool = False

    @abstractmethod
    def write_updates(self, updates: Sequence[IncidentUpdate], now: float) -> None:
        """Write or buffer `updates`, which is not empty."""

    def assign_ids(self, updates: list[IncidentUpdate]) -> list[IncidentUpdate]:
        """Return `updates` with their ids at this destination. Except on Kafka, all sinks receive those."""
        return updates

    def handle_event(self, event: SinkEvent, now: float) -> None:
        """React to a fit verdict, or to an event from the `flush` of a sink in another process."""
        return

    def flush(self, now: float, force: bool) -> "Iterable[OutputBatch | SinkEvent]":
        """Write the buffered updates, and return the messages for Kafka and the events for the other processes.

        The service calls this about once a second, and with `force` before a rebalance or a shutdown. A checkpoint
        may follow, after which the flushed updates are not written again.
        """
        return ()

    def close(self) -> None:
        """Complete a run over files, which never calls `flush`. Raise FlowsieveError if incidents were lost."""
        return


def close_sinks(sinks: Iterable[Sink]) -> None:
    """Close all `sinks`, and then raise one FlowsieveError with the messages of those that failed."""
    messages = []
    for sink in sinks:
        try:
            sink.close()
        except FlowsieveError as error:
            messages.append(str(error).removesuffix("."))
    if messages:
        raise FlowsieveError(". ".join(messages))


class UnstoredRecords(Struct):
    """The records that the store has not confirmed. The field names are part of the checkpoint format."""

    incidents: list[Incident] = []
    texts: list[tuple[bytes, int]] = []
    """The `text` and the `fallback_timestamp` of each alert and judgment."""


@dataclass
class SinkState:
    """The sinks' part of one shard's checkpoint."""

    undelivered_reports: list[Incident]
    blocks: list[Block]
    notifications: list[NotificationRecord] = field(default_factory=list)
    unstored_records: UnstoredRecords | UnsetType = UNSET

    def create_next_state(self) -> "SinkState":
        """Return the next checkpoint's state in a process without the sinks: it drops the webhook's queue."""
        return SinkState([], self.blocks, self.notifications, self.unstored_records)


@runtime_checkable
class CheckpointedSink(Sink, Protocol):
    """A sink with pending work that must move with its shard to another process, or survive a restart."""

    def restore_state(self, shard_index: int, state: SinkState) -> None:
        """Resume the work in `state`, from the checkpoint of the newly assigned shard `shard_index`."""

    def save_states(self, states: Mapping[int, SinkState]) -> None:
        """Assign this sink's field in each of `states`, which is keyed by shard index."""

    def drop_shards(self, shard_indexes: Collection[int]) -> None:
        """Abandon the work of `shard_indexes`, which are no longer assigned to this process."""

    def pop_checkpoint_requests(self) -> Collection[int]:
        """Return the indexes of the shards to checkpoint early, because a crash would repeat their completed work."""
        return ()
