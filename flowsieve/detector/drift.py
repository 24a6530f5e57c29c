"""Drift metrics: the population stability index (PSI) of recent flows against training, per input and for the score."""

from collections import deque
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from flowsieve.common import Monitor
from flowsieve.model import Assessment, Distribution, Model, count_features, count_scores

PSI_THRESHOLD = 0.25
"""The customary PSI for a large shift."""
_MIN_WINDOW_FLOWS = 5000
"""The minimum number of flows that each metric covers."""
_MIN_BUCKET_FLOWS = 1000
"""The window slides, and the metrics are updated, in buckets of at least this many flows."""
_MIN_BIN_SHARE = 1e-3
"""A lower bound on each bin's share of the flows, so that an empty bin does not make the PSI infinite."""


@dataclass(frozen=True, slots=True)
class _Histograms:
    """The bin counts of some flows, with a row per column. The last bin is for missing values."""

    feature_counts: np.ndarray
    score_counts: np.ndarray
    unseen_category_count: int

    @property
    def flow_count(self) -> int:
        return int(self.score_counts.sum())

    def __add__(self, other: "_Histograms") -> "_Histograms":
        return _Histograms(
            self.feature_counts + other.feature_counts,
            self.score_counts + other.score_counts,
            self.unseen_category_count + other.unseen_category_count,
        )


class TrainingProfile:
    """The training distribution of `model`, as arrays. The constructor raises ValueError if the bundle's is invalid."""

    def __init__(self, model: Model) -> None:
        distribution = Distribution.from_bundle(model.bundle)
        self.input_names = [model_input.name for model_input in model.plan.inputs]
        self.input_indices = model.plan.input_indices
        """For each encoded feature, the index of the input that it is derived from."""
        self.is_ratio = np.array([feature.divisor is not None for feature in model.plan.features])
        self.histograms = _Histograms(np.array(distribution.feature_counts), np.array(distribution.score_counts), 0)
        self._bin_edges = np.array(distribution.feature_edges, np.float32)

    def compute_histograms(self, assessment: Assessment, rows: slice) -> _Histograms:
        """Return the histograms of `rows` of `assessment`, over the training bins."""
        return _Histograms(
            count_features(assessment.matrix[rows], self._bin_edges),
            count_scores(assessment.scores[rows]),
            int(assessment.has_unseen_category[rows].sum()),
        )


class DriftMetrics:
    """Exports the drift gauges to `monitor`, over a sliding window of flows."""

    def __init__(self, monitor: Monitor) -> None:
        self._feature_drift = monitor.create_gauge(
            "feature_drift", "PSI of an input over recent flows, against training.", "feature"
        )
        self._score_drift = monitor.create_gauge("score_drift", "PSI of the score over recent flows, against training.")
        self._unseen_category_ratio = monitor.create_gauge(
            "unseen_category_ratio", "Recent flows with a category value new since training."
        )
        self._drifted_features = monitor.create_gauge("drifted_features", f"Inputs whose PSI is over {PSI_THRESHOLD}.")
        self._profile: TrainingProfile | None = None
        self._buckets: deque[_Histograms] = deque()

    def set_profile(self, profile: TrainingProfile) -> None:
        """Compare with `profile` from now on. The window restarts unless `profile` is already in use."""
        if profile is self._profile:
            return
        self._profile = profile
        self._buckets.clear()
        self._feature_drift.clear()
        self._input_series = [self._feature_drift.labels(name) for name in profile.input_names]
        for gauge in (self._score_drift, self._unseen_category_ratio, self._drifted_features):
            gauge.set(0)

    def observe_flows(self, assessment: Assessment) -> None:
        """Add the flows of the non-empty `assessment` to the window, and update the gauges if that fills a bucket."""
        assert self._profile is not None, "call set_profile() before observe_flows()"
        for start in range(0, len(assessment.scores), _MIN_WINDOW_FLOWS):
            histograms = self._profile.compute_histograms(assessment, slice(start, start + _MIN_WINDOW_FLOWS))
            if self._buckets and self._buckets[-1].flow_count < _MIN_BUCKET_FLOWS:
                histograms += self._buckets.pop()
            self._buckets.append(histograms)
        if self._buckets[-1].flow_count >= _MIN_BUCKET_FLOWS:
            self._evict_old_buckets()
            self._update_gauges(self._profile)

    def _evict_old_buckets(self) -> None:
        while sum(bucket.flow_count for bucket in self._buckets) - self._buckets[0].flow_count >= _MIN_WINDOW_FLOWS:
            self._buckets.popleft()

    def _update_gauges(self, profile: TrainingProfile) -> None:
        window = reduce(add, self._buckets)
        if window.flow_count < _MIN_WINDOW_FLOWS:
            return
        psi_by_feature = compute_psi(profile.histograms.feature_counts, window.feature_counts)
        psi_by_feature[profile.is_ratio] = 0  # a ratio's drift does not show which of its two inputs drifted
        psi_by_input = np.zeros(len(self._input_series))
        np.maximum.at(psi_by_input, profile.input_indices, psi_by_feature)
        for series, psi in zip(self._input_series, psi_by_input.tolist(), strict=True):
            series.set(psi)
        self._drifted_features.set(int((psi_by_input > PSI_THRESHOLD).sum()))
        self._score_drift.set(compute_psi(profile.histograms.score_counts, window.score_counts)[0])
        self._unseen_category_ratio.set(window.unseen_category_count / window.flow_count)


def compute_psi(expected_counts: np.ndarray, actual_counts: np.ndarray) -> np.ndarray:
    """Return the PSI of each row of `actual_counts` against the same row of `expected_counts`. Columns are bins."""
    expected_shares = _normalize_counts(expected_counts)
    actual_shares = _normalize_counts(actual_counts)
    return ((actual_shares - expected_shares) * np.log(actual_shares / expected_shares)).sum(axis=1)


def _normalize_counts(bin_counts: np.ndarray) -> np.ndarray:
    return (bin_counts / bin_counts.sum(axis=1, keepdims=True)).clip(_MIN_BIN_SHARE)
