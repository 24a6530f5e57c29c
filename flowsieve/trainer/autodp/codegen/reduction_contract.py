"""The contract of stage 3, feature reduction (section III-C3): its prompt and its validation."""

import ast
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import polars as pl

from flowsieve.trainer.autodp.codegen import fixtures
from flowsieve.trainer.autodp.codegen.runtime_validation import (
    ReturnedFrame,
    check_attrs,
    check_frame,
    encode_frame,
    encode_series,
    parse_return_value,
)
from flowsieve.trainer.autodp.codegen.sandbox import CallResult, Sandbox
from flowsieve.trainer.autodp.codegen.static_validation import (
    describe_restrictions,
    find_name_conflicts,
    get_constant,
    validate_program,
)
from flowsieve.trainer.autodp.constants import RANDOM_SEED
from flowsieve.trainer.autodp.errors import ContractError
from flowsieve.trainer.autodp.nominations import Nomination, validate_nominations
from flowsieve.trainer.autodp.reduction import (
    FULL_FOREST_PARAMETERS,
    REDUCTION_THRESHOLDS,
    SEMANTIC_FOREST_PARAMETERS,
    StatisticalEvidence,
    complete_selection,
    find_discrete_columns,
    get_semantic_pool,
    select_semantic_groups,
)
from flowsieve.trainer.autodp.transform import LOG_MIN_DISTINCT_VALUES

_FUNCTION_NAME = "reduce_features"
_PARAMETER_NAMES = ("train", "labels", "held_out", "nominations")
_ALLOWED_IMPORTS = ("sklearn.ensemble.RandomForestClassifier", "sklearn.feature_selection.mutual_info_classif")

_PROMPT_TEMPLATE = """\
{instructions}

Write a Python module, as one code block. Put your nominations in it as a literal, NOMINATIONS = [{{"name": "...", \
"role": "...", "tier": 0, "protected": True}}, ...], with THRESHOLDS = {thresholds} and def reduce_features(train, \
labels, held_out, nominations=NOMINATIONS). It must work for any table and nominations. train and held_out are pandas \
frames, and labels is a series of class names. Return (train, held_out) with only the selected columns. Change no \
argument, and learn nothing from held_out.

1. Raise ValueError unless both frames have the same columns, all numeric, and the same attrs["audit"]. The audit has \
"lineage", from each feature to its columns, and the list of columns "target_encoded".
2. The pool is the columns of the nominated features, in column order. Fit RandomForestClassifier(**{semantic}) on it. \
A feature's score is the sum of its columns' importances, and its representative is its most important column (the \
first by name, if they tie). Discard it if that importance is under min_importance. Sort the rest by tier, protected \
first, higher score, and name. The seed is the representatives of the first max_seed.
3. On all columns, fit RandomForestClassifier(**{full}), and run mutual_info_classif(train, labels, \
discrete_features=mask, random_state={seed}). mask is a list that is True for each column that is not target-encoded \
and has under {distinct} distinct values. With pandas rank(pct=True), a column's score is forest_share * its rank by \
importance + (1 - forest_share) * its rank by information, rounded to 9 places.
4. Start from the seed. From the highest score down (ties in column order), append each other column that scores at \
least min_score, unless its absolute Pearson correlation with a selected one is at least max_correlation.
5. Set attrs["selection"] of both frames to a dict: the lists "pool", "groups" (the seed's features), "seed" and \
"anchors" (its protected columns), "thresholds", and the counts "seed_count" and "completion_count".

{limits}"""


def build_reduction_prompt(nomination_instructions: str) -> str:
    """Return the prompt for a `reduce_features` function. It starts with `nomination_instructions`."""
    return _PROMPT_TEMPLATE.format(
        instructions=nomination_instructions,
        thresholds=REDUCTION_THRESHOLDS,
        semantic=SEMANTIC_FOREST_PARAMETERS,
        full=FULL_FOREST_PARAMETERS,
        seed=RANDOM_SEED,
        distinct=LOG_MIN_DISTINCT_VALUES,
        limits=describe_restrictions(_ALLOWED_IMPORTS),
    )


def validate_reduction_code(
    code: str, feature_names: Collection[str], transform_code: str, sandbox: Sandbox
) -> list[Nomination]:
    """Return the nominations in `code`.

    Args:
        feature_names: The features that may be nominated.
        transform_code: The accepted code of stage 2, which will share a module with `code`. It may be empty.

    Raises:
        ContractError: `code` is invalid, or in `sandbox` does not match the built-in operators.
    """
    tree = validate_program(code, _FUNCTION_NAME, _PARAMETER_NAMES, _ALLOWED_IMPORTS)
    nominations = validate_nominations(get_constant(tree, "NOMINATIONS"), feature_names)
    if get_constant(tree, "THRESHOLDS") != REDUCTION_THRESHOLDS:
        raise ContractError(f"THRESHOLDS must be exactly {REDUCTION_THRESHOLDS}")
    if conflicts := find_name_conflicts(tree, ast.parse(transform_code)):
        raise ContractError(f"another part of the module already uses the names {conflicts}; choose others")
    _check_runtime_behavior(code, sandbox)
    return nominations


