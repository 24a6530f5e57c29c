"""Reading and counting stored incidents. Times are microseconds since 1970."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, get_args

import orjson
from sqlalchemy import ColumnElement, Connection, Select, and_, false, func, select, true

from flowsieve.common import InputError
from flowsieve.records import (
    MICROSECONDS_PER_SECOND,
    SEVERITIES,
    Incident,
    Timestamp,
    TriageState,
    decode_incident,
    format_timestamp,
)
from flowsieve.store import schema
from flowsieve.store.address_search import match_address_range
from flowsieve.store.connection import Store, split_values
from flowsieve.store.hosts import match_period

Facet = Literal["state", "severity", "category", "sensor"]

MAX_RESOLVED_IDS = 1000
_MAX_SEARCH_WORDS = 10
_MAX_MERGE_DEPTH = 100
_STREAMED_INCIDENTS = 500
"""The number of records that `iterate_incidents` holds at once."""
_columns = schema.incidents.c


@dataclass(frozen=True, kw_only=True)
class IncidentQuery:
    """A selection of incidents, without the withdrawn and merged ones. An empty filter selects everything.

    Attributes:
        host: An address or a CIDR range, which the incident lists in any role.
        text: Words that all occur in its id, summary, category, sensor, technique, addresses, names or ports.
        ids: None, or the only incidents to consider. `resolve_search` sets it.
        since: With `until`, which is exclusive, a period that the incident overlaps.
        order: `severity` is the most severe first, and within a severity like `recent`: the last seen first.
        limit: With `offset`, the page of `list_incidents`. The other functions ignore both.
    """

    host: str | None = None
    text: str | None = None
    ids: Collection[str] | None = None
    severities: Collection[str] = ()
    states: Collection[str] = ()
    status: str | None = None
    categories: Collection[str] = ()
    sensor: str | None = None
    since: int | None = None
    until: int | None = None
    order: Literal["severity", "recent"] = "severity"
    limit: int = 100
    offset: int = 0


@dataclass(frozen=True)
class StoredIncident:
    """The latest revision of an incident, with its triage state.

    Attributes:
        document: The native record as JSON. It is decoded only on the first use of `incident`.
        updated_at: The wall-clock time of the last change of the record or the state.
    """

    document: str
    state: TriageState
    silenced_until: Timestamp | None
    updated_at: Timestamp

    @cached_property
    def incident(self) -> Incident:
        return decode_incident(self.document)

    def convert_to_json_object(self) -> dict[str, Any]:
        """Return the native record with `state`, `updated_at` and, if it applies, `silenced_until`."""
        fields = {"state": self.state, "updated_at": format_timestamp(self.updated_at)}
        if self.silenced_until is not None:
            fields["silenced_until"] = format_timestamp(self.silenced_until)
        return orjson.loads(self.document) | fields


def get_incident(store: Store, incident_id: str) -> StoredIncident | None:
    """Return the incident `incident_id`, or the one into which it was merged, or None if it is not stored."""
    with store.begin_read() as connection:
        return resolve_incident(connection, incident_id)


def get_incidents(store: Store, incident_ids: Sequence[str]) -> list[StoredIncident]:
    """Return those of `incident_ids` that are stored, in that order, without following merges."""
    with store.begin_read() as connection:
        return read_incidents(connection, incident_ids)


def resolve_search(store: Store, query: IncidentQuery) -> IncidentQuery:
    """Return `query` with the ids that its `text` matches in place of that text, if they are few.

    A search for rare words scans every incident. With this, a count and a list share one scan.
    """
    if not query.text:
        return query
    with store.begin_read() as connection:
        statement = select(_columns.id).where(_build_condition(connection, IncidentQuery(text=query.text)))
        incident_ids = connection.scalars(statement.limit(MAX_RESOLVED_IDS + 1)).all()
    return replace(query, text=None, ids=incident_ids) if len(incident_ids) <= MAX_RESOLVED_IDS else query


def list_incidents(store: Store, query: IncidentQuery) -> list[StoredIncident]:
    """Return one page of the incidents of `query`."""
    with store.begin_read() as connection:
        incident_ids = connection.scalars(_select_ids(connection, query).limit(query.limit).offset(query.offset)).all()
        return read_incidents(connection, incident_ids)


def iterate_incidents(store: Store, query: IncidentQuery) -> Iterator[StoredIncident]:
    """Yield all incidents of `query`. No connection is held between two of them, so the consumer may be slow."""
    with store.begin_read() as connection:
        incident_ids = connection.scalars(_select_ids(connection, query)).all()
    for start in range(0, len(incident_ids), _STREAMED_INCIDENTS):
        with store.begin_read() as connection:
            incidents = read_incidents(connection, incident_ids[start : start + _STREAMED_INCIDENTS])
        yield from incidents


def count_incidents(store: Store, query: IncidentQuery) -> int:
    with store.begin_read() as connection:
        return connection.execute(select(func.count()).where(_build_condition(connection, query))).scalar_one()


def count_incident_facets(store: Store, query: IncidentQuery) -> dict[Facet, Counter[str]]:
    """Return the number of incidents of `query` by state, by severity, by category and by sensor, in one pass."""
    columns = _columns.state, _columns.level, _columns.category, _columns.sensor
    facets: dict[Facet, Counter[str]] = {facet: Counter() for facet in get_args(Facet)}
    with store.begin_read() as connection:
        condition = _build_condition(connection, query)
        rows = connection.execute(select(*columns, func.count()).where(condition).group_by(*columns))
        for state, level, category, sensor, count in rows:
            for counts, value in zip(facets.values(), (state, SEVERITIES[level], category, sensor), strict=True):
                counts[value] += count
    return facets


def count_incidents_over_time(store: Store, query: IncidentQuery, step_seconds: int) -> dict[int, Counter[str]]:
    """Return the number of incidents of each severity by the start of the interval in which they were last seen.

    The intervals are multiples of `step_seconds` since 1970. Those without an incident are left out.
    """
    step = step_seconds * MICROSECONDS_PER_SECOND
    # SQLite sorts by one integer much faster than by two.
    group_key = (_columns.last_seen // step * len(SEVERITIES) + _columns.level).label("group_key")
    counts: dict[int, Counter[str]] = defaultdict(Counter)
    with store.begin_read() as connection:
        statement = select(group_key, func.count()).where(_build_condition(connection, query)).group_by("group_key")
        for key, count in connection.execute(statement):
            index, level = divmod(key, len(SEVERITIES))
            counts[index * step][SEVERITIES[level]] = count
    return dict(sorted(counts.items()))


def get_time_range(store: Store, query: IncidentQuery) -> tuple[Timestamp, Timestamp] | None:
    """Return the earliest and the latest `last_seen` of the incidents of `query`, or None if there are none."""
    with store.begin_read() as connection:
        statement = select(_columns.last_seen).where(_build_condition(connection, query, is_ordered=True)).limit(1)
        first, last = (
            connection.scalar(statement.order_by(order)) for order in (_columns.last_seen, _columns.last_seen.desc())
        )
    return None if first is None or last is None else (Timestamp(first), Timestamp(last))


def resolve_incident(connection: Connection, incident_id: str) -> StoredIncident | None:
    """Like `get_incident`, within a transaction."""
    stored = None
    next_id: str | None = incident_id
    for _ in range(_MAX_MERGE_DEPTH):
        if not next_id or not (matches := read_incidents(connection, [next_id])):
            break
        stored = matches[0]
        next_id = stored.incident.merged_into
    return stored


def read_incidents(connection: Connection, incident_ids: Sequence[str]) -> list[StoredIncident]:
    """Return those of `incident_ids` that are stored, in that order."""
    documents, silences = schema.incident_documents, schema.silences
    statement = (
        select(_columns.id, documents.c.document, _columns.state, silences.c.until, _columns.updated_at)
        .join(documents, documents.c.id == _columns.id)
        .outerjoin(silences, silences.c.behavior_key == _columns.behavior_key)
    )
    incidents = {
        incident_id: StoredIncident(
            document, state, Timestamp(until) if state == "silenced" else None, Timestamp(updated_at)
        )
        for chunk in split_values(incident_ids)
        for incident_id, document, state, until, updated_at in connection.execute(
            statement.where(_columns.id.in_(chunk))
        )
    }
    return [incidents[incident_id] for incident_id in incident_ids if incident_id in incidents]


def _select_ids(connection: Connection, query: IncidentQuery) -> Select[Any]:
    order = [_columns.last_seen.desc(), _columns.id.desc()]
    if query.order == "severity":
        order.insert(0, _columns.level.desc())
    return select(_columns.id).where(_build_condition(connection, query, is_ordered=True)).order_by(*order)


def _build_condition(connection: Connection, query: IncidentQuery, is_ordered: bool = False) -> ColumnElement[bool]:
    """Return the condition of `query`. `is_ordered` states that the statement sorts by severity or by time."""
    # The longest word is the likeliest to reject a row, so it is tested first.
    words = sorted(dict.fromkeys((query.text or "").casefold().split()), key=len, reverse=True)
    if len(words) > _MAX_SEARCH_WORDS:
        raise InputError(f"The search has {len(words):,} words, above the limit of {_MAX_SEARCH_WORDS}")
    # SQLite takes `is_empty = 0` for selective, and would sort every row of an index that begins with that column.
    # The inequality makes it walk an index that is in order, which is faster if that index has the filters' columns.
    uncovered_filters = words, query.host, query.categories, query.sensor, query.status
    prefers_other_index = query.ids is not None or (is_ordered and not any(uncovered_filters))
    is_listed = _columns.is_empty != true() if prefers_other_index else _columns.is_empty == false()
    conditions = [is_listed, match_period(schema.incidents, query.since, query.until)]
    allowed_values: dict[str, Collection[Any]] = {
        "level": [SEVERITIES.index(severity) for severity in query.severities],
        "state": query.states,
        "category": query.categories,
        "status": [query.status] if query.status else [],
        "sensor": [query.sensor] if query.sensor else [],
    }
    conditions += [_columns[name].in_(values) for name, values in allowed_values.items() if values]
    if query.ids is not None:
        conditions.append(_columns.id.in_(query.ids))
    if query.host:
        conditions.append(match_address_range(connection, query.host))
    conditions += [_columns.search_text.contains(word, autoescape=True) for word in words]
    return and_(*conditions)
