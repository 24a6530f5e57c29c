"""The policy and its bounds. The LLM's JSON schema, its prompt and the validator all derive from these tables.

The descriptions are part of the prompt, and the field names of `Policy` are keys of policy.json.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from flowsieve.flows.mapping import normalize_label

FORMAT_VERSION = 1

MAX_FEATURE_COUNT = 10_000
"""As an upper bound, it stands for the number of features in the data."""

_MAX_QUOTED_LENGTH = 60

BALANCING_METHODS = {
    "class_weights": "weigh rare classes more, adding no rows",
    "none": "leave the classes as they are",
    "random": "copy rows of rare classes",
    "smote": "interpolate between rows of rare classes",
    "adasyn": "interpolate, mostly near other classes",
}


@dataclass(frozen=True)
class ParameterBounds:
    """The inclusive range of a numeric parameter. The parameter is an integer if `low` is an `int`."""

    low: float
    high: float
    description: str
    log_scale: bool = False

    @property
    def is_integer(self) -> bool:
        return isinstance(self.low, int)

    @property
    def json_schema(self) -> dict[str, Any]:
        return {"type": "integer" if self.is_integer else "number", "minimum": self.low, "maximum": self.high}

    def clip_value(self, value: float) -> float:
        """Return the value of this parameter that is nearest to `value`."""
        value = min(max(value, self.low), self.high)
        return round(value) if self.is_integer else float(value)


_CONTROL_BOUNDS = {
    "target_quantile": ParameterBounds(
        0.25, 0.9, "oversampling grows classes towards this quantile of the class sizes"
    ),
    "max_growth": ParameterBounds(1.0, 20.0, "oversampling multiplies a class by at most this"),
    "mi_width": ParameterBounds(10, MAX_FEATURE_COUNT, "features kept by mutual information"),
    "max_features": ParameterBounds(10, MAX_FEATURE_COUNT, "most features kept by LightGBM gain"),
    "min_features": ParameterBounds(8, MAX_FEATURE_COUNT, "fewest features in the end, at most max_features"),
    "cumulative_gain": ParameterBounds(0.9, 0.999, "share of the gain that the kept features must reach"),
    "max_correlation": ParameterBounds(0.85, 0.995, "of two features that correlate more than this, one is dropped"),
    "trials": ParameterBounds(5, 50, "configurations that the search tries"),
}

SEARCH_BOUNDS = {
    "n_estimators": ParameterBounds(50, 160, "boosting rounds", log_scale=True),
    "num_leaves": ParameterBounds(15, 64, "leaves in a tree", log_scale=True),
    "learning_rate": ParameterBounds(0.05, 0.2, "step size", log_scale=True),
    "min_child_samples": ParameterBounds(5, 50, "fewest rows in a leaf", log_scale=True),
    "colsample_bytree": ParameterBounds(0.4, 1.0, "share of the features that a tree sees"),
    "reg_lambda": ParameterBounds(0.5, 10.0, "L2 penalty on leaves", log_scale=True),
    "min_child_weight": ParameterBounds(0.1, 2.0, "least hessian in a leaf", log_scale=True),
}
"""The widest search range of each LightGBM hyperparameter."""


@dataclass(frozen=True)
class Policy:
    """The controls of the paper's three stages. The tables above describe each field."""

    balancing: str
    target_quantile: float
    max_growth: float
    mi_width: int
    max_features: int
    min_features: int
    cumulative_gain: float
    max_correlation: float
    trials: int
    ranges: Mapping[str, tuple[float, float]]
    """The searched `(low, high)` of each hyperparameter, within SEARCH_BOUNDS."""


def get_control_bounds(feature_count: int) -> dict[str, ParameterBounds]:
    """Return the bounds of each numeric field of `Policy`, for data with `feature_count` features."""
    control_bounds = dict(_CONTROL_BOUNDS)
    for name, bounds in _CONTROL_BOUNDS.items():
        if bounds.high == MAX_FEATURE_COUNT:
            control_bounds[name] = replace(bounds, low=min(bounds.low, feature_count), high=feature_count)
    return control_bounds


