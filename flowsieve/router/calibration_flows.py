"""The labelled borderline flows of a calibration, and each decider's opinions on them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from flowsieve.common import InputError
from flowsieve.features import (
    CONTEXT,
    OCCURRENCES,
    PERIOD,
    FileContextBuilder,
    aggregate_occurrences,
    decode_contexts,
    select_columns,
    select_context,
)
from flowsieve.flows import ATTACK, DEFAULT_READ_OPTIONS, ColumnKind, ReadOptions
from flowsieve.flows.sources import ReadStatistics, read_batches
from flowsieve.model import BORDERLINE_FILE, COUNT, SCORE, OperatingPoint
from flowsieve.router.calibration import Decider, stack_opinions
from flowsieve.router.cases import Case
from flowsieve.router.comparison import LabelledOpinions
from flowsieve.router.ensemble import VerdictEnsemble

log = logging.getLogger(__name__)

_MAX_CALIBRATION_FLOWS = 20_000
_SAMPLE_SEED = 0
_DISTINCT_ROW = "@distinct_row"


@dataclass(frozen=True)
class LabelledCases:
    """Borderline flows with their cases: either distinct flows, or single occurrences that each have a context."""

    table: pl.DataFrame
    """SCORE, ATTACK and COUNT, and CONTEXT if the rows are occurrences."""
    cases: Sequence[Case]
    operating_point: OperatingPoint

    @classmethod
    def from_flows(cls, ensemble: VerdictEnsemble, flows: pl.DataFrame, held_out: bool = True) -> Self:
        """Return the cases of the distinct `flows`. For `held_out`, see `PrecedentIndex.find_neighbors`."""
        table = flows.select(pl.selectors.by_name(SCORE, ATTACK, COUNT, OCCURRENCES, require_all=False))
        return cls(table, ensemble.case_builder.build_cases(flows, held_out), ensemble.model.operating_point)

    @property
    def has_contexts(self) -> bool:
        """Whether the flows' source had times and addresses, so that `expand_occurrences` can be called."""
        return OCCURRENCES in self.table.columns

    def expand_occurrences(self) -> Self:
        """Return a row for each occurrence that has a complete context, or for a random sample of them."""
        table = self.table.select(SCORE, ATTACK, pl.col(OCCURRENCES).alias(CONTEXT)).with_row_index(_DISTINCT_ROW)
        table = table.filter(pl.col(CONTEXT).list.len() > 0).explode(CONTEXT).with_columns(pl.lit(1).alias(COUNT))
        table = table[_sample_indices(table.height, _MAX_CALIBRATION_FLOWS)]
        cases = [
            self.cases[row]._replace(context=context)
            for row, context in zip(table[_DISTINCT_ROW], decode_contexts(table[CONTEXT]), strict=True)
        ]
        return replace(self, table=table.drop(_DISTINCT_ROW), cases=cases)

    def select_rows(self, rows: Sequence[int]) -> Self:
        """Return the flows at the indices `rows`."""
        return replace(self, table=self.table[np.array(rows, int)], cases=[self.cases[row] for row in rows])

    def sample_rows(self, max_count: int) -> Self:
        """Return a random sample of at most `max_count` rows, in their order."""
        return self.select_rows(_sample_indices(len(self.cases), max_count).tolist())

    def collect_opinions(
        self, llm_probabilities: np.ndarray | None = None, context_llm_probabilities: np.ndarray | None = None
    ) -> LabelledOpinions:
        """Return the inputs of every decider that has them all.

        Args:
            llm_probabilities: The LLM's answer for each row, to the prompt without the context.
            context_llm_probabilities: Its answer to the prompt with the context.
        """
        scores = self.table[SCORE].to_numpy()
        votes = np.array([case.vote for case in self.cases])
        contexts = [case.context for case in self.cases if case.context]
        periods = self.table[CONTEXT].struct.field(PERIOD).to_numpy() if CONTEXT in self.table.columns else None
        vote_opinions = stack_opinions(scores, votes)
        opinions: dict[Decider, np.ndarray] = {"tree": vote_opinions[:, :1], "tree+vote": vote_opinions}
        if periods is not None:
            opinions["tree+vote+context"] = stack_opinions(scores, votes, contexts=contexts)
        if llm_probabilities is not None:
            opinions["tree+vote+llm"] = stack_opinions(scores, votes, llm_probabilities)
        if context_llm_probabilities is not None:
            opinions["tree+vote+context+llm"] = stack_opinions(scores, votes, context_llm_probabilities, contexts)
        is_flagged = self.operating_point.is_attack(scores)
        is_attack = self.table[ATTACK].to_numpy()
        return LabelledOpinions(opinions, is_flagged, is_attack, self.table[COUNT].to_numpy(), periods)


