"""The nine resampling families, and the class sizes of their none, mild and moderate candidates (section III-C1).

Every `*_counts` and `targets` array has one row count per class.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from flowsieve.trainer.balancing import SAMPLER_NEIGHBOR_COUNT

RESAMPLING_FAMILIES: Mapping[str, str] = {
    "None": "keep the rows as they are",
    "RandomOverSampler": "repeat rows of the rare classes",
    "SMOTE": "interpolate new rows within the rare classes",
    "ADASYN": "as SMOTE, but mostly where a rare class borders on others",
    "RandomUnderSampler": "remove random rows of the large classes",
    "TomekLinks": "remove rows of the large classes that are the mutual nearest neighbour of another class's row",
    "EditedNearestNeighbours": "remove rows of the large classes whose three neighbours disagree with them",
    "SMOTETomek": "SMOTE, then Tomek links in every class",
    "SMOTEENN": "SMOTE, then edited nearest neighbours in every class",
}
"""Each family's description in the prompt."""
HYBRID_FAMILIES = ("SMOTETomek", "SMOTEENN")
SYNTHETIC_FAMILIES = ("SMOTE", "ADASYN", *HYBRID_FAMILIES)
OVERSAMPLING_FAMILIES = ("RandomOverSampler", *SYNTHETIC_FAMILIES)

Intensity = Literal["none", "mild", "moderate"]
INTENSITY_FRACTIONS: Mapping[Intensity, Fraction] = {
    "none": Fraction(0),
    "mild": Fraction(1, 4),
    "moderate": Fraction(1, 2),
}
"""Alpha in equation 1 and beta in equation 2: the fraction of its distance to the median by which a class changes."""
_EXPANSION_RATIOS: Mapping[Intensity, Fraction] = {
    "none": Fraction(1),
    "mild": Fraction("1.05"),
    "moderate": Fraction("1.1"),
}
_MIN_INTERPOLATION_ROWS = 2


@dataclass(frozen=True)
class ResamplingParameters:
    """A candidate's limits for one set of rows.

    Attributes:
        targets: The size to which each class is oversampled.
        floors: The minimum size of each class after undersampling.
        max_rows: The maximum total size.
        neighbor_count: The number of neighbors for SMOTE and ADASYN.
    """

    targets: np.ndarray
    floors: np.ndarray
    max_rows: int
    neighbor_count: int


@dataclass(frozen=True)
class ResamplingCandidate:
    """A resampling family at one intensity. `reference_counts` are the class counts from which the plan was built."""

    intensity: Intensity
    family: str
    reference_counts: np.ndarray

    @property
    def expansion_ratio(self) -> Fraction:
        """Rho in equation 5: the maximum ratio of output rows to input rows."""
        return _EXPANSION_RATIOS[self.intensity] if self.family in OVERSAMPLING_FAMILIES else Fraction(1)

    @property
    def pass_count(self) -> int:
        """The number of undersampling passes. Only Tomek links are ever removed twice."""
        return 2 if self.family == "TomekLinks" and self.intensity == "moderate" else 1

    @property
    def enn_rule(self) -> Literal["mode", "all"]:
        """The `kind_sel` of edited nearest neighbors."""
        return "mode" if self.intensity == "mild" else "all"

    def compute_parameters(self, class_counts: np.ndarray) -> ResamplingParameters:
        """Return the limits for rows with `class_counts`, which may be any subset of the reference rows."""
        row_count = int(class_counts.sum())
        if self.family not in OVERSAMPLING_FAMILIES:
            floors = compute_retention_floors(class_counts, self.intensity)
            return ResamplingParameters(class_counts, floors, row_count, SAMPLER_NEIGHBOR_COUNT)

        reference_row_count = int(self.reference_counts.sum())
        reference_max_rows = math.floor(self.expansion_ratio * reference_row_count)
        reference_targets = compute_oversampling_targets(self.reference_counts, INTENSITY_FRACTIONS[self.intensity])
        reference_targets = _limit_targets(self.reference_counts, reference_targets, reference_max_rows)

        max_rows = compute_row_budget(reference_max_rows, reference_row_count, row_count, self.expansion_ratio)
        targets = _transfer_targets(class_counts, self.reference_counts, reference_targets)
        targets = _limit_targets(class_counts, targets, max_rows)
        floors = class_counts.clip(max=1) if self.family in HYBRID_FAMILIES else class_counts
        neighbor_count = np.min(class_counts[targets > class_counts] - 1, initial=SAMPLER_NEIGHBOR_COUNT).clip(1)
        return ResamplingParameters(targets, floors, max_rows, int(neighbor_count))

    def to_dict(self, class_counts: np.ndarray, class_names: Sequence[str]) -> dict[str, Any]:
        """Return the parameters for `class_counts` as JSON values, listing only the classes whose size may change.

        The keys are stored in the plan, and generated code receives them as its `candidate` argument.
        """
        parameters = self.compute_parameters(class_counts)
        counts, targets, floors = (
            dict(zip(class_names, sizes.tolist(), strict=True))
            for sizes in (class_counts, parameters.targets, parameters.floors)
        )
        return {
            "family": self.family,
            "targets": {name: target for name, target in targets.items() if target > counts[name]},
            "floors": {name: floor for name, floor in floors.items() if floor < targets[name]},
            "max_rows": parameters.max_rows,
            "neighbours": parameters.neighbor_count,
            "passes": self.pass_count,
            "rule": self.enn_rule,
        }


