"""AutoDP's equations and operators, against independently computed values or the libraries that the paper uses."""

from fractions import Fraction

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from imblearn.under_sampling import EditedNearestNeighbours, TomekLinks
from scipy import stats
from sklearn.feature_selection import mutual_info_classif

from flowsieve.common import InputError
from flowsieve.model import Feature, FeaturePlan, InputColumn
from flowsieve.trainer import EncodedExamples, TrainingRows
from flowsieve.trainer.autodp.candidate_selection import CandidateResult, select_best_candidate, select_validation_rows
from flowsieve.trainer.autodp.candidates import (
    RESAMPLING_FAMILIES,
    ResamplingCandidate,
    build_candidates,
    compute_oversampling_targets,
    compute_retention_floors,
    compute_row_budget,
)
from flowsieve.trainer.autodp.mutual_information import estimate_mutual_information
from flowsieve.trainer.autodp.nominations import Nomination
from flowsieve.trainer.autodp.profile import DataProfile, compute_anova, compute_cramers_v
from flowsieve.trainer.autodp.reduction import (
    StatisticalEvidence,
    combine_scores,
    complete_selection,
    rank_semantic_groups,
)
from flowsieve.trainer.autodp.resampling import resample_examples
from flowsieve.trainer.autodp.transform import ColumnLayout, compute_target_encoding, needs_log_transform
from flowsieve.trainer.examples import expand_duplicates
from flowsieve.trainer.undersampling import find_enn_outliers, find_tomek_links, remove_rows

NSL_KDD_COUNTS = np.array([67343, 45927, 11656, 995, 52])


def make_rows(y, **columns):
    frame = pl.DataFrame(columns)
    kinds = {name: "category" if dtype == pl.String else "number" for name, dtype in frame.schema.items()}
    return TrainingRows(frame, kinds, tuple("abcde"[: max(y) + 1]), 0, np.array(y), np.arange(len(y)))


def make_gaussian_examples(class_counts):
    """Return three-dimensional examples with one overlapping Gaussian cluster per class."""
    y = np.repeat(np.arange(len(class_counts)), class_counts)
    columns = np.random.default_rng(0).normal(y, 1, (3, len(y)))
    return EncodedExamples.from_rows(make_rows(y, p=columns[0], q=columns[1], r=columns[2]))


def test_equation_1_oversamples_only_classes_below_half_median():
    # 995 + 10661 / 4 = 3660.25, and 52 + 11604 / 4 = 2953
    assert compute_oversampling_targets(NSL_KDD_COUNTS, Fraction(1, 4)).tolist() == [67343, 45927, 11656, 3661, 2953]
    assert compute_oversampling_targets(NSL_KDD_COUNTS, Fraction(1, 2)).tolist() == [67343, 45927, 11656, 6326, 5854]
    boundary_counts = np.array([300, 200, 100, 50, 49])
    assert compute_oversampling_targets(boundary_counts, Fraction(1, 2)).tolist() == [300, 200, 100, 50, 75]


def test_row_budget_scales_additions_proportionally():
    # Mild requests 12 and 14 additional rows, and 5% permits 20: 9.23 and 10.77.
    class_counts = np.array([200, 120, 60, 14, 6])
    candidate = ResamplingCandidate("mild", "SMOTE", class_counts)
    parameters = candidate.compute_parameters(class_counts)
    assert parameters.targets.tolist() == [200, 120, 60, 23, 17]
    assert parameters.max_rows == 420
    assert parameters.neighbor_count == 5
    assert candidate.compute_parameters(class_counts // 2).neighbor_count == 2


def test_equation_2_targets_classes_by_intensity():
    # 67343 - 55687 / 4 = 53421.25; 67343 - 55687 / 2 = 39499.5; 45927 - 34271 / 2 = 28791.5
    assert compute_retention_floors(NSL_KDD_COUNTS, "mild").tolist() == [53422, 45927, 11656, 995, 52]
    assert compute_retention_floors(NSL_KDD_COUNTS, "moderate").tolist() == [39500, 28792, 11656, 995, 52]
    assert compute_retention_floors(np.array([90, 90, 50, 10, 10]), "mild").tolist() == [80, 80, 50, 10, 10]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([*range(1, 96), *[1000] * 5], True),
        ([*range(-1, 94), *[1000] * 5], False),  # negative
        ([*range(1, 19)] * 5 + [1000] * 5, False),  # 19 distinct values
        ([*range(1, 20)] * 5 + [1000] * 5, True),
        ([*range(100)], False),  # not skewed
        ([*range(1000), 10**6], False),  # skewed, but Q99 = 990 is below 750 + 3 * 500
        ([0] * 900 + [*range(1, 101)], True),  # IQR = 0, and Q99 is above the median
        ([0] * 9950 + [*range(1, 51)], False),  # IQR = 0, and Q99 equals the median
    ],
)
def test_equation_3_selects_only_long_right_tails(values, expected):
    assert needs_log_transform(np.array(values, float)) == expected


