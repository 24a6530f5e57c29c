"""The frame that `Model.score` returns."""

from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from flowsieve.common import take_rows
from flowsieve.flows import FlowTable

if TYPE_CHECKING:
    from flowsieve.model.scoring import Model


def build_results(model: "Model", flows: FlowTable) -> pl.DataFrame:
    """Score `flows`, and return the columns `verdict`, `category`, `score`, `borderline` and `reasons`."""
    assessment = model.assess_flows(flows, explain=True)
    attack_rows = np.flatnonzero(assessment.is_attack)
    input_indices = assessment.reason_input_indices[attack_rows]
    reasons = pl.DataFrame(
        {
            "feature": take_rows(pl.Series(model.input_names), input_indices.ravel()),
            "value": _format_input_values(flows, model.input_names, attack_rows, input_indices),
            "contribution": assessment.contributions[attack_rows].ravel(),
        }
    )
    reason_lists = reasons.to_struct().reshape(input_indices.shape).arr.to_list()
    reason_lists.append(pl.Series([[]], dtype=reason_lists.dtype))  # for every benign flow
    list_indices = np.where(assessment.is_attack, np.cumsum(assessment.is_attack) - 1, len(attack_rows))
    return pl.DataFrame(
        {
            "verdict": take_rows(pl.Series(["benign", "attack"]), assessment.is_attack),
            "category": take_rows(pl.Series(model.classes), assessment.class_indices),
            "score": assessment.scores,
            "borderline": assessment.is_borderline,
            "reasons": reason_lists.rechunk().gather(list_indices),  # across chunks, it is 40 times slower
        }
    )


def _format_input_values(
    flows: FlowTable, input_names: tuple[str, ...], rows: np.ndarray, input_indices: np.ndarray
) -> pl.Series:
    """Return the text of each input in `input_indices`, which has a row for each of the `rows` of `flows`."""
    layout = flows.layout
    flat_rows = np.repeat(rows, input_indices.shape[1])
    is_number = np.array([name in layout.number_indices for name in input_names])[input_indices.ravel()]
    array_indices = layout.category_indices | layout.number_indices
    array_rows = np.array([array_indices[name] for name in input_names])[input_indices.ravel()]
    numbers = np.full(len(flat_rows), np.nan)
    numbers[is_number] = flows.numbers[array_rows[is_number], flat_rows[is_number]]
    codes = np.zeros(len(flat_rows), np.int32)
    codes[~is_number] = flows.codes[array_rows[~is_number], flat_rows[~is_number]]
    number_texts = pl.Series(numbers, nan_to_null=True).cast(pl.String).str.strip_suffix(".0")
    return take_rows(pl.Series(flows.categories, dtype=pl.String), codes).fill_null(number_texts)
