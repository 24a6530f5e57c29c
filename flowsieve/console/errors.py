"""Turning exceptions into responses: JSON under /api, and a page elsewhere."""

import logging
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response, status
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from flowsieve.common import InputError, Throttle
from flowsieve.console.access.headers import SECURITY_HEADERS
from flowsieve.console.context import is_api_request
from flowsieve.console.pages import render_error_page
from flowsieve.console.parameters import format_validation_errors
from flowsieve.store import StoreUnavailableError

log = logging.getLogger(__name__)

_OUTAGE_LOG_INTERVAL_SECONDS = 60
_RETRY_AFTER_SECONDS = 5
_ROUTING_MESSAGES = {
    HTTPStatus.NOT_FOUND.phrase: "Nothing exists at this address",
    HTTPStatus.METHOD_NOT_ALLOWED.phrase: "This address does not take that HTTP method",
}


def create_error_response(
    request: Request, status_code: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    message = message.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate from JSON input
    if is_api_request(request):
        response: Response = JSONResponse({"error": message}, status_code)
    else:
        response = render_error_page(request, status_code, message)
    response.headers.update(headers or {})
    return response


def add_error_handlers(app: FastAPI) -> None:
    outage_log_throttle = Throttle(_OUTAGE_LOG_INTERVAL_SECONDS)

    @app.exception_handler(HTTPException)
    async def handle_http_error(request: Request, error: HTTPException) -> Response:
        message = _ROUTING_MESSAGES.get(error.detail, error.detail)
        return create_error_response(request, error.status_code, message, error.headers)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        # The first element of each location is `query`, `path` or `body`.
        details = [{**detail, "loc": detail["loc"][1:]} for detail in error.errors()]
        return create_error_response(request, status.HTTP_400_BAD_REQUEST, format_validation_errors(details))

    @app.exception_handler(InputError)
    async def handle_input_error(request: Request, error: InputError) -> Response:
        return create_error_response(request, status.HTTP_400_BAD_REQUEST, str(error))

    @app.exception_handler(ClientDisconnect)
    async def handle_disconnect(_request: Request, _error: ClientDisconnect) -> Response:
        return Response(status_code=status.HTTP_400_BAD_REQUEST)

    @app.exception_handler(StoreUnavailableError)
    async def handle_store_outage(request: Request, error: StoreUnavailableError) -> Response:
        if outage_log_throttle.try_acquire():
            log.warning("%s", error)
        message = "The store is unavailable. The console resumes when it is back; the console's log has the cause"
        headers = {"Retry-After": str(_RETRY_AFTER_SECONDS)}
        return create_error_response(request, status.HTTP_503_SERVICE_UNAVAILABLE, message, headers)

    @app.exception_handler(Exception)
    async def handle_unexpected_error(request: Request, _error: Exception) -> Response:
        """This runs outside the middleware that adds the headers. The server then logs the traceback."""
        message = "The console failed unexpectedly; its log has the cause"
        return create_error_response(request, status.HTTP_500_INTERNAL_SERVER_ERROR, message, SECURITY_HEADERS)
