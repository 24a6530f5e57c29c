"""The option `--console-url`, on which the links in notifications and dashboards are based."""

from urllib.parse import quote

from flowsieve.common.errors import InputError
from flowsieve.common.http.urls import parse_url

DEFAULT_CONSOLE_URL = "http://127.0.0.1:8080"


def parse_console_url(text: str | None) -> str:
    """Return the console's URL without a trailing slash. None selects the default.

    Characters that would end a link in Markdown, or start a variable in Grafana, are percent-encoded.

    Raises:
        InputError: `text` is not an HTTP URL, or has a login, a query or a fragment, which every reader would see.
    """
    url = parse_url(text or DEFAULT_CONSOLE_URL)
    if url is None or url.userinfo or url.query or url.fragment:
        raise InputError("--console-url takes an http:// or https:// URL without a login, a query or a fragment")
    return quote(str(url).rstrip("/?#"), safe="/:%[]")
