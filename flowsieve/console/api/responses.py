"""Encoding a JSON response, and declaring its type in the OpenAPI document."""

import json
from typing import Any

import msgspec
import orjson
from fastapi import Response

from flowsieve.console.api.bodies import Error
from flowsieve.records import convert_to_json_object
from flowsieve.store import StoredIncident

SCHEMA_REFERENCE = "#/components/schemas/{name}"
_OPTIONS = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_APPEND_NEWLINE


def create_json_response(body: dict[str, Any]) -> Response:
    """Return `body` as JSON, with its records and stored incidents in their native form."""
    try:
        content = orjson.dumps(body, default=_convert_record, option=_OPTIONS)
    except orjson.JSONEncodeError:  # a stored alert can have a lone surrogate, or an integer of more than 64 bits
        content = json.dumps(body, default=_convert_record).encode()
    return Response(content, media_type="application/json")


def describe_responses(body_type: type[msgspec.Struct] | None) -> dict[int | str, dict[str, Any]]:
    """Return the `responses` argument of a route that returns a `body_type`, or something other than JSON if None."""
    responses: dict[int | str, dict[str, Any]] = {
        status: {"description": description, "content": _describe_content(Error)}
        for status, description in (("4XX", "The request was refused."), ("5XX", "The store is unavailable."))
    }
    if body_type:
        responses[200] = {"content": _describe_content(body_type)}
    return responses


def _describe_content(body_type: type[msgspec.Struct]) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": SCHEMA_REFERENCE.format(name=body_type.__name__)}}}


def _convert_record(record: Any) -> dict[str, Any]:
    return record.convert_to_json_object() if isinstance(record, StoredIncident) else convert_to_json_object(record)
