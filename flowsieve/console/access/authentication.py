"""Authentication by the sign-in form or by a bearer token."""

import hashlib
import hmac
from collections.abc import Sequence

from fastapi import HTTPException, Request, status

from flowsieve.common import Clock
from flowsieve.console.access.attempts import AttemptLimiter
from flowsieve.console.access.cookies import get_cookie
from flowsieve.console.access.sessions import SESSION_COOKIE, Session, SessionManager

BEARER_CHALLENGE = {"WWW-Authenticate": 'Bearer realm="flowsieve"'}


class Authenticator:
    """Compares what a client presents with `secrets`. Use it from the event loop only.

    The form and bearer tokens have separate limits, so that a script with an outdated token does not lock out the
    people who share its address.
    """

    def __init__(self, secrets: Sequence[str], clock: Clock) -> None:
        self.is_required = bool(secrets)
        self.sessions = SessionManager(clock)
        self._digests = [hashlib.sha256(secret.encode(errors="surrogateescape")).digest() for secret in secrets]
        self._form_limiter = AttemptLimiter(clock)
        self._bearer_limiter = AttemptLimiter(clock)

    def load_session(self, request: Request) -> Session | None:
        return self.sessions.load_session(get_cookie(request, SESSION_COOKIE))

    def verify_password(self, request: Request, password: str) -> None:
        """Raise HTTPException unless `password`, from the sign-in form, is one of the secrets."""
        if not self._check_secret(request, password.encode(errors="replace"), self._form_limiter):
            raise HTTPException(status.HTTP_401_UNAUTHORIZED, "The password is wrong")

    def has_valid_bearer_token(self, request: Request) -> bool:
        """Return False if `request` has no bearer token, and raise HTTPException if its token is wrong."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            return False
        if not self._check_secret(request, token.encode("latin-1"), self._bearer_limiter):
            raise HTTPException(status.HTTP_401_UNAUTHORIZED, "The bearer token is wrong", BEARER_CHALLENGE)
        return True

    def _check_secret(self, request: Request, candidate: bytes, limiter: AttemptLimiter) -> bool:
        """Compare digests, so that the time depends on neither the content nor the length of a secret."""
        limiter.verify_allowed(request)
        candidate_digest = hashlib.sha256(candidate.strip()).digest()
        matches = [hmac.compare_digest(candidate_digest, digest) for digest in self._digests]
        if not any(matches):
            limiter.record_failure(request)
        return any(matches)
