"""The contract of stage 2, transformation and resampling (section III-C2): its prompt and its validation."""

from collections import Counter
from typing import Any

import numpy as np
import polars as pl

from flowsieve.trainer.autodp.candidates import build_candidates
from flowsieve.trainer.autodp.codegen import fixtures
from flowsieve.trainer.autodp.codegen.runtime_validation import (
    ReturnedFrame,
    ReturnedLabels,
    check_attrs,
    check_frame,
    encode_frame,
    encode_series,
    parse_return_value,
)
from flowsieve.trainer.autodp.codegen.sandbox import CallResult, Sandbox
from flowsieve.trainer.autodp.codegen.static_validation import (
    describe_restrictions,
    get_constant,
    get_sampler_imports,
    validate_program,
)
from flowsieve.trainer.autodp.constants import RANDOM_SEED
from flowsieve.trainer.autodp.errors import ContractError
from flowsieve.trainer.autodp.transform import TRANSFORM_POLICY
from flowsieve.trainer.undersampling import ENN_NEIGHBOR_COUNT

_FUNCTION_NAME = "transform"
_PARAMETER_NAMES = ("train", "labels", "held_out", "drop", "candidate")
_SKLEARN_IMPORTS = (
    "sklearn.model_selection.StratifiedKFold",
    "sklearn.preprocessing.OneHotEncoder",
    "sklearn.preprocessing.StandardScaler",
    "sklearn.preprocessing.TargetEncoder",
)

_PROMPT_TEMPLATE = """\
Write a Python module, as one code block, with POLICY = {policy} and def transform(train, labels, held_out, drop, \
candidate). train and held_out are pandas frames, and labels is a series of class names. Return (train, labels, \
held_out). Change no argument, and learn nothing from held_out.

1. Remove the columns in the list drop. Replace each other column, where it stands, as follows.
2. A numeric column: infinite and missing values become the median of train's finite values. Then apply log1p if train \
has no negative value, at least log_min_distinct distinct ones, a pandas skew over log_min_skewness, and a 0.99 \
quantile over Q3 + log_tail_iqrs * IQR (over the median, if IQR is 0).
3. A text column: strip it, put it in lower case, and fill missing values with train's mode (the first in sorted \
order). By its number of values in train:
- up to 2: one column of the same name, 0 for the first value in sorted order, else 1; an unseen value is the mode;
- up to max_one_hot: a 0/1 column NAME_VALUE for each sorted value, and last one for VALUE = unknown, for unseen ones;
- more: a column NAME_CLASS for each sorted class, from TargetEncoder(target_type="multiclass", smooth="auto", \
cv=StratifiedKFold(target_folds, shuffle=True, random_state=seed)), with fit_transform on train.
4. Scale the numeric and target-encoded columns as StandardScaler does. Every column must be float.
5. Resample train and labels, unless candidate["family"] is "None". Otherwise it is {family}. An oversampler takes \
sampling_strategy=candidate["targets"], random_state=seed and, if it uses neighbours, candidate["neighbours"] of them. \
Only the classes in the dict candidate["floors"] may lose rows, and none may fall below its number there; random \
undersampling goes down to it. Tomek links are removed candidate["passes"] times. Edited nearest neighbours takes \
n_neighbors=3, kind_sel=candidate["rule"] and numbers as labels. Return at most candidate["max_rows"] rows.
6. Set attrs["audit"] of both frames to a dict: "lineage", from each kept source to its columns, and the lists of \
columns "continuous", "binary", "one_hot", "target_encoded" and "logged", all in column order.

{limits}"""

_CandidateArgument = dict[str, Any]
"""The `candidate` argument of the generated function; see `ResamplingCandidate.to_dict`."""


def build_transform_prompt(family: str) -> str:
    """Return the prompt for a `transform` function that resamples with `family`."""
    restrictions = describe_restrictions(_get_allowed_imports(family))
    return _PROMPT_TEMPLATE.format(policy=TRANSFORM_POLICY, family=family, limits=restrictions)


