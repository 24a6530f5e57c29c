"""Indicators: traffic with an address or a domain that one of the user's lists names."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from flowsieve.behavior.addresses import format_address
from flowsieve.behavior.detectors import techniques
from flowsieve.behavior.detectors.base import Detection, Detector, Requirement
from flowsieve.behavior.detectors.lookup_findings import build_lookup_finding, is_inbound, select_dns_counts
from flowsieve.behavior.detectors.statistics import iterate_groups
from flowsieve.behavior.findings import (
    Assessment,
    build_pair_finding,
    create_finding,
    describe_services,
    is_spoofable,
    rank_addresses,
)
from flowsieve.behavior.flow_rows import Outcome, Protocol, to_timestamp
from flowsieve.behavior.indicators import Indicator, IndicatorList
from flowsieve.behavior.names import Series, match_visits
from flowsieve.behavior.phrases import format_destination
from flowsieve.behavior.samples import sample_latest_flows
from flowsieve.behavior.state.pairs import count_outcomes
from flowsieve.behavior.state.table import KeySet
from flowsieve.behavior.thresholds import IndicatorThresholds
from flowsieve.behavior.window import Window
from flowsieve.common import format_bytes, format_count
from flowsieve.records import Finding, Measurement, Severity, Technique, Timeline

_SCORE_BY_SEVERITY = {"low": 0.25, "medium": 0.6, "high": 0.85}
_MAX_NAMES = 5


class _Match(NamedTuple):
    """The kind, severity and technique of one way in which traffic can match a list."""

    kind: str
    severity: Severity
    technique: Technique
    background: bool = False


_EXCHANGE = _Match("exchange", "high", techniques.APPLICATION_PROTOCOL)
_ATTEMPT = _Match("attempt", "medium", techniques.APPLICATION_PROTOCOL)
_INBOUND_SESSION = _Match("inbound session", "high", techniques.REMOTE_SERVICES)
_PROBE = _Match("probe", "low", techniques.ACTIVE_SCANNING, background=True)
_HOME_SOURCE = _Match("listed host", "medium", techniques.APPLICATION_PROTOCOL)
_HOME_SERVER = _Match("listed server", "low", techniques.APPLICATION_PROTOCOL)
_LOOKUP = _Match("lookup", "medium", techniques.DNS_PROTOCOL)
_VISIT = _Match("visit", "high", techniques.APPLICATION_PROTOCOL)
_SHARED_HOST = _Match("shared host", "low", techniques.APPLICATION_PROTOCOL)


class IndicatorDetector(Detector):
    category = "Indicator"
    section = "indicator"
    requirements = (Requirement.INDICATORS,)
    thresholds: IndicatorThresholds

    def detect_findings(self, window: Window) -> Detection:
        """Evaluate what has changed, or everything if the lists have. A series' key stands in for that of a host."""
        table = window.names.domains.listed
        series_keys = table.pop_changed_keys()
        indicators = window.settings.indicators
        if indicators is None:
            return Detection(self.category, series_keys[:0], [])
        if window.has_new_indicators:
            series_keys = table.get_all_keys()
        findings = list(_inspect_domains(window, indicators, list(table.iterate_series(series_keys))))
        host_keys, host_findings = self._inspect_addresses(window, indicators)
        return Detection(self.category, np.concatenate([series_keys, host_keys]), findings + host_findings)

    def _inspect_addresses(
        self, window: Window, indicators: IndicatorList
    ) -> tuple[np.ndarray, list[tuple[int, Finding]]]:
        """Return the keys of the evaluated hosts, and their findings."""
        rows = window.pairs.rows
        is_changed = rows["is_changed"] | window.has_new_indicators
        listed = _match_pairs(indicators, rows, "src", is_changed) | _match_pairs(indicators, rows, "dst", is_changed)
        if not listed and not window.has_new_indicators:
            return np.zeros(0, np.uint64), []
        listed_keys = KeySet.from_keys(np.array(list(listed), np.uint64))
        is_src_listed = listed_keys.match_keys(rows["src_key"])
        is_dst_listed = listed_keys.match_keys(rows["dst_key"])
        # A flow to a listed home address is evaluated with that address, whose shard sees all of its clients.
        is_source = rows["is_src_owned"] & (is_src_listed | (is_dst_listed & ~rows["is_dst_home"]))
        is_server = rows["is_dst_owned"] & is_dst_listed & rows["is_dst_home"]
        host_keys = np.union1d(rows["src_key"][is_changed & is_source], rows["dst_key"][is_changed & is_server])
        findings = [
            (host_key, finding)
            for host_key, host_findings in self._inspect_hosts(window, indicators, host_keys)
            for finding in host_findings
        ]
        if window.has_new_indicators:  # an entry that was removed withdraws its findings
            host_keys = np.union1d(rows["src_key"], rows["dst_key"])
        return host_keys, findings

    def _inspect_hosts(
        self, window: Window, indicators: IndicatorList, host_keys: np.ndarray
    ) -> Iterator[tuple[int, Iterator[Finding]]]:
        rows = window.pairs.rows
        hosts = KeySet.from_keys(host_keys)
        is_from_host = hosts.match_keys(rows["src_key"])
        listed = _match_pairs(indicators, rows, "src", is_from_host)
        listed |= _match_pairs(indicators, rows, "dst", is_from_host | hosts.match_keys(rows["dst_key"]))
        listed_keys = KeySet.from_keys(np.array(list(listed), np.uint64))
        for host_key in host_keys.tolist():
            pairs = _drop_reply_only_pairs(window.get_pairs("src", host_key))
            is_contact = listed_keys.match_keys(pairs["dst_key"]) & ~pairs["is_dst_home"]
            yield host_key, _inspect_contacts(window, pairs.compress(is_contact), listed)
            if host_key in listed:
                yield host_key, self._inspect_listed_source(window, pairs, listed[host_key])
                client_pairs = _drop_reply_only_pairs(window.get_pairs("dst", host_key))
                is_internal = client_pairs["is_src_home"] & client_pairs["is_dst_home"]
                yield host_key, self._inspect_home_server(window, client_pairs.compress(is_internal), listed[host_key])

    def _inspect_listed_source(self, window: Window, pairs: np.ndarray, indicator: Indicator) -> Iterator[Finding]:
        """Yield the findings about `pairs`, whose source is listed."""
        if not len(pairs):
            return
        thresholds = self.thresholds
        total_bytes = pairs["src_bytes"] + pairs["dst_bytes"]
        is_session = (total_bytes >= thresholds.min_inbound_bytes * pairs["flows"]) | (
            pairs["max_duration"] >= thresholds.min_inbound_seconds
        )
        is_session &= _match_exchanges(pairs)
        if pairs["is_src_home"][0]:
            match = _HOME_SOURCE
        elif is_session.any():
            match = _INBOUND_SESSION
            pairs = pairs.compress(is_session)
        else:
            match = _PROBE
        target_count = len(np.unique(pairs["dst_key"]))
        target = format_address(pairs["dst"][0]) if target_count == 1 else format_count(target_count, "host")
        action = f"{format_address(pairs['src'][0])} sent {_describe_traffic(pairs)} to {target}, and is"
        assessment = _assess_match(match, "source", action, indicator, _measure_pairs(pairs))
        # The names are those of the targets, which say nothing about a listed source and must not allow it.
        yield build_pair_finding(window, self.category, pairs, assessment, names=())

    def _inspect_home_server(self, window: Window, pairs: np.ndarray, indicator: Indicator) -> Iterator[Finding]:
        """Yield the findings about `pairs`, which go from home clients to one listed home address.

        Feeds sometimes include a common private address, such as a router's. Its many clients are not reported.
        """
        clients = list(iterate_groups(pairs["src_key"], pairs["flows"], 1))
        if len(clients) < self.thresholds.common_hosts:
            for rows in clients:
                client = format_address(pairs["src"][rows[0]])
                yield _build_server_finding(
                    window, pairs[rows], _assess_contact(window, pairs[rows], indicator), client
                )
            return
        server = format_address(pairs["dst"][0])
        action = f"{len(clients):,} local hosts sent {_describe_traffic(pairs)} to {server}, which is"
        assessment = _assess_match(_HOME_SERVER, "server", action, indicator, _measure_pairs(pairs))
        yield _build_server_finding(window, pairs, assessment, client=None)


