"""HTTP request errors. No message contains a URL, a header or a body, so each is safe to log."""

from flowsieve.common.errors import FlowsieveError

INVALID_PAYLOAD_STATUSES = (400, 413, 422)
"""These reject the request body. Any other status can result from a deployment or a token rotation."""
_TEMPORARY_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_THROTTLING_STATUSES = (429, 503)


class HttpError(FlowsieveError):
    """A request failed.

    Attributes:
        is_temporary: Whether the same request may succeed later.
        is_throttled: Whether the server declined the request unprocessed and asked for fewer requests.
        retry_after: The seconds that the server asked the client to wait, or 0.
    """

    is_temporary = False
    is_throttled = False
    retry_after = 0.0


class TransportError(HttpError):
    """Name resolution, the connection, TLS or the HTTP framing failed."""

    is_temporary = True


class DeadlineError(TransportError):
    """The request was cancelled at its deadline."""


class BodyError(HttpError):
    """The response body exceeds its size limit or cannot be decompressed."""


class StatusError(HttpError):
    """The response status is not 2xx. `body` may quote the request's secrets; redact it before logging."""

    def __init__(self, status: int, retry_after: float, body: bytes) -> None:
        super().__init__(f"HTTP {status}" + (f", Retry-After {retry_after:.0f} s" if retry_after else ""))
        self.status = status
        self.body = body
        self.retry_after = retry_after
        self.is_temporary = status in _TEMPORARY_STATUSES
        self.is_throttled = status in _THROTTLING_STATUSES
