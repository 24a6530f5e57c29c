import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.common import InputError
from flowsieve.model import DecisionThresholds

BUDGETS = st.sampled_from([0, 0.001, 0.01, 0.0123, 0.2, 0.5])


@given(st.integers(0, 2**32), st.sampled_from([2, 50, 3000]), st.sampled_from([1, 2, 7]), BUDGETS)
def test_threshold_is_lowest_within_budget_despite_ties(seed, row_count, digits, budget):
    rng = np.random.default_rng(seed)
    is_attack = np.append(rng.random(row_count) < 0.3, False)
    scores = rng.beta(1 + 3 * is_attack, 4 - 3 * is_attack).round(digits).astype(np.float32)
    point = DecisionThresholds.fit(scores, is_attack, budget).get_operating_point()
    is_alarm = point.is_attack(scores)
    assert is_alarm[~is_attack].mean() == point.false_alarm_rate <= budget
    assert (scores[~is_attack] >= scores[~is_alarm].max()).mean() > budget
    assert point.threshold == 1 or point.threshold not in scores.astype(float)
    for is_on_side in (is_alarm, ~is_alarm):
        assert (point.is_in_band(scores) & is_on_side).sum() <= max(0.01 * len(scores), (scores == 1).sum())


def test_band_covers_one_percent_per_side_without_splitting_ties():
    scores = np.linspace(0, 0.9, 1000, dtype=np.float32)
    is_attack = np.arange(1000) >= 500
    assert np.flatnonzero(
        DecisionThresholds.fit(scores, is_attack, 0).get_operating_point().is_in_band(scores)
    ).tolist() == list(range(490, 510))
    scores[505:520] = scores[505]
    assert np.flatnonzero(
        DecisionThresholds.fit(scores, is_attack, 0).get_operating_point().is_in_band(scores)
    ).tolist() == list(range(490, 505))


def test_operating_point_for_other_budget_equals_refit():
    scores = np.random.default_rng(0).random(20_000, np.float32)
    is_attack = np.arange(20_000) % 2 == 0
    assert (
        DecisionThresholds.fit(scores, is_attack, 0.01).get_operating_point(0.002)
        == DecisionThresholds.fit(scores, is_attack, 0.002).get_operating_point()
    )


@pytest.mark.parametrize("budget", [-0.1, 1, 5, float("nan")])
def test_fit_rejects_budget_out_of_range(budget):
    with pytest.raises(InputError, match=r"0\.01 means 1%"):
        DecisionThresholds.fit(np.float32([0, 1]), np.array([False, True]), budget)


def test_margin_keeps_rates_under_their_budgets_and_shrinks_with_more_flows():
    rates = []
    for flow_count in (2000, 200_000):
        scores = np.random.default_rng(0).permutation(flow_count) / flow_count
        thresholds = DecisionThresholds.fit_with_margin(scores, 0.01)
        for budget in (0, 0.001, 0.01, 0.5):
            point = thresholds.get_operating_point(budget)
            assert point.is_attack(scores).mean() <= point.false_alarm_rate <= budget + 1e-9
        rates.append(thresholds.get_operating_point().is_attack(scores).mean())
    assert 0.004 < rates[0] < 0.007
    assert 0.009 < rates[1] < 0.01


def test_margin_is_larger_when_high_scores_come_in_a_burst():
    scores = np.arange(60_000) / 60_000
    steady_scores = np.random.default_rng(0).permutation(scores)
    burst_point, steady_point = (
        DecisionThresholds.fit_with_margin(each, 0.01).get_operating_point() for each in (scores, steady_scores)
    )
    assert burst_point.is_attack(scores).mean() < 0.004
    assert steady_point.is_attack(scores).mean() > 0.008
