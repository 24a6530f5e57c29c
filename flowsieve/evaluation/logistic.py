"""Logistic regression with non-negative coefficients, for stacking the scores of several classifiers."""

import numpy as np
from numpy.typing import ArrayLike

_MIN_PROBABILITY = 1e-9
_MIN_STANDARD_DEVIATION = 1e-12
_L2_PENALTY = 1.0
_NEWTON_ITERATIONS = 30


def logit(probability: ArrayLike) -> np.ndarray:
    """Return the log-odds of `probability`, which is clipped so that 0 and 1 give finite values."""
    clipped = np.clip(np.asarray(probability, float), _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return np.log(clipped / (1 - clipped))


def fit_logistic_regression(
    features: np.ndarray, is_attack: np.ndarray, weights: np.ndarray, is_signed: ArrayLike = False
) -> np.ndarray:
    """Return a coefficient for each column of `features`, followed by the intercept.

    A column whose coefficient is negative is excluded and the model is fitted again, unless the mask `is_signed`
    selects it. Excluded and constant columns get a coefficient of 0. `weights` has one element per row; only their
    proportions matter.
    """
    means = features.mean(axis=0)
    deviations = features.std(axis=0)
    scales = np.where(deviations > _MIN_STANDARD_DEVIATION, deviations, np.inf)
    weights = weights / weights.mean()
    is_active = np.ones(features.shape[1], bool)
    while True:
        design_matrix = np.column_stack([(features - means) / scales * is_active, np.ones(len(features))])
        solution = _fit_newton(design_matrix, is_attack, weights)
        standardized_slopes = solution[:-1]
        is_allowed = np.logical_or(standardized_slopes >= 0, is_signed)
        if is_allowed[is_active].all():
            slopes = standardized_slopes / scales * is_active
            return np.append(slopes, solution[-1] - slopes @ means)
        is_active &= is_allowed


def _fit_newton(design_matrix: np.ndarray, is_attack: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the coefficients that minimize the weighted, L2-penalized log loss, by Newton's method."""
    coefficients = np.zeros(design_matrix.shape[1])
    for _ in range(_NEWTON_ITERATIONS):
        probabilities = (1 + np.tanh(design_matrix @ coefficients / 2)) / 2  # the sigmoid, without overflow
        variances = weights * probabilities * (1 - probabilities)
        hessian = (design_matrix.T * variances) @ design_matrix + _L2_PENALTY * np.eye(len(coefficients))
        gradient = design_matrix.T @ (weights * (is_attack - probabilities)) - _L2_PENALTY * coefficients
        coefficients += np.linalg.solve(hessian, gradient)
    return coefficients
