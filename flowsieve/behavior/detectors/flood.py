"""Floods: far more flows or packets to one target than it answers, or than it has had before."""

import numpy as np

from flowsieve.behavior.addresses import format_address
from flowsieve.behavior.detectors import techniques
from flowsieve.behavior.detectors.base import Detection, Detector, Requirement
from flowsieve.behavior.detectors.flood_load import Overload, find_overload, select_heavy_minutes
from flowsieve.behavior.detectors.statistics import iterate_groups, score_excess
from flowsieve.behavior.findings import (
    Assessment,
    build_timeline,
    create_finding,
    describe_services,
    get_service_keys,
    is_spoofable,
    rank_addresses,
)
from flowsieve.behavior.flow_rows import to_timestamp
from flowsieve.behavior.phrases import format_destination
from flowsieve.behavior.samples import sample_latest_flows
from flowsieve.behavior.state.load import LOAD_SECONDS, STEP_SECONDS
from flowsieve.behavior.state.table import KeySet
from flowsieve.behavior.thresholds import FloodThresholds
from flowsieve.behavior.window import Window
from flowsieve.common import format_count, format_duration, format_share
from flowsieve.records import AddressFlows, Finding

_MIN_DOMINANT_SHARE = 0.8
_MIN_HOME_SOURCE_SHARE = 0.2
"""A home host with this share of a flood is named as its source, since it is likely to be compromised."""
_MIN_MAIN_SERVICE_SHARE = 0.95
_MAX_SCAN_FLOWS_PER_PORT = 5
_MAX_SCAN_SOURCES = 10
_MAX_SCAN_PACKETS_PER_FLOW = 3


class FloodDetector(Detector):
    category = "Flood"
    section = "flood"
    requirements = (Requirement.FLOWS,)
    thresholds: FloodThresholds

    def detect_findings(self, window: Window) -> Detection:
        rows = window.load.rows
        host_keys = np.unique(rows["dst_key"][select_heavy_minutes(rows, self.thresholds)])
        findings = []
        if len(host_keys):
            rows = rows.compress(KeySet.from_keys(host_keys).match_keys(rows["dst_key"]))
            host_keys = np.unique(rows["dst_key"][rows["is_changed"]])
            for indices in iterate_groups(rows["dst_key"], rows["is_changed"], 1):
                minutes = rows[indices[np.argsort(rows["first_time"][indices])]]
                host_key = int(minutes["dst_key"][0])
                pairs = window.get_pairs("dst", host_key)
                overload = find_overload(minutes, pairs, window.clock, self.thresholds)
                if overload and (finding := self._build_finding(window, overload, pairs)):
                    findings.append((host_key, finding))
        return Detection(self.category, host_keys, findings)

    def _build_finding(self, window: Window, overload: Overload, pairs: np.ndarray) -> Finding | None:
        """Return the finding for the `overload` of the target of `pairs`, unless it is a port scan."""
        thresholds = self.thresholds
        minutes, flow_rate, packet_rate, past_rate, is_by_packets = overload
        step_times, step_flows = overload.select_steps()
        start_time = max(minutes["first_time"][0], step_times[0])
        end_time = min(minutes["last_time"][-1], step_times[-1] + STEP_SECONDS)
        if is_by_packets:
            end_time = max(end_time, minutes["one_way_end_time"].max())
        is_concurrent = (pairs["last_time"] >= start_time) & (pairs["first_time"] <= end_time)
        pairs = pairs if is_concurrent.all() else pairs.compress(is_concurrent)
        source_keys, source_codes = np.unique(pairs["src_key"], return_inverse=True)
        if not len(pairs) or _is_port_scan(pairs, source_codes):
            return None

        flow_count = int(step_flows.sum())
        source_count = min(len(source_keys), flow_count)  # a pair's flows may lie on both sides of the flood
        packet_count = round(float(minutes["packets"].sum()))
        failed_share = minutes["failed_flows"].sum() / minutes["flows"].sum()
        source_volumes = np.bincount(source_codes, pairs["src_packets" if is_by_packets else "flows"])
        total_volume = max(source_volumes.sum(), packet_count if is_by_packets else flow_count)
        main_pairs = pairs.compress(source_codes == source_volumes.argmax())
        main_share = source_volumes.max() / total_volume
        is_named = main_share >= (_MIN_HOME_SOURCE_SHARE if main_pairs["is_src_home"][0] else _MIN_DOMINANT_SHARE)
        source = format_address(main_pairs["src"][0]) if is_named else None
        senders = source if main_share >= _MIN_DOMINANT_SHARE else format_count(source_count, "source")
        target = format_address(pairs["dst"][0])

        volume = f"{packet_count:,} packets" if is_by_packets else f"{flow_count:,} flows"
        is_severe = flow_rate >= thresholds.high_flows_per_second or packet_rate >= thresholds.high_packets_per_second
        assessment = Assessment(
            identity="",
            kind="packets" if is_by_packets else "connections",
            severity="high" if is_severe or (source and main_pairs["is_src_home"][0]) else "medium",
            score=max(
                score_excess(flow_rate, thresholds.min_flows_per_second),
                score_excess(packet_rate, thresholds.min_packets_per_second),
            ),
            summary=f"{format_destination(window, pairs[0])} received {volume} from"
            f" {senders} in {format_duration(end_time - start_time)}, up to"
            f" {packet_rate if is_by_packets else flow_rate:,.0f} a second; {format_share(failed_share)} of the flows"
            " failed",
            technique=techniques.NETWORK_DENIAL if is_by_packets or failed_share > 0.5 else techniques.ENDPOINT_DENIAL,
            measurements={
                "sources": source_count,
                "packets": packet_count,
                "peak_flows_per_second": flow_rate,
                "peak_unanswered_packets_per_second": packet_rate,
                "past_flows_per_second": past_rate,
                "failed_share": failed_share,
                "duration_seconds": end_time - start_time,
            },
        )
        names = window.directory.get_names(int(pairs["dst_key"][0]))
        sampled_pairs = _select_flood_pairs(main_pairs if is_named else pairs, start_time, end_time)
        return create_finding(
            window,
            self.category,
            target,
            assessment,
            src_ip=source,
            dst_ip=target,
            names=names,
            spoofable=not source or is_spoofable(main_pairs),
            first_seen=to_timestamp(start_time),
            last_seen=to_timestamp(end_time),
            flows=flow_count,
            top_sources=rank_addresses(window, pairs, "src"),
            top_targets=(AddressFlows(target, flow_count, names),),
            timeline=build_timeline(step_times, step_flows, min_step_seconds=STEP_SECONDS),
            sample_flows=sample_latest_flows(window.pairs, sampled_pairs, assessment.sample_limit, is_inbound=True),
            **describe_services(_select_main_service(pairs, "src_packets" if is_by_packets else "flows")),
        )


