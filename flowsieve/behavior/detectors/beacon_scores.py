"""Scoring a pair's rhythm as evidence of an implant. A score is a product of factors, each of which can veto it."""

import numpy as np

from flowsieve.behavior.detectors.statistics import compute_day_shares, compute_ramp
from flowsieve.behavior.flow_rows import Outcome, Protocol, match_ports
from flowsieve.behavior.state.pairs import count_outcomes
from flowsieve.behavior.thresholds import BeaconThresholds

DNS_PORTS = (53, 853)
WEB_PORTS = (80, 443)

_MAILBOX_PORTS = (110, 143, 993, 995)
_MAX_PORT_REUSE_SHARE = 0.5
_MIN_POLLING_IDENTICAL_SHARE = 0.6
_DISTINCTIVE_TIME_SHARE = 0.25
_MAX_INTERVAL_SECONDS = 5 * 3600
"""Scheduled jobs run a few times a day at most."""
_WEB_COUNT_FACTOR = 4
_MIN_SPLIT_SECONDS = 30
_MIN_SPLIT_OCCUPANCY = 0.8
_INFORMATIVE_RARITY = 1.25
_MAX_WINDOW_SECONDS = 60
_MAX_WINDOW_CROSSING_SHARE = 0.15
"""A connection of ten seconds crosses the end of a one-minute window, and so has a second record, about this often."""


def get_failed_shares(pairs: np.ndarray) -> np.ndarray:
    return count_outcomes(pairs, Outcome.UNANSWERED, Outcome.REFUSED) / pairs["flows"]


def find_split_connections(pairs: np.ndarray, rhythms: np.ndarray) -> np.ndarray:
    """Return a mask of the `pairs` whose flows are one connection, which the sensor splits at its timeouts."""
    is_continuous = rhythms["duration"] >= np.maximum(_MIN_SPLIT_OCCUPANCY * rhythms["interval"], _MIN_SPLIT_SECONDS)
    return np.where(pairs["proto"] == Protocol.TCP, rhythms["port_reuse_share"] > _MAX_PORT_REUSE_SHARE, is_continuous)


def score_rarity(host_counts: np.ndarray, max_host_count: int, thresholds: BeaconThresholds) -> np.ndarray:
    """Return a factor for destinations that `host_counts` local hosts use.

    Being alone counts for more where some destination is common, which `max_host_count` shows. Two hosts may well
    have the same implant, so the second one costs little.
    """
    sole_user_factor = _INFORMATIVE_RARITY if max_host_count >= thresholds.common_hosts else 1
    return np.where(host_counts == 1, sole_user_factor, 0.9 * compute_ramp(host_counts, thresholds.common_hosts + 1, 2))


def score_rhythms(
    pairs: np.ndarray, rhythms: np.ndarray, rarities: np.ndarray, thresholds: BeaconThresholds
) -> np.ndarray:
    """Return, from 0 to 1, the evidence that each of `pairs` is a timer's check-ins."""
    check_ins = np.maximum(rhythms["check_ins"] * compute_day_shares(pairs), 1)
    uniformity = compute_ramp(rhythms["size_deviation"], 1, 0.1)
    # An application keeps its connection for the next request; an implant closes it and sleeps.
    is_kept_open = (get_failed_shares(pairs) < 0.5) & ~_find_aggregation_windows(rhythms)
    brevity = 1 - 0.5 * compute_ramp(rhythms["duration"], 10, 60) * is_kept_open
    # A page that refreshes itself, or a video stream, fetches content; a check-in has little to fetch.
    economy = 1 - 0.5 * compute_ramp(pairs["dst_bytes"] / pairs["flows"], 15_000, 60_000)
    persistence = _score_persistence(pairs, rhythms, thresholds)
    # Rarity makes up for a short record, but only the count takes a score to the top: telemetry is as regular as an
    # implant, but seldom as frequent.
    intensity = 0.7 + 0.3 * compute_ramp(np.log10(check_ins / thresholds.full_check_ins), 0, 2)
    evidence = rhythms["regularity"] * uniformity * brevity * economy * persistence * _score_services(pairs)
    return intensity * np.minimum(evidence * rarities, 1) * ~find_split_connections(pairs, rhythms)


