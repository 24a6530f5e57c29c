"""Validating URLs, and keeping their secrets out of messages. A login, a path or a query can each be a secret."""

from base64 import b64encode
from ipaddress import ip_address
from urllib.parse import quote

import httpx

_MAX_PORT = 65535
_MIN_SECRET_LENGTH = 6
"""Shorter values, such as the path segment `v1`, also occur in ordinary text."""


def parse_url(text: str) -> httpx.URL | None:
    """Return `text` as a URL, or None unless it is http or https with a valid host and port."""
    try:
        url = httpx.URL(text)
        has_host = bool(url.host and url.raw_host.decode().encode("idna"))
    except (httpx.InvalidURL, UnicodeError):
        return None
    has_valid_port = url.port is None or 0 < url.port <= _MAX_PORT
    return url if url.scheme in ("http", "https") and has_host and has_valid_port else None


def append_path(base_url: httpx.URL, path: str) -> httpx.URL:
    """Return `base_url` with the percent-encoded `path` appended to its own path. The login and query are kept."""
    base_path, separator, query = base_url.raw_path.partition(b"?")
    return base_url.copy_with(raw_path=base_path.rstrip(b"/") + path.encode() + separator + query, fragment=None)


def get_origin(url: httpx.URL) -> str:
    """Return the scheme, host and port, which are safe to log."""
    return f"{url.scheme}://{url.netloc.decode()}"


def has_loopback_host(url: httpx.URL) -> bool:
    """Return whether the host is `localhost` or a loopback address. No name is resolved."""
    try:
        return ip_address(url.host).is_loopback
    except ValueError:
        return url.host == "localhost"


def redact_secrets(text: str, url: httpx.URL, token: str = "") -> str:
    """Return a server's `text` as one printable line, without `token` or the login, path and query of `url`."""
    url_parts = [url.username, *url.path.split("/"), *(value or name for name, value in url.params.multi_items())]
    secrets = {token, url.password, *(part for part in url_parts if len(part) >= _MIN_SECRET_LENGTH)}
    if url.userinfo:
        secrets.add(b64encode(f"{url.username}:{url.password}".encode()).decode())
    secrets |= {quote(secret, safe="") for secret in secrets}
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return "".join(filter(str.isprintable, " ".join(text.split())))
