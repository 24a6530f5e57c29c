"""The summaries that are on the `summaries` topic, which `incidents` may not show yet."""

from contextlib import suppress
from typing import NamedTuple

from cachetools import LRUCache

from flowsieve.alerts import DECODE_ERRORS
from flowsieve.kafka import SUMMARIES_TOPIC, Broker, get_message_time, read_topic
from flowsieve.records import SEVERITIES, Incident, SummaryMessage, decode_summary_message

ANSWER_TTL = 3600
"""Seconds after an answer by which the incident's revisions must have it. One that does not is asked about again."""

_MAX_ANSWERS = 100_000


class _Answer(NamedTuple):
    severity_level: int
    time: float


class AnswerLog:
    """The severity and the time of the latest answer for each incident. Times are in seconds since 1970."""

    def __init__(self) -> None:
        self._answers = LRUCache[str, _Answer](_MAX_ANSWERS)

    def load_answers(self, broker: Broker, min_time: float) -> None:
        """Add the answers that any router has published since `min_time`, or raise FlowsieveError."""
        for batch in read_topic(broker, SUMMARIES_TOPIC):
            for message in batch:
                if (answer_time := get_message_time(message)) >= min_time:
                    with suppress(*DECODE_ERRORS):  # the incident service makes it a dead letter
                        self.add_answer(decode_summary_message(message.value() or b""), answer_time)

    def add_answer(self, message: SummaryMessage, answer_time: float) -> None:
        """Record `message`, unless an answer of at least its severity is still valid at `answer_time`."""
        previous = self._answers.get(message.incident)
        level = message.triage.level
        if previous is None or level > previous.severity_level or answer_time > previous.time + ANSWER_TTL:
            self._answers[message.incident] = _Answer(level, answer_time)

    def has_answer(self, incident: Incident) -> bool:
        """Return whether there is an answer for at least the severity of `incident`."""
        answer = self._answers.get(incident.id)
        return answer is not None and answer.severity_level >= SEVERITIES.index(incident.severity)

    def discard_invalid_answer(self, incident: Incident, revision_time: float) -> bool:
        """Discard the answer for `incident` if that revision shows that it no longer applies, and return whether so.

        A withdrawn incident loses its summary, and a retired incident's id can be reused.
        """
        answer = self._answers.get(incident.id)
        if answer is None or (incident.alerts and revision_time <= answer.time + ANSWER_TTL):
            return False
        del self._answers[incident.id]
        return True
