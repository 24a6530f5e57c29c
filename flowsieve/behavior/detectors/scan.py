"""Scans: one source probes many hosts on a port, many ports on a host, or a block of both.

A probe is a pair that never carried data. Counting pairs instead of flows ignores retries, and a service that has
worked before is no probe when it goes down.
"""

from collections.abc import Iterator

import numpy as np

from flowsieve.behavior.addresses import ADDRESS_DTYPE, combine_keys, format_address, get_subnets, hash_addresses
from flowsieve.behavior.detectors import techniques
from flowsieve.behavior.detectors.base import Requirement, SourceDetector
from flowsieve.behavior.detectors.statistics import (
    FIRST_UNPRIVILEGED_PORT,
    count_peer_ports,
    find_busiest_period,
    iterate_groups,
    score_excess,
)
from flowsieve.behavior.findings import (
    Assessment,
    build_history_timeline,
    build_pair_finding,
    get_service_keys,
    is_spoofable,
)
from flowsieve.behavior.flow_rows import Outcome, Protocol, match_ports, to_timestamp
from flowsieve.behavior.phrases import format_service
from flowsieve.behavior.samples import sample_latest_flows
from flowsieve.behavior.state.pairs import count_outcomes
from flowsieve.behavior.state.table import KeySet
from flowsieve.behavior.thresholds import ScanThresholds
from flowsieve.behavior.window import Window
from flowsieve.common import format_count, format_duration, format_share
from flowsieve.records import Finding, Severity

_FIRST_EPHEMERAL_PORT = 32768
"""Traceroute and late replies go to ports from here on, so those count only in very large numbers."""
_MIN_EPHEMERAL_PORTS = 1000
_PEER_PORT_FACTOR = 5
"""On a file-sharing host, a high port needs this many targets for each port on which the host has peers."""
_EDGE_SECONDS = 10
_MIN_HEALTH_CHECK_FLOWS = 3
_MIN_REMOTE_NETWORKS = 20
_NETWORK_PREFIX_DTYPE = "S14"
"""The /16 of an IPv4 address."""
_MAX_LISTED_SERVICES = 3


