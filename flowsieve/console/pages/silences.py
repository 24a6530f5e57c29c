"""The list of the silences that are in effect."""

from fastapi import APIRouter, Response

from flowsieve.console.pages.pagination import PAGE_SIZE, build_pagination
from flowsieve.console.pages.rendering import PageDependency
from flowsieve.console.parameters import Offset
from flowsieve.store import list_silences

router = APIRouter()


@router.get("/silences")
def show_silences(page: PageDependency, offset: Offset = 0) -> Response:
    silences = list_silences(page.store)
    pages = build_pagination(page.request, len(silences), offset, PAGE_SIZE)
    return page.render_template("silences.html", silences=silences[pages.offset : pages.last_number], pages=pages)
