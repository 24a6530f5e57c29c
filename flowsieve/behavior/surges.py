"""A cheap sign that new flows may hold a finding that must not wait for a routine evaluation."""

from collections import Counter, defaultdict

import numpy as np

from flowsieve.behavior.flow_rows import Outcome
from flowsieve.behavior.settings import BehaviorSettings

MIN_SURGE_PROBES = 20
"""Targets that one source fails to reach. The smallest scan has 25 by default."""
MIN_SURGE_FAILURES = 200
"""Failed flows to one target. The smallest flood of flows has 300 by default."""
MAX_TRACKED_HOSTS = 1 << 16

_BASELINE_DECAY = 0.9
"""For each period."""
_MIN_BASELINE = 0.5


class SurgeMonitor:
    """Gives each host a score for the current period, from its failed flows and from being a listed indicator.

    A host surges when its score reaches 1 and is twice its baseline, which is the decaying maximum of its earlier
    scores. A host that is always noisy therefore does not surge. This decides only when the detectors run, and never
    what they find.
    """

    def __init__(self, settings: BehaviorSettings) -> None:
        self._indicators = settings.indicators
        self._scores: defaultdict[bytes, float] = defaultdict(float)
        self._baselines: dict[bytes, float] = {}

    def start_period(self) -> None:
        baselines = {host: _BASELINE_DECAY * baseline for host, baseline in self._baselines.items()}
        baselines |= {host: score for host, score in self._scores.items() if score > baselines.get(host, 0)}
        self._baselines = {host: baseline for host, baseline in baselines.items() if baseline >= _MIN_BASELINE}
        self._scores.clear()

    def add_flows(self, flows: np.ndarray) -> bool:
        """Score the FLOW_DTYPE rows `flows`, in which a flow may repeat, and return whether any host surges."""
        surging_hosts = []
        for host, increment in self._compute_increments(flows).items():
            score = self._scores[host] = self._scores[host] + increment
            if score >= 1 and score >= 2 * self._baselines.get(host, 0):
                self._baselines[host] = score
                surging_hosts.append(host)
        if len(self._scores) + len(self._baselines) > MAX_TRACKED_HOSTS:
            self._scores.clear()
            self._baselines.clear()
            return True
        return bool(surging_hosts)

    def _compute_increments(self, flows: np.ndarray) -> dict[bytes, float]:
        failed_flows = flows.compress(flows["outcome"] <= Outcome.EMPTY)
        sources, targets, source_ports, ports = (
            failed_flows[name].tolist() for name in ("src", "dst", "src_port", "port")
        )
        probe_counts = Counter(source for source, *_ in set(zip(sources, targets, ports, strict=True)))
        failure_counts = Counter(target for target, *_ in set(zip(targets, sources, source_ports, strict=True)))
        increments = defaultdict(float, {host: count / MIN_SURGE_PROBES for host, count in probe_counts.items()})
        for host, count in failure_counts.items():
            increments[host] += count / MIN_SURGE_FAILURES
        if self._indicators is not None:
            addresses = np.concatenate([flows["src"], flows["dst"]])
            for host in set(addresses[list(self._indicators.match_addresses(addresses))].tolist()):
                increments[host] += 1
        return increments
