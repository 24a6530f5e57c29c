"""Triage states, histories and silences for a terminal."""

from collections.abc import Sequence

from flowsieve.presentation.formatting import format_time
from flowsieve.presentation.text_table import MISSING_VALUE, format_table, format_time_cell
from flowsieve.records import Silence, TriageEvent, TriageState

_HISTORY_HEADERS = ("TIME (UTC)", "STATE", "AUTHOR", "COMMENT")
_SILENCE_HEADERS = ("INCIDENT", "HOST", "CATEGORY", "SENSOR", "UNTIL (UTC)", "AUTHOR", "COMMENT")


def format_triage_state(state: TriageState, silenced_until: int | None = None) -> str:
    """Return `state` in words, such as `false positive` or `silenced until 2030-01-31 00:00:00 UTC`."""
    text = state.replace("_", " ")
    return text if silenced_until is None else f"{text} until {format_time(silenced_until)} UTC"


def format_history_table(events: Sequence[TriageEvent]) -> list[str]:
    """Return a header line and one line for each of `events`."""
    return format_table(_HISTORY_HEADERS, map(_build_history_row, events))


def format_silence_table(silences: Sequence[Silence]) -> list[str]:
    """Return a header line and one line for each of `silences`."""
    return format_table(_SILENCE_HEADERS, map(_build_silence_row, silences))


def _build_history_row(event: TriageEvent) -> tuple[str, ...]:
    return (
        format_time_cell(event.time),
        format_triage_state(event.state, event.until),
        event.author or "(flowsieve)",
        event.comment or MISSING_VALUE,
    )


def _build_silence_row(silence: Silence) -> tuple[str, ...]:
    return (
        silence.incident_id,
        silence.host or MISSING_VALUE,
        silence.category,
        f"{silence.sensor} (replay)" if silence.replay else silence.sensor,
        format_time_cell(silence.until),
        silence.author or MISSING_VALUE,
        silence.comment or MISSING_VALUE,
    )