def validate_transform_code(code: str, family: str, sandbox: Sandbox) -> None:
    """Raise ContractError unless `code` is valid, and in `sandbox` matches the built-in operators for `family`."""
    tree = validate_program(code, _FUNCTION_NAME, _PARAMETER_NAMES, _get_allowed_imports(family))
    if get_constant(tree, "POLICY") != TRANSFORM_POLICY:
        raise ContractError(f"POLICY must be exactly {TRANSFORM_POLICY}")
    fixture = fixtures.build_training_fixture()
    rows = fixture.rows
    original_labels = fixtures.get_class_names(rows.y)

    def run_transform(
        candidate_argument: _CandidateArgument, held_out: pl.DataFrame
    ) -> tuple[ReturnedFrame, list[str], CallResult]:
        """Call the function, check its held-out frame and audit, and return its training frame and labels."""
        arguments = [
            encode_frame(rows.frame),
            encode_series(original_labels),
            encode_frame(held_out),
            fixtures.DROPPED_FEATURES,
            candidate_argument,
        ]
        result = sandbox.call_function(code, _FUNCTION_NAME, arguments)
        train_frame, labels, held_out_frame = parse_return_value(
            result, tuple[ReturnedFrame, ReturnedLabels, ReturnedFrame], "(frame, series, frame)"
        )
        check_frame("held_out", held_out_frame, fixture.column_names, fixture.examples.plan.encode(held_out).matrix)
        check_attrs([train_frame, held_out_frame], "audit", fixtures.build_audit(fixture.layout))
        return train_frame, labels.series, result

    for candidate in build_candidates(family, rows.class_counts):
        candidate_argument = candidate.to_dict(rows.class_counts, rows.classes)
        train_frame, labels, result = run_transform(candidate_argument, fixtures.build_held_out_frame(seed=1))
        second_frame, second_labels, _ = run_transform(candidate_argument, fixtures.build_held_out_frame(seed=2))
        if second_frame != train_frame or second_labels != labels:
            raise ContractError("train came out differently a second time: it is not seeded, or depends on held_out")
        _check_sampler_calls(result, candidate_argument)
        _check_class_counts(labels, candidate_argument)
        if candidate.intensity == "none":  # always the first candidate
            check_frame("train", train_frame, fixture.column_names, fixture.examples.matrix)
            original_frame = train_frame
        _check_resampled_rows(train_frame, labels, original_frame, original_labels, candidate_argument)


def _get_allowed_imports(family: str) -> list[str]:
    return [*_SKLEARN_IMPORTS, *get_sampler_imports(family)]


def _check_sampler_calls(result: CallResult, candidate: _CandidateArgument) -> None:
    """Check that samplers ran only if `candidate` needs them, and with its parameters."""
    family = candidate["family"]
    call_counts = Counter(call.name for call in result.library_calls)
    if bool(call_counts) != (family != "None"):
        raise ContractError(f"for the family {family}, the samplers that ran were {list(call_counts)}")
    if call_counts["TomekLinks"] > candidate["passes"]:
        raise ContractError(f"TomekLinks ran {call_counts['TomekLinks']} times, and the limit is {candidate['passes']}")
    oversampler_parameters = {"sampling_strategy": candidate["targets"], "random_state": RANDOM_SEED}
    expected_parameters: dict[str, dict[str, Any]] = {
        "RandomOverSampler": oversampler_parameters,
        "SMOTE": {**oversampler_parameters, "k_neighbors": candidate["neighbours"]},
        "ADASYN": {**oversampler_parameters, "n_neighbors": candidate["neighbours"]},
        "RandomUnderSampler": {"sampling_strategy": candidate["floors"], "random_state": RANDOM_SEED},
        "EditedNearestNeighbours": {"n_neighbors": ENN_NEIGHBOR_COUNT, "kind_sel": candidate["rule"]},
    }
    for call in result.library_calls:
        for parameter, expected in expected_parameters.get(call.name, {}).items():
            if (actual := call.parameters.get(parameter)) != expected:
                raise ContractError(f"{call.name} must have {parameter}={expected}, not {actual}")


def _check_class_counts(labels: list[str], candidate: _CandidateArgument) -> None:
    """Check `labels` against the row budget, targets and floors of `candidate`."""
    if len(labels) > candidate["max_rows"]:
        raise ContractError(f"it returned {len(labels)} rows, and max_rows is {candidate['max_rows']}")
    actual_counts = Counter(labels)
    is_approximate = candidate["family"] == "ADASYN"  # it rounds a quota for each row, so it misses its targets
    for name, original_count in fixtures.CLASS_COUNTS.items():
        target = candidate["targets"].get(name, original_count)
        min_count = candidate["floors"].get(name, original_count if is_approximate else target)
        max_count = candidate["max_rows"] if is_approximate and target > original_count else target
        if not min_count <= actual_counts[name] <= max_count:
            raise ContractError(
                f"class {name} must end with {min_count} to {max_count} rows, not {actual_counts[name]}"
            )


def _check_resampled_rows(
    frame: ReturnedFrame,
    labels: list[str],
    original_frame: ReturnedFrame,
    original_labels: list[str],
    candidate: _CandidateArgument,
) -> None:
    """Check that each row either is an original row with its label, or belongs to an oversampled class."""
    if frame.columns != original_frame.columns or len(frame.matrix) != len(labels):
        raise ContractError("resampling must keep the columns, and a label for each row")
    if not np.isfinite(frame.matrix).all():
        raise ContractError("resampling left missing or infinite values")
    original_rows = set(zip(map(tuple, original_frame.matrix), original_labels, strict=True))
    new_rows = set(zip(map(tuple, frame.matrix), labels, strict=True)) - original_rows
    if any(label not in candidate["targets"] for _, label in new_rows):
        raise ContractError("rows no longer match their labels, or differ from the unresampled ones")
