"""The time spans of the stored incidents of given behaviors. Times are in microseconds since 1970."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import select

from flowsieve.store import schema
from flowsieve.store.connection import Store, split_values


class IncidentSpan(NamedTuple):
    first_seen: int
    last_seen: int
    incident_id: str


def read_behavior_spans(store: Store, behavior_keys: Sequence[int]) -> dict[int, list[IncidentSpan]]:
    """Return the spans of the non-empty incidents by `compute_behavior_key`, earliest first."""
    columns = schema.incidents.c
    # With a condition on `is_empty`, SQLite could scan another index instead of seeking in `incidents_by_behavior`.
    statement = select(columns.behavior_key, columns.is_empty, columns.first_seen, columns.last_seen, columns.id)
    spans = defaultdict(list)
    with store.begin_read() as connection:
        for chunk in split_values(behavior_keys):
            for behavior_key, is_empty, *fields in connection.execute(statement.where(columns.behavior_key.in_(chunk))):
                if not is_empty:
                    spans[behavior_key].append(IncidentSpan(*fields))
    return {behavior_key: sorted(key_spans) for behavior_key, key_spans in spans.items()}
