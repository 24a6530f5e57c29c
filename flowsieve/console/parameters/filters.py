"""The query parameters that select incidents, hosts and periods. Times are parsed to microseconds."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from flowsieve.console.parameters.model import Parameters
from flowsieve.console.parameters.values import (
    create_validator,
    parse_choice,
    parse_end_time,
    parse_host,
    parse_start_time,
    parse_text,
    split_values,
)
from flowsieve.records import (
    ACTIVE_STATES,
    FINDING_CATEGORIES,
    MICROSECONDS_PER_SECOND,
    SECONDS_PER_DAY,
    SEVERITIES,
    TRIAGE_STATES,
    Severity,
    get_current_timestamp,
)
from flowsieve.store import IncidentQuery

DEFAULT_LIMIT = 100
MAX_LIMIT = 1000
MAX_OFFSET = 10_000_000
MAX_TEXT_LENGTH = 250
_MAX_VALUE_COUNT = 50
_DEFAULT_PERIOD = 7 * SECONDS_PER_DAY * MICROSECONDS_PER_SECOND

_Status = Literal["open", "closed"]
_Order = Literal["severity", "recent"]
_STATES_BY_GROUP = {"active": ACTIVE_STATES, "all": TRIAGE_STATES}
_STATE_CHOICES = (*TRIAGE_STATES, *_STATES_BY_GROUP, *get_args(_Status))
_CATEGORIES_BY_LOWERCASE = {category.lower(): category for category in FINDING_CATEGORIES}
_TIME_FORMS = "an ISO 8601 time or date (UTC unless it has an offset), or an age such as 24h or 7d"


def _create_choice_validator(choices: Sequence[str]) -> BeforeValidator:
    return create_validator(partial(parse_choice, choices=choices))


def _create_list_validator(choices: Sequence[str]) -> AfterValidator:
    """Return a validator of repeated or comma-separated `choices`."""
    return AfterValidator(lambda texts: [parse_choice(item, choices) for item in split_values(texts)])


def _normalize_categories(categories: list[str]) -> list[str]:
    return [_CATEGORIES_BY_LOWERCASE.get(category.lower(), category) for category in categories if category]


_Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH), create_validator(parse_text)]
_Host = Annotated[str, Field(max_length=MAX_TEXT_LENGTH), create_validator(parse_host)]
_StartTime = Annotated[int, create_validator(parse_start_time), WithJsonSchema({"type": "string"})]
_EndTime = Annotated[int, create_validator(parse_end_time), WithJsonSchema({"type": "string"})]
Offset = Annotated[int, Field(ge=0, le=MAX_OFFSET, description="The number of results to skip.")]


class SampleSize(Parameters):
    limit: int = Field(DEFAULT_LIMIT, ge=0, le=MAX_LIMIT, description="The maximum number of results.")


class Pagination(SampleSize):
    offset: Offset = 0


class _TimeFilters(Parameters):
    since: _StartTime | None = Field(None, description=f"The start of the period: {_TIME_FORMS}.")
    until: _EndTime | None = Field(None, description="The end of the period, like `since`. A date includes that day.")

    @model_validator(mode="after")
    def _require_ordered_times(self) -> Self:
        if self.since is not None and self.until is not None and self.since > self.until:
            raise ValueError("since is later than until")
        return self


class Period(_TimeFilters):
    """After validation both times are set: `until` defaults to now, and `since` to 7 days before `until`."""

    @model_validator(mode="after")
    def _fill_defaults(self) -> Self:
        if self.until is None:
            self.until = max(get_current_timestamp(), self.since or 0)
        if self.since is None:
            self.since = max(self.until - _DEFAULT_PERIOD, 0)
        return self

    def get_bounds(self) -> tuple[int, int]:
        assert self.since is not None and self.until is not None
        return self.since, self.until


class HostSelection(Parameters):
    host: _Host | None = Field(None, description="An IP address or a CIDR range.")


class HostFilters(Pagination, HostSelection):
    pass


class IncidentSelection(_TimeFilters):
    """Different filters must all match, and the values of one filter are alternatives."""

    host: _Host | None = Field(None, description="An IP address or a CIDR range that the incident lists in any role.")
    q: _Text | None = Field(None, description="Words that all occur in its id, summary, addresses, names or ports.")
    severity: Annotated[list[str], _create_list_validator(SEVERITIES)] = Field(
        [], description=f"Exactly these severities, repeated or comma-separated: {', '.join(SEVERITIES)}."
    )
    min_severity: Annotated[Severity, _create_choice_validator(SEVERITIES)] | None = Field(
        None, description="This severity and the higher ones."
    )
    state: Annotated[list[str], _create_list_validator(_STATE_CHOICES)] = Field(
        [], description=f"Repeated or comma-separated: {', '.join(_STATE_CHOICES)}. `active` is new or acknowledged."
    )
    status: Annotated[_Status, _create_choice_validator(get_args(_Status))] | None = None
    category: Annotated[list[_Text], AfterValidator(_normalize_categories)] = Field([], max_length=_MAX_VALUE_COUNT)
    sensor: _Text | None = None
    order: Annotated[_Order, _create_choice_validator(get_args(_Order))] = "severity"

    @model_validator(mode="after")
    def _require_consistent_filters(self) -> Self:
        if not self._list_severities():
            raise ValueError(f"severity has no value at or above min_severity ({self.min_severity})")
        if not self._list_statuses():
            raise ValueError(f"state excludes status ({self.status})")
        return self

    def build_query(self) -> IncidentQuery:
        severities, statuses = self._list_severities(), self._list_statuses()
        states = {state for value in self.state for state in _STATES_BY_GROUP.get(value, [value])}
        triage_states = [state for state in TRIAGE_STATES if state in states]
        return IncidentQuery(
            host=self.host,
            text=self.q,
            severities=tuple(severities) if len(severities) < len(SEVERITIES) else (),
            states=tuple(triage_states) if len(triage_states) < len(TRIAGE_STATES) else (),
            status=statuses[0] if len(statuses) == 1 else None,
            categories=tuple(self.category),
            sensor=self.sensor,
            since=self.since,
            until=self.until,
            order=self.order,
        )

    def _list_severities(self) -> list[str]:
        min_level = SEVERITIES.index(self.min_severity) if self.min_severity else 0
        return [severity for severity in SEVERITIES[min_level:] if severity in (self.severity or SEVERITIES)]

    def _list_statuses(self) -> list[str]:
        statuses = [status for status in get_args(_Status) if status in self.state] or get_args(_Status)
        return [status for status in statuses if self.status in (None, status)]


class IncidentFilters(Pagination, IncidentSelection):
    def build_query(self) -> IncidentQuery:
        return replace(super().build_query(), limit=self.limit, offset=self.offset)
