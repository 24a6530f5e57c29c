"""Installing the dashboards in a Grafana that is already running."""

import json
import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import httpx

from flowsieve.common import FlowsieveError, InputError
from flowsieve.common.http import (
    DEFAULT_CONSOLE_URL,
    Deadline,
    HttpClient,
    HttpError,
    StatusError,
    append_path,
    call_with_retries,
    get_origin,
    parse_url,
    redact_secrets,
)
from flowsieve.dashboards.data_sources import select_prometheus, select_store
from flowsieve.dashboards.render import render_dashboards
from flowsieve.dashboards.settings import DashboardSettings

log = logging.getLogger(__name__)

_PROVISIONED_MESSAGE = b"cannot save provisioned dashboard"


def push_dashboards(
    url: str,
    token: str | None,
    data_source: str | None,
    folder_title: str,
    timeout: float = 15,
    *,
    store_source: str | None = None,
    console_url: str = DEFAULT_CONSOLE_URL,
) -> Iterator[str]:
    """Install or replace each dashboard, and yield its URL.

    Args:
        url: Grafana's home page.
        token: A service account's token, if Grafana requires one.
        data_source: The name or uid of a Prometheus data source, or None to detect it.
        folder_title: The title of the Grafana folder, which is created if it is missing.
        timeout: Maximum seconds for one API call, including its retries.
        store_source: The name or uid of a PostgreSQL data source, `NO_STORE_SOURCE`, or None to detect it.
        console_url: A result of `parse_console_url`.
    """
    base_url = parse_url(url)
    if base_url is None:
        raise InputError("Give Grafana's address as http://HOST:PORT or https://HOST")
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError("GRAFANA_TOKEN must contain only printable ASCII characters")
    if token:  # a login in the URL would replace the token
        base_url = base_url.copy_with(userinfo=b"")
    origin = get_origin(base_url)
    try:
        with HttpClient({"Authorization": f"Bearer {token}"} if token else None) as client:
            call_api = partial(_call_api, client, base_url, timeout)
            sources = call_api("GET", "/datasources")
            settings = DashboardSettings(
                select_prometheus(sources, data_source), select_store(sources, store_source), console_url
            )
            if not settings.store_source_uid and not store_source:
                log.warning(
                    "Grafana has no PostgreSQL data source for the database flowsieve, so the Security dashboard"
                    " omits hosts and incidents. Name one with --store-data-source."
                )
            matches = (candidate for candidate in call_api("GET", "/folders") if candidate["title"] == folder_title)
            folder_uid = (next(matches, None) or call_api("POST", "/folders", {"title": folder_title}))["uid"]
            for dashboard in render_dashboards(settings).values():
                body = {
                    "dashboard": dashboard,
                    "folderUid": folder_uid,
                    "overwrite": True,
                    "message": "Set by flowsieve",
                }
                yield origin + call_api("POST", "/dashboards/db", body)["url"]
    except StatusError as error:
        raise _convert_status_error(error, base_url, token) from None
    except HttpError as error:
        raise FlowsieveError(f"Cannot reach Grafana at {origin}: {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        raise InputError(f"{origin} does not answer as Grafana does; give the address of its home page") from None


def _convert_status_error(error: StatusError, base_url: httpx.URL, token: str) -> FlowsieveError:
    """Return an error that gives the remedy for Grafana's response, without the secrets in `base_url` and `token`."""
    origin = get_origin(base_url)
    if _PROVISIONED_MESSAGE in error.body.lower():
        return InputError(
            f"Grafana at {origin} loads these dashboards from files, so it does not let `push` replace them. Update"
            " the files with `flowsieve dashboards write DIR`, or remove them from Grafana's provisioning first"
        )
    if error.status in (401, 403):
        return InputError(
            f"Grafana at {origin} refused access ({error.status}). Set GRAFANA_TOKEN to the token of a"
            " service account that may read data sources and write folders and dashboards"
        )
    server_message = redact_secrets(_extract_message(error.body), base_url, token)
    return FlowsieveError(f"Grafana at {origin} failed ({error}): {server_message[:300]}")


def _extract_message(body: bytes) -> str:
    """Return the `message` of a JSON error response, or else all of `body`."""
    try:
        return str(json.loads(body)["message"])
    except (LookupError, TypeError, ValueError, RecursionError):
        return body.decode(errors="replace")


def _call_api(
    client: HttpClient, base_url: httpx.URL, timeout: float, method: str, path: str, body: object = None
) -> Any:
    """Return the parsed response. A POST is retried only if it was not processed: it could create a second folder."""
    url, deadline = append_path(base_url, f"/api{path}"), Deadline(timeout)
    content = call_with_retries(
        lambda: client.fetch_body(method, url, deadline, json=body, follow_redirects=True),
        deadline,
        should_retry=lambda error: error.is_temporary if method == "GET" else error.is_throttled,
    )
    return json.loads(content)