def _select_flood_pairs(pairs: np.ndarray, start_time: float, end_time: float) -> np.ndarray:
    """Return the `pairs` that were active only during the flood, unlike regular clients, or all if there are none."""
    is_within = (pairs["first_time"] >= start_time - LOAD_SECONDS) & (pairs["last_time"] <= end_time + LOAD_SECONDS)
    return pairs if is_within.all() or not is_within.any() else pairs.compress(is_within)


def _select_main_service(pairs: np.ndarray, volume_field: str) -> np.ndarray:
    """Return the `pairs` of the service that has nearly all of `volume_field`, or all of them if none has."""
    _, service_codes = np.unique(get_service_keys(pairs), return_inverse=True)
    volumes = np.bincount(service_codes, pairs[volume_field])
    is_concentrated = volumes.max() >= _MIN_MAIN_SERVICE_SHARE * volumes.sum()
    return pairs.compress(service_codes == volumes.argmax()) if is_concentrated else pairs


def _is_port_scan(pairs: np.ndarray, source_codes: np.ndarray) -> bool:
    """Return whether a few sources made the load by trying each port about once, which the scan detector reports."""
    main_codes = np.argsort(np.bincount(source_codes), kind="stable")[-_MAX_SCAN_SOURCES:]
    scan_pairs = pairs.compress(np.isin(source_codes, main_codes))
    flow_count = scan_pairs["flows"].sum()
    return bool(
        2 * flow_count >= pairs["flows"].sum()
        and flow_count <= _MAX_SCAN_FLOWS_PER_PORT * len(np.unique(get_service_keys(scan_pairs)))
        and scan_pairs["src_packets"].sum() <= _MAX_SCAN_PACKETS_PER_FLOW * flow_count
    )
