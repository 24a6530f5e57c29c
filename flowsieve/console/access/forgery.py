"""Protection against cross-site request forgery.

Every state-changing request must come from the console's own origin, if a browser sent it. In addition, a form must
return the token of the browser's cookie, and an API call must have a content type that no other site can send.
"""

import hmac
import re
import secrets

from fastapi import HTTPException, Request, status

from flowsieve.console.access.cookies import get_cookie
from flowsieve.console.context import FORGERY_FIELD, FormDependency, get_visitor

FORGERY_COOKIE = "csrf"
SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_TOKEN_BYTES = 32
_TOKEN = re.compile(f"[0-9a-f]{{{2 * _TOKEN_BYTES}}}")


def get_or_create_forgery_token(request: Request) -> str:
    token = get_cookie(request, FORGERY_COOKIE) or ""
    return token if _TOKEN.fullmatch(token) else secrets.token_hex(_TOKEN_BYTES)


def verify_origin(request: Request) -> None:
    """Raise HTTPException if another site could have made a browser send this state-changing request."""
    if request.method not in SAFE_METHODS and not _is_same_origin(request):
        raise HTTPException(status.HTTP_403_FORBIDDEN, "The request comes from another site, so it was refused")


async def verify_json_content_type(request: Request) -> None:
    """Raise HTTPException unless a state-changing request declares JSON. This is a dependency of every API route."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if request.method not in SAFE_METHODS and media_type != "application/json":
        raise HTTPException(
            status.HTTP_415_UNSUPPORTED_MEDIA_TYPE, "Send the body with the header Content-Type: application/json"
        )


async def verify_forgery_token(request: Request, form: FormDependency) -> None:
    """Raise HTTPException unless a submitted form has the visitor's token. This is a dependency of every page."""
    submitted_token = str(form.get(FORGERY_FIELD, "")).encode(errors="replace")
    expected_token = get_visitor(request).forgery_token.encode()
    if request.method not in SAFE_METHODS and not hmac.compare_digest(submitted_token, expected_token):
        raise HTTPException(
            status.HTTP_403_FORBIDDEN,
            "The form has expired or comes from another site. Allow cookies, reload the page and try again",
        )


def _is_same_origin(request: Request) -> bool:
    """Prefer Sec-Fetch-Site, which stays right if a proxy rewrites Host. Browsers send it on HTTPS and loopback."""
    if fetch_site := request.headers.get("sec-fetch-site"):
        return fetch_site in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is None or origin.lower().partition("://")[2] == request.headers["host"].lower()
