"""The fields of the forms and JSON bodies that change something."""

from functools import partial
from typing import Annotated, Self

from pydantic import Field, WithJsonSchema, model_validator

from flowsieve.console.parameters.model import Parameters
from flowsieve.console.parameters.values import (
    create_validator,
    parse_choice,
    parse_expiry_time,
    parse_line,
    parse_text,
)
from flowsieve.records import TRIAGE_STATES, TriageState
from flowsieve.store import MAX_COMMENT_LENGTH

MAX_AUTHOR_LENGTH = 100

Comment = Annotated[str, Field(max_length=MAX_COMMENT_LENGTH), create_validator(parse_text)]
Author = Annotated[str, Field(max_length=MAX_AUTHOR_LENGTH), create_validator(parse_line)]
_ExpiryTime = Annotated[int, create_validator(parse_expiry_time), WithJsonSchema({"type": "string"})]


class TriageAction(Parameters):
    """A change of triage state."""

    state: Annotated[TriageState, create_validator(partial(parse_choice, choices=TRIAGE_STATES))]
    comment: Comment | None = None
    until: _ExpiryTime | None = Field(
        None, description="The end of a silence: an ISO 8601 time or date, or a duration such as 7d."
    )

    @model_validator(mode="after")
    def _require_end_of_silence(self) -> Self:
        if self.state == "silenced" and self.until is None:
            raise ValueError("until: a silence needs an end, such as 7d or 2030-01-31")
        return self


class NewComment(Parameters):
    """A comment that leaves the triage state unchanged."""

    comment: Comment


class SignInForm(Parameters):
    password: str = Field(repr=False)
    name: Author | None = None
