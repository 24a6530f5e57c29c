"""Selecting data sources from the list that Grafana's API returns."""

from typing import Any

from flowsieve.common import InputError
from flowsieve.dashboards.settings import DEFAULT_DATA_SOURCE_UID, DEFAULT_STORE_SOURCE_UID, NO_STORE_SOURCE

_STORE_DATABASE = "flowsieve"


def select_prometheus(sources: list[dict[str, Any]], requested: str | None) -> str:
    """Return the uid of the Prometheus named `requested`, by default the provisioned one or the only one."""
    names_by_uid = {source["uid"]: source["name"] for source in sources if "prometheus" in source["type"]}
    if not names_by_uid:
        raise InputError("Grafana has no Prometheus data source; add the one that scrapes flowsieve")
    matches = [uid for uid, name in names_by_uid.items() if (requested or DEFAULT_DATA_SOURCE_UID) in (uid, name)]
    if matches:
        return matches[0]
    if not requested and len(names_by_uid) == 1:
        return next(iter(names_by_uid))
    raise InputError(
        f"Name one of Grafana's Prometheus data sources with --data-source: {sorted(names_by_uid.values())}"
    )


def select_store(sources: list[dict[str, Any]], requested: str | None) -> str | None:
    """Return the uid of the PostgreSQL data source named `requested`, or None to omit the store's tables.

    The default is the provisioned one, or the only one for the database `flowsieve`. Any other belongs to another
    program.
    """
    if requested == NO_STORE_SOURCE:
        return None
    candidates = [source for source in sources if "postgres" in source["type"]]
    for source in candidates:
        if (requested or DEFAULT_STORE_SOURCE_UID) in (source["uid"], source["name"]):
            return source["uid"]
    if not requested:
        candidates = [source for source in candidates if _get_database(source) == _STORE_DATABASE]
        if len(candidates) <= 1:
            return candidates[0]["uid"] if candidates else None
    names = sorted(source["name"] for source in candidates)
    raise InputError(
        f"--store-data-source must be `{NO_STORE_SOURCE}` or one of these PostgreSQL data sources: {names}"
    )


def _get_database(source: dict[str, Any]) -> str | None:
    """Return the name of the database, which older versions of Grafana keep outside `jsonData`."""
    return (source.get("jsonData") or {}).get("database") or source.get("database")