def _match_pairs(
    indicators: IndicatorList, pairs: np.ndarray, side: str, is_selected: np.ndarray
) -> dict[int, Indicator]:
    """Return the entry for each listed address on `side` of the selected `pairs`, by the address's key.

    A range never matches a home address, since it would match the whole network.
    """
    rows = np.flatnonzero(is_selected)
    _, first_positions = KeySet().insert_keys(pairs[f"{side}_key"][rows])
    rows = rows[first_positions]
    return {
        int(pairs[f"{side}_key"][rows[index]]): indicator
        for index, indicator in indicators.match_addresses(pairs[side][rows]).items()
        if not (indicator.is_range and pairs[f"is_{side}_home"][rows[index]])
    }


def _drop_reply_only_pairs(pairs: np.ndarray) -> np.ndarray:
    """Remove the pairs that hold only replies, such as the resets that answer a listed scanner."""
    return pairs.compress(count_outcomes(pairs, Outcome.STRAY) < pairs["flows"])


def _match_exchanges(pairs: np.ndarray) -> np.ndarray:
    """Return a mask of the `pairs` that carried data over TCP or UDP."""
    return (count_outcomes(pairs, Outcome.ANSWERED, Outcome.ESTABLISHED) > 0) & (pairs["proto"] != Protocol.ICMP)


def _inspect_contacts(window: Window, pairs: np.ndarray, listed: dict[int, Indicator]) -> Iterator[Finding]:
    """Yield a finding for each destination of `pairs`, which go from one source to addresses in `listed`."""
    for rows in iterate_groups(pairs["dst_key"], pairs["flows"], 1):
        assessment = _assess_contact(window, pairs[rows], listed[int(pairs["dst_key"][rows[0]])])
        yield build_pair_finding(window, IndicatorDetector.category, pairs[rows], assessment)


