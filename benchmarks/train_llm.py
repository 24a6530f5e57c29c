"""The gain or loss of `flowsieve train --llm` against the same run without an LLM.

Both runs have the same seed and the default trial count. The interval is a paired block bootstrap on the test file.
The model runs on one thread, and each reply is stored under --replies, so a repeated run only trains again.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from recorded_llm import RecordedLlm
from reference import print_table
from train_runs import SPLITS, get_split_paths

import flowsieve
from flowsieve.evaluation import Evaluation, Metrics, compute_bootstrap_interval
from flowsieve.evaluation.intervals import resample_confusion_matrices
from flowsieve.trainer.api import TrainingResult

_VARIANT_OPTIONS: dict[str, dict[str, Any]] = {
    "automl": {"method": "automl"},
    "autodp": {"method": "autodp"},
    "codegen": {"method": "autodp", "codegen": True},
}
_METRIC_HEADINGS = {"weighted_f1": "Weighted F1", "macro_f1": "Macro F1"}


class TimedResult(NamedTuple):
    result: TrainingResult
    test: Evaluation
    cpu_seconds: float
    """Of training, without the LLM."""


def run_training(data_name: str, **options: Any) -> TimedResult:
    """Train on the data set `data_name`, and print the summary to standard error."""
    training_path, test_path = get_split_paths(data_name)
    with tempfile.TemporaryDirectory() as directory:
        start_seconds = time.process_time()
        result = flowsieve.train(training_path, out=Path(directory, "model"), test=test_path, **options)
    assert isinstance(result, TrainingResult) and result.test
    print(result, file=sys.stderr, flush=True)
    return TimedResult(result, result.test, time.process_time() - start_seconds)


def resample_metrics(evaluation: Evaluation) -> list[Metrics]:
    """Return the metrics of each bootstrap resample. The resamples depend only on the labels, so they are paired."""
    matrices = resample_confusion_matrices(evaluation.true_labels, evaluation.predicted_labels, len(evaluation.classes))
    return [Metrics.from_confusion_matrix(matrix, evaluation.benign_index) for matrix in matrices]


def format_difference(metric_name: str, reference: Evaluation, with_llm: Evaluation) -> str:
    """Return both scores in percent, and their difference with its 95% interval."""

    def compute_difference(pair: tuple[Metrics, Metrics]) -> float:
        return 100 * (getattr(pair[1], metric_name) - getattr(pair[0], metric_name))

    pairs = zip(resample_metrics(reference), resample_metrics(with_llm), strict=True)
    low, high = compute_bootstrap_interval(compute_difference, pairs)
    scores = " / ".join(f"{100 * getattr(test.metrics, metric_name):.2f}" for test in (reference, with_llm))
    return f"{scores}: {compute_difference((reference.metrics, with_llm.metrics)):+.2f} ({low:+.2f} to {high:+.2f})"


def is_proposal_used(result: TrainingResult) -> bool:
    """Return whether the bundle of `result` follows a proposal of the LLM that differs from the defaults."""
    return "The LLM's proposal was used" in " ".join(result.summary.split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="GGUF")
    parser.add_argument("--sets", nargs="+", choices=SPLITS, default=["unsw"])
    parser.add_argument("--variants", nargs="+", choices=_VARIANT_OPTIONS, default=["automl", "autodp"])
    parser.add_argument("--replies", type=Path, default=Path("llm-replies"), metavar="DIR")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    rows = []
    for data_name in arguments.sets:
        references: dict[str, TimedResult] = {}
        for variant in arguments.variants:
            options = {**_VARIANT_OPTIONS[variant], "seed": arguments.seed}
            method = options["method"]
            if method not in references:
                references[method] = run_training(data_name, method=method, seed=arguments.seed)
            reference = references[method]
            for model_path in arguments.models:
                llm = RecordedLlm(model_path, arguments.replies)
                with patch("flowsieve.trainer.training_llm.open_llm", return_value=llm):
                    run = run_training(data_name, llm=str(model_path), **options)
                rows.append(
                    {
                        "Data": data_name,
                        "Variant": variant,
                        "Model": model_path.stem,
                        "Used": "yes" if is_proposal_used(run.result) else "no",
                        **{
                            f"{heading}, without / with": format_difference(name, reference.test, run.test)
                            for name, heading in _METRIC_HEADINGS.items()
                        },
                        "CPU seconds, without / with": f"{reference.cpu_seconds:.0f} / {run.cpu_seconds:.0f}",
                        "LLM's CPU seconds": f"{llm.cpu_seconds:.0f}",
                    }
                )
    print_table(rows)


if __name__ == "__main__":
    main()
