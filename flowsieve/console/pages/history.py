"""Interpreting an incident's history, in which a comment is an event that repeats the current state."""

from collections.abc import Sequence
from typing import NamedTuple

from flowsieve.records import Timestamp, TriageEvent

_INITIAL_EVENT = TriageEvent(time=Timestamp(0), state="new")


class HistoryEntry(NamedTuple):
    event: TriageEvent
    is_state_change: bool


def classify_events(events: Sequence[TriageEvent]) -> list[HistoryEntry]:
    """Return an entry for each of `events`, which are oldest first. Extending a silence is a change of state."""
    return [
        HistoryEntry(event, event.state != previous.state or event.until is not None)
        for previous, event in zip([_INITIAL_EVENT, *events], events, strict=False)
    ]


def find_undo_target(events: Sequence[TriageEvent], now: int) -> TriageEvent | None:
    """Return the event whose state an undo restores, or None if no analyst made the last change of `events`.

    A return to the preceding state counts as an undo, so that repeated undos go further back. A silence that has
    ended by `now` cannot be restored, and yields the state `new`.
    """
    stack = [_INITIAL_EVENT]
    for event, is_state_change in classify_events(events):
        if not is_state_change:
            continue
        if event.author is None:
            stack = [event]
        elif len(stack) > 1 and (event.state, event.until) == (stack[-2].state, stack[-2].until):
            stack.pop()
        else:
            stack.append(event)
    if len(stack) == 1:
        return None
    target = stack[-2]
    return _INITIAL_EVENT if target.until is not None and target.until <= now else target
