"""Precedents: the labelled training flows nearest to a flow, and their distance-weighted k-nearest-neighbor vote."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from flowsieve.flows import ATTACK, LABEL
from flowsieve.model import COUNT, SCORE, InputColumn, canonicalize_categories
from flowsieve.router.neighbor_search import NO_FOLD, PointTree

VOTING_NEIGHBOR_COUNT = 16
REPORTED_NEIGHBOR_COUNT = 4
"""How many of the nearest neighbors appear in a prompt and in a judgment."""
MAJORITY_SHARE = 0.5
"""A vote or an attack share above this value means an attack."""

FOLD = "@fold"
ATTACK_SHARE = "@share"
"""The fraction of attacks among a precedent's duplicates."""
IS_FEEDBACK = "@feedback"
_KEY = "@key"
_ROW_COUNT = "@row_count"

_DISTANCE_OFFSET = 2e-4
"""Added to distances in the vote, so that those well below it weigh equally."""
_VOTE_PRIOR_WEIGHT = 1e-12
"""The weight of a neutral vote, which makes the result 0.5 for a flow without neighbors."""
_INPUT_WEIGHT_EXPONENT = 0.75
"""Keeps the most informative input from dominating the distance."""
_MIN_INPUT_WEIGHT = 1e-9
_MIN_UNCERTAINTY = 1e-4
_TYPICAL_RANGE_QUANTILES = (0.001, 0.999)
_BIN_COUNT = 16
_MISSING_COORDINATE = -2.0
_CATEGORY_CODE_COUNT = 1 << 24  # float32 represents 24-bit integers exactly


class Neighbors(NamedTuple):
    """The result of a search, with one row per flow."""

    indices: np.ndarray
    """The REPORTED_NEIGHBOR_COUNT nearest rows of `PrecedentIndex.table`, nearest first."""
    distances: np.ndarray
    """Infinite where there are too few precedents."""
    votes: np.ndarray
    """The attack share of the VOTING_NEIGHBOR_COUNT nearest, weighted by inverse squared distance."""


@dataclass(frozen=True)
class PrecedentIndex:
    """A nearest-neighbor index over distinct labelled flows. Create one with `fit`."""

    table: pl.DataFrame
    """One row per distinct flow: its columns, its most frequent LABEL, ATTACK_SHARE, COUNT and IS_FEEDBACK."""
    inputs: tuple[InputColumn, ...]
    """The model's inputs, most informative first."""
    _scales: np.ndarray
    _tree: PointTree
    _point_ids: np.ndarray
    """Two rows: the key and the fold of each row of `table`."""

    @classmethod
    def fit(cls, sample: pl.DataFrame, inputs: Sequence[InputColumn], feedback: pl.DataFrame | None = None) -> Self:
        """Return an index whose distance weights each input by its mutual information with the label.

        Args:
            sample: Training flows, with the inputs, LABEL, ATTACK, COUNT and the trees' SCORE.
            inputs: The model's inputs.
            feedback: Flows that analysts labelled, with the inputs, ATTACK and optionally LABEL. Each replaces any
                training flow that it duplicates.
        """
        unscaled_points = _compute_coordinates(sample, inputs, np.ones(len(inputs)))
        scales = _compute_scales(unscaled_points)
        weights = _compute_input_weights(sample, inputs, unscaled_points)
        order = np.argsort(-weights, kind="stable")
        ranked_inputs = tuple(inputs[index] for index in order)
        ranked_scales = scales[order]
        ranked_weights = (weights[order] / weights.sum()).astype(np.float32)
        table = _merge_duplicates(sample, ranked_inputs).with_columns(pl.lit(False).alias(IS_FEEDBACK))
        if feedback is not None and feedback.height:
            table = _merge_feedback(table, feedback, ranked_inputs)
        points = _compute_coordinates(table, ranked_inputs, ranked_scales)
        tree = PointTree.build(points, ranked_weights, np.array([item.kind == "category" for item in ranked_inputs]))
        return cls(table, ranked_inputs, ranked_scales, tree, np.stack([table[_KEY].to_numpy(), _get_folds(table)]))

    def find_neighbors(self, flows: pl.DataFrame, held_out: bool = False) -> Neighbors:
        """Return the nearest precedents of each row of `flows`, and their vote.

        Args:
            flows: Flows with the model's inputs.
            held_out: For evaluation. Excludes a flow's duplicates, and its FOLD, which the trees that scored it were
                not trained on.
        """
        if held_out:
            excluded_ids = np.stack([_compute_keys(flows, self.inputs).to_numpy(), _get_folds(flows)])
        else:
            excluded_ids = np.empty((2, 0), self._point_ids.dtype)
        queries = _compute_coordinates(flows, self.inputs, self._scales)
        indices, distances = self._tree.find_nearest(queries, VOTING_NEIGHBOR_COUNT, self._point_ids, excluded_ids)
        vote_weights = 1 / (distances.astype(float) + _DISTANCE_OFFSET) ** 2
        attack_weights = (vote_weights * self.table[ATTACK_SHARE].to_numpy()[indices]).sum(axis=1)
        votes = (attack_weights + _VOTE_PRIOR_WEIGHT / 2) / (vote_weights.sum(axis=1) + _VOTE_PRIOR_WEIGHT)
        return Neighbors(indices[:, :REPORTED_NEIGHBOR_COUNT], distances[:, :REPORTED_NEIGHBOR_COUNT], votes)

    def contains_flows(self, flows: pl.DataFrame) -> np.ndarray:
        """Return a mask of the rows of `flows` whose inputs equal those of a precedent."""
        return np.isin(_compute_keys(flows, self.inputs).to_numpy(), self.table[_KEY].to_numpy())


