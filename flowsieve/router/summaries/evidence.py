"""An incident as the traits, measurements and values that the catalog's entries refer to.

One finding stands for the incident, and each list is cut to a few items, so the size is bounded. Text from
traffic becomes a value only if it has the form of what it claims to be; otherwise the sentences that need it are
left out.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from flowsieve.alerts import EVIDENCE_FIELDS, normalize_address, parse_home_networks
from flowsieve.common import format_count, format_share, parse_domain
from flowsieve.presentation import format_measurement, format_time
from flowsieve.records import FLOOD_CATEGORY, Evidence, Incident, Timestamp, decode_timestamp
from flowsieve.router.summaries.quoting import Quoter

_MAX_LISTED_ITEMS = 3
MAX_NUMBER = 2**63
_PLAIN_TEXT = re.compile(r"[A-Za-z0-9][A-Za-z0-9 _.,:/()+-]{0,79}")
_PROTOCOL = re.compile(r"[a-z][a-z0-9-]{0,15}")
_PRIVATE_NETWORKS = parse_home_networks(None)
_SIDES_BY_DIRECTION = {
    "internal": ("home", "home"),
    "outbound": ("home", "outside"),
    "inbound": ("outside", "home"),
    "external": ("outside", "outside"),
}
_HOST_TITLES = {"home": "the internal host ", "outside": "the outside host ", None: ""}


class Service(NamedTuple):
    """What usually listens on a port."""

    name: str
    group: str


class Quantity(NamedTuple):
    """A measurement as a value. In a template, `{count:flow}` gives `1 flow` or `1,200 flows`."""

    name: str
    number: float

    def __format__(self, noun: str) -> str:
        return format_count(self.number, noun) if noun else format_quantity(self.name, self.number)


def format_quantity(name: str, number: float) -> str:
    """Return the measurement `name` with its unit, rounded as in a finding's `summary`."""
    return format_share(number) if name.endswith("_share") else format_measurement(name, number)[1]


class IncidentEvidence:
    """What a summary of `incident` may state. `services` is keyed by port.

    Attributes:
        source: The address that acted, if there is a single or dominant one. Likewise `target`.
        names: The names of `target`, or the domain that the incident concerns and some names under it.
        other_addresses: The remaining addresses that the incident lists.
        measurements: The numbers of the strongest finding and of the incident, by their names in the record.
        traits: The category, such as `brute_force`, or `alerts` for a model's; the direction; `kind:KIND`,
            `protocol:NAME` and `service:GROUP`; `home_source`, `outside_source`, `home_target`, `outside_target` and
            `private_target`; `has_source`, `has_target`, `has_port` and `has_service`; `many_sources`, `spoofable`
            and `misfit`.
    """

    def __init__(self, incident: Incident, services: Mapping[int, Service]) -> None:
        self._incident = incident
        self._services = services
        self._finding = _select_main_finding(incident)
        self.source, self.target = _find_endpoints(incident, self._finding)
        self._source_side, self._target_side = self._find_sides()
        self._port, self._protocol = _find_port(incident, self._finding)
        self._main_names = self._list_main_names()
        sample_names = [] if self.target else [sample.name for sample in incident.sample_flows]
        self.names = _select_names([*self._main_names, *sample_names])
        self._peers = _select_addresses(entry.get("peer") for entry in incident.evidence or ())
        self._targets = _select_addresses(target.ip for target in incident.top_targets)
        self._sources = _select_addresses(source.ip for source in incident.top_sources or ())
        listed_addresses = dict.fromkeys(self._targets + self._sources + self._peers)
        self.other_addresses = [address for address in listed_addresses if address not in (self.source, self.target)]
        self.measurements = _collect_measurements(incident, self._finding)
        self.traits = self._collect_traits()

    def build_values(self, quoter: Quoter) -> dict[str, str | Quantity]:
        """Return the values for templates, without those that the incident lacks. `quoter` writes outside text."""
        finding = self._finding
        reasons = _select_plain_texts(reason.feature for reason in self._incident.reasons)
        texts = {"category": self._incident.category} | {name: finding.get(name) for name in ("list", "entry", "note")}
        ports = self._incident.top_ports[:_MAX_LISTED_ITEMS]
        optional_values = {
            **self._build_host_values(quoter),
            **{name: quoter.quote_text(text) for name, value in texts.items() for text in _select_plain_texts([value])},
            "reasons": _join_items(list(map(quoter.quote_text, reasons))),
            "services": _join_items([self._format_service(port.port, _check_protocol(port.proto)) for port in ports]),
            "start": _format_time(finding.get("first_seen", self._incident.first_seen)),
            "success_time": _format_time(finding.get("success_time")),
        }
        return {
            **{name: Quantity(name, number) for name, number in self.measurements.items()},
            **{name: value for name, value in optional_values.items() if value},
            "on_port": f" on {_format_port(self._port, self._protocol)}" if self._port else "",
            "on_service": self._format_service_phrase(),
        }

    def _build_host_values(self, quoter: Quoter) -> dict[str, str | None]:
        source = self.source and quoter.quote_address(self.source)
        target = self.target and quoter.quote_address(self.target)
        name = quoter.quote_name(self._main_names[0]) if self._main_names else None
        named_target = f"{target} ({name})" if target and name else target
        other_peers = [peer for peer in self._peers if peer != self.target]
        address_lists = {"targets": self._targets, "top_sources": self._sources, "other_peers": other_peers}
        return {
            "source": source,
            "source_host": source and _HOST_TITLES[self._source_side] + source,
            "target": target,
            "target_host": named_target and _HOST_TITLES[self._target_side] + named_target,
            "domain": None if target else name,
            "peer": (named_target or name) if self._source_side != "outside" else None,
            **{
                list_name: _join_items(list(map(quoter.quote_address, addresses[:_MAX_LISTED_ITEMS])))
                for list_name, addresses in address_lists.items()
            },
        }

    def _find_sides(self) -> tuple[str | None, str | None]:
        """Return whether `source` and `target` are `home` or `outside`, where the direction is certain to tell.

        It is that of most of the strongest finding's flows, to which a flood's largest source need not belong.
        """
        incident = self._incident
        source_side, target_side = _SIDES_BY_DIRECTION.get(incident.direction or "", (None, None))
        is_source_certain = incident.category != FLOOD_CATEGORY or self._finding.get("sources") == 1
        is_target_certain = not incident.evidence or self._finding is incident.evidence[0]
        return (
            source_side if self.source and is_source_certain else None,
            target_side if self.target and is_target_certain else None,
        )

    def _list_main_names(self) -> list[str]:
        if self._finding.get("kind") in ("inbound session", "listed host", "probe"):
            return []
        names = self._finding.get("names")
        return _select_names(names if isinstance(names, list) else [])

    def _collect_traits(self) -> frozenset[str]:
        incident = self._incident
        service = self._services.get(self._port or 0)
        flags = {
            "has_source": self.source,
            "has_target": self.target,
            "has_port": self._port,
            "has_service": service,
            "private_target": self.target and self.target in _PRIVATE_NETWORKS,
            "many_sources": incident.many_sources,
            "spoofable": self._finding.get("spoofable"),
            "misfit": incident.misfit,
        }
        traits = [
            "alerts" if incident.evidence is None else incident.category.lower().replace(" ", "_"),
            incident.direction,
            f"kind:{self._finding.get('kind')}",
            f"protocol:{self._protocol}",
            service and f"service:{service.group}",
            self._source_side and f"{self._source_side}_source",
            self._target_side and f"{self._target_side}_target",
            *(trait for trait, flag in flags.items() if flag),
        ]
        return frozenset(filter(None, traits))

    def _format_service_phrase(self) -> str:
        if self._port:
            return f" on {self._format_service(self._port, self._protocol)}"
        return " by ICMP" if self._protocol == "icmp" else ""

    def _format_service(self, port: int, protocol: str | None) -> str:
        service = self._services.get(port)
        return _format_port(port, protocol) + (f" (usually {service.name})" if service else "")


