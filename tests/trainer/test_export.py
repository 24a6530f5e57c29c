"""Export of LightGBM and scikit-learn tree models to ONNX."""

import lightgbm
import numpy as np
import pytest
from scipy.special import logit
from sklearn.ensemble import ExtraTreesClassifier, GradientBoostingClassifier, RandomForestClassifier
from sklearn.preprocessing import normalize
from sklearn.tree import DecisionTreeClassifier

from flowsieve.common import FlowsieveError
from flowsieve.model.inference import OnnxRuntimeEngine, decode_check_vectors
from flowsieve.trainer import lightgbm_onnx
from flowsieve.trainer.blending import BlendedClassifier
from flowsieve.trainer.export import export_model

ESTIMATOR_FACTORIES = {
    "lightgbm": lambda: lightgbm.LGBMClassifier(n_estimators=8, verbose=-1, n_jobs=1),
    "forest": lambda: RandomForestClassifier(5, random_state=0),
    "extra trees": lambda: ExtraTreesClassifier(5, random_state=0),
    "tree": lambda: DecisionTreeClassifier(random_state=0),
    "boosting": lambda: GradientBoostingClassifier(n_estimators=5, random_state=0),
}


def make_training_data(class_count, has_missing_values):
    """Return `(matrix, labels)`. Column 1 is above 2**24, where float32 skips integers; only column 2 can be NaN."""
    rng = np.random.default_rng(0)
    labels = rng.integers(class_count, size=800)
    matrix = (labels[:, None] + rng.normal(size=(800, 4))) * [1, 40, 1, 1e-3] + [0, 2**25, 0, 0]
    if has_missing_values:
        matrix[rng.random(800) < 0.1 + 0.3 * (labels == 1), 2] = np.nan
    return matrix.astype(np.float32), labels


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("name", ESTIMATOR_FACTORIES)
def test_export_preserves_probabilities_and_is_deterministic(name, class_count):
    accepts_nan = name != "boosting"
    matrix, labels = make_training_data(class_count, has_missing_values=accepts_nan)
    estimator = ESTIMATOR_FACTORIES[name]().fit(matrix, labels)
    files = export_model(estimator, matrix)
    check_rows, stored_probabilities = decode_check_vectors(files["checks.json"])
    assert np.isnan(check_rows).any() == accepts_nan
    np.testing.assert_allclose(stored_probabilities, estimator.predict_proba(check_rows), atol=1e-5)
    onnx_probabilities = OnnxRuntimeEngine(files["model.onnx"]).predict_proba(matrix)
    np.testing.assert_allclose(onnx_probabilities, estimator.predict_proba(matrix), atol=1e-5)
    assert export_model(estimator, matrix) == files


@pytest.mark.parametrize("class_count", [2, 4])
def test_export_of_blended_classifier_averages_log_odds_and_preserves_attack_class_shares(class_count):
    matrix, labels = make_training_data(class_count, has_missing_values=True)
    class_model = ESTIMATOR_FACTORIES["lightgbm"]().fit(matrix[:, :2], labels)
    score_model = ESTIMATOR_FACTORIES["lightgbm"]().fit(matrix, labels > 0)
    files = export_model(BlendedClassifier(class_model.booster_, score_model.booster_), matrix)
    actual = OnnxRuntimeEngine(files["model.onnx"]).predict_proba(matrix)

    class_probabilities = class_model.predict_proba(matrix[:, :2])
    mean_log_odds = (logit(class_probabilities[:, 0]) + logit(score_model.predict_proba(matrix)[:, 0])) / 2
    np.testing.assert_allclose(logit(actual[:, 0]), mean_log_odds, atol=1e-4)
    np.testing.assert_allclose(normalize(actual[:, 1:]), normalize(class_probabilities[:, 1:]), atol=1e-5)


def test_export_preserves_lightgbm_trees_without_splits():
    matrix, labels = make_training_data(4, has_missing_values=False)
    estimator = ESTIMATOR_FACTORIES["lightgbm"]().set_params(min_child_samples=500).fit(matrix, labels)
    onnx_probabilities = OnnxRuntimeEngine(export_model(estimator, matrix)["model.onnx"]).predict_proba(matrix[:1])
    np.testing.assert_allclose(onnx_probabilities[0], np.bincount(labels) / len(labels), atol=1e-5)


def test_export_preserves_lightgbm_split_just_below_zero():
    matrix = np.random.default_rng(0).choice(np.float32([-1, 0, 1]), (500, 2))
    estimator = ESTIMATOR_FACTORIES["lightgbm"]().fit(matrix, (matrix[:, 0] >= 0).astype(int))
    rows = np.float32([[-1e-35, 0], [-1.1e-35, 0]])
    onnx_probabilities = OnnxRuntimeEngine(export_model(estimator, matrix)["model.onnx"]).predict_proba(rows)
    assert onnx_probabilities.argmax(axis=1).tolist() == estimator.predict(rows).tolist() == [1, 0]


def test_export_detects_thresholds_rounded_to_nearest_float32(monkeypatch):
    matrix, labels = make_training_data(2, has_missing_values=False)
    monkeypatch.setattr(lightgbm_onnx, "_round_thresholds_down", np.float32)  # injects the conversion fault
    with pytest.raises(FlowsieveError, match="ONNX Runtime and the trained model disagree"):
        export_model(ESTIMATOR_FACTORIES["lightgbm"]().fit(matrix, labels), matrix)
