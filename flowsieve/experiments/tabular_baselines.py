"""The tabular baselines of the Flows to Words paper (section 3.2, Table 1): binary classifiers on encoded columns."""

import logging
import time
import warnings
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np
import polars as pl
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC

from flowsieve.flows import ATTACK, ColumnKind

log = logging.getLogger(__name__)

_MAX_ONE_HOT_CATEGORIES = 256


def run_tabular_baselines(
    train: pl.DataFrame, test: pl.DataFrame, features: Mapping[str, ColumnKind], seed: int
) -> Iterator[tuple[str, np.ndarray, float]]:
    """Fit each model to `train`, and yield `(name, is_flagged, prediction_seconds)` for the rows of `test`.

    Numeric `features` are imputed and standardized, and categorical ones are one-hot encoded.
    """
    numeric_names = [name for name, kind in features.items() if kind == "number"]
    categorical_names = [name for name, kind in features.items() if kind == "category"]
    numeric_encoder = make_pipeline(SimpleImputer(strategy="median", keep_empty_features=True), StandardScaler())
    category_encoder = OneHotEncoder(
        handle_unknown="ignore", max_categories=_MAX_ONE_HOT_CATEGORIES, sparse_output=False
    )
    encoder = make_column_transformer((numeric_encoder, numeric_names), (category_encoder, categorical_names))
    train_matrix = encoder.fit_transform(train[list(features)].to_pandas()).astype(np.float32)
    test_matrix = encoder.transform(test[list(features)].to_pandas()).astype(np.float32)
    is_attack = train[ATTACK].to_numpy()
    for name, model in _create_models(is_attack.mean(), seed).items():
        log.info("Fitting %s", name)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # the paper sets `max_iter`
            model.fit(train_matrix, is_attack)
        start_time = time.perf_counter()
        is_flagged = model.predict(test_matrix).astype(bool)
        yield name, is_flagged, time.perf_counter() - start_time


def _create_models(attack_fraction: float, seed: int) -> dict[str, Any]:
    """Return the unfitted models by name, with each hyperparameter at the low end of the paper's range.

    The paper's MLP has batch normalization and dropout, which scikit-learn's lacks.
    """
    boosting_params: dict[str, Any] = {"n_estimators": 300, "learning_rate": 0.1, "random_state": seed}
    models = {
        "logistic regression": LogisticRegression(max_iter=500),
        "linear SVM, balanced": LinearSVC(C=0.1, class_weight="balanced", max_iter=500, random_state=seed),
        "random forest": RandomForestClassifier(n_estimators=200, max_depth=20, n_jobs=-1, random_state=seed),
        "LightGBM, balanced": LGBMClassifier(class_weight="balanced", verbose=-1, **boosting_params),
        "MLP": MLPClassifier(
            hidden_layer_sizes=(512, 256, 128),
            batch_size=1024,
            early_stopping=True,
            n_iter_no_change=3,
            max_iter=30,
            random_state=seed,
        ),
    }
    if find_spec("xgboost"):
        from xgboost import XGBClassifier

        models["XGBoost, balanced"] = XGBClassifier(scale_pos_weight=1 / attack_fraction - 1, **boosting_params)
    else:
        log.info('XGBoost is skipped; the "compare" extra installs it')
    return models
