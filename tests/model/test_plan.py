import math

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from flowsieve.flows import FlowTable
from flowsieve.model import Feature, FeaturePlan, InputColumn

SCHEMA = {"size": pl.Float64, "proto": pl.String}
KINDS = {"size": "number", "proto": "category"}
ROWS = st.lists(
    st.tuples(
        st.none() | st.floats(), st.none() | st.sampled_from(["tcp", "TCP ", "udp", "-", ""]) | st.text(max_size=3)
    ),
    min_size=1,
    max_size=20,
)


def make_frame(rows):
    return pl.DataFrame(rows, SCHEMA, orient="row")


@given(ROWS, ROWS)
def test_encode_is_independent_of_batch_and_serialization(training_rows, live_rows):
    plan = FeaturePlan.fit(make_frame(training_rows), KINDS)
    restored_plan = FeaturePlan.model_validate_json(plan.model_dump_json())
    matrix, has_unseen_category = plan.encode(make_frame(live_rows))
    assert matrix.dtype == np.float32
    assert not np.isinf(matrix).any()
    for index, row in enumerate(live_rows):
        single_result = restored_plan.encode(make_frame([row]))
        np.testing.assert_array_equal(single_result.matrix[0], matrix[index])
        assert single_result.has_unseen_category[0] == has_unseen_category[index]


@given(ROWS)
def test_encode_finds_no_unseen_category_in_training_rows(training_rows):
    assert (
        not FeaturePlan.fit(make_frame(training_rows), KINDS)
        .encode(make_frame(training_rows))
        .has_unseen_category.any()
    )


def test_encode_ignores_case_and_separates_unseen_from_missing():
    plan = FeaturePlan.fit(make_frame([(1, "udp"), (1, "tcp"), (1, "TCP")]), KINDS)
    matrix, has_unseen_category = plan.encode(
        make_frame([(math.inf, " Tcp"), (1e300, "UDP"), (None, "gre"), (-1, None)])
    )
    np.testing.assert_array_equal(matrix, [[np.nan, 0], [np.finfo("f4").max, 1], [np.nan, 2], [-1, np.nan]])
    assert has_unseen_category.tolist() == [False, False, True, False]


def test_encode_applies_fill_then_log_then_scale():
    feature = Feature(name="size", source="size", fill=math.e**3 - 1, log=True, centre=1, scale=2)
    plan = FeaturePlan(inputs=(InputColumn(name="size", kind="number"),), features=(feature,))
    matrix, _ = plan.encode(make_frame([(None, ""), (0, ""), (1 - math.e, "")]))
    np.testing.assert_allclose(matrix[:, 0], [1, -0.5, -1], rtol=1e-6)


def test_select_features_drops_unused_inputs():
    assert FeaturePlan.fit(make_frame([(1, "tcp")]), KINDS).select_features([1]).column_selection.required == {
        "proto": "category"
    }


def make_ratio_plan():
    kinds = {"bytes": "number", "packets": "number", "proto": "category"}
    return FeaturePlan.fit(pl.DataFrame({"proto": ["tcp"]}), kinds).add_ratios([("bytes", "packets")])


@pytest.mark.parametrize(
    ("source", "divisor", "expected"),
    [
        (3, 2, 1.5),
        (0, 2, 0),
        (1e300, 1e298, 100),
        (1e300, -1, np.finfo("f4").min),
        *((*pair, np.nan) for pair in [(1, 0), (0, 0), (None, 1), (1, None), (math.inf, 1), (1, math.inf)]),
        (1e300, 1e-300, np.nan),
    ],
)
def test_ratio_is_missing_unless_inputs_and_quotient_are_finite(source, divisor, expected):
    plan = FeaturePlan.model_validate_json(make_ratio_plan().select_features([3]).model_dump_json())
    frame = pl.DataFrame([(source, divisor)], {"bytes": pl.Float64, "packets": pl.Float64}, orient="row")
    np.testing.assert_array_equal(plan.encode(frame).matrix, [[expected]])


def test_ratio_requires_both_inputs_and_is_attributed_to_both():
    plan = make_ratio_plan().select_features([1, 3])
    assert plan.column_selection.required == {"bytes": "number", "packets": "number"}
    assert plan.input_shares.tolist() == [[0, 1], [0.5, 0.5]]


@pytest.mark.parametrize("input_pair", [("bytes", "proto"), ("proto", "bytes"), ("bytes", "absent")])
def test_plan_rejects_ratio_of_anything_but_number_inputs(input_pair):
    with pytest.raises(ValidationError, match="/".join(input_pair)):
        make_ratio_plan().add_ratios([input_pair])


def test_plan_rejects_codes_that_do_not_fit_vocabulary():
    proto = InputColumn(name="proto", kind="category", vocabulary=("tcp",))
    with pytest.raises(ValidationError, match="does not fit"):
        FeaturePlan(inputs=(proto,), features=(Feature(name="proto", source="proto", codes=(0,)),))


@given(ROWS, ROWS)
def test_encode_follows_a_category_list_that_grows(first_rows, later_rows):
    plan = FeaturePlan.fit(make_frame([(1, "udp"), (1, "tcp")]), KINDS)
    frame = make_frame(first_rows + later_rows)
    table = FlowTable.from_frame(frame)
    first_table = table.take_rows(np.arange(len(first_rows)))
    first_table.categories = categories = table.categories[: first_table.codes.max() + 1]
    first_matrix = plan.encode(first_table).matrix
    categories += table.categories[len(categories) :]
    table.categories = categories
    matrix = plan.encode(table).matrix
    np.testing.assert_array_equal(matrix, plan.encode(frame).matrix)
    np.testing.assert_array_equal(first_matrix, matrix[: len(first_rows)])
