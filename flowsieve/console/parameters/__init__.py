"""The query parameters, form fields and JSON bodies that the pages and the API share."""

from flowsieve.console.parameters.actions import Author, NewComment, SignInForm, TriageAction
from flowsieve.console.parameters.filters import (
    MAX_LIMIT,
    MAX_OFFSET,
    HostFilters,
    HostSelection,
    IncidentFilters,
    IncidentSelection,
    Offset,
    Pagination,
    Period,
    SampleSize,
)
from flowsieve.console.parameters.model import Parameters, format_validation_errors, parse_parameters
from flowsieve.console.parameters.values import parse_host

__all__ = [
    "MAX_LIMIT",
    "MAX_OFFSET",
    "Author",
    "HostFilters",
    "HostSelection",
    "IncidentFilters",
    "IncidentSelection",
    "NewComment",
    "Offset",
    "Pagination",
    "Parameters",
    "Period",
    "SampleSize",
    "SignInForm",
    "TriageAction",
    "format_validation_errors",
    "parse_host",
    "parse_parameters",
]
