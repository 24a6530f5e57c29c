"""Deciding whether a model fits a network, from its alert rate across hosts."""

import logging
import math
import time
from contextlib import suppress
from typing import NamedTuple

import msgspec
import numpy as np

from flowsieve.alerts import VERDICT_TTL, Column, FitVerdict, FlowOrigins, NetworkSet, compute_scope
from flowsieve.common import Throttle
from flowsieve.detector.host_rates import MAX_TABLES, NO_TABLE, HostRates, Votes
from flowsieve.features import FlowHashes
from flowsieve.flows import FlowTable

log = logging.getLogger(__name__)

MIN_HOSTS = 5
"""Votes that a verdict needs. Fewer hosts over budget are more likely attackers than evidence about the model."""
_RECOVERY_SHARE = 0.25
"""A misfit verdict is retracted below this share of hosts over budget, so that it does not flap around one half."""
_MAX_EXPORTED_SCOPES = 64
_MAX_UNASSESSED_FLOWS = 500
"""Counting the votes reads a whole table, which is too slow to do for each of many small batches."""
_ATTRIBUTES_BY_FIELD = {
    "model_misfit": "is_misfit",
    "hosts_over_budget": "hosts_over_budget",
    "hosts_assessed": "hosts_assessed",
}
"""The attribute of FitVerdict for each field of an alert."""

_HostCounts = dict[str, tuple[int, int]]
"""`(hosts_over_budget, hosts_assessed)` by scope."""


class Origin(NamedTuple):
    """Traffic that is assessed separately."""

    sensor: str
    replay: bool


def select_votes(home_votes: Votes, all_votes: Votes) -> Votes:
    """Return the home hosts' votes if they are enough to decide, so that no outside traffic can overrule them."""
    return home_votes if max(home_votes) >= MIN_HOSTS else all_votes


def decide_misfit(votes: Votes, was_misfit: bool) -> bool:
    """Return whether `votes` show a misfit. With `was_misfit`, a retraction needs a clear majority (hysteresis)."""
    if was_misfit:
        return votes.within_budget < MIN_HOSTS or votes.over_budget >= _RECOVERY_SHARE * sum(votes)
    return votes.over_budget >= MIN_HOSTS and votes.over_budget > votes.within_budget


