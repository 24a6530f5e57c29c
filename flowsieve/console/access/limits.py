"""The limits on the size of a request."""

from fastapi import HTTPException, Request
from starlette.types import Message, Receive

MAX_BODY_BYTES = 128 * 1024
"""A comment of the maximum length fits, even if each of its characters is encoded in 12 bytes."""
MAX_URL_BYTES = 8 * 1024


def verify_size(request: Request) -> None:
    """Raise HTTPException if the URL or the declared length of the body exceeds its limit."""
    if len(request.scope["path"]) + len(request.scope["query_string"]) > MAX_URL_BYTES:
        raise HTTPException(414, f"The URL exceeds the limit of {MAX_URL_BYTES:,} bytes")
    declared_length = request.headers.get("content-length", "")
    if declared_length.isdecimal():
        _verify_body_size(int(declared_length))


def limit_body(receive: Receive) -> Receive:
    """Return a `receive` that raises HTTPException once the body exceeds the limit. A chunked body declares none."""
    byte_count = 0

    async def receive_within_limit() -> Message:
        nonlocal byte_count
        message = await receive()
        byte_count += len(message.get("body", b""))
        _verify_body_size(byte_count)
        return message

    return receive_within_limit


def _verify_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise HTTPException(413, f"The request's body exceeds the limit of {MAX_BODY_BYTES:,} bytes")
