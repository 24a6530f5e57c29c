"""The confirmation of a triage action, which a short-lived cookie carries over the redirect to the next page."""

from dataclasses import dataclass
from urllib.parse import quote, unquote

from fastapi import Request, Response

from flowsieve.common import format_count
from flowsieve.console.access.cookies import format_cookie, get_cookie
from flowsieve.records import TRIAGE_STATES

_COOKIE = "notice"
_LIFETIME_SECONDS = 30
_MAX_COOKIE_LENGTH = 3800
"""A browser discards a cookie of more than 4,096 bytes."""
_SEPARATOR = "|"
_MESSAGES_BY_ACTION = {
    "new": "Reopened {incidents}.",
    "acknowledged": "Acknowledged {incidents}.",
    "resolved": "Resolved {incidents}.",
    "false_positive": "Marked {incidents} as false positive.",
    "silenced": "Silenced the behavior in {incidents}.",
    "undo": "Restored the previous state of {incidents}.",
    "end_silence": "Ended the silence.",
    "comment": "Added the comment.",
}


@dataclass(frozen=True)
class Notice:
    """An action that has succeeded.

    Attributes:
        action: A triage state, `undo`, `end_silence` or `comment`.
        incident_ids: The incidents to undo the action on. Empty if there were too many for the cookie.
    """

    action: str
    incident_count: int = 1
    incident_ids: tuple[str, ...] = ()

    @property
    def can_undo(self) -> bool:
        return self.action in TRIAGE_STATES and bool(self.incident_ids)

    def format_message(self) -> str:
        return _MESSAGES_BY_ACTION[self.action].format(incidents=format_count(self.incident_count, "incident"))


def attach_notice(request: Request, response: Response, notice: Notice) -> None:
    header = [notice.action, str(notice.incident_count)]
    value = _SEPARATOR.join([*header, *(quote(incident_id, safe="") for incident_id in notice.incident_ids)])
    if len(value) > _MAX_COOKIE_LENGTH:
        value = _SEPARATOR.join(header)
    response.headers.append("Set-Cookie", format_cookie(request, _COOKIE, value, _LIFETIME_SECONDS))


def delete_notice(request: Request, response: Response) -> None:
    response.headers.append("Set-Cookie", format_cookie(request, _COOKIE, "", max_age=0))


def read_notice(request: Request) -> Notice | None:
    """Return the notice in the cookie of `request`. A live update, possibly of another tab, never consumes it."""
    if "x-live-update" in request.headers:
        return None
    try:
        action, count_text, *incident_ids = (get_cookie(request, _COOKIE) or "").split(_SEPARATOR)
        notice = Notice(action, int(count_text[:6]), tuple(map(unquote, incident_ids)))
    except ValueError:
        return None
    return notice if action in _MESSAGES_BY_ACTION else None
