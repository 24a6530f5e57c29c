"""The check of a query string that applies to every API route."""

from collections import Counter

from fastapi import Request

from flowsieve.common import InputError

_REPEATABLE_NAMES = ("severity", "state", "category")


async def reject_repeated_parameters(request: Request) -> None:
    """Raise InputError for a repeated parameter that takes one value. FastAPI would silently use the last."""
    for name, count in Counter(name for name, _ in request.query_params.multi_items()).items():
        if count > 1 and name not in _REPEATABLE_NAMES:
            raise InputError(f"{name}: takes one value, and the query has {count}")