def build_default_policy(feature_count: int) -> Policy:
    """Return the deterministic policy for data with `feature_count` features, which applies without an LLM.

    It drops few features, because a feature that is useless for known attacks may still reveal a new one.
    """
    return Policy(
        balancing="class_weights",
        target_quantile=0.75,
        max_growth=5.0,
        mi_width=min(feature_count, 120),
        max_features=min(feature_count, 60),
        min_features=min(feature_count, 20),
        cumulative_gain=0.999,
        max_correlation=0.995,
        trials=10,
        ranges={name: (bounds.low, bounds.high) for name, bounds in SEARCH_BOUNDS.items()},
    )


def build_policy_schema(feature_count: int) -> dict[str, Any]:
    """Return the JSON schema of a policy for data with `feature_count` features."""
    range_schemas = {
        name: {"type": "array", "items": bounds.json_schema, "minItems": 2, "maxItems": 2}
        for name, bounds in SEARCH_BOUNDS.items()
    }
    return _build_object_schema(
        {
            "balancing": {"type": "string", "enum": list(BALANCING_METHODS)},
            **{name: bounds.json_schema for name, bounds in get_control_bounds(feature_count).items()},
            "ranges": _build_object_schema(range_schemas),
        }
    )


def validate_policy(proposal: Mapping[str, Any], feature_count: int) -> tuple[Policy, list[str]]:
    """Return the valid policy that is nearest to `proposal`, and a message for each correction.

    This is the paper's validation layer: a value out of bounds is clipped, and a missing or malformed one takes its
    default. `proposal` may contain any JSON values.
    """
    default_policy = build_default_policy(feature_count)
    corrections = []

    def record_correction(name: str, proposed_value: Any, valid_value: Any, cause: str) -> None:
        if proposed_value is None:
            corrections.append(f"{name} was missing; using {valid_value}")
        elif proposed_value != valid_value or isinstance(proposed_value, bool):  # True equals 1
            corrections.append(f"{name} was {proposed_value!r:.{_MAX_QUOTED_LENGTH}}, {cause}; using {valid_value}")

    balancing = _match_balancing_method(proposal.get("balancing"))
    if balancing is None:
        balancing = default_policy.balancing
        record_correction("balancing", proposal.get("balancing"), balancing, "which is unknown")

    controls: dict[str, Any] = {}
    for name, bounds in get_control_bounds(feature_count).items():
        if name == "min_features":
            bounds = replace(bounds, high=controls["max_features"])
        value: Any = proposal.get(name)
        controls[name] = bounds.clip_value(value if _is_finite_number(value) else getattr(default_policy, name))
        type_name = "a whole number" if bounds.is_integer else "a number"
        record_correction(name, value, controls[name], f"not {type_name} from {bounds.low} to {bounds.high}")

    proposed_ranges = proposal["ranges"] if isinstance(proposal.get("ranges"), dict) else {}
    ranges = {}
    for name, bounds in SEARCH_BOUNDS.items():
        value = proposed_ranges.get(name)
        proposed_range = list(value) if isinstance(value, tuple) else value
        low, high = _clip_range(proposed_range, bounds)
        ranges[name] = (low, high)
        cause = f"not a range within {bounds.low} to {bounds.high}"
        record_correction(f"ranges.{name}", proposed_range, [low, high], cause)

    unknown_names = [
        *(proposal.keys() - {"balancing", "ranges", *controls}),
        *(f"ranges.{name}" for name in proposed_ranges.keys() - ranges.keys()),
    ]
    corrections += [f"{name!r:.{_MAX_QUOTED_LENGTH}} is not a setting; ignored" for name in sorted(unknown_names)]
    return Policy(balancing=balancing, **controls, ranges=ranges), corrections


def _build_object_schema(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _match_balancing_method(value: Any) -> str | None:
    """Return the key of BALANCING_METHODS that equals `value` after `normalize_label`, or None."""
    if not isinstance(value, str):
        return None
    return next((name for name in BALANCING_METHODS if normalize_label(name) == normalize_label(value)), None)


def _is_finite_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _clip_range(value: Any, bounds: ParameterBounds) -> tuple[float, float]:
    """Return the intersection of the range `value` with `bounds`, or all of `bounds` if it is empty or malformed."""
    is_range = isinstance(value, list) and len(value) == 2 and all(map(_is_finite_number, value))
    if is_range and max(value[0], bounds.low) <= min(value[1], bounds.high):
        return bounds.clip_value(value[0]), bounds.clip_value(value[1])
    return bounds.low, bounds.high
