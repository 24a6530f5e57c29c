"""Which traffic the addresses and incidents that a user gives stand for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from flowsieve.alerts import INVALID_ADDRESS, Interval, parse_address, parse_networks, read_incident_files
from flowsieve.common import InputError, format_count
from flowsieve.records import SEVERITIES, Incident
from flowsieve.store import is_incident_store, open_store
from flowsieve.trainer.settings import TrainingSettings

_FLOOD_CATEGORY = "Flood"


class FloodPeriod(NamedTuple):
    """The flows to `victim` that start from `first_seen` to `last_seen`, in microseconds since the epoch."""

    victim: str
    first_seen: int
    last_seen: int


@dataclass
class ExclusionRules:
    """The traffic to exclude.

    Attributes:
        networks: The interval of each address or range of `--exclude`, by its text.
        categories_by_source: The categories of the incidents of each source, all of whose flows are excluded.
        flood_periods: The floods among the incidents.
        incident_count: The number of incidents that gave a source or a flood period.
        warnings: Messages about incidents that exclude nothing. They contain no address.
    """

    networks: dict[str, Interval]
    categories_by_source: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    flood_periods: list[FloodPeriod] = field(default_factory=list)
    incident_count: int = 0
    warnings: list[str] = field(default_factory=list)

    def list_intervals(self) -> dict[str, Interval]:
        """Return `networks`, and an interval for each source of an incident."""
        return self.networks | parse_networks(self.categories_by_source, "--exclude-incidents")


def load_exclusion_rules(settings: TrainingSettings) -> ExclusionRules | None:
    """Return the rules that `settings` give, or None if they have neither option.

    Raises:
        InputError: An address is invalid, or a file is unreadable or holds something other than incidents.
    """
    if not settings.exclude and settings.exclude_incidents is None:
        return None
    rules = ExclusionRules(parse_networks(settings.exclude or (), "--exclude"))
    if settings.exclude and not rules.networks:
        raise InputError("--exclude is empty; it takes addresses or CIDR ranges, such as 10.0.0.0/8")
    if settings.exclude_incidents is not None:
        incidents = _select_latest_revisions(_read_incidents(settings.exclude_incidents))
        _add_incidents(rules, incidents, settings.exclude_severity)
    return rules


def _read_incidents(sources: Sequence[str | Incident]) -> list[Incident]:
    """Return the incidents of `sources`, except those that any store among them has as false positives."""
    incidents: list[Incident] = []
    false_positive_ids: set[str] = set()
    for source in sources:
        if isinstance(source, Incident):
            incidents.append(source)
        elif is_incident_store(source):
            from flowsieve.store import IncidentQuery, iterate_incidents, read_suppressions

            with open_store(source) as store:
                incidents += (stored.incident for stored in iterate_incidents(store, IncidentQuery()))
                false_positive_ids.update(read_suppressions(store).false_positive_ids)
        else:
            incidents += read_incident_files([source])
    return [incident for incident in incidents if incident.id not in false_positive_ids]


def _select_latest_revisions(incidents: Iterable[Incident]) -> list[Incident]:
    latest_by_id: dict[str, Incident] = {}
    for incident in incidents:
        if incident.revision >= latest_by_id.setdefault(incident.id, incident).revision:
            latest_by_id[incident.id] = incident
    return list(latest_by_id.values())


def _add_incidents(rules: ExclusionRules, incidents: Sequence[Incident], min_severity: str) -> None:
    severities = SEVERITIES[SEVERITIES.index(min_severity) :]
    severe_incidents = [incident for incident in incidents if incident.severity in severities]
    if not severe_incidents:
        rules.warnings.append(
            f"--exclude-incidents excludes nothing: it has {format_count(len(incidents), 'incident')}, "
            f"and none of severity {min_severity} or above."
        )
    for incident in severe_incidents:
        source = _get_source(incident)
        flood_period = _get_flood_period(incident)
        if source:
            rules.categories_by_source[source].add(incident.category)
        if flood_period:
            rules.flood_periods.append(flood_period)
        rules.incident_count += bool(source or flood_period)
    if unusable_count := len(severe_incidents) - rules.incident_count:
        rules.warnings.append(
            f"Nothing was excluded for {format_count(unusable_count, 'incident')} without a single source address."
        )


def _get_source(incident: Incident) -> str | None:
    """Return the address whose flows `incident` makes suspect, if there is one.

    An inbound flood's source may be forged, and may then be the address of a service that the network uses.
    """
    if incident.many_sources or not incident.src_ip or parse_address(incident.src_ip) == INVALID_ADDRESS:
        return None
    if incident.category == _FLOOD_CATEGORY and incident.direction not in ("outbound", "internal"):
        return None
    return incident.src_ip


def _get_flood_period(incident: Incident) -> FloodPeriod | None:
    if incident.category != _FLOOD_CATEGORY or not incident.dst_ip:
        return None
    if incident.first_seen is None or incident.last_seen is None:
        return None
    return FloodPeriod(incident.dst_ip, int(incident.first_seen), int(incident.last_seen))
