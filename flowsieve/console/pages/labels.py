"""Wording that several pages use."""

from flowsieve.presentation import format_time, format_triage_state, list_evidence_sentences
from flowsieve.records import Incident, TriageState


def format_state(state: TriageState) -> str:
    """Return a triage state as a label, such as `False positive`."""
    return format_triage_state(state).capitalize()


def describe_incident(incident: Incident) -> str:
    """Return the summary of `incident`. That of one from alerts only repeats its title, so it gets its evidence."""
    return list_evidence_sentences(incident)[0] if incident.evidence is None else incident.summary


def format_minute(timestamp: int | None) -> str:
    """Return `timestamp` (microseconds) in UTC, to the minute."""
    return "No time" if timestamp is None else format_time(timestamp).rpartition(":")[0]


def format_date(timestamp: int) -> str:
    """Return the UTC date of `timestamp` (microseconds), as `<input type=date>` takes it."""
    return format_time(timestamp).partition(" ")[0]
