"""What a route can know about its request: the store, the visitor and the submitted form."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from starlette.datastructures import FormData

from flowsieve.store import Store

FORGERY_FIELD = "csrf_token"
"""The name of the hidden field in which every POST form returns `Visitor.forgery_token`."""
DEFAULT_AUTHOR = "console"


@dataclass(frozen=True, kw_only=True)
class Visitor:
    """The client of one request.

    Attributes:
        author: The name that the history records for the visitor's actions.
        has_session: The visitor has signed in with the form, and so can sign out.
    """

    forgery_token: str
    author: str = DEFAULT_AUTHOR
    has_session: bool = False


def get_visitor(request: Request) -> Visitor:
    return request.state.visitor


def is_api_request(request: Request) -> bool:
    return f"{request.scope['path']}/".startswith("/api/")


async def _get_store(request: Request) -> Store:
    return request.app.state.store


async def _read_form(request: Request) -> FormData:
    return await request.form(max_files=0)


StoreDependency = Annotated[Store, Depends(_get_store)]
FormDependency = Annotated[FormData, Depends(_read_form)]
"""Every value is text, because a form with a file is refused."""
