"""The JSON form of the sandbox's pandas objects, and the runtime checks that both contracts use (section III-C4).

Each check raises ContractError.
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import polars as pl
from pydantic import BaseModel, StrictFloat, TypeAdapter, ValidationError, model_validator

from flowsieve.trainer.autodp.codegen.sandbox import CallResult
from flowsieve.trainer.autodp.errors import ContractError

_VALUE_TOLERANCE = 1e-4


class ReturnedFrame(BaseModel):
    """A numeric data frame, as the worker encodes it. `values` has one list per column."""

    columns: list[str]
    values: list[list[StrictFloat]]
    attrs: dict[str, Any]

    @model_validator(mode="after")
    def _validate_shape(self) -> Self:
        if len(self.values) != len(self.columns) or len(set(map(len, self.values))) > 1:
            raise ValueError("values must have one list per column, all of equal length")
        return self

    @property
    def matrix(self) -> np.ndarray:
        return np.array(self.values, float).T


class ReturnedLabels(BaseModel):
    """A series of class names, as the worker encodes it."""

    series: list[str]


def encode_frame(frame: pl.DataFrame, **attrs: Any) -> dict[str, Any]:
    """Return the argument that the worker decodes as a pandas data frame with the data of `frame` and `attrs`."""
    return {"columns": frame.columns, "values": [column.to_list() for column in frame], "attrs": attrs}


def encode_series(values: list[str]) -> dict[str, list[str]]:
    """Return the argument that the worker decodes as a pandas series of `values`."""
    return {"series": values}


def parse_return_value(result: CallResult, expected_type: Any, type_description: str) -> Any:
    """Check that the call succeeded without mutating its arguments, and return its value as `expected_type`.

    `type_description` names that type in the diagnostic.
    """
    if result.error:
        raise ContractError(f"the function failed: {result.error}")
    if result.has_mutated_arguments:
        raise ContractError("the function changed its arguments; work on copies")
    try:
        return TypeAdapter(expected_type).validate_python(result.return_value)
    except ValidationError as error:
        raise ContractError(
            f"it must return {type_description}, and the frames only numbers: no text or booleans"
        ) from error


def check_frame(
    frame_name: str, frame: ReturnedFrame, expected_columns: Sequence[str], expected_matrix: np.ndarray
) -> None:
    """Check that `frame` has `expected_columns` in order, and approximately the values of `expected_matrix`."""
    if frame.columns != list(expected_columns):
        raise ContractError(f"the columns of {frame_name} must be {list(expected_columns)}, not {frame.columns}")
    if frame.matrix.shape != expected_matrix.shape:
        raise ContractError(f"{frame_name} must keep its {len(expected_matrix)} rows")
    is_correct = np.isclose(frame.matrix, expected_matrix, rtol=_VALUE_TOLERANCE, atol=_VALUE_TOLERANCE).all(axis=0)
    if incorrect_columns := np.array(expected_columns)[~is_correct].tolist():
        raise ContractError(f"these columns of {frame_name} have wrong or missing values: {incorrect_columns}")


def check_attrs(frames: Sequence[ReturnedFrame], key: str, expected_fields: dict[str, Any]) -> None:
    """Check that `attrs[key]` of each of `frames` is a dict that includes `expected_fields`."""
    for frame in frames:
        actual_fields = frame.attrs.get(key)
        if not isinstance(actual_fields, dict):
            raise ContractError(f'both frames must have a dict in attrs["{key}"]')
        for field, expected in expected_fields.items():
            if (actual := actual_fields.get(field)) != expected:
                raise ContractError(f'attrs["{key}"]["{field}"] must be {expected}, not {actual}')