def test_equations_4_and_5_transfer_targets_and_budget_to_subset():
    # 796 * 3661 / 995 = 2928.8, 42 * 2953 / 52 = 2385.1, and 132271 * 100781 / 125973 = 105819.5
    subset_counts = np.array([53875, 36742, 9325, 796, 42])
    parameters = ResamplingCandidate("mild", "SMOTE", NSL_KDD_COUNTS).compute_parameters(subset_counts)
    assert parameters.targets.tolist() == [53875, 36742, 9325, 2929, 2386]
    assert compute_row_budget(132271, 125973, 100781, Fraction("1.05")) == 105819
    assert compute_row_budget(2000, 1000, 801, Fraction("1.1")) == 881


def test_equation_6_ranks_groups_by_tier_protection_and_importance():
    sources = {"p_y": "p", "p_x": "p", "q": "q", "r": "r", "s": "s", "t": "t"}
    plan = FeaturePlan(
        inputs=tuple(InputColumn(name=name, kind="number") for name in "pqrst"),
        features=tuple(Feature(name=name, source=source) for name, source in sources.items()),
    )
    entries = [("p", 1, False), ("q", 1, False), ("r", 0, False), ("s", 0, True), ("t", 0, True)]
    nominations = [
        Nomination(name=name, role="volume", tier=tier, protected=protected) for name, tier, protected in entries
    ]
    importances = dict(enumerate([0.2, 0.2, 0.3, 0.2981, 0.001, 0.0009]))
    groups = rank_semantic_groups(EncodedExamples(plan, None, None, None, 2, 0), nominations, importances)
    assert [(group.nomination.name, group.representative_index, group.score) for group in groups] == [
        ("s", 4, 0.001),
        ("r", 3, 0.2981),
        ("p", 1, 0.4),
        ("q", 2, 0.3),
    ]


def test_equation_7_weights_percentiles_60_to_40():
    scores = combine_scores(np.array([0.1, 0.4, 0.2, 0.3]), np.array([9.0, 1.0, 5.0, 5.0]))
    assert scores.tolist() == [0.55, 0.7, 0.55, 0.7]


def test_equation_8_adds_high_scoring_uncorrelated_columns():
    correlations = np.eye(7)
    for first, second, correlation in [(0, 1, 0.99), (0, 2, 0.9), (3, 4, 0.95), (3, 5, 0.899)]:
        correlations[first, second] = correlations[second, first] = correlation
    evidence = StatisticalEvidence(np.array([0.1, 0.2, 0.9, 0.8, 0.7, 0.55, 0.549]), correlations)
    assert complete_selection([1, 0], evidence) == [1, 0, 3, 5]
    assert complete_selection([], StatisticalEvidence(np.full(7, 0.5), correlations)) == [0]


def test_equation_9_holds_out_fifth_of_each_class_rounded_down():
    y = np.repeat(np.arange(5), [1, 4, 5, 52, 995])
    assert np.bincount(y[select_validation_rows(y)]).tolist() == [0, 0, 1, 10, 199]


@pytest.mark.parametrize(
    ("scores", "expected_index"), [((0.9, 0.903, 0.902), 0), ((0.9, 0.904, 0.906), 1), ((0.9, 0.9, 0.9031), 2)]
)
def test_best_candidate_has_lowest_intensity_within_tolerance(scores, expected_index):
    results = [CandidateResult(candidate=None, examples=None, weighted_f1=score) for score in scores]
    assert select_best_candidate(results) is results[expected_index]


@given(
    st.lists(st.integers(1, 10**6), min_size=2, max_size=12).map(np.array),
    st.sampled_from(list(RESAMPLING_FAMILIES)),
    st.integers(1, 5),
)
def test_parameters_preserve_every_class_and_row_budget(reference_counts, family, divisor):
    subset_counts = reference_counts // divisor
    if not subset_counts.any():
        return
    for candidate in build_candidates(family, reference_counts):
        parameters = candidate.compute_parameters(subset_counts)
        assert parameters.targets.sum() <= parameters.max_rows <= 1.1 * subset_counts.sum()
        assert (parameters.targets >= subset_counts).all()
        assert ((parameters.floors > 0) == (subset_counts > 0)).all()


@pytest.mark.parametrize("family", [name for name in RESAMPLING_FAMILIES if name != "None"])
def test_resampling_stays_within_floors_and_targets(family):
    class_counts = np.array([400, 240, 120, 28, 12])
    for candidate in build_candidates(family, class_counts)[1:]:
        parameters = candidate.compute_parameters(class_counts)
        actual_counts = resample_examples(make_gaussian_examples(class_counts), candidate).class_counts
        assert (parameters.floors <= actual_counts).all()
        assert (actual_counts <= parameters.targets).all()
        assert (actual_counts != class_counts).any()
        assert (actual_counts < class_counts).any() == (family not in ("RandomOverSampler", "SMOTE", "ADASYN"))
        if family in ("RandomOverSampler", "SMOTE"):
            assert actual_counts.tolist() == parameters.targets.tolist()
        if family == "RandomUnderSampler":
            assert actual_counts.tolist() == parameters.floors.tolist()