def score_polling(
    pairs: np.ndarray, rhythms: np.ndarray, rarities: np.ndarray, thresholds: BeaconThresholds
) -> np.ndarray:
    """Return the score of an implant in interactive use: hundreds of identical connections, at whatever times."""
    is_polling = (pairs["proto"] == Protocol.TCP) & ~pairs["is_dst_home"] & ~find_split_connections(pairs, rhythms)
    is_polling &= rhythms["identical_share"] >= _MIN_POLLING_IDENTICAL_SHARE
    # A day of browsing has hundreds of identical requests to one tracker too.
    is_browsing = match_ports(pairs["port"], WEB_PORTS) & (pairs["last_time"] - pairs["first_time"] > 3600)
    min_counts = thresholds.min_polling_flows * np.where(is_browsing, _WEB_COUNT_FACTOR, 1)
    count_scores = _score_count(count_outcomes(pairs, Outcome.ESTABLISHED) * compute_day_shares(pairs) / min_counts)
    return count_scores * is_polling * np.minimum(rarities * _score_services(pairs), 1)


def score_reconnection(pairs: np.ndarray, rarities: np.ndarray, thresholds: BeaconThresholds) -> np.ndarray:
    """Return the score of a bot whose server is unreliable: it tries again for hours, at whatever times."""
    attempt_counts = count_outcomes(pairs, Outcome.UNANSWERED, Outcome.REFUSED, Outcome.EMPTY)
    is_reconnecting = (pairs["proto"] == Protocol.TCP) & ~pairs["is_dst_home"] & (2 * attempt_counts >= pairs["flows"])
    is_reconnecting &= pairs["last_time"] - pairs["first_time"] >= 3600 * thresholds.full_hours
    min_counts = thresholds.min_reconnections * np.where(match_ports(pairs["port"], WEB_PORTS), _WEB_COUNT_FACTOR, 1)
    return (
        _score_count(attempt_counts * compute_day_shares(pairs) / min_counts)
        * is_reconnecting
        * np.minimum(rarities * _score_services(pairs), 1)
    )


def _find_aggregation_windows(rhythms: np.ndarray) -> np.ndarray:
    """Return a mask of the `rhythms` whose duration may be that of a cloud's aggregation window, not of a connection.

    Such times are whole seconds, and a connection that really lasts that long continues in the next window.
    """
    has_whole_seconds = (rhythms["duration"] % 1 == 0) & (rhythms["interval"] % 1 == 0)
    is_within_window = rhythms["port_reuse_share"] <= _MAX_WINDOW_CROSSING_SHARE
    return has_whole_seconds & is_within_window & (rhythms["duration"] <= _MAX_WINDOW_SECONDS)


def _score_count(threshold_ratios: np.ndarray) -> np.ndarray:
    """Return 0 for a count under its threshold, and otherwise a medium score."""
    return (threshold_ratios >= 1) * (0.55 + 0.15 * compute_ramp(np.log10(np.maximum(threshold_ratios, 1)), 0, 1))


def _score_persistence(pairs: np.ndarray, rhythms: np.ndarray, thresholds: BeaconThresholds) -> np.ndarray:
    """Return a factor for how long a rhythm has lasted, both in check-ins and in time."""
    hours = rhythms["active_seconds"] / 3600 * compute_day_shares(pairs)
    check_ins = np.maximum(rhythms["check_ins"] * compute_day_shares(pairs), 3)
    volume = np.clip(np.log(check_ins / 3) / np.log(thresholds.full_check_ins / 3), 0, 1)
    # A slow beacon has few check-ins, but it keeps on around the clock. So does a device that checks for updates,
    # so it takes a sign of rarity or an unusual port as well to reach medium.
    volume = np.maximum(volume, 0.66 * compute_ramp(hours, 6, 20) * (rhythms["interval"] <= _MAX_INTERVAL_SECONDS))
    # An open web page polls for minutes too, but on a web port, and its messages vary.
    is_distinctive = ~match_ports(pairs["port"], WEB_PORTS) | (
        rhythms["identical_share"] >= _MIN_POLLING_IDENTICAL_SHARE
    )
    is_distinctive &= (pairs["proto"] == Protocol.TCP) & (check_ins >= thresholds.full_check_ins)
    return volume * compute_ramp(hours / np.where(is_distinctive, _DISTINCTIVE_TIME_SHARE, 1), 0, thresholds.full_hours)


def _score_services(pairs: np.ndarray) -> np.ndarray:
    """Return a factor for how seldom benign software polls the service of each of `pairs`."""
    is_tcp = pairs["proto"] == Protocol.TCP
    factor_conditions = [
        (0.6, is_tcp & match_ports(pairs["port"], _MAILBOX_PORTS)),
        (0.7, pairs["is_dst_home"]),  # uptime monitors
        (0.8, 2 * count_outcomes(pairs, Outcome.EMPTY) > pairs["flows"]),  # connectivity checks
        (1.1, is_tcp & ~match_ports(pairs["port"], WEB_PORTS)),
    ]
    factors, conditions = zip(*factor_conditions, strict=True)
    return np.select(conditions, factors, 1.0)