def _select_main_finding(incident: Incident) -> Evidence:
    """Return the strongest finding, unless another one shows a successful login, which a summary must not omit."""
    findings = incident.evidence or [{}]
    successes = (finding for finding in findings if finding.get("kind") == "success" and not incident.many_sources)
    return next(successes, findings[0])


def _find_endpoints(incident: Incident, finding: Evidence) -> tuple[str | None, str | None]:
    """Return the source and the target. `peer` is the source if the incident is not grouped by its source."""
    if incident.evidence is None:
        main_target = incident.top_targets[0] if incident.top_targets else None
        source = incident.src_ip
        target = main_target.ip if main_target and 2 * main_target.alerts > incident.alerts else None
    elif incident.many_sources or incident.category == FLOOD_CATEGORY:
        source, target = finding.get("peer"), incident.dst_ip
    else:
        source, target = incident.src_ip, finding.get("peer")
    return _check_address(source), _check_address(target)


def _find_port(incident: Incident, finding: Evidence) -> tuple[int | None, str | None]:
    """Return the destination port of `finding`, or of most of the alerts, and the protocol."""
    port, protocol = finding.get("port"), finding.get("proto")
    if incident.evidence is None and incident.top_ports and 2 * incident.top_ports[0].alerts > incident.alerts:
        port, protocol = incident.top_ports[0].port, incident.top_ports[0].proto
    return port if isinstance(port, int) else None, _check_protocol(protocol)


def _collect_measurements(incident: Incident, finding: Evidence) -> dict[str, float]:
    fields = {name: value for name, value in finding.items() if name == "flows" or name not in EVIDENCE_FIELDS}
    fields |= {name: getattr(incident, name) for name in ("alerts", "source_flows", "expected_alerts", "source_count")}
    return {name: value for name, value in fields.items() if isinstance(value, int | float) and 0 <= value < MAX_NUMBER}


def _check_address(value: Any) -> str | None:
    return value if isinstance(value, str) and normalize_address(value) else None


def _check_protocol(value: Any) -> str | None:
    return value if isinstance(value, str) and _PROTOCOL.fullmatch(value) else None


def _select_addresses(values: Iterable[Any]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(_check_address, values))))


def _select_names(values: Iterable[Any]) -> list[str]:
    """Return those of `values` that are well-formed domain names, in the spelling that the sensor gave them."""
    return [value for value in values if isinstance(value, str) and parse_domain(value) == value.lower()]


def _select_plain_texts(values: Iterable[Any]) -> list[str]:
    return [value for value in values if isinstance(value, str) and _PLAIN_TEXT.fullmatch(value)][:_MAX_LISTED_ITEMS]


def _format_port(port: int, protocol: str | None) -> str:
    return f"{port}/{protocol}" if protocol else f"port {port}"


def _format_time(value: Any) -> str | None:
    """Return a timestamp, or its ISO 8601 text, to the second. Return None for any other value."""
    with suppress(ValueError, TypeError, OverflowError):
        return f"{format_time(value if isinstance(value, int) else decode_timestamp(Timestamp, value))} UTC"
    return None


def _join_items(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
