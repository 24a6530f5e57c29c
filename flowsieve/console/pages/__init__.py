"""The console's server-rendered pages. Each module with a `router` has the routes of one section."""

from pathlib import Path

from fastapi import APIRouter

from flowsieve.console.pages import alerts, hosts, incident_detail, incident_list, overview, report, silences, triage
from flowsieve.console.pages.rendering import render_error_page, render_sign_in_page

__all__ = ["STATIC_DIRECTORY", "render_error_page", "render_sign_in_page", "router"]

STATIC_DIRECTORY = Path(__file__).parent / "static"

router = APIRouter()
for _section in (overview, hosts, incident_list, incident_detail, alerts, silences, report, triage):
    router.include_router(_section.router)
