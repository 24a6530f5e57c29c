"""The input of the report."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowsieve.evaluation import Evaluation
from flowsieve.flows import Dataset
from flowsieve.model import Model
from flowsieve.trainer.audit import LeakageAudit
from flowsieve.trainer.method import MethodResult, TrainingJob


@dataclass(frozen=True)
class ReportContext:
    """The data, model and evaluations of a finished training run."""

    file_names: Sequence[str]
    """The names of the training files. Empty if the data was a frame."""
    dataset: Dataset
    job: TrainingJob
    result: MethodResult
    model: Model
    audit: LeakageAudit
    validation: Evaluation
    test: Evaluation | None
    test_overlap_mask: np.ndarray | None
    """For each test flow, whether a training flow has the same inputs. None if `test` is None."""
    warnings: Sequence[str]

    @property
    def primary_evaluation(self) -> Evaluation:
        """The evaluation that the report leads with: the test file's if there is one."""
        return self.test or self.validation
