"""The validated preprocessing plan (figure 7), as the JSON file in the bundle."""

import json
import math
from collections.abc import Iterable
from typing import Any

from flowsieve.trainer.autodp.candidate_selection import F1_TOLERANCE, VALIDATION_DIVISOR
from flowsieve.trainer.autodp.candidates import (
    INTENSITY_FRACTIONS,
    OVERSAMPLING_FAMILIES,
    ResamplingCandidate,
    build_candidates,
)
from flowsieve.trainer.autodp.design import PipelineDesign
from flowsieve.trainer.autodp.recommendation import Recommendation
from flowsieve.trainer.autodp.reduction import REDUCTION_THRESHOLDS
from flowsieve.trainer.autodp.transform import SCALED_ENCODINGS, TRANSFORM_POLICY
from flowsieve.trainer.balancing import compute_imbalance_ratio

PLAN_FILE = "autodp.json"

_FORMAT_VERSION = 1
_IMBALANCE_SEVERITY_LIMITS = {"Mild": 10, "Moderate": 100, "Severe": math.inf}
"""Exclusive upper bounds of the imbalance ratio. The paper names the severities but gives no bounds."""


def serialize_plan(design: PipelineDesign, rejected_proposal: Recommendation | None = None) -> bytes:
    """Return the content of PLAN_FILE for `design`. `rejected_proposal` is an LLM's, if `design` does not follow it."""
    profile = design.profile
    class_counts = profile.class_count_array
    imbalance_ratio = compute_imbalance_ratio(class_counts)
    severity = next(name for name, limit in _IMBALANCE_SEVERITY_LIMITS.items() if imbalance_ratio < limit)
    plan = {
        "format_version": _FORMAT_VERSION,
        "drop": list(profile.dropped_features),
        "drop_evidence": profile.dropped_features,
        "policy": TRANSFORM_POLICY,
        **_describe_transform(design),
        "rare_class_policy": "keep_all",
        "train_reference_rows": int(class_counts.sum()),
        "train_reference_class_counts": profile.class_counts,
        "imbalance_severity": severity,
        "resampling_candidates": [
            _describe_candidate(candidate, list(profile.class_counts))
            for candidate in build_candidates(design.recommendation.family, class_counts)
        ],
        "resampling_selection": {
            "validation_fraction": 1 / VALIDATION_DIVISOR,
            "weighted_f1_near_tolerance": F1_TOLERANCE,
            "weighted_f1": {result.candidate.intensity: result.weighted_f1 for result in design.candidate_results},
            "winner": design.best_result.candidate.intensity,
        },
        "feature_selection": _describe_feature_selection(design),
    }
    if rejected_proposal:
        plan["rejected_proposal"] = {
            "family": rejected_proposal.family,
            "nominations": [nomination.model_dump() for nomination in rejected_proposal.nominations],
        }
    return json.dumps(plan, indent=1).encode()


def _describe_transform(design: PipelineDesign) -> dict[str, Any]:
    columns = design.layout.columns
    encodings = {column.feature.source: column.encoding for column in columns}
    return {
        "null_handling": {
            source: "median" if encoding == "continuous" else "mode" for source, encoding in encodings.items()
        },
        "transform": {column.feature.name: "log1p" for column in columns if column.feature.log},
        "encode": {
            source: {
                "train_cardinality": design.profile.feature_statistics[source]["values"],
                "method": encoding,
                "columns": [column.feature.name for column in columns if column.feature.source == source],
            }
            for source, encoding in encodings.items()
            if encoding != "continuous"
        },
        "scaled": [column.feature.name for column in columns if column.encoding in SCALED_ENCODINGS],
    }


def _describe_candidate(candidate: ResamplingCandidate, class_names: list[str]) -> dict[str, Any]:
    fraction_key = "alpha" if candidate.family in OVERSAMPLING_FAMILIES else "under_fraction"
    return {
        "candidate_id": candidate.intensity,
        fraction_key: float(INTENSITY_FRACTIONS[candidate.intensity]),
        "max_expansion_ratio": float(candidate.expansion_ratio),
        **candidate.to_dict(candidate.reference_counts, class_names),
    }


def _describe_feature_selection(design: PipelineDesign) -> dict[str, Any]:
    columns = design.layout.columns
    groups = design.semantic_groups
    nominations = design.recommendation.nominations
    nominated_names = {nomination.name for nomination in nominations}

    def get_column_names(indexes: Iterable[int]) -> list[str]:
        return [columns[index].feature.name for index in indexes]

    return {
        "thresholds": REDUCTION_THRESHOLDS,
        "nominations": [nomination.model_dump() for nomination in nominations],
        "pool": [column.feature.name for column in columns if column.feature.source in nominated_names],
        "groups": [group.nomination.name for group in groups],
        "seed": get_column_names(group.representative_index for group in groups),
        "anchors": get_column_names(group.representative_index for group in groups if group.nomination.protected),
        "selected": get_column_names(design.selected_columns),
    }
