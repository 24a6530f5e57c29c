"""The improved salp swarm algorithm (section 3.2).

The swarm is a chain of salps. Each has a position in the unit cube, with one dimension per feature, that encodes a
feature mask. The first salp is the leader, and the best position so far is the paper's "food source".
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

SALP_COUNT = 10
DEFAULT_INERTIA = 0.9

_INCLUSION_THRESHOLD = 0.5
_DIRECTION_THRESHOLD = 0.5
"""Equation 2 branches at r3 = 0, but r3 is never negative. This is the value of the original salp swarm algorithm."""

FitnessFunction = Callable[[np.ndarray], Iterable[float]]
"""Maps a matrix with one feature mask per row to the fitness of each mask. Lower is better."""


@dataclass(frozen=True)
class SwarmResult:
    """The best feature mask, and the best fitness at the start and after each completed epoch."""

    best_mask: np.ndarray
    fitness_curve: list[float]


def run_swarm(
    compute_fitness: FitnessFunction,
    feature_count: int,
    epoch_count: int,
    seed: int,
    should_continue: Callable[[int], bool] = lambda _epoch: True,
    inertia: float = DEFAULT_INERTIA,
) -> SwarmResult:
    """Minimize `compute_fitness` over masks of `feature_count` features, for at most `epoch_count` epochs.

    Args:
        should_continue: Called with the number of each epoch, from 1, before it runs. False ends the search.
        inertia: The weight w of equations 2 and 3, for which the paper gives no value.
    """
    rng = np.random.default_rng(seed)
    positions = rng.random((SALP_COUNT, feature_count))
    best_position = positions[0]
    best_fitness = math.inf
    fitness_curve = []
    for epoch in range(epoch_count + 1):
        if epoch > 0:  # epoch 0 only evaluates the initial positions
            if not should_continue(epoch):
                break
            step_size = compute_step_size(epoch, epoch_count)
            positions = _compute_next_positions(positions, best_position, step_size, inertia, rng)
        for position, fitness in zip(positions, compute_fitness(to_feature_masks(positions)), strict=True):
            if fitness < best_fitness:
                best_position = position
                best_fitness = fitness
        fitness_curve.append(best_fitness)
    return SwarmResult(to_feature_masks(best_position), fitness_curve)


def compute_step_size(epoch: int, epoch_count: int) -> float:
    """Return r1 of equation 2, the leader's maximum step, which decays from 2 towards 0 over `epoch_count` epochs."""
    return 2 * math.exp(-((4 * epoch / epoch_count) ** 2))


def to_feature_masks(positions: np.ndarray) -> np.ndarray:
    """Return the mask of each of `positions` (equation 5).

    The feature with the largest coordinate is always included, because a classifier needs at least one.
    """
    is_largest = np.arange(positions.shape[-1]) == positions.argmax(axis=-1)[..., None]
    return (positions >= _INCLUSION_THRESHOLD) | is_largest


def _compute_next_positions(
    positions: np.ndarray, best_position: np.ndarray, r1: float, inertia: float, rng: np.random.Generator
) -> np.ndarray:
    """Move the leader around `best_position` (equation 2), and each follower towards its predecessor (equation 3)."""
    r2, r3 = rng.random((2, len(best_position)))
    next_positions = np.empty_like(positions)
    next_positions[0] = inertia * best_position + np.where(r3 >= _DIRECTION_THRESHOLD, r1 * r2, -r1 * r2)
    for index in range(1, len(positions)):
        next_positions[index] = (positions[index] + inertia * next_positions[index - 1]) / 2
    return next_positions.clip(0, 1)
