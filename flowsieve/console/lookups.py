"""Reading a record that a URL names."""

from fastapi import HTTPException, status

from flowsieve.store import Store, StoredIncident, get_incident


def require_incident(store: Store, incident_id: str) -> StoredIncident:
    """Return the incident `incident_id` or the one into which it was merged, or raise an HTTPException for 404."""
    if stored := get_incident(store, incident_id):
        return stored
    raise HTTPException(
        status.HTTP_404_NOT_FOUND, f"There is no incident {incident_id!r}; it may be older than the store's retention"
    )
