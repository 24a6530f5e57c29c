"""Scoring flows from files, which produces the detector's alerts without Kafka."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flowsieve.alerts import AlertBatch, Column, FlowOrigins, build_alert_batch, parse_home_networks
from flowsieve.detector.fit_assessor import FitAssessor
from flowsieve.detector.source_counts import SourceFlowCounter
from flowsieve.features import hash_flows
from flowsieve.flows import FlowBatch
from flowsieve.flows.sources import ReadStatistics
from flowsieve.kafka import FlowMetadata, build_file_ids
from flowsieve.model import Model


class FileScorer:
    """Scores consecutive batches of flows.

    Args:
        model: The model to score with.
        default_sensor: The sensor of a flow that names none.
        include_benign: Whether benign flows get a record too.
        home_cidrs: The values of `--home`, or None for the private ranges.

    Attributes:
        read_statistics: The totals of the batches so far.
        attack_count: The number of attack verdicts so far.
        fit_assessor: The assessment of whether `model` fits the flows.
    """

    def __init__(
        self, model: Model, default_sensor: str, include_benign: bool, home_cidrs: Sequence[str] | None = None
    ) -> None:
        self._model = model
        self._default_sensor = default_sensor
        self._include_benign = include_benign
        self._source_counter = SourceFlowCounter()
        self.read_statistics = ReadStatistics()
        self.attack_count = 0
        self.fit_assessor = FitAssessor(model.id, model.budget, parse_home_networks(home_cidrs))

    def score_batch(self, batch: FlowBatch) -> AlertBatch:
        """Return the records of the attacks in `batch`, or of all its flows. Only attacks have reasons."""
        flows = batch.table
        assessment = self._model.assess_flows(flows, explain=True)
        is_attack = assessment.is_attack
        self.read_statistics.add_batch(batch)
        self.attack_count += int(is_attack.sum())

        hashes = hash_flows(flows)
        origins = FlowOrigins.resolve(
            flows, [FlowMetadata()], np.zeros(flows.row_count, np.int64), self._default_sensor
        )
        streams = self.fit_assessor.assess_flows(flows, hashes, is_attack, origins)
        self.fit_assessor.update_verdicts()
        source_flow_counts = self._source_counter.count_flows(hashes, streams, is_attack)

        rows = np.arange(flows.row_count) if self._include_benign else np.flatnonzero(is_attack)
        fields = {
            "id": Column(build_file_ids(flows, rows, batch.source, self._default_sensor)),
            "source_flows": Column([count or None for count in (source_flow_counts * is_attack)[rows].tolist()]),
            **origins.build_alert_fields(rows),
            **self.fit_assessor.build_alert_fields(origins, rows),
        }
        return replace(build_alert_batch(self._model, flows, assessment, rows, fields), is_explained=is_attack)
