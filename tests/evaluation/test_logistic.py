"""Logistic regression with non-negative coefficients."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

from flowsieve.evaluation import fit_logistic_regression

ROW_COUNT = 3000


def make_features(attack_means):
    """Return `(features, is_attack)`, where the features are normal, with mean 0 for benign rows."""
    rng = np.random.default_rng(0)
    is_attack = rng.random(ROW_COUNT) < 0.4
    return rng.normal(is_attack[:, None] * np.array(attack_means)), is_attack


def test_logistic_regression_matches_scikit_learn():
    features, is_attack = make_features([1, 0.5, 2])
    # The L2 penalty applies to the standardized columns and to the intercept.
    design_matrix = np.column_stack([scale(features), np.ones(ROW_COUNT)])
    reference = LogisticRegression(C=1, fit_intercept=False, tol=1e-8).fit(design_matrix, is_attack)
    *slopes, intercept = fit_logistic_regression(features, is_attack, np.ones(ROW_COUNT))
    assert features @ slopes + intercept == pytest.approx(reference.decision_function(design_matrix), abs=1e-3)


def test_logistic_regression_excludes_anticorrelated_column():
    features, is_attack = make_features([1, -1])
    coefficients = fit_logistic_regression(features, is_attack, np.ones(ROW_COUNT))
    assert coefficients[0] > 0
    assert coefficients[1] == 0
