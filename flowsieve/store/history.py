"""Reading what analysts have decided."""

import msgspec
from sqlalchemy import select

from flowsieve.records import Silence, Timestamp, TriageEvent, decode_timestamp, get_current_timestamp
from flowsieve.store import schema
from flowsieve.store.connection import Store

_SILENCE_DECODER = msgspec.json.Decoder(Silence, dec_hook=decode_timestamp)


def list_history(store: Store, incident_id: str) -> list[TriageEvent]:
    """Return the changes of state and the comments of the incident `incident_id`, oldest first."""
    table = schema.triage_events
    with store.begin_read() as connection:
        rows = connection.execute(select(table).where(table.c.incident_id == incident_id).order_by(table.c.number))
        return [
            TriageEvent(
                time=Timestamp(row.time),
                state=row.state,
                author=row.author,
                comment=row.comment,
                until=None if row.until is None else Timestamp(row.until),
            )
            for row in rows
        ]


def list_silences(store: Store) -> list[Silence]:
    """Return the silences that are in effect, the first to end first."""
    columns = schema.silences.c
    statement = select(columns.document).where(columns.until > get_current_timestamp()).order_by(columns.until)
    with store.begin_read() as connection:
        return [_SILENCE_DECODER.decode(document) for document in connection.scalars(statement)]
