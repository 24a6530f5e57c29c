"""The base class of parameter models, and the wording of their validation errors."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.datastructures import ImmutableMultiDict

from flowsieve.common import InputError

_MAX_REPORTED_ERRORS = 5
_MAX_QUOTED_NAME_LENGTH = 50
_MESSAGES_BY_TYPE = {
    "extra_forbidden": "unknown name; /api/openapi.json lists the valid ones",
    "missing": "a value is required",
}
_BODY_ERROR_TYPES = ("json_invalid", "model_attributes_type", "model_type", "missing")


class Parameters(BaseModel):
    """Blank text counts as absent, because a form submits its empty fields too."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_blank_values(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {name: value for name, value in values.items() if not _is_blank(value)}


ParametersT = TypeVar("ParametersT", bound=Parameters)


def parse_parameters(model: type[ParametersT], values: ImmutableMultiDict, **defaults: Any) -> ParametersT:
    """Return the query or form `values` as a `model`, or raise InputError. Names that `model` lacks are ignored.

    Args:
        defaults: The values of the fields that are absent or blank, in place of those of `model`.
    """
    fields = dict(defaults)
    for name, field in model.model_fields.items():
        if texts := [text for text in values.getlist(name) if not _is_blank(text)]:
            fields[name] = texts if get_origin(field.annotation) is list else texts[-1]
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise InputError(format_validation_errors(error.errors())) from None


def format_validation_errors(details: Iterable[Mapping[str, Any]]) -> str:
    """Return pydantic's error `details` as one line that names each field."""
    return "; ".join(list(dict.fromkeys(map(_format_detail, details)))[:_MAX_REPORTED_ERRORS])


def _format_detail(detail: Mapping[str, Any]) -> str:
    name = next((part for part in detail["loc"] if isinstance(part, str)), "")[:_MAX_QUOTED_NAME_LENGTH]
    if not name and detail["type"] in _BODY_ERROR_TYPES:
        return "The body must be a valid JSON object"
    message = _MESSAGES_BY_TYPE.get(detail["type"]) or detail["msg"].removeprefix("Value error, ")
    return f"{name}: {message}" if name else message


def _is_blank(value: object) -> bool:
    return isinstance(value, str) and not value.strip()
