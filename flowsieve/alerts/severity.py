"""Severity: how far an incident's alert count exceeds what the false-alarm budget alone would produce for its host."""

import math

import numpy as np

from flowsieve.records import SEVERITIES

MAX_MISFIT_LEVEL = SEVERITIES.index("low")
"""The highest severity level that the alerts of a model that does not fit the network can reach."""
MILLION = 1_000_000
MIN_BUDGET = 1e-4
"""The false-alarm rate that is assumed for any lower budget."""

_DEFAULT_BUDGET = 0.01
_LEVEL_THRESHOLDS = ((3, 1.5), (10, 3), (50, 5), (500, 10))
"""For each level from `low` up, the minimum surprise and the minimum ratio of alerts to expected alerts. False alarms
occur in bursts, so surprise alone would give a high level to a busy host that is slightly over budget."""
_MAX_EXPECTED_PER_ALERT = 5
"""By chance, fewer than 1% of the intervals between false alarms are longer than five times the mean. The cap keeps a
host's long benign history from masking a burst."""


def compute_false_alarm_rate(budget: float | None) -> float:
    """Return the rate that is assumed for a model's `budget`, which is None if an alert does not state it."""
    return _DEFAULT_BUDGET if budget is None else max(budget, MIN_BUDGET)


def compute_expected_alerts(flow_counts: np.ndarray, false_alarm_rates: np.ndarray) -> np.ndarray:
    """Return, in whole millionths, the number of false alarms expected among the flows that preceded each alert.

    Args:
        flow_counts: For each alert, its source's flows since the previous alert, its own flow included.
        false_alarm_rates: For each alert, the result of `compute_false_alarm_rate`.
    """
    return np.rint(MILLION * np.minimum(flow_counts * false_alarm_rates, _MAX_EXPECTED_PER_ALERT))


def compute_surprise(alert_count: int, expected_count: float) -> float:
    """Return `s` such that a Poisson count with mean `expected_count` reaches `alert_count` with probability < 10**-s.

    This is the Chernoff bound. The result is 0 unless `alert_count` exceeds `expected_count`.
    """
    if alert_count > expected_count:
        return (alert_count * math.log(alert_count / expected_count) - alert_count + expected_count) / math.log(10)
    return 0.0


def compute_severity_level(alert_count: int, expected_count: float) -> int:
    """Return the index in SEVERITIES for `alert_count` alerts where the budget explains `expected_count`."""
    surprise = compute_surprise(alert_count, expected_count)
    return sum(
        surprise >= min_surprise and alert_count >= min_ratio * expected_count
        for min_surprise, min_ratio in _LEVEL_THRESHOLDS
    )
