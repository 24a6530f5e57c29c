"""The ranking of hosts, which is recomputed for a host whenever one of its incidents changes."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, Double, case, delete, func, select, true

from flowsieve.presentation import list_host_evidence
from flowsieve.ranking import LEVEL_RATIO, HostRanker, Involvement
from flowsieve.records import ACTIVE_STATES, REPORTED_STATES, SEVERITIES, HostRisk, decode_timestamp, encode_record
from flowsieve.store import schema
from flowsieve.store.connection import Store, split_values
from flowsieve.store.keys import compute_group_key, encode_address, encode_address_range

_HOST_DECODER = msgspec.json.Decoder(HostRisk, dec_hook=decode_timestamp)
_involvements = schema.involvements.c


def list_hosts(store: Store, host: str | None = None, limit: int | None = 100, offset: int = 0) -> list[HostRisk]:
    """Return the hosts that have new or acknowledged incidents, highest risk first.

    `host` is an address or a CIDR range. An address has an entry for each sensor that sees it.
    """
    columns = schema.hosts.c
    order = columns.risk.desc(), columns.surprise.desc(), columns.alert_count.desc(), columns.top_incident_id
    keys = select(columns.host_key).where(_match_host(host)).order_by(*order, columns.role, columns.host_key)
    statement = select(columns.document).where(columns.host_key.in_(keys.limit(limit).offset(offset).correlate(None)))
    with store.begin_read() as connection:
        documents = connection.scalars(statement.order_by(*order, columns.role, columns.host_key))
        return [_HOST_DECODER.decode(document) for document in documents]


def count_hosts(store: Store, host: str | None = None) -> int:
    """Return the number of hosts that `list_hosts` has without a limit."""
    with store.begin_read() as connection:
        return connection.execute(select(func.count()).select_from(schema.hosts).where(_match_host(host))).scalar_one()


def rank_hosts_in_period(store: Store, since: int | None, until: int | None, limit: int) -> list[HostRisk]:
    """Return up to `limit` hosts, ranked by their incidents between `since` and `until`, resolved ones included."""
    condition = _involvements.state.in_(REPORTED_STATES) & match_period(schema.involvements, since, until)
    with store.begin_read() as connection:
        host_keys = _select_strongest_hosts(connection, condition, limit)
        return _rank_involvements(_read_involvements(connection, host_keys, condition))


def match_period(table: Any, since: int | None, until: int | None) -> ColumnElement[bool]:
    """Return the condition that a row of `table` overlaps the period from `since` up to, but without, `until`."""
    is_after_start = true() if since is None else table.c.last_seen >= since
    return is_after_start if until is None else is_after_start & (table.c.first_seen < until)


def list_host_keys(connection: Connection, incident_ids: Sequence[str]) -> set[int]:
    """Return the keys of the hosts that the stored incidents `incident_ids` involve."""
    return {
        host_key
        for chunk in split_values(incident_ids)
        for host_key in connection.scalars(select(_involvements.host_key).where(_involvements.incident_id.in_(chunk)))
    }


def refresh_hosts(connection: Connection, host_keys: Collection[int]) -> None:
    """Recompute the rows of `host_keys` from their involvements."""
    for chunk in split_values(list(host_keys)):
        involvements = _read_involvements(connection, chunk, _involvements.state.in_(ACTIVE_STATES))
        involvements_by_incident = {involvement.incident_id: involvement for involvement in involvements}
        rows = [
            _build_host_row(host, involvements_by_incident[host.incidents[0]])
            for host in _rank_involvements(involvements)
        ]
        connection.execute(delete(schema.hosts).where(schema.hosts.c.host_key.in_(chunk)))
        if rows:
            connection.execute(schema.hosts.insert(), rows)


def compute_host_key(sensor: str, replay: bool, address: str) -> int:
    """Return the key of a host. It is the same before and after `SafeText` has replaced characters."""
    return compute_group_key(schema.clean_text(sensor), replay, schema.clean_text(address))


def _match_host(host: str | None) -> ColumnElement[bool]:
    return schema.hosts.c.address_key.between(*encode_address_range(host)) if host else true()


def _read_involvements(
    connection: Connection, host_keys: Sequence[int], condition: ColumnElement[bool]
) -> list[Involvement]:
    statement = select(*(_involvements[name] for name in Involvement._fields))
    rows = connection.execute(statement.where(_involvements.host_key.in_(host_keys), condition)).all()
    return list(map(Involvement._make, rows))


def _rank_involvements(involvements: Sequence[Involvement]) -> list[HostRisk]:
    ranker = HostRanker()
    for involvement in involvements:
        ranker.add_involvement(involvement)
    return ranker.rank_hosts()


def _select_strongest_hosts(connection: Connection, condition: ColumnElement[bool], limit: int) -> Sequence[int]:
    """Return the keys of the `limit` hosts whose involvements that meet `condition` have the highest total weight.

    A host's highest level selects its band of risk, so only the levels that are needed to reach `limit` are examined.
    """
    for min_level in reversed(range(len(SEVERITIES))):
        candidates = select(_involvements.host_key).where(condition, _involvements.level >= min_level)
        if len(connection.scalars(candidates.distinct().limit(limit)).all()) == limit:
            break
    factor = case({level: float(LEVEL_RATIO**level) for level in range(len(SEVERITIES))}, value=_involvements.level)
    pieces = (
        select(
            _involvements.host_key,
            func.max(_involvements.level).label("level"),
            func.max(_involvements.weight * factor.cast(Double)).label("weight"),
        )
        .where(condition, _involvements.host_key.in_(candidates.correlate(None)))
        .group_by(_involvements.host_key, _involvements.piece, _involvements.is_target)
        .subquery()
    )
    order = func.max(pieces.c.level).desc(), func.sum(pieces.c.weight).desc(), pieces.c.host_key
    return connection.scalars(select(pieces.c.host_key).group_by(pieces.c.host_key).order_by(*order).limit(limit)).all()


def _build_host_row(host: HostRisk, strongest: Involvement) -> dict[str, Any]:
    return {
        "host_key": compute_host_key(host.sensor, host.replay, host.host),
        "address_key": encode_address(host.host),
        "risk": host.risk,
        "surprise": strongest.surprise,
        "alert_count": strongest.alert_count,
        "top_incident_id": strongest.incident_id,
        "host": host.host,
        "sensor": host.sensor,
        "replay": host.replay,
        "severity": host.severity,
        "role": host.role,
        "evidence": ", ".join(list_host_evidence(host)),
        "incident_count": len(host.incidents),
        "last_seen": host.last_seen,
        "document": encode_record(host).decode(),
    }