class FitAssessor:
    """Assesses one model at one budget, separately for each origin.

    Args:
        model_id: The model that scores the flows.
        budget: The model's false-alarm budget, as a share of benign flows.
        home_networks: The hosts whose votes take precedence.
        log_changes: Whether to log each verdict as it is reached or retracted.
    """

    def __init__(self, model_id: str, budget: float, home_networks: NetworkSet, log_changes: bool = False) -> None:
        self._model_id = model_id
        self._budget = budget
        self._log_changes = log_changes
        self._host_rates = HostRates(budget, home_networks)
        self._table_indices: dict[Origin, int] = {}
        self._verdicts: dict[int, FitVerdict] = {}
        """By table index, for the origins that have been a misfit at some time."""
        self._assessment_times: dict[int, float] = {}
        self._imported_counts: _HostCounts = {}
        self._unassessed_tables: set[int] = set()
        self._unassessed_flow_count = 0
        self._overflow_log_throttle = Throttle(math.inf)

    def assess_flows(
        self, flows: FlowTable, hashes: FlowHashes, is_alert: np.ndarray, origins: FlowOrigins
    ) -> np.ndarray:
        """Count a batch, and return each row's table index. The verdicts follow within _MAX_UNASSESSED_FLOWS flows.

        Args:
            flows: A reader's table.
            hashes: The result of `hash_flows(flows)`.
            is_alert: For each row, whether the model's verdict is an attack.
            origins: The origins of `flows`.
        """
        origin_tables = self._get_table_indices(origins)
        table_indices = np.array(origin_tables, np.int64)[origins.codes]
        self._host_rates.add_flows(flows, hashes, is_alert, table_indices)
        self._unassessed_tables.update(origin_tables)
        self._unassessed_flow_count += flows.row_count
        if self._unassessed_flow_count >= _MAX_UNASSESSED_FLOWS:
            self.update_verdicts()
        return table_indices

    def update_verdicts(self) -> None:
        """Bring the verdicts up to date with all flows so far."""
        origins = list(self._table_indices)
        for table_index in sorted(self._unassessed_tables - {NO_TABLE}):
            self._update_verdict(table_index, origins[table_index])
        self._unassessed_tables.clear()
        self._unassessed_flow_count = 0

    def build_alert_fields(self, origins: FlowOrigins, rows: np.ndarray) -> dict[str, Column]:
        """Return the verdict fields of the flows at `rows`. A model that has always fitted has none."""
        if not self._verdicts:
            return {}
        verdicts = list(map(self._verdicts.get, self._get_table_indices(origins)))
        codes = origins.codes[rows]
        return {
            name: Column([verdict and getattr(verdict, attribute) for verdict in verdicts], codes)
            for name, attribute in _ATTRIBUTES_BY_FIELD.items()
        }

    def get_misfits(self) -> list[FitVerdict]:
        """Return the misfit verdicts of the origins that have had traffic within VERDICT_TTL."""
        oldest_time = time.monotonic() - VERDICT_TTL
        verdicts = self._verdicts.copy()  # the metrics server calls this from its own thread
        return [
            verdict
            for table_index, verdict in verdicts.items()
            if verdict.is_misfit and self._assessment_times[table_index] > oldest_time
        ]

    def export_misfits(self) -> str:
        """Return the misfit verdicts as under 2 kB of text for `import_misfits`, or "" if there are none."""
        host_counts = {
            verdict.scope: (verdict.hosts_over_budget, verdict.hosts_assessed) for verdict in self.get_misfits()
        }
        entries = [*host_counts.items(), *self._imported_counts.items()][:_MAX_EXPORTED_SCOPES]
        return msgspec.json.encode(dict(entries)).decode() if entries else ""

    def import_misfits(self, text: str) -> None:
        """Adopt the verdicts in `text`, from another process's `export_misfits`, for origins that have no table yet."""
        with suppress(msgspec.DecodeError):  # empty, or another program's commit metadata
            self._imported_counts |= msgspec.json.decode(text, type=_HostCounts)
        for origin in self._table_indices:
            self._imported_counts.pop(self._compute_scope(origin), None)

    def _compute_scope(self, origin: Origin) -> str:
        return compute_scope(self._model_id, self._budget, *origin)

    def _get_table_indices(self, origins: FlowOrigins) -> list[int]:
        return [self._get_table_index(Origin(value.sensor or "", bool(value.replay))) for value in origins.values]

    def _get_table_index(self, origin: Origin) -> int:
        """Return the table of `origin`, allocating one if needed, or NO_TABLE if none is left."""
        if origin in self._table_indices:
            return self._table_indices[origin]
        if len(self._table_indices) == MAX_TABLES:
            if self._overflow_log_throttle.try_acquire():
                log.warning("The model's fit is assessed for %d sensors at most, and not for the others", MAX_TABLES)
            return NO_TABLE
        table_index = self._table_indices[origin] = len(self._table_indices)
        self._assessment_times[table_index] = time.monotonic()
        if host_counts := self._imported_counts.pop(self._compute_scope(origin), None):
            self._set_verdict(table_index, FitVerdict(self._model_id, self._budget, *origin, True, *host_counts))
        return table_index

    def _update_verdict(self, table_index: int, origin: Origin) -> None:
        previous_verdict = self._verdicts.get(table_index)
        votes = select_votes(*self._host_rates.count_votes(table_index))
        is_misfit = decide_misfit(votes, bool(previous_verdict and previous_verdict.is_misfit))
        self._assessment_times[table_index] = time.monotonic()
        # A verdict that only the hysteresis upholds keeps the host counts that justified it.
        if decide_misfit(votes, was_misfit=False) or (previous_verdict and not is_misfit):
            host_counts = round(votes.over_budget), round(sum(votes))
            self._set_verdict(table_index, FitVerdict(self._model_id, self._budget, *origin, is_misfit, *host_counts))

    def _set_verdict(self, table_index: int, verdict: FitVerdict) -> None:
        previous_verdict = self._verdicts.get(table_index)
        self._verdicts[table_index] = verdict
        if self._log_changes and (previous_verdict is None or previous_verdict.is_misfit != verdict.is_misfit):
            if verdict.is_misfit:
                log.warning("%s", verdict.format_warning())
            else:
                log.info("Model %s is within its budget again at sensor %r", verdict.model, verdict.sensor)
