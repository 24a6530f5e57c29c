import math

import numpy as np
import polars as pl
import pytest

from flowsieve.demo import simulate_flows
from flowsieve.detector import Detector, DetectorSettings
from flowsieve.detector.drift import PSI_THRESHOLD, compute_psi
from tests.detector.helpers import encode_json_lines, process_batch


def process_shuffled_flows(detector, flows, batch_size):
    for batch in flows.sample(fraction=1, shuffle=True, seed=0).iter_slices(batch_size):
        process_batch(detector, encode_json_lines(batch))


def test_psi_matches_worked_example():
    expected = 0.25 * math.log(1.5) + 0.25 * math.log(2)
    assert compute_psi(np.array([[2, 2]]), np.array([[30, 10]])) == pytest.approx([expected])


@pytest.mark.parametrize("batch_size", [333, 8192])
def test_drift_metrics_follow_shift_within_10_000_flows(bundle, batch_size):
    detector = Detector(DetectorSettings(bundle))
    get_total = detector.monitor.get_total
    flows = simulate_flows(10_000, seed=7)

    process_shuffled_flows(detector, flows, batch_size)
    assert get_total("drifted_features") == get_total("unseen_category_ratio") == 0
    assert 0 < get_total("score_drift") < 0.1

    process_shuffled_flows(detector, flows.with_columns(pl.col("sbytes") * 50, service=pl.lit("novel")), batch_size)
    assert get_total("drifted_features") == 2
    assert get_total("feature_drift", feature="sbytes") > PSI_THRESHOLD
    assert get_total("unseen_category_ratio") == 1

    process_shuffled_flows(detector, flows.filter(label=1).sample(10_000, with_replacement=True, seed=0), batch_size)
    assert get_total("score_drift") > PSI_THRESHOLD

    process_shuffled_flows(detector, flows, batch_size)
    assert get_total("drifted_features") == 0
