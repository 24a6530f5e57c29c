"""Replacing a bundle's thresholds, and the files that depend on them."""

import html
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from flowsieve.flows import ATTACK
from flowsieve.model import (
    BORDERLINE_FILE,
    COUNT,
    REPORT_FILE,
    SAMPLE_FILE,
    SCORE,
    Bundle,
    DecisionThresholds,
    OperatingPoint,
    compute_band,
)

RESET_METADATA_KEY = "threshold_reset"
"""The key of a reset's facts in the manifest's `training` object."""

_MAX_BORDERLINE_ROWS = 5_000
_NOTICE_START = '<aside id="threshold-reset" style="background: #fff4d6; padding: .1rem 1rem">'
_NOTICE_PATTERN = re.compile(rf"{re.escape(_NOTICE_START)}.*?</aside>\n|(?=<h1>)", re.DOTALL)


@dataclass(frozen=True)
class TrainingScores:
    """The out-of-fold scores in a bundle's sample of training flows, sorted, and repeated by their counts."""

    all_scores: np.ndarray
    attack_scores: np.ndarray

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self:
        """Read the scores. Raises InputError if this user may not read the sample."""
        sample = bundle.read_table(SAMPLE_FILE).sort(SCORE)
        counts = sample[COUNT].to_numpy().astype(np.int64)
        scores = np.repeat(sample[SCORE].to_numpy().astype(np.float64), counts)
        return cls(scores, scores[np.repeat(sample[ATTACK].to_numpy(), counts)])

    def estimate_detection_rate(self, threshold: float) -> float | None:
        """Return the fraction of the training attacks above `threshold`, or None if there were none."""
        if not len(self.attack_scores):
            return None
        return 1 - int(np.searchsorted(self.attack_scores, threshold, "right")) / len(self.attack_scores)

    def add_training_estimates(self, thresholds: DecisionThresholds) -> DecisionThresholds:
        """Return `thresholds`, which were fitted to normal flows alone, with what the training attacks add."""
        return thresholds.model_copy(update={"points": tuple(map(self._add_point_estimates, thresholds.points))})

    def _add_point_estimates(self, point: OperatingPoint) -> OperatingPoint:
        low, high = point.band
        if len(self.attack_scores):
            # Normal traffic has so few high scores that its band alone would make most attacks borderline.
            high = min(high, compute_band(self.all_scores, point.threshold)[1])
        detection_rate = self.estimate_detection_rate(point.threshold)
        return point.model_copy(update={"band": (low, high), "detection_rate": detection_rate})


def replace_thresholds(bundle: Bundle, thresholds: DecisionThresholds, metadata: Mapping[str, Any]) -> Bundle:
    """Return `bundle` with `thresholds`, the training flows of their band, and `metadata` in the manifest."""
    training_metadata = bundle.manifest.training | {RESET_METADATA_KEY: dict(metadata)}
    manifest = bundle.manifest.model_copy(update={"decision": thresholds, "training": training_metadata})
    sample = bundle.read_table(SAMPLE_FILE)
    borderline = sample.filter(pl.Series(thresholds.get_operating_point().is_in_band(sample[SCORE].to_numpy())))
    buffer = io.BytesIO()
    borderline.gather_every(borderline.height // _MAX_BORDERLINE_ROWS + 1).write_parquet(buffer)
    return Bundle(manifest, {**bundle.files, BORDERLINE_FILE: buffer.getvalue()})


def add_report_notice(bundle: Bundle, sentences: Sequence[str]) -> Bundle:
    """Return `bundle` with `sentences` at the top of its report, in place of those of an earlier reset."""
    if REPORT_FILE not in bundle.files:
        return bundle
    paragraphs = "".join(f"<p>{html.escape(sentence)}</p>" for sentence in sentences)
    notice = f"{_NOTICE_START}{paragraphs}</aside>\n"
    report = _NOTICE_PATTERN.sub(lambda _match: notice, bundle.files[REPORT_FILE].decode(), count=1)
    return replace(bundle, files={**bundle.files, REPORT_FILE: report.encode()})
