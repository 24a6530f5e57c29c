"""A classifier whose log-odds of an attack are the mean of a class model's and a separate two-class model's."""

from dataclasses import dataclass

import lightgbm
import numpy as np

from flowsieve.trainer.method import to_class_probabilities


@dataclass(frozen=True)
class BlendedClassifier:
    """Two boosters behind scikit-learn's interface. Class 0 is benign."""

    class_booster: lightgbm.Booster
    """Fitted to all classes. Its features are the first columns of the matrix."""
    score_booster: lightgbm.Booster
    """Fitted to attack versus benign, on all columns."""

    @property
    def classes_(self) -> np.ndarray:
        return np.arange(max(2, self.class_booster.num_model_per_iteration()))

    @property
    def feature_importances_(self) -> np.ndarray:
        """The sum of each column's shares of the two boosters' split gains."""
        importances = np.zeros(self.score_booster.num_feature())
        for booster in (self.class_booster, self.score_booster):
            gains = booster.feature_importance("gain")
            importances[: len(gains)] += gains / (gains.sum() or 1)
        return importances

    def predict_proba(self, matrix: np.ndarray) -> np.ndarray:
        """Return the class probabilities for each row of `matrix`."""
        class_predictions = self.class_booster.predict(matrix[:, : self.class_booster.num_feature()])
        score_predictions = self.score_booster.predict(matrix)
        return blend_probabilities(to_class_probabilities(class_predictions), to_class_probabilities(score_predictions))


def blend_probabilities(class_probabilities: np.ndarray, score_probabilities: np.ndarray) -> np.ndarray:
    """Return `class_probabilities` with the log-odds against class 0 averaged with those of `score_probabilities`.

    The ratios among the other classes are unchanged. `score_probabilities` has two columns.
    """
    min_probability = np.finfo(np.float32).tiny
    blended = class_probabilities.clip(min_probability).astype(float)
    benign_scores, attack_scores = score_probabilities.clip(min_probability).astype(float).T
    blended[:, 1:] *= np.sqrt(attack_scores / blended[:, 1:].sum(axis=1))[:, None]
    blended[:, 0] = np.sqrt(benign_scores * blended[:, 0])
    return (blended / blended.sum(axis=1, keepdims=True)).astype(np.float32)