class ScanDetector(SourceDetector):
    category = "Scan"
    section = "scan"
    requirements = (Requirement.FLOWS, Requirement.REPLIES)
    thresholds: ScanThresholds

    def select_pairs(self, pairs: np.ndarray) -> np.ndarray:
        return count_outcomes(pairs, Outcome.UNANSWERED, Outcome.REFUSED, Outcome.EMPTY) > 0

    def compute_pair_weights(self, pairs: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Apply the counts that a scan needs to all hosts at once, since nearly every host has some failed pairs."""
        thresholds = self.thresholds
        src_keys = pairs["src_key"][indices]
        ports = pairs["port"][indices]
        is_home = pairs["is_dst_home"][indices]
        periods = (pairs["first_time"][indices] // thresholds.burst_seconds).astype(np.int64)
        port_keys = combine_keys(src_keys, ports)
        port_counts = _count_equal_keys(port_keys)
        is_scattered = match_ports(ports, thresholds.client_ports) & (port_counts < thresholds.min_client_port_targets)
        is_scattered &= ~is_home
        subnet_keys = hash_addresses(get_subnets(pairs["dst"][indices[is_scattered]]).astype(ADDRESS_DTYPE))
        subnet_counts = _count_equal_keys(combine_keys(port_keys[is_scattered], subnet_keys))
        is_scattered[is_scattered] = subnet_counts < thresholds.min_subnet_targets
        is_slow = (port_counts >= thresholds.min_slow_targets) & ~is_scattered
        is_slow |= _count_equal_keys(combine_keys(src_keys, pairs["dst_key"][indices])) >= thresholds.min_slow_targets
        # A burst lies within two successive periods, so one of them has half of it.
        min_burst_count = min(thresholds.min_burst_targets, thresholds.min_block_probes)
        return is_slow | (2 * _count_equal_keys(combine_keys(src_keys, periods)) >= min_burst_count)

    def inspect_host(self, window: Window, pairs: np.ndarray) -> Iterator[Finding]:
        pairs = pairs.compress(count_outcomes(pairs, Outcome.STRAY) < pairs["flows"])
        is_probe = count_outcomes(pairs, Outcome.ANSWERED, Outcome.ESTABLISHED) == 0
        is_probe &= count_outcomes(pairs, Outcome.EMPTY) < _MIN_HEALTH_CHECK_FLOWS
        if np.count_nonzero(is_probe) < self._get_min_targets():
            return
        is_vertical = self._find_vertical_probes(pairs, is_probe)
        is_horizontal = self._find_horizontal_probes(pairs, is_probe)
        is_scanned = is_vertical | is_horizontal
        if not is_scanned.any():
            is_scanned = self._find_block_probes(pairs, is_probe)
        if is_scanned.any():
            kind = "block"
            if is_vertical.any() != is_horizontal.any():
                kind = "vertical" if is_vertical.any() else "horizontal"
            # A service that answered is part of the scan only if the source first contacted it during the scan.
            probe_times = pairs["first_time"][is_scanned & is_probe]
            is_scanned &= (
                np.abs(pairs["first_time"].clip(probe_times.min(), probe_times.max()) - pairs["first_time"])
                <= _EDGE_SECONDS
            )
            yield self._build_finding(window, pairs.compress(is_scanned), is_probe[is_scanned], kind)

    def _get_min_targets(self) -> int:
        return min(self.thresholds.min_burst_targets, self.thresholds.min_slow_targets)

    def _find_vertical_probes(self, pairs: np.ndarray, is_probe: np.ndarray) -> np.ndarray:
        is_scanned = np.zeros(len(pairs), bool)
        for rows in iterate_groups(pairs["dst_key"], is_probe, self._get_min_targets()):
            counted_rows = rows
            if np.count_nonzero(is_probe[rows]) < _MIN_EPHEMERAL_PORTS:
                counted_rows = rows[pairs["port"][rows] < _FIRST_EPHEMERAL_PORT]
            is_scanned[rows] = self._is_scan(pairs["first_time"][counted_rows], is_probe[counted_rows])
        return is_scanned

    def _find_horizontal_probes(self, pairs: np.ndarray, is_probe: np.ndarray) -> np.ndarray:
        is_scanned = np.zeros(len(pairs), bool)
        peer_port_count = count_peer_ports(pairs)
        for rows in iterate_groups(get_service_keys(pairs), is_probe, self._get_min_targets()):
            # Clients also fail to reach many scattered hosts: during an outage, or when they look for peers.
            port = pairs["port"][rows[0]]
            min_targets = self.thresholds.min_client_port_targets if port in self.thresholds.client_ports else 0
            if port >= FIRST_UNPRIVILEGED_PORT:
                min_targets = max(min_targets, _PEER_PORT_FACTOR * peer_port_count)
            elif peer_port_count:
                min_targets = self.thresholds.min_client_port_targets
            if self._is_scan(pairs["first_time"][rows], is_probe[rows], min_targets):
                is_scanned[rows] = True
            else:
                near_rows = rows[self._find_neighbors(pairs["dst"][rows], is_probe[rows]) | pairs["is_dst_home"][rows]]
                is_scanned[near_rows] = self._is_scan(pairs["first_time"][near_rows], is_probe[near_rows])
        return is_scanned

    def _find_block_probes(self, pairs: np.ndarray, is_probe: np.ndarray) -> np.ndarray:
        is_counted = pairs["is_dst_home"] & (pairs["port"] < _FIRST_EPHEMERAL_PORT)
        is_burst = self._is_burst(
            pairs["first_time"][is_counted], is_probe[is_counted], self.thresholds.min_block_probes
        )
        return is_counted & is_probe & is_burst

    def _find_neighbors(self, addresses: np.ndarray, is_probe: np.ndarray) -> np.ndarray:
        """Return a mask of the `addresses` in subnets of which many hosts were probed."""
        _, subnet_codes = np.unique(get_subnets(addresses), return_inverse=True)
        return np.bincount(subnet_codes, is_probe)[subnet_codes] >= self.thresholds.min_subnet_targets

    def _is_scan(self, times: np.ndarray, is_probe: np.ndarray, min_targets: int = 0) -> bool:
        """Return whether the targets that were first contacted at `times` form a slow scan or a burst."""
        thresholds = self.thresholds
        probe_count = np.count_nonzero(is_probe)
        min_slow_count = max(thresholds.min_slow_targets, min_targets, thresholds.min_slow_failed_share * len(times))
        min_burst_count = max(thresholds.min_burst_targets, min_targets)
        return bool(probe_count >= min_slow_count) or self._is_burst(times, is_probe, min_burst_count)

    def _is_burst(self, times: np.ndarray, is_probe: np.ndarray, min_probe_count: int) -> bool:
        if np.count_nonzero(is_probe) < min_probe_count:
            return False
        starts = np.sort(times[is_probe])
        ends = starts + self.thresholds.burst_seconds
        probe_counts = np.searchsorted(starts, ends, side="right") - np.searchsorted(starts, starts)
        all_times = np.sort(times)
        target_counts = np.searchsorted(all_times, ends, side="right") - np.searchsorted(all_times, starts)
        min_probe_counts = np.maximum(min_probe_count, self.thresholds.min_failed_share * target_counts)
        return bool((probe_counts >= min_probe_counts).any())

    def _build_finding(self, window: Window, pairs: np.ndarray, is_probe: np.ndarray, kind: str) -> Finding:
        host_count = len(np.unique(pairs["dst_key"]))
        _, service_rows, service_sizes = np.unique(get_service_keys(pairs), return_index=True, return_counts=True)
        times = np.sort(pairs["first_time"])
        burst_times = times[find_busiest_period(times, self.thresholds.burst_seconds)]
        duration = float(times[-1] - times[0])
        failed_share = np.mean(is_probe & (count_outcomes(pairs, Outcome.EMPTY) == 0))

        if len(service_rows) <= _MAX_LISTED_SERVICES:
            services = ", ".join(map(format_service, pairs[service_rows[np.argsort(-service_sizes, kind="stable")]]))
        else:
            services = format_count(len(service_rows), "port")
        hosts = format_address(pairs["dst"][0]) if host_count == 1 else format_count(host_count, "host")
        is_outside = _is_outside_source(pairs)
        is_targeted = len(burst_times) / host_count >= self.thresholds.min_targeted_ports
        severity: Severity = "high" if np.count_nonzero(is_probe) >= self.thresholds.high_probes else "medium"
        is_ping_sweep = (pairs["proto"] == Protocol.ICMP).all()
        technique = techniques.SYSTEM_DISCOVERY if is_ping_sweep else techniques.SERVICE_DISCOVERY
        if is_outside:
            severity = "medium" if is_targeted else "low"
            technique = techniques.ACTIVE_SCANNING
        assessment = Assessment(
            identity="",
            kind=kind,
            severity=severity,
            score=score_excess(len(pairs), self.thresholds.min_burst_targets),
            summary=f"{format_address(pairs['src'][0])} probed {services} on {hosts} in {format_duration(duration)};"
            f" {format_share(failed_share)} of the {len(pairs):,} probes failed",
            technique=technique,
            background=is_outside and not is_targeted,
            measurements={
                "hosts": host_count,
                "ports": len(service_rows),
                "probes": len(pairs),
                "failed_share": failed_share,
                "duration_seconds": duration,
                "peak_probes_per_second": len(burst_times) / max(np.ptp(burst_times), 1),
            },
        )
        probe_pairs = pairs.compress(is_probe)
        counted_pairs = pairs.copy()
        counted_pairs["flows"][~is_probe] = 1  # the later flows to a service that answered are not part of the scan
        return build_pair_finding(
            window,
            self.category,
            counted_pairs,
            assessment,
            last_seen=to_timestamp(max(pairs["end_time"][is_probe].max(), times[-1])),
            spoofable=is_spoofable(pairs),
            timeline=build_history_timeline(window, probe_pairs),
            sample_flows=sample_latest_flows(window.pairs, probe_pairs, assessment.sample_limit),
        )


def _count_equal_keys(keys: np.ndarray) -> np.ndarray:
    """Return, for each of `keys`, how often it occurs."""
    group_indices, _ = KeySet().insert_keys(keys)
    return np.bincount(group_indices)[group_indices]


def _is_outside_source(pairs: np.ndarray) -> bool:
    """Return whether the scanner is a stranger.

    Where neither end is in the home networks, only a local host can be seen to probe networks all over the Internet.
    """
    if pairs["is_src_home"][0]:
        return False
    network_count = len(np.unique(pairs["dst"].astype(_NETWORK_PREFIX_DTYPE)))
    return bool(pairs["is_dst_home"].any()) or network_count < _MIN_REMOTE_NETWORKS
