import numpy as np
import pytest

from flowsieve.router.neighbor_search import PointTree

NEIGHBOR_COUNT = 16


@pytest.mark.parametrize("point_count", [17, 128, 129, 3000])
def test_search_equals_brute_force_including_ties_and_exclusions(point_count):
    rng = np.random.default_rng(point_count)
    is_category = np.array([False, True, False, False])
    weights = np.array([0.5, 0.3, 0.15, 0.05], np.float32)
    points, queries = (rng.integers(6, size=(4, count)).astype(np.float32) / 7 for count in (point_count, 60))
    point_ids = np.stack([np.arange(point_count), rng.integers(5, size=point_count)])
    excluded_ids = np.stack([rng.integers(point_count, size=60), rng.integers(-1, 5, size=60)])

    all_distances = np.zeros((60, point_count), np.float32)
    for dimension, weight in enumerate(weights):
        differences = np.abs(points[dimension] - queries[dimension, :, None])
        all_distances += weight * (np.float32(0.5) * (differences > 0) if is_category[dimension] else differences)
    all_distances[(point_ids[:, None] == excluded_ids[:, :, None]).any(axis=0)] = np.inf
    expected_indices = np.argsort(all_distances, kind="stable")[:, :NEIGHBOR_COUNT]
    expected_distances = np.take_along_axis(all_distances, expected_indices, 1)

    tree = PointTree.build(points, weights, is_category)
    indices, distances = tree.find_nearest(queries, NEIGHBOR_COUNT, point_ids, excluded_ids)
    assert np.array_equal(distances, expected_distances)
    assert np.array_equal(indices, np.where(np.isfinite(expected_distances), expected_indices, 0))