def _assess_contact(window: Window, pairs: np.ndarray, indicator: Indicator) -> Assessment:
    source = format_address(pairs["src"][0])
    destination = format_destination(window, pairs[0])
    if _match_exchanges(pairs).any():
        match = _EXCHANGE
        action = f"{source} exchanged {_describe_traffic(pairs)} with {destination}, which is"
    else:
        match = _ATTEMPT
        action = f"{source} made {format_count(pairs['flows'].sum(), 'attempt')} to reach {destination}, which is"
    return _assess_match(match, format_address(pairs["dst"][0]), action, indicator, _measure_pairs(pairs))


def _build_server_finding(window: Window, pairs: np.ndarray, assessment: Assessment, client: str | None) -> Finding:
    """Return the finding about `pairs`, which share a destination, and a source if `client` is given.

    Its timeline has one step, since only the shard of a pair's source has the times of all its flows.
    """
    server = format_address(pairs["dst"][0])
    first_time = pairs["first_time"].min()
    flow_count = int(pairs["flows"].sum())
    return create_finding(
        window,
        IndicatorDetector.category,
        client or server,
        assessment,
        src_ip=client,
        dst_ip=server,
        spoofable=is_spoofable(pairs),
        first_seen=to_timestamp(first_time),
        last_seen=to_timestamp(pairs["end_time"].max()),
        flows=flow_count,
        top_sources=() if client else rank_addresses(window, pairs, "src"),
        top_targets=rank_addresses(window, pairs, "dst"),
        timeline=Timeline(to_timestamp(first_time), int(pairs["last_time"].max() - first_time) + 1, (flow_count,)),
        sample_flows=sample_latest_flows(window.pairs, pairs, assessment.sample_limit, is_inbound=True),
        **describe_services(pairs),
    )


def _inspect_domains(
    window: Window, indicators: IndicatorList, all_series: list[Series]
) -> Iterator[tuple[int, Finding]]:
    """Yield the key and the finding of each series whose domain is still listed."""
    if not all_series:
        return
    listed = indicators.match_names(pl.Series([series.domain for series in all_series], dtype=pl.String))
    for series in all_series:
        if indicator := listed.get(series.domain):
            yield series.key, _build_domain_finding(window, series, indicator)


def _build_domain_finding(window: Window, series: Series, indicator: Indicator) -> Finding:
    dns_counts = select_dns_counts(series)
    visit_counts = series.counts[match_visits(series.counts["kind"])]
    query_count = int(dns_counts["count"].sum())
    visit_count = int(visit_counts["count"].sum())
    if is_inbound(window, series):
        match = _PROBE
    elif indicator.is_shared_host:
        match = _SHARED_HOST
    else:
        match = _VISIT if visit_count else _LOOKUP
    names = tuple(sorted({series.texts[name_hash] for name_hash in series.earliest_samples["name_hash"].tolist()}))
    if len(names) > _MAX_NAMES:
        names = (series.domain,)
    lookups = [
        format_count(count, noun)
        for count, noun in ((query_count, "DNS lookup"), (visit_count, "TLS or HTTP request"))
        if count
    ]
    subject = names[0] if len(names) == 1 else series.domain
    action = f"{format_address(series.src)} made {' and '.join(lookups)} for {subject}, which is"
    assessment = _assess_match(match, series.domain, action, indicator, {"queries": query_count, "visits": visit_count})
    counts = np.concatenate([dns_counts, visit_counts])
    return build_lookup_finding(window, IndicatorDetector.category, series, counts, assessment, names)


def _assess_match(
    match: _Match, identity: str, action: str, indicator: Indicator, measurements: dict[str, Measurement]
) -> Assessment:
    """Return the assessment whose summary is `action`, which ends in "is", followed by the list and the entry."""
    note = f" ({indicator.note})" if indicator.note else ""
    return Assessment(
        identity=identity,
        kind=match.kind,
        severity=match.severity,
        score=_SCORE_BY_SEVERITY[match.severity],
        summary=f"{action} listed in {indicator.list_name} as {indicator.entry}{note}",
        technique=match.technique,
        measurements={
            "list": indicator.list_name,
            "entry": indicator.entry,
            **({"note": indicator.note} if indicator.note else {}),
            **measurements,
        },
        background=match.background,
    )


def _describe_traffic(pairs: np.ndarray) -> str:
    total_bytes = float(pairs["src_bytes"].sum() + pairs["dst_bytes"].sum())
    flows = format_count(pairs["flows"].sum(), "flow")
    return f"{flows} of {format_bytes(total_bytes)} in all" if total_bytes else flows


def _measure_pairs(pairs: np.ndarray) -> dict[str, Measurement]:
    return {
        "answered_flows": int(count_outcomes(pairs, Outcome.ANSWERED, Outcome.ESTABLISHED).sum()),
        "sent_bytes": round(pairs["src_bytes"].sum()),
        "received_bytes": round(pairs["dst_bytes"].sum()),
    }
