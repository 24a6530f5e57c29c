"""Summarizing, replaying and discarding pending dead letters: those not yet replayed or discarded."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, get_args

import msgspec

from flowsieve.common import InputError
from flowsieve.flows import RejectionCause
from flowsieve.kafka.broker import Broker
from flowsieve.kafka.dead_letter_batch import DEAD_LETTER_TOPIC, OBSERVED_FIELD, OBSERVED_HEADER
from flowsieve.kafka.dead_letters.progress import NO_PROGRESS, PartitionProgress, ProgressStore
from flowsieve.kafka.flow_metadata import METADATA_HEADER
from flowsieve.kafka.sender import Headers, OutputBatch, Sender
from flowsieve.kafka.topic_reader import read_topic
from flowsieve.kafka.topics import STATE_TOPICS, TOPICS

CAUSES: tuple[RejectionCause, ...] = get_args(RejectionCause)

_MAX_COUNTED_DETAILS = 1000
_MAX_LISTED_DETAILS = 3
_MAX_EXAMPLE_LENGTH = 200

_OffsetsByCause = dict[tuple[RejectionCause, int], int]
"""An offset in the dead-letter topic, by cause and partition number."""


class _DeadLetter(msgspec.Struct, gc=False, rename={"metadata_header": "stamp", "is_observed": OBSERVED_FIELD}):
    """The fields of a dead letter that this module reads. `DeadLetters.add` writes them."""

    cause: RejectionCause
    detail: str
    payload: str
    truncated: bool
    id: str | None = None
    topic: str | None = None
    metadata_header: str | None = None
    is_observed: bool = False


_decode_letter = msgspec.json.Decoder(_DeadLetter).decode


class _LocatedLetter(NamedTuple):
    """A letter and its location in the dead-letter topic."""

    partition: int
    offset: int
    letter: _DeadLetter


@dataclass
class _CauseSummary:
    example: _DeadLetter
    letter_count: int = 0
    detail_counts: Counter[str] = field(default_factory=Counter)


def select_causes(names: Collection[str] | None) -> list[RejectionCause]:
    """Return the causes in `names`, or all causes if `names` is empty. An unknown name raises `InputError`."""
    if unknown_names := set(names or ()) - set(CAUSES):
        raise InputError(f"There is no cause {', '.join(sorted(unknown_names))}; choose from {', '.join(CAUSES)}")
    return [cause for cause in CAUSES if not names or cause in names]


def summarize_letters(broker: Broker) -> list[dict[str, Any]]:
    """Return, for each cause, the number of pending letters, their most frequent details and an example.

    The most frequent cause comes first.
    """
    summaries: dict[str, _CauseSummary] = {}
    for _, _, letter in chain.from_iterable(_PendingLetters(broker, CAUSES).read_batches()):
        summary = summaries.get(letter.cause) or summaries.setdefault(letter.cause, _CauseSummary(letter))
        summary.letter_count += 1
        if letter.detail in summary.detail_counts or len(summary.detail_counts) < _MAX_COUNTED_DETAILS:
            summary.detail_counts[letter.detail] += 1
    return [
        {
            "cause": cause,
            "count": summary.letter_count,
            "details": dict(summary.detail_counts.most_common(_MAX_LISTED_DETAILS)),
            "example": {"id": summary.example.id, "payload": summary.example.payload[:_MAX_EXAMPLE_LENGTH]},
        }
        for cause, summary in sorted(summaries.items(), key=lambda item: -item[1].letter_count)
    ]


def replay_letters(broker: Broker, causes: Collection[RejectionCause]) -> tuple[int, int]:
    """Send the pending letters of `causes` back to their topics, with their original ids.

    Returns:
        The number of letters sent, and the number that cannot be sent and remain pending.
    """
    pending_letters = _PendingLetters(broker, causes)
    sender = Sender(broker)
    total_count = sent_count = 0
    first_unsendable: _OffsetsByCause = {}
    first_oversized: _OffsetsByCause = {}
    for batch in pending_letters.read_batches():
        total_count += len(batch)
        entries_by_topic: dict[str, list[_LocatedLetter]] = {}
        for entry in batch:
            if topic_name := pending_letters.get_destination(entry.letter):
                entries_by_topic.setdefault(topic_name, []).append(entry)
            else:
                first_unsendable.setdefault((entry.letter.cause, entry.partition), entry.offset)
        for topic_name, entries in entries_by_topic.items():
            oversized_indexes = sender.send(_build_output(topic_name, [entry.letter for entry in entries]))
            sent_count += len(entries) - len(oversized_indexes)
            for index in oversized_indexes:
                partition, offset, letter = entries[index]
                key = (letter.cause, partition)
                first_oversized[key] = min(offset, first_oversized.get(key, offset))
    sender.wait_for_delivery()
    pending_letters.save_progress(first_unsendable, first_oversized)
    return sent_count, total_count - sent_count


def discard_letters(broker: Broker, causes: Collection[RejectionCause]) -> int:
    """Mark the pending letters of `causes` as handled without sending them, and return their number."""
    pending_letters = _PendingLetters(broker, causes)
    letter_count = sum(map(len, pending_letters.read_batches()))
    pending_letters.save_progress({}, {})
    return letter_count


def _build_output(topic_name: str, letters: list[_DeadLetter]) -> OutputBatch:
    values = [letter.payload.encode() for letter in letters]
    return OutputBatch(topic_name, values, headers=list(map(_build_headers, letters)))


def _build_headers(letter: _DeadLetter) -> Headers:
    headers = [(METADATA_HEADER, (letter.metadata_header or letter.id or "").encode())]
    return [*headers, (OBSERVED_HEADER, b"1")] if letter.is_observed else headers


class _PendingLetters:
    """One pass over the pending letters of `causes`."""

    def __init__(self, broker: Broker, causes: Collection[RejectionCause]) -> None:
        self._broker = broker
        self._store = ProgressStore(broker)
        self._progress = self._store.load_progress(causes)
        self._topic_names: dict[str | None, str] = {
            broker.get_topic_name(name): name for name in TOPICS if name not in STATE_TOPICS
        }
        self._end_offsets: dict[int, int] = {}

    def get_destination(self, letter: _DeadLetter) -> str | None:
        """Return the name of the topic to which `letter` can be sent, or None if it lacks its payload or origin."""
        return None if letter.truncated else self._topic_names.get(letter.topic)

    def read_batches(self) -> Iterator[list[_LocatedLetter]]:
        """Yield the pending letters, in offset order within each partition."""
        for messages in read_topic(self._broker, DEAD_LETTER_TOPIC, self._compute_start_offsets()):
            entries = []
            for message in messages:
                partition = message.partition() or 0
                offset = message.offset() or 0
                self._end_offsets[partition] = offset + 1
                try:
                    letter = _decode_letter(message.value() or b"")
                except (msgspec.DecodeError, UnicodeError, RecursionError):  # another producer wrote to the topic
                    continue
                if letter.cause in self._progress:
                    first_unsent, first_unread = self._progress[letter.cause].get(partition, NO_PROGRESS)
                    if offset >= first_unread or (offset >= first_unsent and not self.get_destination(letter)):
                        entries.append(_LocatedLetter(partition, offset, letter))
            yield entries

    def save_progress(
        self,
        first_unsendable: Mapping[tuple[RejectionCause, int], int],
        first_oversized: Mapping[tuple[RejectionCause, int], int],
    ) -> None:
        """Mark the letters from `read_batches` as handled, with exceptions by cause and partition number.

        Args:
            first_unsendable: The offset of the first letter that has no destination. Such letters remain pending.
            first_oversized: The offset of the first letter that the producer rejected. It and all later ones remain
                pending.
        """
        for cause, partitions in self._progress.items():
            for partition, end_offset in self._end_offsets.items():
                first_unread = first_oversized.get((cause, partition), end_offset)
                first_unsent = min(first_unread, first_unsendable.get((cause, partition), first_unread))
                partitions[partition] = PartitionProgress(first_unsent, first_unread)
        if self._end_offsets:
            self._store.save_progress(self._progress)

    def _compute_start_offsets(self) -> dict[int, int]:
        """Return, by partition number, the lowest offset at which any cause can have a pending letter."""
        partition_numbers = {number for partitions in self._progress.values() for number in partitions}
        return {
            number: min(partitions.get(number, NO_PROGRESS).first_unsent for partitions in self._progress.values())
            for number in partition_numbers
        }
