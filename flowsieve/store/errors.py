"""The error of a store that cannot be used at the moment."""

from flowsieve.common import FlowsieveError


class StoreUnavailableError(FlowsieveError):
    """The database is unreachable, locked or full, or denies access. The same call may succeed later."""