def read_calibration_flows(
    ensemble: VerdictEnsemble, data_path: Path | None, read_options: ReadOptions = DEFAULT_READ_OPTIONS
) -> LabelledCases:
    """Return the distinct borderline flows of `data_path` or, if it is None, those that training scored out of fold."""
    if data_path is None:
        return LabelledCases.from_flows(ensemble, ensemble.model.bundle.read_table(BORDERLINE_FILE))
    flows = read_labelled_flows(ensemble, data_path, read_options, borderline_only=True)
    # The scores of training flows are optimistic.
    is_in_training = ensemble.case_builder.precedent_index.contains_flows(flows)
    if excluded_count := is_in_training.sum():
        message = "Excluding %s of %s borderline flows that occur in training"
        log.info(message, f"{excluded_count:,}", f"{flows.height:,}")
    flows = merge_duplicate_flows(ensemble, flows.filter(~is_in_training))
    return LabelledCases.from_flows(ensemble, flows.gather_every(flows.height // _MAX_CALIBRATION_FLOWS + 1))


def merge_duplicate_flows(ensemble: VerdictEnsemble, flows: pl.DataFrame) -> pl.DataFrame:
    """Return the first of each group of `flows` with equal inputs and verdict, with its COUNT and any OCCURRENCES."""
    key_columns = [*ensemble.case_builder.column_selection.required, ATTACK]
    aggregations = [pl.exclude(CONTEXT).first(), pl.len().cast(pl.Int64).alias(COUNT)]
    if CONTEXT in flows.columns and flows[CONTEXT].null_count() < flows.height:
        aggregations.append(aggregate_occurrences())
    return flows.group_by(key_columns, maintain_order=True).agg(aggregations)


def read_labelled_flows(
    ensemble: VerdictEnsemble,
    path: Path,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    extra_columns: Mapping[str, ColumnKind] | None = None,
    borderline_only: bool = False,
) -> pl.DataFrame:
    """Return the labelled flows of a file, with the columns that `ensemble` needs and the trees' SCORE.

    Args:
        ensemble: Selects the columns and scores the flows.
        path: The flow file. InputError is raised if it has no labels.
        read_options: How to read the file. The benign class defaults to the model's.
        extra_columns: Additional required columns.
        borderline_only: Whether to keep only the flows whose score is inside the borderline band. They then have a
            CONTEXT, to which the unlabelled flows contribute too.
    """
    model = ensemble.model
    read_options = replace(read_options, benign=read_options.benign or model.manifest.benign)
    case_columns = ensemble.case_builder.column_selection
    columns = select_columns(
        {**case_columns.required, **(extra_columns or {})},
        case_columns.optional,
        model.plan.column_selection.reject_sampled,
    )
    statistics = ReadStatistics()
    context_builder = FileContextBuilder()
    frames = []
    labelled_count = 0
    for batch in read_batches([path], select_context(columns), read_options):
        statistics.add_batch(batch)
        if not (flows := batch.frame).height:
            continue
        assessment = model.assess_flows(flows)
        is_labelled = flows.get_column(ATTACK, default=pl.Series([None] * flows.height)).is_not_null().to_numpy()
        labelled_count += is_labelled.sum()
        flows = flows.with_columns(pl.Series(SCORE, assessment.scores))
        if borderline_only:
            rows = np.flatnonzero(is_labelled & model.operating_point.is_in_band(assessment.scores))
            frames.append(flows[rows].with_columns(context_builder.add_flows(flows, assessment.is_attack, rows)))
        else:
            frames.append(flows.filter(is_labelled))
    if not labelled_count:
        raise InputError(f"{path} has no labelled flows; name the column of labels with --label")
    for note in statistics.format_notes():
        log.warning("%s: %s", path, note)
    if labelled_count < statistics.flow_count:
        log.warning("%s: %s flows have no label", path, f"{statistics.flow_count - labelled_count:,}")
    return pl.concat(frames, how="diagonal_relaxed")


def _sample_indices(row_count: int, max_count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(_SAMPLE_SEED).permutation(row_count)[:max_count])
