"""The names and attributes of the console's cookies."""

from fastapi import Request


def get_cookie(request: Request, purpose: str) -> str | None:
    return request.cookies.get(_get_cookie_name(request, purpose))


def format_cookie(request: Request, purpose: str, value: str, max_age: int | None = None) -> str:
    """Return a Set-Cookie header's value. `max_age` is in seconds: None ends with the browser's session, and 0 deletes.

    SameSite is Lax, so that a link in a notification opens without another sign-in.
    """
    parts = [f"{_get_cookie_name(request, purpose)}={value}", "Path=/", "HttpOnly", "SameSite=Lax"]
    if max_age is not None:
        parts.append(f"Max-Age={max_age}")
    if _is_https(request):
        parts.append("Secure")
    return "; ".join(parts)


def _get_cookie_name(request: Request, purpose: str) -> str:
    """Include the port, because a browser shares cookies among all the ports of a host."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"flowsieve_{purpose}_{port}" if port.isascii() and port.isdigit() else f"flowsieve_{purpose}"


def _is_https(request: Request) -> bool:
    """Return whether the browser uses TLS, up to a proxy. A client that forges these headers affects only itself."""
    return any(request.headers.get(name, "").startswith("https") for name in ("x-forwarded-proto", "origin"))
