"""The OpenAPI document. FastAPI describes the requests, and msgspec the records in the responses."""

from typing import Any

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi

from flowsieve.console.api.bodies import BODY_TYPES
from flowsieve.console.api.responses import SCHEMA_REFERENCE, create_json_response
from flowsieve.records import Timestamp

router = APIRouter()


@router.get("/openapi.json", include_in_schema=False)
def show_openapi_document(request: Request) -> Response:
    app = request.app
    app.openapi_schema = app.openapi_schema or _build_document(app)
    return create_json_response(app.openapi_schema)


def _build_document(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    _, schemas = msgspec.json.schema_components(BODY_TYPES, schema_hook=_describe_type, ref_template=SCHEMA_REFERENCE)
    document["components"]["schemas"].update(schemas)
    if app.state.authenticator.is_required:
        document["components"]["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"bearer": []}]
    return document


def _describe_type(custom_type: type) -> dict[str, Any]:
    if custom_type is not Timestamp:
        raise NotImplementedError(custom_type)
    return {"type": "string", "format": "date-time"}
