"""Executes a feature plan: one compiled pass turns a flow table into the matrix that the model takes."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from flowsieve.common import jit_compile, jit_inline
from flowsieve.flows import FlowTable, TableLayout

if TYPE_CHECKING:
    from collections.abc import Sequence

    from flowsieve.model.plan import Feature, InputColumn

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_ABSENT = -1

_STEP_DTYPE = np.dtype(
    [
        ("source", "i8"),  # the index of an input
        ("divisor", "i8"),  # the index of an input, or _ABSENT
        ("vocabulary", "i8"),  # for a category, its index among the category inputs; otherwise _ABSENT
        ("first_code", "i8"),  # where its codes start among those of all features
        ("fill", "f8"),
        ("is_logarithmic", "i8"),
        ("centre", "f8"),
        ("scale", "f8"),
    ]
)
"""How to compute one feature."""


class FeatureEncoder:
    """Computes `features` from `inputs`. It caches what it derives from a table's layout and category list."""

    def __init__(self, inputs: "Sequence[InputColumn]", features: "Sequence[Feature]") -> None:
        self._inputs = inputs
        category_inputs = [column for column in inputs if column.kind == "category"]
        self._vocabularies = [
            ({_canonicalize_text(entry): index for index, entry in enumerate(entries)}, len(entries))
            for entries in (column.vocabulary for column in category_inputs)
        ]
        """For each category input: each entry's index, and the next index, which means unseen. The last is missing."""
        input_indices = {column.name: index for index, column in enumerate(inputs)}
        vocabulary_indices = {column.name: index for index, column in enumerate(category_inputs)}
        self._category_inputs = np.array(
            [(input_indices[column.name], len(column.vocabulary)) for column in category_inputs], np.int64
        ).reshape(-1, 2)
        feature_codes: list[float] = []
        steps = []
        for feature in features:
            divisor_index = _ABSENT if feature.divisor is None else input_indices[feature.divisor]
            operands = input_indices[feature.source], divisor_index, vocabulary_indices.get(feature.source, _ABSENT)
            codes = (*feature.codes, np.nan) if feature.codes else ()
            fill = np.nan if feature.fill is None else feature.fill
            steps.append((*operands, len(feature_codes), fill, feature.log, feature.centre, feature.scale))
            feature_codes += codes
        self._steps = np.array(steps, _STEP_DTYPE)
        self._feature_codes = np.array(feature_codes, np.float64)
        # Each cache is one tuple, so that threads can share the encoder.
        self._cached_layout: tuple[TableLayout | None, np.ndarray] = None, np.empty(0, np.int64)
        self._cached_categories: tuple[object, np.ndarray] = None, np.empty((0, 0), np.int32)

    def encode_rows(self, flows: FlowTable, columns: np.ndarray, has_unseen_category: np.ndarray, start: int) -> None:
        """Store the results for `flows` at the indices from `start` on.

        Args:
            flows: A table that has the inputs.
            columns: Output: float32, with a row for each feature.
            has_unseen_category: Output: whether a flow has a category value that training never saw.
            start: The index in both outputs of the first of `flows`.
        """
        _encode_rows(
            flows.numbers,
            flows.codes,
            self._locate_inputs(flows.layout),
            self._look_up_categories(flows.categories),
            self._category_inputs,
            self._steps,
            self._feature_codes,
            columns,
            has_unseen_category,
            start,
        )

    def _locate_inputs(self, layout: TableLayout) -> np.ndarray:
        """Return each input's row in the `numbers` or the `codes` of a table with `layout`."""
        cached_layout, array_rows = self._cached_layout
        if layout is not cached_layout:
            indices_by_kind = {"number": layout.number_indices, "category": layout.category_indices}
            array_rows = np.array([indices_by_kind[column.kind][column.name] for column in self._inputs], np.int64)
            self._cached_layout = layout, array_rows
        return array_rows

    def _look_up_categories(self, categories: "Sequence[str | None]") -> np.ndarray:
        """Return a (category, category input) array of indices into the inputs' vocabularies."""
        cached_categories, entry_indices = self._cached_categories
        if categories is not cached_categories:
            entry_indices = np.empty((0, len(self._vocabularies)), np.int32)
        if len(entry_indices) < len(categories):
            new_rows = np.array(list(map(self._find_entries, categories[len(entry_indices) :])), np.int32)
            entry_indices = np.concatenate([entry_indices, new_rows])
            self._cached_categories = categories, entry_indices
        return entry_indices

    def _find_entries(self, text: str | None) -> list[int]:
        if text is None:
            return [unseen_index + 1 for _, unseen_index in self._vocabularies]
        text = _canonicalize_text(text)
        return [index_by_entry.get(text, unseen_index) for index_by_entry, unseen_index in self._vocabularies]


def _canonicalize_text(text: str) -> str:
    return text.strip().lower()


@jit_compile
def _encode_rows(
    numbers: np.ndarray,
    codes: np.ndarray,
    array_rows: np.ndarray,
    entry_indices: np.ndarray,
    category_inputs: np.ndarray,
    steps: np.ndarray,
    feature_codes: np.ndarray,
    columns: np.ndarray,
    has_unseen_category: np.ndarray,
    start: int,
) -> None:
    """Each row of `category_inputs` is the index of an input, and the entry index that means unseen."""
    row_count = numbers.shape[1]
    for row in range(row_count):
        is_unseen = False
        for vocabulary in range(len(category_inputs)):
            code = codes[array_rows[category_inputs[vocabulary, 0]], row]
            is_unseen |= entry_indices[code, vocabulary] == category_inputs[vocabulary, 1]
        has_unseen_category[start + row] = is_unseen

    values = np.empty(row_count)
    for feature in range(len(steps)):
        step = steps[feature]
        source = array_rows[step.source]
        if step.vocabulary != _ABSENT:
            for row in range(row_count):
                values[row] = feature_codes[step.first_code + entry_indices[codes[source, row], step.vocabulary]]
        elif step.divisor != _ABSENT:
            divisors = numbers[array_rows[step.divisor]]
            for row in range(row_count):
                values[row] = np.divide(numbers[source, row], divisors[row]) if abs(divisors[row]) < np.inf else np.nan
        else:
            for row in range(row_count):
                values[row] = numbers[source, row]
        _transform_values(values, step, columns[feature, start:])


@jit_inline
def _transform_values(values: np.ndarray, step: Any, column: np.ndarray) -> None:
    """Apply the transformations of `step` to `values`, and store the results at the start of the float32 `column`."""
    fill, centre, scale = step.fill, step.centre, step.scale
    for row in range(len(values)):
        values[row] = values[row] if abs(values[row]) < np.inf else fill
    if step.is_logarithmic:
        for row in range(len(values)):
            values[row] = math.copysign(math.log1p(abs(values[row])), values[row])
    if centre != 0 or scale != 1:
        for row in range(len(values)):
            values[row] = np.divide(values[row] - centre, scale)
    for row in range(len(values)):
        column[row] = math.copysign(_FLOAT32_MAX, values[row]) if abs(values[row]) > _FLOAT32_MAX else values[row]
