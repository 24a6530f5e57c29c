"""Exact nearest-neighbor search by weighted Manhattan distance, over the leaves of a k-d tree.

A leaf's bounding box gives a lower bound on the distances of its points, so a search skips most leaves. The bound sums
its terms in the same order and precision as a distance, so the result equals that of a brute-force search.
"""

from typing import NamedTuple, Self

import numpy as np

from flowsieve.common import jit_compile, jit_inline

NO_FOLD = -1

_CATEGORY_DISTANCE = 0.5
"""The distance between two different categories, on a scale where a number's typical range is 1."""
_LEAF_SIZE = 128
_SPLIT_SAMPLE_SIZE = 256
_ORDERED_LEAF_COUNT = 8
"""The leaves that are searched nearest first, to find a tight bound for the others."""
_NO_POINT = -1


class PointTree(NamedTuple):
    """Points in float32, grouped into leaves of nearby ones. Create one with `build`."""

    leaf_points: np.ndarray
    """Indexed by leaf, dimension and position."""
    leaf_indices: np.ndarray
    """By leaf and position, the point's index, or _NO_POINT for the padding of the last leaf."""
    lower_corners: np.ndarray
    upper_corners: np.ndarray
    """With `lower_corners`, the leaves' bounding boxes, indexed by dimension and leaf."""
    weights: np.ndarray
    is_category: np.ndarray

    @classmethod
    def build(cls, points: np.ndarray, weights: np.ndarray, is_category: np.ndarray) -> Self:
        """Return the tree of `points`.

        Args:
            points: A `(dimension, point)` matrix with at least one point.
            weights: The weight of each dimension.
            is_category: For each dimension, whether its coordinates are compared only for equality.
        """
        order = _sort_into_leaves(points, np.arange(points.shape[1]), weights, is_category)
        padding = (0, -len(order) % _LEAF_SIZE)
        leaf_points = points[:, np.pad(order, padding, "edge")].reshape(len(points), -1, _LEAF_SIZE)
        return cls(
            np.ascontiguousarray(leaf_points.transpose(1, 0, 2)),
            np.pad(order, padding, constant_values=_NO_POINT).reshape(-1, _LEAF_SIZE),
            np.ascontiguousarray(leaf_points.min(axis=2)),
            np.ascontiguousarray(leaf_points.max(axis=2)),
            weights,
            is_category,
        )

    def find_nearest(
        self, queries: np.ndarray, neighbor_count: int, point_ids: np.ndarray, excluded_ids: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `(indices, distances)` of each query's nearest points, ordered by distance and then by index.

        Args:
            queries: A `(dimension, query)` matrix.
            neighbor_count: The points to find. Where there are fewer, the index is 0 and the distance is infinite.
            point_ids: Two rows: the key and the fold of each point.
            excluded_ids: Two rows: the key and the fold that each query skips. It has no columns if nothing is skipped.
        """
        indices = np.zeros((queries.shape[1], neighbor_count), np.int64)
        distances = np.full(indices.shape, np.inf, np.float32)
        _search_leaves(*self, np.ascontiguousarray(queries.T), point_ids, excluded_ids, indices, distances)
        return indices, distances


def _sort_into_leaves(
    points: np.ndarray, indices: np.ndarray, weights: np.ndarray, is_category: np.ndarray
) -> np.ndarray:
    """Return `indices` in leaf order, by halving them along the dimension that contributes most to their distances."""
    if len(indices) <= _LEAF_SIZE:
        return indices
    sample = points[:, indices[:: len(indices) // _SPLIT_SAMPLE_SIZE + 1]]
    differences = np.abs(sample - np.roll(sample, sample.shape[1] // 2, axis=1))
    differences[is_category] = _CATEGORY_DISTANCE * (differences[is_category] > 0)
    dimension = np.argmax(weights * differences.sum(axis=1))
    split_index = (len(indices) + _LEAF_SIZE - 1) // _LEAF_SIZE // 2 * _LEAF_SIZE
    halves = np.split(indices[np.argsort(points[dimension, indices], kind="stable")], [split_index])
    return np.concatenate([_sort_into_leaves(points, half, weights, is_category) for half in halves])


@jit_compile
def _search_leaves(
    leaf_points: np.ndarray,
    leaf_indices: np.ndarray,
    lower_corners: np.ndarray,
    upper_corners: np.ndarray,
    weights: np.ndarray,
    is_category: np.ndarray,
    queries: np.ndarray,
    point_ids: np.ndarray,
    excluded_ids: np.ndarray,
    indices: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Fill `indices` and `distances` for `PointTree.find_nearest`. `queries` has a row for each query."""
    bounds = np.empty(len(leaf_points), np.float32)
    leaf_distances = np.empty(_LEAF_SIZE, np.float32)
    for query in range(len(queries)):
        nearest_indices, nearest_distances = indices[query], distances[query]
        _compute_bounds(bounds, lower_corners, upper_corners, weights, is_category, queries[query])
        for step in range(-_ORDERED_LEAF_COUNT, len(bounds)):
            leaf = step if step >= 0 else _find_minimum(bounds)
            if bounds[leaf] == np.inf or bounds[leaf] > nearest_distances[-1]:
                continue
            bounds[leaf] = np.inf  # marks the leaf as searched
            _compute_distances(leaf_distances, leaf_points[leaf], weights, is_category, queries[query])
            for position in range(_LEAF_SIZE):
                if leaf_distances[position] > nearest_distances[-1]:
                    continue
                point = leaf_indices[leaf, position]
                if point == _NO_POINT or (
                    excluded_ids.shape[1]
                    and (
                        point_ids[0, point] == excluded_ids[0, query]
                        or point_ids[1, point] == excluded_ids[1, query] > NO_FOLD
                    )
                ):
                    continue
                _insert_neighbor(nearest_indices, nearest_distances, point, leaf_distances[position])


@jit_inline
def _compute_bounds(
    bounds: np.ndarray,
    lower_corners: np.ndarray,
    upper_corners: np.ndarray,
    weights: np.ndarray,
    is_category: np.ndarray,
    query: np.ndarray,
) -> None:
    """Set `bounds` to the distance from `query` to each leaf's box."""
    for leaf in range(len(bounds)):
        bounds[leaf] = 0
    for dimension in range(len(query)):
        value, lower, upper = query[dimension], lower_corners[dimension], upper_corners[dimension]
        weight = weights[dimension]
        if is_category[dimension]:
            mismatch_distance = np.float32(weight * _CATEGORY_DISTANCE)
            for leaf in range(len(bounds)):
                bounds[leaf] += mismatch_distance * np.float32((value < lower[leaf]) | (value > upper[leaf]))
        else:
            for leaf in range(len(bounds)):
                bounds[leaf] += weight * max(lower[leaf] - value, value - upper[leaf], np.float32(0))


@jit_inline
def _compute_distances(
    distances: np.ndarray, points: np.ndarray, weights: np.ndarray, is_category: np.ndarray, query: np.ndarray
) -> None:
    """Set `distances` to those from `query` to one leaf's `points`."""
    for position in range(len(distances)):
        distances[position] = 0
    for dimension in range(len(query)):
        value, coordinates, weight = query[dimension], points[dimension], weights[dimension]
        if is_category[dimension]:
            mismatch_distance = np.float32(weight * _CATEGORY_DISTANCE)
            for position in range(len(distances)):
                distances[position] += mismatch_distance * np.float32(coordinates[position] != value)
        else:
            for position in range(len(distances)):
                distances[position] += weight * abs(coordinates[position] - value)


@jit_inline
def _find_minimum(values: np.ndarray) -> int:
    """Return the index of the least of `values`."""
    minimum_index, minimum = 0, values[0]
    for index in range(len(values)):
        if values[index] < minimum:
            minimum_index, minimum = index, values[index]
    return minimum_index


@jit_inline
def _insert_neighbor(indices: np.ndarray, distances: np.ndarray, point: int, distance: float) -> None:
    """Insert `point` into the sorted `indices` and `distances`, unless it would follow the last."""
    rank = len(indices)
    while rank and (distance, point) < (distances[rank - 1], indices[rank - 1]):
        rank -= 1
        if rank + 1 < len(indices):
            distances[rank + 1] = distances[rank]
            indices[rank + 1] = indices[rank]
        distances[rank] = distance
        indices[rank] = point
