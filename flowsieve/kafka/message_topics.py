"""Separating one topic's messages from the rest of a batch."""

from collections.abc import Callable, Collection
from itertools import compress
from operator import not_

from confluent_kafka import Message


class FetchedMessages(list[Message]):
    """A batch of messages, with facts that save passes over it. Each pass over a large batch misses the CPU's cache.

    Attributes:
        topics: Includes the topic of every message.
        byte_count: The total size of the values.
        has_tombstones: Whether any value is null or empty.
    """

    topics: Collection[str] = ()
    byte_count = 0
    has_tombstones = False

    def add_messages(self, messages: list[Message]) -> None:
        sizes = list(map(len, messages))
        self.byte_count += sum(sizes)
        self.has_tombstones |= 0 in sizes
        self.extend(messages)

    def select_messages(self, predicate: Callable[[Message], object]) -> "FetchedMessages":
        """Return a batch of the messages that satisfy `predicate`."""
        selection = FetchedMessages()
        selection.topics = self.topics
        selection.add_messages(list(filter(predicate, self)))
        return selection


def separate_topic(messages: list[Message], topic: str) -> tuple[list[Message], list[Message]]:
    """Return the `messages` of the fully named `topic`, and the others. No Python code runs for each message."""
    if isinstance(messages, FetchedMessages) and topic not in messages.topics:
        return [], messages
    topics = list(map(Message.topic, messages))
    if topic not in topics:
        return [], messages
    is_in_topic = list(map(topic.__eq__, topics))
    return list(compress(messages, is_in_topic)), list(compress(messages, map(not_, is_in_topic)))
