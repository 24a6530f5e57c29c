"""The middleware that applies every access check, so that no route can omit one."""

from dataclasses import replace
from urllib.parse import quote, urlencode

from fastapi import HTTPException, Request, Response, status
from fastapi.responses import RedirectResponse
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from flowsieve.console.access.authentication import BEARER_CHALLENGE, Authenticator
from flowsieve.console.access.cookies import format_cookie, get_cookie
from flowsieve.console.access.forgery import FORGERY_COOKIE, get_or_create_forgery_token, verify_origin
from flowsieve.console.access.headers import SECURITY_HEADERS
from flowsieve.console.access.hosts import HostCheck
from flowsieve.console.access.limits import limit_body, verify_size
from flowsieve.console.access.sign_in import SIGN_IN_PATH, SIGN_OUT_PATH
from flowsieve.console.context import Visitor, get_visitor, is_api_request
from flowsieve.console.errors import create_error_response

HEALTH_PATH = "/health"
STATIC_PATH = "/static"
_PUBLIC_PATHS = (HEALTH_PATH, SIGN_IN_PATH, SIGN_OUT_PATH)


class AccessMiddleware:
    """Refuses a request that fails a check, identifies the visitor, and adds the security headers to the response."""

    def __init__(self, app: ASGIApp, host_check: HostCheck, authenticator: Authenticator) -> None:
        self._app = app
        self._host_check = host_check
        self._authenticator = authenticator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope)
        request.state.visitor = Visitor(forgery_token=get_or_create_forgery_token(request))

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                _add_headers(request, MutableHeaders(scope=message))
            await send(message)

        handler = self._check_request(request) or self._app
        if request.method == "HEAD":  # FastAPI does not route HEAD to a GET route; the server omits the body
            scope = {**scope, "method": "GET"}
        await handler(scope, limit_body(receive), send_with_headers)

    def _check_request(self, request: Request) -> Response | None:
        """Return the response that refuses `request`, or None if it may proceed."""
        try:
            self._host_check.verify_request(request)
            verify_size(request)
            if not self._authenticate_visitor(request):
                return _request_authentication(request)
            verify_origin(request)
        except HTTPException as error:
            return create_error_response(request, error.status_code, error.detail, error.headers)
        return None

    def _authenticate_visitor(self, request: Request) -> bool:
        """Return whether the visitor may see the requested path, and record a session in the visitor."""
        if not self._authenticator.is_required:
            return True
        if session := self._authenticator.load_session(request):
            request.state.visitor = replace(get_visitor(request), author=session.author, has_session=True)
            return True
        is_public = request.scope["path"] in _PUBLIC_PATHS or _is_static_request(request)
        return is_public or self._authenticator.has_valid_bearer_token(request)


def _request_authentication(request: Request) -> Response:
    if is_api_request(request):
        message = "Authentication is required: send the header Authorization: Bearer TOKEN"
        return create_error_response(request, status.HTTP_401_UNAUTHORIZED, message, BEARER_CHALLENGE)
    next_path = quote(request.scope["path"])
    if query := request.scope["query_string"].decode("latin-1"):
        next_path += f"?{query}"
    has_next_path = request.method == "GET" and next_path != "/"
    location = f"{SIGN_IN_PATH}?{urlencode({'next': next_path})}" if has_next_path else SIGN_IN_PATH
    return RedirectResponse(location, status.HTTP_303_SEE_OTHER)


def _add_headers(request: Request, headers: MutableHeaders) -> None:
    headers.update(SECURITY_HEADERS)
    if _is_static_request(request):
        headers["Cache-Control"] = "no-cache"
    elif headers.get("content-type", "").startswith("text/html"):
        token = get_visitor(request).forgery_token
        if token != get_cookie(request, FORGERY_COOKIE):
            headers.append("Set-Cookie", format_cookie(request, FORGERY_COOKIE, token))


def _is_static_request(request: Request) -> bool:
    return request.scope["path"].startswith(f"{STATIC_PATH}/")
