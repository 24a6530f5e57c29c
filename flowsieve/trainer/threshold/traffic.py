"""Scoring a stream of traffic, and keeping a bounded sample of its scores in time order."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from flowsieve.flows import ATTACK, CONTEXT_COLUMNS, ReadOptions
from flowsieve.flows.dataset import FlowSampler, extract_frames
from flowsieve.flows.sources import ReadStatistics, read_batches
from flowsieve.model import SCORE, Model
from flowsieve.records import MICROSECONDS_PER_SECOND
from flowsieve.trainer.exclusion import ExclusionFilter
from flowsieve.trainer.rows import TIME, get_flow_times

log = logging.getLogger(__name__)

MAX_SAMPLE_SIZE = 1_000_000
"""It has ten scores above the threshold of the smallest budget that a bundle stores."""

_HAS_ATTACK_LABEL = "@has_attack_label"
_SECONDS_PER_HOUR = 3600
_SPAN_QUANTILES = (0.0001, 0.9999)
"""The span of the traffic ignores a few wrong timestamps."""


@dataclass(frozen=True)
class TrafficScores:
    """What `score_traffic` retains of the flows that were not excluded.

    Attributes:
        scores: The attack scores of a uniform sample, in time order, or in file order if `span_hours` is None.
        flow_count: The number of flows, sampled or not.
        labelled_attack_count: How many of them have an attack label.
        span_hours: The time that they cover, or None if they have no times.
    """

    scores: np.ndarray
    flow_count: int
    labelled_attack_count: int
    span_hours: float | None


def score_traffic(
    model: Model,
    traffic: Any,
    options: ReadOptions,
    exclusion: ExclusionFilter | None,
    sample_size: int = MAX_SAMPLE_SIZE,
) -> TrafficScores:
    """Score the flows of `traffic`, paths or a frame, that `exclusion` keeps, and log the notes on its records."""
    statistics = ReadStatistics()
    labelled_attack_count = 0
    batches = read_batches(traffic, model.plan.column_selection, options)
    # Under another name, so that `exclusion` does not require both classes, as it does for training.
    frames = (frame.rename({ATTACK: _HAS_ATTACK_LABEL}, strict=False) for frame in extract_frames(batches, statistics))
    sampler = FlowSampler(lambda _column_count, _class_count: sample_size)
    for flows in exclusion.filter_frames(frames) if exclusion else frames:
        if flows.height:
            labelled_attack_count += int(flows[_HAS_ATTACK_LABEL].sum()) if _HAS_ATTACK_LABEL in flows.columns else 0
            times = flows.get_column(TIME, default=pl.Series(TIME, dtype=CONTEXT_COLUMNS[TIME]).clear(flows.height))
            sampler.add_rows(pl.DataFrame([times, pl.Series(SCORE, model.assess_flows(flows).scores)]))
    for note in statistics.format_notes():
        log.warning("%s", note)
    sample = pl.concat(sampler.pop_frames() or [pl.DataFrame(schema={SCORE: pl.Float32})])
    scores, span_hours = _sort_by_time(sample)
    return TrafficScores(scores, sampler.row_count, labelled_attack_count, span_hours)


def _sort_by_time(sample: pl.DataFrame) -> tuple[np.ndarray, float | None]:
    """Return the SCORE column of `sample` in time order, and the hours that it covers."""
    scores = sample[SCORE].to_numpy()
    times = get_flow_times(sample)
    if times is None:
        return scores, None
    span_seconds = np.ptp(np.quantile(times, _SPAN_QUANTILES, method="nearest")) / MICROSECONDS_PER_SECOND
    return scores[np.argsort(times, kind="stable")], float(span_seconds / _SECONDS_PER_HOUR)
