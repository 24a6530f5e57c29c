"""The position of one page within a list."""

from dataclasses import dataclass

from fastapi import Request

from flowsieve.console.pages.urls import build_page_url

PAGE_SIZE = 50
MAX_PAGE_SIZE = 100
"""A greater `limit` is reduced to this, which bounds the time to render a page."""


@dataclass(frozen=True)
class Pagination:
    """The rows from `offset` on, at most `limit` of them, out of `total_count`."""

    offset: int
    limit: int
    total_count: int
    previous_url: str | None
    next_url: str | None

    @property
    def first_number(self) -> int:
        return self.offset + 1

    @property
    def last_number(self) -> int:
        return min(self.offset + self.limit, self.total_count)


def build_pagination(request: Request, total_count: int, offset: int, limit: int | None) -> Pagination:
    """Return the page at `offset`, or the last one if the list has become shorter than that, as it does in triage."""
    limit = min(limit or PAGE_SIZE, MAX_PAGE_SIZE)
    if offset >= total_count:
        offset = max(total_count - 1, 0) // limit * limit
    return Pagination(
        offset=offset,
        limit=limit,
        total_count=total_count,
        previous_url=build_page_url(request, offset=max(offset - limit, 0) or None) if offset else None,
        next_url=build_page_url(request, offset=offset + limit) if offset + limit < total_count else None,
    )