def test_undersampling_of_weighted_rows_matches_imblearn():
    examples = make_gaussian_examples([150, 100, 50])
    examples.weights[::7] = 2
    examples.weights[::11] = 5
    matrix, y = expand_duplicates(examples)
    masks_by_reference = {TomekLinks(sampling_strategy="all"): find_tomek_links(examples, examples.matrix)}
    for rule in ("mode", "all"):
        reference = EditedNearestNeighbours(sampling_strategy="all", kind_sel=rule)
        masks_by_reference[reference] = find_enn_outliers(examples, examples.matrix, rule)
    for reference, is_removable in masks_by_reference.items():
        actual, _ = expand_duplicates(remove_rows(examples, is_removable, np.zeros(3), 0))
        expected, _ = reference.fit_resample(matrix, y)
        assert len(actual) < len(y)
        assert sorted(actual.tolist()) == sorted(expected.tolist())


def test_mutual_information_matches_sklearn():
    rng = np.random.default_rng(0)
    y = np.repeat([0, 1, 2, 3], [600, 300, 40, 1])
    matrix = np.column_stack([rng.normal(y), rng.poisson(20 + 9 * y), rng.poisson(y), rng.random(len(y))])
    is_discrete = np.array([False, False, True, False])
    expected = mutual_info_classif(matrix, y, discrete_features=is_discrete, random_state=42)
    assert estimate_mutual_information(matrix, y, is_discrete) == pytest.approx(expected, abs=2e-3)


def test_anova_matches_scipy():
    y = np.repeat([0, 1, 2], 20)
    values = np.random.default_rng(0).normal(y)
    f_statistic, _ = compute_anova(values, y)
    assert f_statistic == pytest.approx(stats.f_oneway(*values.reshape(3, 20)).statistic)


def test_cramers_v_applies_bias_correction():
    # The contingency table [[30, 10], [10, 30]] has phi squared 0.25, so V = sqrt((0.25 - 1/79) / (1 - 1/79)).
    cell_counts = [30, 10, 10, 30]
    first_column = np.repeat([0, 0, 1, 1], cell_counts)
    second_column = np.repeat([0, 1, 0, 1], cell_counts)
    assert compute_cramers_v(first_column, second_column) == pytest.approx(0.490290, abs=1e-6)


def test_profile_drops_only_empty_constant_and_duplicate_features():
    numbers = [1.0, 2.0, 3.0, 5.0]
    columns = {"a": numbers, "copy": numbers, "twice": [2.0, 4.0, 6.0, 10.0], "same": ["x", "X", None, "x"]}
    profile = DataProfile.from_rows(make_rows([0, 0, 1, 1], **columns, empty=[float("nan")] * 4))
    reason_codes = {name: reason["reason_code"] for name, reason in profile.dropped_features.items()}
    assert reason_codes == {"copy": "duplicate", "same": "constant", "empty": "all_missing"}
    assert [(pair.first_name, pair.second_name) for pair in profile.correlated_pairs] == [("a", "twice")]
    with pytest.raises(InputError, match="constant or empty"):
        DataProfile.from_rows(make_rows([0, 1], only=[1.0, None]))


def test_layout_encodes_by_cardinality_and_handles_unseen_categories():
    columns = {
        f"n{cardinality}": [f"v{index % cardinality:02}" for index in range(1, 86)] for cardinality in (2, 3, 16, 17)
    }
    rows = make_rows([index % 3 for index in range(85)], **columns)
    layout = ColumnLayout.from_rows(rows, rows.features)
    plan = layout.fit_transform(rows).plan
    assert np.bincount(plan.input_indices).tolist() == [1, 4, 17, 3]

    new_frame = pl.DataFrame({name: ["new", None] for name in columns})
    unseen_row, missing_row = plan.encode(new_frame).matrix
    assert unseen_row[:5].tolist() == [1, 0, 0, 0, 1]  # the mode, v01, and then the column for unknown categories
    assert missing_row[:5].tolist() == [1, 0, 1, 0, 0]

    extended_layout = layout.extend_vocabularies(make_rows([0, 1], **new_frame.to_dict(as_series=False)))
    encoded = extended_layout.fit_transform(rows).plan.encode(new_frame)
    assert not encoded.has_unseen_category.any()
    assert encoded.matrix[0] == pytest.approx(unseen_row)


def test_target_encoding_shrinks_towards_prior():
    # The prior is 0.5, with variance 0.25. Three of four has variance 3/16, so the weight is 1 / (1 + 3/16) = 16/19.
    is_target = np.array([1, 1, 1, 0, 1, 0, 0, 0], bool)
    encoding = compute_target_encoding(np.repeat([0, 1], 4), is_target, category_count=3)
    assert encoding == pytest.approx([13.5 / 19, 5.5 / 19, 0.5])


def test_target_encoding_is_cross_fitted_on_training_rows():
    rows = make_rows(np.arange(200) % 2, unique=[f"v{index}" for index in range(200)])
    examples = ColumnLayout.from_rows(rows, ["unique"]).fit_transform(rows)
    assert np.ptp(examples.matrix[:, 1]) == 0
    assert np.ptp(examples.plan.encode(rows.frame).matrix[:, 1]) > 0