def _get_folds(flows: pl.DataFrame) -> np.ndarray:
    if FOLD not in flows.columns:
        return np.full(flows.height, NO_FOLD)
    return np.asarray(flows[FOLD].cast(pl.Int64).fill_null(NO_FOLD))


def _compute_keys(flows: pl.DataFrame, inputs: Sequence[InputColumn]) -> pl.Series:
    """Return a hash of each row that is equal for flows that the model cannot distinguish."""
    columns = []
    for column in inputs:
        values = flows[column.name]
        columns.append(canonicalize_categories(values) if column.kind == "category" else values.cast(pl.Float32))
    return pl.DataFrame(columns).hash_rows().reinterpret(signed=True).alias(_KEY)


def _merge_duplicates(sample: pl.DataFrame, inputs: Sequence[InputColumn]) -> pl.DataFrame:
    """Return one row per key, with the total COUNT: the most frequent row that has the majority's verdict."""
    total_count = pl.col(COUNT).sum().over(_KEY)
    attack_count = (pl.col(COUNT) * pl.col(ATTACK)).sum().over(_KEY)
    rows = sample.with_columns(_compute_keys(sample, inputs)).with_columns(
        (attack_count / total_count).alias(ATTACK_SHARE), total_count, pl.col(COUNT).alias(_ROW_COUNT)
    )
    is_in_majority = pl.col(ATTACK) == (pl.col(ATTACK_SHARE) > MAJORITY_SHARE)
    ranked_rows = rows.sort(is_in_majority, _ROW_COUNT, descending=True, maintain_order=True)
    return ranked_rows.unique(_KEY, keep="first", maintain_order=True).drop(_ROW_COUNT)


def _merge_feedback(table: pl.DataFrame, feedback: pl.DataFrame, inputs: Sequence[InputColumn]) -> pl.DataFrame:
    verdict = pl.when(ATTACK).then(pl.lit("attack")).otherwise(pl.lit("benign"))
    feedback_rows = feedback.select(
        *(name for name in table.columns if name in feedback.columns and not name.startswith("@")),
        ATTACK,
        _compute_keys(feedback, inputs),
        (pl.coalesce(LABEL, verdict) if LABEL in feedback.columns else verdict).alias(LABEL),
        pl.col(ATTACK).cast(pl.Float64).alias(ATTACK_SHARE),
        pl.lit(1).alias(COUNT),
        pl.lit(True).alias(IS_FEEDBACK),
    )
    return pl.concat([table, feedback_rows], how="diagonal_relaxed").unique(_KEY, keep="last", maintain_order=True)


def _compute_coordinates(flows: pl.DataFrame, inputs: Sequence[InputColumn], scales: np.ndarray) -> np.ndarray:
    """Return an `(input, flow)` matrix: a number's signed logarithm divided by its scale, or a category's hash code."""
    coordinates = np.empty((len(inputs), flows.height), np.float32)
    for row, column, scale in zip(coordinates, inputs, scales, strict=True):
        if column.kind == "category":
            row[:] = (canonicalize_categories(flows[column.name]).hash() % _CATEGORY_CODE_COUNT).to_numpy()
        else:
            values = flows[column.name].cast(pl.Float64).to_numpy()
            logarithms = np.copysign(np.log1p(np.abs(values)), values)
            row[:] = np.where(np.isfinite(values), logarithms / scale, _MISSING_COORDINATE)
    return coordinates


def _compute_scales(points: np.ndarray) -> np.ndarray:
    """Return the typical maximum magnitude of each row of `points`, or 1 where that is 0."""
    magnitudes = (np.abs(np.where(row == _MISSING_COORDINATE, 0, row)) for row in points)
    scales = np.array([np.quantile(row, _TYPICAL_RANGE_QUANTILES[1]) for row in magnitudes])
    return np.where(scales > 0, scales, 1)


def _compute_input_weights(sample: pl.DataFrame, inputs: Sequence[InputColumn], points: np.ndarray) -> np.ndarray:
    # Flows are weighted by the trees' uncertainty: what separates easy flows says little about borderline ones.
    uncertainties = (sample[SCORE] * (1 - sample[SCORE])).to_numpy() + _MIN_UNCERTAINTY
    is_attack = sample[ATTACK].to_numpy()
    information = [
        _compute_mutual_information(_assign_bins(row, column), is_attack, uncertainties)
        for row, column in zip(points, inputs, strict=True)
    ]
    return np.array(information) ** _INPUT_WEIGHT_EXPONENT + _MIN_INPUT_WEIGHT


def _assign_bins(values: np.ndarray, column: InputColumn) -> np.ndarray:
    """Return each value's bin: its frequency rank for a category, or its equal-width interval for a number."""
    if column.kind == "category":
        _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
        ranks = np.argsort(np.argsort(-counts, kind="stable"))
        return ranks[codes].clip(max=_BIN_COUNT - 1)
    lower_bound, upper_bound = np.quantile(values, _TYPICAL_RANGE_QUANTILES)
    return np.digitize(values, np.linspace(lower_bound, upper_bound, _BIN_COUNT + 1)[1:-1])


def _compute_mutual_information(bins: np.ndarray, is_attack: np.ndarray, weights: np.ndarray) -> float:
    joint = np.bincount(bins * 2 + is_attack, weights, 2 * _BIN_COUNT).reshape(_BIN_COUNT, 2) / weights.sum()
    marginal_product = joint.sum(axis=1, keepdims=True) * joint.sum(axis=0)
    is_nonzero = joint > 0
    return max(0.0, float(joint[is_nonzero] @ np.log(joint[is_nonzero] / marginal_product[is_nonzero])))