def build_candidates(family: str, class_counts: np.ndarray) -> list[ResamplingCandidate]:
    """Return the candidates of `family` for rows with `class_counts`, in order of increasing intensity."""
    candidates = [ResamplingCandidate("none", "None", class_counts)]
    if family != "None":
        candidates.append(ResamplingCandidate("mild", family, class_counts))
        candidates.append(ResamplingCandidate("moderate", family, class_counts))
    return candidates


def is_family_applicable(family: str, class_counts: np.ndarray) -> bool:
    """Return False if `family` would have to interpolate within a class that has a single row."""
    if family not in SYNTHETIC_FAMILIES:
        return True
    is_oversampled = compute_oversampling_targets(class_counts, INTENSITY_FRACTIONS["moderate"]) > class_counts
    return bool((class_counts[is_oversampled] >= _MIN_INTERPOLATION_ROWS).all())


def compute_oversampling_targets(class_counts: np.ndarray, alpha: Fraction) -> np.ndarray:
    """Return the targets of equation 1: a class below half of the median grows by `alpha` of its distance to it."""
    median = _compute_median_count(class_counts)
    return np.array(
        [
            math.ceil(count + alpha * (median - count)) if 0 < count < median / 2 else count
            for count in class_counts.tolist()
        ]
    )


def compute_retention_floors(class_counts: np.ndarray, intensity: Intensity) -> np.ndarray:
    """Return the floors of equation 2. Mild undersamples the largest classes, and moderate all above the median."""
    median = _compute_median_count(class_counts)
    beta = INTENSITY_FRACTIONS[intensity]
    is_targeted = class_counts == class_counts.max() if intensity == "mild" else class_counts > float(median)
    floors = [math.ceil(count - beta * (count - median)) for count in class_counts.tolist()]
    return np.where(is_targeted, floors, class_counts)


def compute_row_budget(
    reference_max_rows: int, reference_row_count: int, row_count: int, expansion_ratio: Fraction
) -> int:
    """Return the maximum size, after oversampling, of a subset of `row_count` rows (equation 5).

    Args:
        reference_max_rows: The row budget of the plan.
        reference_row_count: The number of rows from which the plan was built.
        expansion_ratio: The maximum ratio of output rows to input rows.
    """
    return min(reference_max_rows * row_count // reference_row_count, math.floor(expansion_ratio * row_count))


def _transfer_targets(
    class_counts: np.ndarray, reference_counts: np.ndarray, reference_targets: np.ndarray
) -> np.ndarray:
    """Return the targets of equation 4, which preserve each class's lift ratio. They are rounded up."""
    quotients, remainders = np.divmod(class_counts * reference_targets, reference_counts.clip(1))
    return quotients + (remainders > 0)


def _limit_targets(class_counts: np.ndarray, targets: np.ndarray, max_rows: int) -> np.ndarray:
    """Return `targets` with the additions scaled down to fit `max_rows`, by the largest remainder method."""
    requested_additions = targets - class_counts
    available_rows = max(0, max_rows - int(class_counts.sum()))
    if requested_additions.sum() <= available_rows:
        return targets
    additions, remainders = np.divmod(requested_additions * available_rows, requested_additions.sum())
    additions[np.argsort(-remainders, kind="stable")[: available_rows - additions.sum()]] += 1
    return class_counts + additions


def _compute_median_count(class_counts: np.ndarray) -> Fraction:
    return Fraction(float(np.median(class_counts[class_counts > 0])))