def _check_runtime_behavior(code: str, sandbox: Sandbox) -> None:
    fixture = fixtures.build_training_fixture()
    rows, layout, examples = fixture
    column_names = fixture.column_names
    audit = fixtures.build_audit(layout)
    train = pl.DataFrame(examples.matrix, column_names, orient="row")

    def run_reduction(y: np.ndarray, held_out: pl.DataFrame, held_out_audit: dict[str, Any]) -> CallResult:
        arguments = [
            encode_frame(train, audit=audit),
            encode_series(fixtures.get_class_names(y)),
            encode_frame(held_out, audit=held_out_audit),
            [nomination.model_dump() for nomination in fixtures.NOMINATIONS],
        ]
        return sandbox.call_function(code, _FUNCTION_NAME, arguments)

    # The second run has different held-out rows and permuted class names. Neither may count as evidence.
    permuted_y = (3 * rows.y + 1) % len(rows.classes)
    for seed, y in enumerate((rows.y, permuted_y), start=1):
        held_out_matrix = examples.plan.encode(fixtures.build_held_out_frame(seed)).matrix
        result = run_reduction(y, pl.DataFrame(held_out_matrix, column_names, orient="row"), audit)
        train_frame, held_out_frame = parse_return_value(result, tuple[ReturnedFrame, ReturnedFrame], "(frame, frame)")
        _check_library_calls(result, find_discrete_columns(examples, layout).tolist())
        expected_columns, expected_selection = _compute_expected_selection(tuple(y))
        expected_names = [column_names[index] for index in expected_columns]
        check_frame("train", train_frame, expected_names, examples.matrix[:, expected_columns])
        check_frame("held_out", held_out_frame, expected_names, held_out_matrix[:, expected_columns])
        check_attrs([train_frame, held_out_frame], "selection", expected_selection)

    invalid_inputs = {
        "its columns are in another order": (train.select(reversed(column_names)), audit),
        "its audit differs": (train, {**audit, "logged": []}),
        "it has a column of text": (train.with_columns(pl.lit("text").alias(column_names[0])), audit),
    }
    for defect, (held_out, held_out_audit) in invalid_inputs.items():
        error = run_reduction(rows.y, held_out, held_out_audit).error
        if not (error and error.startswith("ValueError")):
            raise ContractError(f"the function must raise ValueError for held_out if {defect}")


def _check_library_calls(result: CallResult, is_discrete: list[bool]) -> None:
    """Check that the call fitted the two forests and ran one MI estimate, with the parameters of the contract."""

    def get_call_parameters(name: str, keys: Collection[str]) -> list[dict[str, Any]]:
        calls = [call for call in result.library_calls if call.name == name]
        return [{key: call.parameters.get(key) for key in keys} for call in calls]

    forest_parameters = get_call_parameters("RandomForestClassifier", FULL_FOREST_PARAMETERS)
    if forest_parameters != [SEMANTIC_FOREST_PARAMETERS, FULL_FOREST_PARAMETERS]:
        raise ContractError(f"it must fit the two forests of the contract, in order, not {forest_parameters}")
    expected_parameters = {"discrete_features": is_discrete, "random_state": RANDOM_SEED}
    if get_call_parameters("mutual_info_classif", expected_parameters) != [expected_parameters]:
        raise ContractError(
            f"mutual_info_classif must run once, with random_state={RANDOM_SEED} and the contract's mask as a list"
        )


@cache
def _compute_expected_selection(y: tuple[int, ...]) -> tuple[list[int], dict[str, Any]]:
    """Return the columns that the built-in operators select for the class indexes `y`, and `attrs["selection"]`."""
    fixture = fixtures.build_training_fixture()
    names = fixture.column_names
    examples = replace(fixture.examples, y=np.array(y))
    groups = select_semantic_groups(examples, fixtures.NOMINATIONS)
    seed_columns = [group.representative_index for group in groups]
    selected_columns = complete_selection(seed_columns, StatisticalEvidence.from_examples(examples, fixture.layout))
    return selected_columns, {
        "pool": [names[index] for index in get_semantic_pool(examples, fixtures.NOMINATIONS)],
        "groups": [group.nomination.name for group in groups],
        "seed": [names[index] for index in seed_columns],
        "anchors": [names[group.representative_index] for group in groups if group.nomination.protected],
        "thresholds": REDUCTION_THRESHOLDS,
        "seed_count": len(seed_columns),
        "completion_count": len(selected_columns) - len(seed_columns),
    }
