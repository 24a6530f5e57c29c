"""Beacons: a host checks in with a rare destination again and again, as an implant does with its server."""

from collections.abc import Iterator

import numpy as np

from flowsieve.behavior.addresses import format_address, pack_address_texts
from flowsieve.behavior.detectors import techniques
from flowsieve.behavior.detectors.base import Requirement, SourceDetector
from flowsieve.behavior.detectors.beacon_groups import find_fallback_servers, iterate_pools
from flowsieve.behavior.detectors.beacon_scores import (
    DNS_PORTS,
    find_split_connections,
    get_failed_shares,
    score_polling,
    score_rarity,
    score_reconnection,
    score_rhythms,
)
from flowsieve.behavior.detectors.rhythm import measure_pooled_rhythm, measure_rhythms
from flowsieve.behavior.detectors.statistics import (
    FIRST_UNPRIVILEGED_PORT,
    compute_day_shares,
    compute_ramp,
    count_peer_ports,
)
from flowsieve.behavior.findings import Assessment, build_pair_finding
from flowsieve.behavior.flow_rows import Outcome, Protocol, match_ports
from flowsieve.behavior.phrases import format_destination, format_prevalence, format_service
from flowsieve.behavior.settings import BehaviorSettings
from flowsieve.behavior.state.pairs import count_outcomes
from flowsieve.behavior.thresholds import BeaconThresholds
from flowsieve.behavior.window import Window
from flowsieve.common import format_bytes, format_duration, format_share
from flowsieve.records import Finding, Measurement, Severity, Technique

_SMTP_PORT = 25
_MIN_MAIL_PEERS = 10
_NTP_AND_STUN_PORTS = (123, 3478, 19302)
_MAX_NTP_PACKET_BYTES = 128
_DEFAULT_PING_BYTES = (60, 80, 84, 104)
"""Of Windows and of Unix, over IPv4 and IPv6."""
_MIN_RESOLVER_UPSTREAMS = 10
_MIN_RELAYED_QUERIES = 10_000
"""Expiring cache entries make a resolver's queries regular. Only a tunnel that it relays keeps a rhythm this fast."""
_MIN_FAILED_INBOUND_FLOWS = 1000
_PEER_RANK = 5
_PEER_FLOW_FACTOR = 3
"""On a file-sharing host, a high port counts with this many times the flows of the peer at `_PEER_RANK`."""
_MIN_UNGROUPED_SHARE = 0.8


