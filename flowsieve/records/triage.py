"""An analyst's decisions on incidents. docs/triage.md describes the states."""

from typing import Literal, get_args

from msgspec import Struct

from flowsieve.records.timestamps import Timestamp

TriageState = Literal["new", "acknowledged", "resolved", "false_positive", "silenced"]
TRIAGE_STATES: tuple[TriageState, ...] = get_args(TriageState)
ACTIVE_STATES: tuple[TriageState, ...] = ("new", "acknowledged")
"""The states in which an incident still needs work, and counts in the ranking of hosts."""
REPORTED_STATES: tuple[TriageState, ...] = (*ACTIVE_STATES, "resolved")
"""The states of the incidents that the report for a period lists and ranks."""


class TriageEvent(Struct, kw_only=True, omit_defaults=True, gc=False):
    """One entry of an incident's history.

    Attributes:
        state: The state from `time` on.
        author: None if flowsieve changed the state, in which case `comment` gives the reason.
        until: The end of a silence.
    """

    time: Timestamp
    state: TriageState
    author: str | None = None
    comment: str | None = None
    until: Timestamp | None = None


class Silence(Struct, kw_only=True, omit_defaults=True, gc=False):
    """Silences the present and future incidents of one category and host, as one sensor sees it, until `until`.

    Attributes:
        host: None for the incidents of `category` that have no single host.
        incident_id: The incident on which the silence was set.
    """

    sensor: str
    replay: bool = False
    host: str | None = None
    category: str
    until: Timestamp
    incident_id: str
    author: str | None = None
    comment: str | None = None
