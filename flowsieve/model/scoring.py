"""`Model`: a bundle that is loaded and ready to score flows."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import polars as pl

from flowsieve.common import InputError
from flowsieve.flows import FlowTable, Rejection
from flowsieve.model.bundle import Bundle, make_damaged_bundle_error
from flowsieve.model.frame_results import build_results
from flowsieve.model.inference import (
    Forest,
    OnnxRuntimeEngine,
    TreeKernel,
    decode_check_vectors,
    describe_mismatch,
    parse_model,
)
from flowsieve.model.reasons import Explainer
from flowsieve.model.storage import CHECKS_FILE, ONNX_FILE
from flowsieve.model.verdicts import decide_verdicts, summarize_probabilities

Engine = Literal["kernel", "onnxruntime"]

_SINGLE_ROW_CHECK_COUNT = 32


@dataclass(frozen=True)
class Assessment:
    """The model's results for a flow table. Every array has a row for each flow."""

    matrix: np.ndarray
    """The encoded features."""
    probabilities: np.ndarray
    scores: np.ndarray
    is_attack: np.ndarray
    is_borderline: np.ndarray
    """Whether the score is in the band around the threshold, or `has_unseen_category`."""
    has_unseen_category: np.ndarray
    """Whether the flow has a category value that training never saw."""
    class_indices: np.ndarray
    """The index in `Model.classes` of the most probable attack class, or of the benign class for a benign verdict."""
    reason_input_indices: np.ndarray
    """For each reason, the index of its input in the plan. Filled only for explained flows, as is `contributions`."""
    contributions: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the results for the flows of one or more `parts`, in order."""
        if len(parts) == 1:
            return parts[0]
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


class Model:
    """A trained classifier with its feature plan and threshold. `flowsieve.load` creates one from a directory.

    Args:
        bundle: The model's files.
        false_alarms: The false-alarm budget as a fraction, if not the one that the model was trained for.
        engine: What computes the probabilities. Reasons always come from the kernel.
        slice_rows: The number of rows that `score` and `encode` process at once, if not FRAME_SLICE_ROWS.

    Raises:
        ValueError: The bundle's files do not match each other, or `engine` does not reproduce its check vectors.
    """

    def __init__(
        self,
        bundle: Bundle,
        false_alarms: float | None = None,
        engine: Engine = "kernel",
        *,
        slice_rows: int | None = None,
    ) -> None:
        self.bundle = bundle
        self.id = bundle.id
        self.manifest = bundle.manifest
        self.plan = self.manifest.plan
        self.input_names = tuple(column.name for column in self.plan.inputs)
        self.classes = self.manifest.classes
        self.benign_index = self.classes.index(self.manifest.benign)
        self.attack_classes = [name for name in self.classes if name != self.manifest.benign]
        self.budget = self.manifest.decision.budget if false_alarms is None else false_alarms
        self.operating_point = self.manifest.decision.get_operating_point(self.budget)
        self.engine = engine
        self._slice_rows = slice_rows
        forest = Forest.from_onnx(parse_model(bundle.files[ONNX_FILE]))
        if forest.feature_count != len(self.plan.features) or forest.class_count != len(self.classes):
            raise ValueError(f"{ONNX_FILE} does not have the manifest's features and classes")
        self._kernel = TreeKernel(forest)
        self._explainer = Explainer(forest, self.plan.input_shares, self.benign_index)
        self._onnx_runtime = OnnxRuntimeEngine(bundle.files[ONNX_FILE]) if engine == "onnxruntime" else None
        self._verify_check_vectors()

    @classmethod
    def load(
        cls, directory: str | os.PathLike[str], false_alarms: float | None = None, engine: Engine = "kernel"
    ) -> Self:
        """Load the bundle in `directory`. `false_alarms` and `engine` are as for `Model`.

        Raises:
            InputError: The bundle is missing or damaged, or `false_alarms` is out of range.
        """
        try:
            return cls(Bundle.read(directory), false_alarms, engine)
        except ValueError as error:
            raise make_damaged_bundle_error(Path(directory), str(error)) from error

    def score(self, frame: Any) -> Any:
        """Return `verdict`, `category`, `score`, `borderline` and `reasons` for each row of `frame`.

        `frame` is a pandas or polars frame with the source's own column names, and the result has the same type.

        Raises:
            InputError: A row cannot be scored.
        """
        results = pl.concat((build_results(self, flows) for flows in self._read_slices(frame)), rechunk=False)
        if isinstance(frame, pl.DataFrame):
            return results
        from flowsieve.model.pandas_results import convert_results

        return convert_results(results, frame)

    def encode(self, frame: Any) -> np.ndarray:
        """Return the float32 matrix that model.onnx takes, for a `frame` that `score` accepts."""
        matrix = np.empty((0, len(self.plan.features)), np.float32)
        start = 0
        for flows in self._read_slices(frame):
            if not start:  # `frame` is now known to be a frame
                matrix = np.empty((len(frame), len(self.plan.features)), np.float32)
            matrix[start : start + flows.row_count] = self.plan.encode(flows).matrix
            start += flows.row_count
        return matrix

    def predict_proba(self, matrix: np.ndarray) -> np.ndarray:
        """Return probabilities with a row for each row of the encoded `matrix`, and a column for each of `classes`."""
        matrix = np.asarray(matrix, np.float32)
        feature_count = self._kernel.feature_count
        if matrix.ndim != 2 or matrix.shape[1] != feature_count:
            raise InputError(f"The model takes rows of {feature_count} features, not shape {matrix.shape}")
        return (self._onnx_runtime or self._kernel).predict_proba(matrix)

    def assess_flows(self, flows: FlowTable | pl.DataFrame, explain: bool = False) -> Assessment:
        """Score a flow table.

        Args:
            flows: A table that has the plan's inputs, such as a reader returns for `plan.column_selection`.
            explain: Whether to compute reasons for the attacks and the borderline flows.
        """
        matrix, has_unseen_category = self.plan.encode(flows)
        flow_count = len(matrix)
        probabilities = np.empty((flow_count, len(self.classes)))
        scores = np.empty(flow_count, np.float32)
        is_attack = np.empty(flow_count, bool)
        is_borderline = np.empty(flow_count, bool)
        class_indices = np.empty(flow_count, np.int64)
        reason_input_indices = np.zeros((flow_count, self._explainer.reason_count), np.int64)
        contributions = np.zeros(reason_input_indices.shape)
        for rows, slots in self._kernel.iter_leaf_slots(matrix):
            if self._onnx_runtime:
                probabilities[rows] = self._onnx_runtime.predict_proba(matrix[rows])
            else:
                self._kernel.fill_probabilities(slots, probabilities[rows])
            summarize_probabilities(probabilities[rows], self.benign_index, scores[rows], class_indices[rows])
            reported_rows, attack_classes = decide_verdicts(
                scores[rows],
                self.operating_point.threshold,
                self.operating_point.band,
                has_unseen_category[rows],
                self.benign_index,
                class_indices[rows],
                is_attack[rows],
                is_borderline[rows],
            )
            if explain and len(reported_rows):
                self._explainer.fill_reasons(
                    slots, reported_rows, attack_classes, reason_input_indices[rows], contributions[rows]
                )
        return Assessment(
            matrix=matrix,
            probabilities=probabilities,
            scores=scores,
            is_attack=is_attack,
            is_borderline=is_borderline,
            has_unseen_category=has_unseen_category,
            class_indices=class_indices,
            reason_input_indices=reason_input_indices,
            contributions=contributions,
        )

    def _read_slices(self, frame: Any) -> Iterator[FlowTable]:
        """Yield the flow table of the caller's `frame` in one or more slices. A row without a flow is an error."""
        from flowsieve.flows.sources import FRAME_SLICE_ROWS, read_frame_slices

        flow_count = 0
        rejected_count = 0
        first_rejection: Rejection | None = None
        first_missing_row = None
        for batch in read_frame_slices(
            frame, self.plan.column_selection, slice_rows=self._slice_rows or FRAME_SLICE_ROWS
        ):
            flows = batch.table
            rejected_count += len(batch.rejections)
            first_rejection = first_rejection or next(iter(batch.rejections), None)
            is_displaced = flows.records != flow_count + np.arange(flows.row_count)
            if first_missing_row is None and is_displaced.any():
                first_missing_row = flow_count + int(is_displaced.argmax())
            flow_count += flows.row_count
            # After a failure, the other slices are read only to count the rows for the message.
            if not rejected_count and first_missing_row is None and (flows.row_count or not len(frame)):
                yield flows
        if first_rejection:
            raise InputError(
                f"{rejected_count} of {len(frame)} rows cannot be scored; "
                f"row {first_rejection.record}: {first_rejection.detail}"
            )
        if flow_count != len(frame):
            example_row = flow_count if first_missing_row is None else first_missing_row
            raise InputError(
                f"{len(frame) - flow_count} of {len(frame)} rows are not flows, such as row {example_row}; drop them"
            )

    def _verify_check_vectors(self) -> None:
        """Score the check vectors in a batch and singly.

        That exercises both block sizes, and loads the machine code before the first flow arrives.
        """
        inputs, expected = decode_check_vectors(self.bundle.files[CHECKS_FILE])
        single_results = np.concatenate([self.predict_proba(row[None]) for row in inputs[:_SINGLE_ROW_CHECK_COUNT]])
        batch_mismatch = describe_mismatch(self.predict_proba(inputs), expected)
        if mismatch := batch_mismatch or describe_mismatch(single_results, expected[:_SINGLE_ROW_CHECK_COUNT]):
            raise ValueError(f"the check vectors give other probabilities on the {self.engine} engine: {mismatch}")


load = Model.load
