"""Signed, expiring sessions."""

import secrets
from dataclasses import asdict, dataclass

from itsdangerous import BadData, URLSafeSerializer

from flowsieve.common import Clock

SESSION_COOKIE = "session"
SESSION_SECONDS = 12 * 3600


@dataclass(frozen=True)
class Session:
    id: str
    author: str
    expiry_time: float


class SessionManager:
    """Creates, verifies and revokes the values of session cookies.

    The signing key is random, so a restart ends every session. A key derived from the password would let a client
    test guesses against a cookie, outside the limit on failed attempts.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._serializer = URLSafeSerializer(secrets.token_bytes(32))
        self._revoked_sessions: set[Session] = set()

    def create_cookie_value(self, author: str) -> str:
        session = Session(secrets.token_urlsafe(16), author, self._clock() + SESSION_SECONDS)
        return self._serializer.dumps(asdict(session))

    def load_session(self, cookie_value: str | None) -> Session | None:
        """Return the session of `cookie_value`, or None if it is absent, forged, expired or revoked."""
        try:
            session = Session(**self._serializer.loads(cookie_value or ""))
        except BadData:
            return None
        return session if session.expiry_time > self._clock() and session not in self._revoked_sessions else None

    def revoke_session(self, session: Session) -> None:
        now = self._clock()
        self._revoked_sessions = {revoked for revoked in self._revoked_sessions if revoked.expiry_time > now}
        self._revoked_sessions.add(session)
