"""Rendering templates into responses."""

from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment

from flowsieve.console.context import StoreDependency, get_visitor
from flowsieve.console.pages import labels, urls
from flowsieve.console.pages.notices import delete_notice, read_notice
from flowsieve.presentation import create_template_environment, list_host_evidence
from flowsieve.records import DEFAULT_SENSOR, SEVERITIES
from flowsieve.store import MAX_COMMENT_LENGTH, Store, get_change_number

_ERROR_HEADINGS: dict[int, tuple[str, str]] = {
    HTTPStatus.BAD_REQUEST: ("The request is not valid", "incidents"),
    HTTPStatus.FORBIDDEN: ("The request was refused", "false_positive"),
    HTTPStatus.NOT_FOUND: ("Not found", "search"),
    HTTPStatus.SERVICE_UNAVAILABLE: ("The store is unavailable", "store"),
}
"""The title and the icon of an error page."""


@dataclass(frozen=True)
class Page:
    """A request for a page that shows the store.

    Attributes:
        change_number: It is read before the page's data, so a write during the rendering causes another refresh.
    """

    request: Request
    store: Store
    change_number: int

    def render_template(self, template_name: str, status: int = HTTPStatus.OK, **context: Any) -> Response:
        """Return the page. It refreshes itself from its own URL, unless `context` has another `refresh_url`."""
        notice = read_notice(self.request)
        defaults = {
            "refresh_url": urls.build_page_url(self.request),
            "change_number": self.change_number,
            "store_name": self.store.name,
            "notice": notice,
        }
        response = _create_response(self.request, template_name, status, defaults | context)
        if notice:
            delete_notice(self.request, response)
        return response


def _open_page(request: Request, store: StoreDependency) -> Page:
    return Page(request, store, get_change_number(store))


PageDependency = Annotated[Page, Depends(_open_page)]


def render_error_page(request: Request, status: int, message: str) -> Response:
    """Return the page for an HTTP error. It does not use the store, and reloads once an unavailable store is back."""
    title, icon_name = _ERROR_HEADINGS.get(status, (HTTPStatus(status).phrase, "incidents"))
    can_retry = status == HTTPStatus.SERVICE_UNAVAILABLE and request.method == "GET"
    context = {
        "title": title,
        "icon_name": icon_name,
        "status": int(status),
        "message": f"{message.removesuffix('.')}.",
        "refresh_url": urls.build_page_url(request) if can_retry else None,
    }
    return _create_response(request, "error.html", status, context)


def render_sign_in_page(request: Request, next_path: str, error: str | None, status: int) -> Response:
    return _create_response(request, "sign_in.html", status, {"next_path": next_path, "error": error})


def _create_response(request: Request, template_name: str, status: int, context: dict[str, Any]) -> Response:
    defaults = {
        "visitor": get_visitor(request),
        "page_url": urls.build_page_url(request),
        **dict.fromkeys(("change_number", "notice", "error")),
    }
    return HTMLResponse(_create_environment().get_template(template_name).render(defaults | context), status)


@cache
def _create_environment() -> Environment:
    environment = create_template_environment(__package__, "templates")
    environment.filters |= {
        "description": labels.describe_incident,
        "host_evidence": list_host_evidence,
        "minute": labels.format_minute,
        "state_label": labels.format_state,
    }
    environment.globals |= {
        "build_alert_url": urls.build_alert_url,
        "build_element_id": urls.build_element_id,
        "build_host_url": urls.build_host_url,
        "build_incident_list_url": urls.build_incident_list_url,
        "build_incident_url": urls.build_incident_url,
        "default_sensor": DEFAULT_SENSOR,
        "max_comment_length": MAX_COMMENT_LENGTH,
        "severities": SEVERITIES,
        "version": version("flowsieve"),
        "zip": zip,
    }
    return environment
