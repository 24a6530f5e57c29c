"""Assembling the console's ASGI application."""

import time
from importlib.metadata import version

from fastapi import Depends, FastAPI, Response, status
from fastapi.responses import PlainTextResponse
from fastapi.staticfiles import StaticFiles

from flowsieve.common import Clock
from flowsieve.console import api, pages
from flowsieve.console.access import sign_in
from flowsieve.console.access.authentication import Authenticator
from flowsieve.console.access.forgery import verify_forgery_token, verify_json_content_type
from flowsieve.console.access.hosts import HostCheck
from flowsieve.console.access.middleware import HEALTH_PATH, STATIC_PATH, AccessMiddleware
from flowsieve.console.context import StoreDependency
from flowsieve.console.errors import add_error_handlers
from flowsieve.console.settings import ConsoleSettings
from flowsieve.presentation import BASE_STYLESHEET_PATH
from flowsieve.store import Store, StoreUnavailableError, get_change_number


def create_app(store: Store, settings: ConsoleSettings, clock: Clock = time.time) -> FastAPI:
    """Return the application that serves `store`. `clock` times the sessions and the limit on failed attempts."""
    # FastAPI's documentation pages load their scripts from a CDN.
    app = FastAPI(
        title="flowsieve",
        version=version("flowsieve"),
        openapi_url=None,
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.store = store
    app.state.authenticator = Authenticator(settings.secrets, clock)
    app.add_middleware(AccessMiddleware, host_check=HostCheck(settings), authenticator=app.state.authenticator)
    add_error_handlers(app)

    app.add_api_route(HEALTH_PATH, _report_health, include_in_schema=False)
    app.mount(f"{STATIC_PATH}/shared", StaticFiles(directory=BASE_STYLESHEET_PATH.parent))
    app.mount(STATIC_PATH, StaticFiles(directory=pages.STATIC_DIRECTORY))
    app.include_router(api.router, dependencies=[Depends(verify_json_content_type)])
    for router in (sign_in.router, pages.router):
        app.include_router(router, dependencies=[Depends(verify_forgery_token)], include_in_schema=False)
    return app


def _report_health(store: StoreDependency) -> Response:
    try:
        get_change_number(store)
    except StoreUnavailableError:
        return PlainTextResponse("the store is unavailable\n", status.HTTP_503_SERVICE_UNAVAILABLE)
    return PlainTextResponse("ok\n")
