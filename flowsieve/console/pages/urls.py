"""The URLs of pages, and the ids of their elements."""

import json
from collections.abc import Iterable
from hashlib import blake2b
from urllib.parse import quote, urlencode

from fastapi import Request

from flowsieve.alerts import normalize_address


def build_url(path: str, parameters: Iterable[tuple[str, object]]) -> str:
    """Return `path` with a query of those `parameters` whose value is neither None nor empty."""
    query = urlencode([(name, value) for name, value in parameters if value not in (None, "")], safe=":/,")
    return f"{path}?{query}" if query else path


def build_page_url(request: Request, **changes: object) -> str:
    """Return the path and query of `request`, in which `changes` replace parameters. None removes a parameter."""
    parameters = [(name, value) for name, value in request.query_params.multi_items() if name not in changes]
    return build_url(quote(request.scope["path"], safe=":/"), [*parameters, *changes.items()])


def build_incident_list_url(**filters: object) -> str:
    return build_url("/incidents", filters.items())


def build_incident_url(incident_id: str) -> str:
    return f"/incidents/{quote(incident_id, safe='')}"


def build_alert_url(alert_id: str) -> str:
    return f"/alerts/{quote(alert_id, safe=':')}"


def build_host_url(address: str) -> str | None:
    """Return the URL of the page of `address`, an IP address or a pseudonym, or None if it resembles a domain name."""
    if "/" in address or ("." in address and not normalize_address(address)):
        return None
    return f"/hosts/{quote(address, safe=':')}"


def build_element_id(*values: str | bool | None) -> str:
    """Return an HTML id for the row that `values` identify, by which a live update recognizes the row."""
    return f"row-{blake2b(json.dumps(values).encode(), digest_size=8).hexdigest()}"