class BeaconDetector(SourceDetector):
    category = "Beacon"
    section = "beacon"
    requirements = (Requirement.FLOWS,)
    thresholds: BeaconThresholds

    def __init__(self, settings: BehaviorSettings) -> None:
        super().__init__(settings)
        self._public_resolvers = pack_address_texts(list(map(str, self.thresholds.public_resolvers)))
        self._login_ports = settings.thresholds.brute_force.login_ports

    def select_pairs(self, pairs: np.ndarray) -> np.ndarray:
        is_internal = pairs["is_src_home"] & pairs["is_dst_home"]
        return ~is_internal & (pairs["flows"] >= self.thresholds.min_check_ins)

    def inspect_host(self, window: Window, pairs: np.ndarray) -> Iterator[Finding]:
        thresholds = self.thresholds
        pairs = pairs.compress(self.select_pairs(pairs) & ~self._find_routine_pairs(window, pairs))
        host_counts = window.directory.get_host_counts(pairs["dst_key"])
        # Monitors and crawlers poll every public server.
        is_candidate = (host_counts <= thresholds.common_hosts) & ~window.directory.find_public(pairs["dst_key"])
        pairs = pairs.compress(is_candidate)
        if not len(pairs):
            return
        host_counts = host_counts[is_candidate]
        rhythms = measure_rhythms(pairs, window.pairs, thresholds)
        rarities = score_rarity(host_counts, window.directory.max_host_count, thresholds)
        rarities[pairs["is_dst_home"]] = 1
        # Logins that follow each other without a pause are password guessing.
        rarities[match_ports(pairs["port"], self._login_ports) & (2 * rhythms["duration"] > rhythms["interval"])] = 0
        periodic_scores = score_rhythms(pairs, rhythms, rarities, thresholds)
        polling_scores = score_polling(pairs, rhythms, rarities, thresholds)
        scores = np.max([periodic_scores, polling_scores, score_reconnection(pairs, rarities, thresholds)], axis=0)

        is_rare = (host_counts == 1) & ~pairs["is_dst_home"] & ~find_split_connections(pairs, rhythms)
        is_grouped = np.zeros(len(pairs), bool)
        server_rows, server_rhythms = find_fallback_servers(pairs, rhythms, is_rare, window.pairs, thresholds)
        if len(server_rows):
            is_grouped[server_rows] = True
            yield self._build_fallback_finding(window, pairs[server_rows], server_rhythms)
        for rows in iterate_pools(
            pairs, is_rare & ~is_grouped & (periodic_scores < thresholds.medium_score), thresholds
        ):
            if finding := self._inspect_pool(window, pairs[rows]):
                is_grouped[rows] = True
                yield finding
        for index in np.flatnonzero((scores >= thresholds.low_score) & ~is_grouped):
            kind = "polling" if polling_scores[index] == scores[index] else "reconnection"
            if periodic_scores[index] >= min(scores[index], thresholds.medium_score):
                kind = "periodic"
            yield self._build_finding(window, pairs[index : index + 1], rhythms[index], scores[index], kind)

    def _find_routine_pairs(self, window: Window, pairs: np.ndarray) -> np.ndarray:
        """Return a mask of the `pairs` of one source that are periodic by design, or are not check-ins at all."""
        daily_flows = pairs["flows"] * compute_day_shares(pairs)
        is_dns = match_ports(pairs["port"], DNS_PORTS) & ~pairs["is_dst_home"]
        is_routine = (is_dns | (pairs["proto"] == Protocol.ICMP)) & np.isin(pairs["dst"], self._public_resolvers)
        if np.count_nonzero(is_dns) >= _MIN_RESOLVER_UPSTREAMS:
            is_routine |= is_dns & (2 * pairs["flows"] < pairs["flows"][is_dns].sum())
        if (is_dns & ~is_routine).any() and _is_resolver(window, pairs["src_key"][0]):
            is_routine |= is_dns & (daily_flows < _MIN_RELAYED_QUERIES)
        is_delivery = (pairs["port"] == _SMTP_PORT) & ~pairs["is_dst_home"]
        if np.count_nonzero(is_delivery & (count_outcomes(pairs, Outcome.ESTABLISHED) > 0)) >= _MIN_MAIL_PEERS:
            is_routine |= is_delivery  # a mail server retries its queue on a schedule
        packet_bytes = pairs["src_bytes"] / np.maximum(pairs["src_packets"], 1)
        is_time_or_stun = (pairs["proto"] == Protocol.UDP) & match_ports(pairs["port"], _NTP_AND_STUN_PORTS)
        is_routine |= is_time_or_stun & (packet_bytes <= _MAX_NTP_PACKET_BYTES)
        is_routine |= (pairs["proto"] == Protocol.ICMP) & np.isin(packet_bytes, _DEFAULT_PING_BYTES)
        is_routine |= 2 * count_outcomes(pairs, Outcome.STRAY) > pairs["flows"]
        # Strangers probe and guess passwords on a schedule too.
        is_routine |= pairs["is_dst_home"] & match_ports(pairs["port"], self._login_ports)
        is_routine |= (
            pairs["is_dst_home"] & (get_failed_shares(pairs) > 0.5) & (daily_flows < _MIN_FAILED_INBOUND_FLOWS)
        )
        if count_peer_ports(pairs):
            is_peer = (pairs["port"] >= FIRST_UNPRIVILEGED_PORT) & ~pairs["is_dst_home"]
            is_routine |= is_peer & (pairs["flows"] < _PEER_FLOW_FACTOR * np.sort(pairs["flows"][is_peer])[-_PEER_RANK])
        return is_routine

    def _inspect_pool(self, window: Window, pairs: np.ndarray) -> Finding | None:
        """Return the finding for `pairs` if together they have the rhythm of one beacon that picks among servers."""
        pooled_pair, rhythm = measure_pooled_rhythm(pairs, window.pairs, self.thresholds)
        score = score_rhythms(pooled_pair, rhythm, np.ones(1), self.thresholds)[0]
        daily_check_ins = rhythm["check_ins"][0] * compute_day_shares(pooled_pair)[0]
        if score < self.thresholds.medium_score or daily_check_ins < self.thresholds.min_pool_check_ins:
            return None
        return self._build_finding(window, pairs, rhythm[0], score, "pool")

    def _get_severity(self, score: float) -> Severity:
        if score >= self.thresholds.high_score:
            return "high"
        return "medium" if score >= self.thresholds.medium_score else "low"

    def _build_finding(self, window: Window, pairs: np.ndarray, rhythm: np.void, score: float, kind: str) -> Finding:
        pair = pairs[0]
        flow_count = int(pairs["flows"].sum())
        failed_share = float(np.average(get_failed_shares(pairs), weights=pairs["flows"]))
        seconds = float(pairs["last_time"].max() - pairs["first_time"].min())
        destination = f"{len(pairs):,} rare servers" if kind == "pool" else format_destination(window, pair)
        summary = (
            f"{format_address(pair['src'])} contacted {destination} on {format_service(pair)}"
            f" {flow_count:,} times in {format_duration(seconds)}"
        )
        measurements: dict[str, Measurement] = {"count": flow_count, "hours": seconds / 3600}
        if kind == "polling":
            summary += f", {rhythm['identical_share']:.0%} of them with the same size"
            measurements["identical_share"] = rhythm["identical_share"]
        elif kind != "reconnection":
            if rhythm["check_ins"] < _MIN_UNGROUPED_SHARE * flow_count:
                summary += f", in about {rhythm['check_ins']:,.0f} check-ins"
            summary += (
                f", every {format_duration(rhythm['interval'])} with {rhythm['jitter']:.0%} jitter and about"
                f" {format_bytes(rhythm['size'])} a flow"
            )
            measurements |= {
                "check_ins": round(rhythm["check_ins"]),
                "interval_seconds": rhythm["interval"],
                "jitter_share": rhythm["jitter"],
                "size_bytes": round(rhythm["size"]),
                "size_deviation_share": rhythm["size_deviation"],
            }
        measurements["failed_share"] = failed_share
        if failed_share >= 0.5:
            summary += f"; {format_share(failed_share)} failed"
        if kind == "pool":
            measurements["servers"] = len(pairs)
        elif not pair["is_dst_home"]:
            measurements["local_hosts"] = host_count = int(window.directory.get_host_counts(pairs["dst_key"])[0])
            summary += f"; {format_prevalence(host_count)}"
        assessment = Assessment(
            identity=f"{kind == 'pool'} {pairs['key'][pairs['first_time'].argmin()]}",
            kind=kind,
            severity=self._get_severity(score),
            score=score,
            summary=summary,
            technique=_get_technique(pair),
            measurements=measurements,
        )
        return build_pair_finding(window, self.category, pairs, assessment)

    def _build_fallback_finding(self, window: Window, pairs: np.ndarray, rhythms: np.ndarray) -> Finding:
        server_count = len(np.unique(pairs["dst_key"]))
        interval = float(np.median(rhythms["interval"]))
        failed_share = float(np.average(get_failed_shares(pairs), weights=pairs["flows"]))
        seconds = float(pairs["last_time"].max() - pairs["first_time"].min())
        score = 0.6 + 0.3 * float(compute_ramp(server_count / self.thresholds.min_fallback_servers, 1, 4))
        assessment = Assessment(
            identity="fallback",
            kind="fallback",
            severity=self._get_severity(score),
            score=score,
            summary=f"{format_address(pairs['src'][0])} cycled through {server_count:,} rare servers, each every"
            f" {format_duration(interval)}, for {format_duration(seconds)}; {format_share(failed_share)} of the"
            f" {pairs['flows'].sum():,} connections failed",
            technique=techniques.FALLBACK_CHANNELS,
            measurements={
                "count": pairs["flows"].sum(),
                "hours": seconds / 3600,
                "servers": server_count,
                "interval_seconds": interval,
                "jitter_share": np.median(rhythms["jitter"]),
                "failed_share": failed_share,
            },
        )
        return build_pair_finding(window, self.category, pairs, assessment)


def _is_resolver(window: Window, host_key: int) -> bool:
    """Return whether the host answers DNS queries from other home hosts."""
    clients = window.get_pairs("dst", host_key)
    is_query = clients["is_src_home"] & match_ports(clients["port"], DNS_PORTS) & (clients["proto"] == Protocol.UDP)
    return bool((is_query & (count_outcomes(clients, Outcome.ANSWERED) > 0)).any())


def _get_technique(pair: np.void) -> Technique:
    if pair["port"] in DNS_PORTS:
        return techniques.DNS_PROTOCOL
    return techniques.APPLICATION_PROTOCOL if pair["port"] else techniques.NON_APPLICATION_PROTOCOL
