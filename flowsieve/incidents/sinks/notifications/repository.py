"""One destination's rows in the store, through which processes and runs avoid repeating each other's messages."""

import logging
import math
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from flowsieve.common import FlowsieveError, Throttle
from flowsieve.incidents.sinks.notifications.destination import SEND_TIMEOUT
from flowsieve.records import SECONDS_PER_DAY, Incident
from flowsieve.store import (
    ClaimResult,
    NotificationState,
    Store,
    claim_notifications,
    delete_expired_notifications,
    list_queued_reports,
    read_resolved_levels,
    save_notification_states,
)

if TYPE_CHECKING:
    from flowsieve.incidents.storage import StoreClient

log = logging.getLogger(__name__)

MAX_IDLE_SECONDS = 7 * SECONDS_PER_DAY
"""An incident is evicted, with any queued report, this long after its last report."""
_LEASE_SECONDS = SEND_TIMEOUT + 15
_FAILURES_UNTIL_OUTAGE = 2

_Result = TypeVar("_Result")


class NotificationRepository:
    """Each method may block, and returns None if the store is unavailable. Call them from one thread at a time.

    A `store_key` is that of an `Outbox`.

    Args:
        store_client: The store.
        retry_interval: Seconds after a failure in which the store is not used.

    Attributes:
        retry_time: The monotonic time at which that interval ends.
        has_responded: Whether any call has succeeded.
    """

    def __init__(self, store_client: "StoreClient", retry_interval: float) -> None:
        self.retry_time = -math.inf
        self.has_responded = False
        self._store_client = store_client
        self._retry_interval = retry_interval
        self._owner = secrets.token_hex(8)
        self._failure_count = 0
        self._expiry_throttle = Throttle(SECONDS_PER_DAY)

    @property
    def is_in_outage(self) -> bool:
        """Whether to send without a claim: a store that is down must not also stop the notifications."""
        return self._failure_count >= _FAILURES_UNTIL_OUTAGE

    def list_queued_reports(self, store_key: str, limit: int) -> list[Incident] | None:
        return self._call_store(lambda store: list_queued_reports(store, store_key, limit))

    def save_states(self, store_key: str, states: Mapping[str, NotificationState]) -> dict[str, int] | None:
        """Store `states`, release their claims, and return the notified levels of all processes."""
        return self._call_store(lambda store: save_notification_states(store, store_key, self._owner, states))

    def claim_incidents(self, store_key: str, incident_ids: Sequence[str]) -> ClaimResult | None:
        """Claim `incident_ids`, and update the store client's suppressions, so that the latest triage applies."""

        def claim(store: Store) -> ClaimResult:
            result = claim_notifications(store, store_key, self._owner, incident_ids, _LEASE_SECONDS)
            self._store_client.refresh_suppressions()
            return result

        return self._call_store(claim)

    def read_resolved_levels(self, incident_ids: Sequence[str]) -> dict[str, int] | None:
        """Return the stored severity level of each of `incident_ids` that an analyst has resolved."""
        return self._call_store(lambda store: read_resolved_levels(store, incident_ids))

    def _call_store(self, operation: Callable[[Store], _Result]) -> _Result | None:
        if time.monotonic() < self.retry_time:
            return None

        def run_operation(store: Store) -> _Result:
            if self._expiry_throttle.try_acquire():
                delete_expired_notifications(store, MAX_IDLE_SECONDS)
            return operation(store)

        try:
            result = self._store_client.call_with_timeout(run_operation)
        except FlowsieveError as error:
            self.retry_time = time.monotonic() + self._retry_interval
            self._failure_count += 1
            if self._failure_count == _FAILURES_UNTIL_OUTAGE:
                log.warning("Notifying without the store, so another process may repeat a message. %s", error)
            return None
        self._failure_count = 0
        self.has_responded = True
        return result
