"""The reproduction of Flows to Words.

Each prompting strategy classifies the same balanced subset of a test file. Thresholds are fitted on a separate
development set of training flows.
"""

import json
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from flowsieve.common import InputError
from flowsieve.evaluation import compute_binary_f1, find_best_threshold
from flowsieve.experiments.binary_scores import BinaryScores, format_score_table
from flowsieve.experiments.tabular_baselines import run_tabular_baselines
from flowsieve.flows import ATTACK, RECORD, ReadOptions
from flowsieve.flows.dataset import read_dataset
from flowsieve.llm import Llm, build_gbnf_grammar
from flowsieve.model import COUNT, SAMPLE_FILE, SCORE
from flowsieve.router import (
    MAJORITY_SHARE,
    REPLY_SCHEMA,
    Case,
    CaseBuilder,
    EnsembleConfig,
    LlmClassifier,
    LlmOptions,
    LlmPrediction,
    ProbabilitySource,
    PromptMode,
    VerdictEnsemble,
    read_labelled_flows,
)
from flowsieve.trainer import train

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
IS_NEW = "@new"
"""Whether no training flow has the same model inputs."""
_DEVELOPMENT_FRACTION = 0.15
_MIN_DEVELOPMENT_SIZE = 60


class Strategy(NamedTuple):
    """One way of prompting the LLM and reading its reply."""

    mode: PromptMode
    probability_source: ProbabilitySource
    with_flags: bool
    fits_threshold: bool


STRATEGIES = {
    "zero-shot": Strategy("zero-shot", "written", with_flags=False, fits_threshold=False),
    "instruction": Strategy("instruction", "written", with_flags=True, fits_threshold=False),
    "few-shot": Strategy("few-shot", "written", with_flags=True, fits_threshold=True),
    "few-shot-logits": Strategy("few-shot", "logits", with_flags=True, fits_threshold=True),
    "precedents": Strategy("precedents", "logits", with_flags=True, fits_threshold=True),
}


@dataclass(frozen=True, kw_only=True)
class FlowsToWordsSettings:
    """The options of `flowsieve reproduce flows-to-words`, other than the LLM's. Invalid values raise InputError."""

    training_paths: Sequence[str]
    test_path: Path
    read_options: ReadOptions
    output_directory: Path
    model_directory: Path | None
    """A bundle trained on `training_paths`, or None to train one without a search."""
    subset_size: int
    """The number of test flows that the LLM classifies."""
    strategy_names: Sequence[str]
    """Keys of STRATEGIES; empty for all of them."""
    with_baselines: bool
    """Whether to fit the paper's tabular models."""
    seed: int

    def __post_init__(self) -> None:
        if self.subset_size % 2:
            raise InputError(f"--flows takes an even number, since half are attacks; got {self.subset_size}")
        if unknown_names := set(self.strategy_names) - STRATEGIES.keys():
            raise InputError(f"There is no run {min(unknown_names)!r}; choose from {', '.join(STRATEGIES)}")


class _Predictions(NamedTuple):
    """One classifier's output, which becomes a row of a table."""

    name: str
    is_flagged: np.ndarray
    probabilities: np.ndarray | None = None
    seconds_per_flow: float | None = None


def reproduce_flows_to_words(
    settings: FlowsToWordsSettings, open_config: Callable[[], AbstractContextManager[EnsembleConfig]]
) -> str:
    """Run the experiment and return its report as Markdown.

    Args:
        settings: The data, the model and the rows to compute.
        open_config: Opens the LLM, if any. It is called after the training data has been read, so that a mistake in
            the data is reported before a large model is loaded.
    """
    read_options = settings.read_options
    training_data = read_dataset(settings.training_paths, read_options)
    with open_config() as config:
        settings.output_directory.mkdir(parents=True, exist_ok=True)
        model_directory = settings.model_directory or _train_model(settings)
        ensemble = VerdictEnsemble.load_uncalibrated(model_directory, config)
        inputs = ensemble.case_builder.column_selection.required
        if missing_inputs := inputs.keys() - training_data.features.keys():
            raise InputError(
                f"{model_directory} was not trained on the columns of DATA: it needs {min(missing_inputs)}"
            )
        test_flows = read_labelled_flows(ensemble, settings.test_path, read_options, training_data.features)
        test_flows = mark_new_flows(test_flows, training_data.frame, inputs)
        baselines: Iterable[tuple[str, np.ndarray, float]] = ()
        if settings.with_baselines:
            baselines = run_tabular_baselines(training_data.frame, test_flows, training_data.features, settings.seed)
        experiment = FlowsToWordsExperiment(
            ensemble, config, test_flows, settings.subset_size, settings.seed, settings.output_directory
        )
        return experiment.run(dict.fromkeys(settings.strategy_names or STRATEGIES), baselines)


def mark_new_flows(test_flows: pl.DataFrame, training_flows: pl.DataFrame, inputs: Collection[str]) -> pl.DataFrame:
    """Return `test_flows` with the column IS_NEW, comparing them with `training_flows` on the columns `inputs`."""
    training_hashes = training_flows.select(list(inputs)).hash_rows().to_numpy()
    test_hashes = test_flows.select(list(inputs)).hash_rows().to_numpy()
    return test_flows.with_columns(pl.Series(IS_NEW, ~np.isin(test_hashes, training_hashes)))


@dataclass(frozen=True)
class FlowsToWordsExperiment:
    """The experiment on flows that have already been read."""

    ensemble: VerdictEnsemble
    config: EnsembleConfig
    test_flows: pl.DataFrame
    """With ATTACK, SCORE and IS_NEW."""
    subset_size: int
    seed: int
    output_directory: Path
    """Receives the evaluated ids, every prediction, the prompts and the grammar."""

    def run(self, strategy_names: Collection[str], baselines: Iterable[tuple[str, np.ndarray, float]]) -> str:
        """Return both tables as Markdown.

        Args:
            strategy_names: Keys of STRATEGIES. They are skipped if there is no LLM.
            baselines: Each tabular model's name, its verdicts on `test_flows`, and its total prediction seconds.
        """
        subset_rows = _sample_balanced_rows(
            self.test_flows, np.ones(self.test_flows.height), self.subset_size, self.seed
        )
        if len(subset_rows) < self.subset_size:
            raise InputError(
                f"The test file has enough of both classes for {len(subset_rows)} balanced flows, "
                f"not {self.subset_size}"
            )
        subset = self.test_flows[subset_rows]
        development_flows = self._sample_development_flows()

        subset_predictions = []
        if llm := self.config.llm:
            for name in strategy_names:
                subset_predictions += self._run_strategy(llm, name, subset, development_flows)
        subset_predictions += self._predict_by_vote(subset)
        tabular_predictions = [
            _Predictions(name, is_flagged, seconds_per_flow=seconds / self.test_flows.height)
            for name, is_flagged, seconds in baselines
        ]
        is_flagged_by_trees = self.ensemble.model.operating_point.is_attack(self.test_flows[SCORE].to_numpy())
        tabular_predictions.append(_Predictions("flowsieve's trees", is_flagged_by_trees))
        subset_predictions += [_Predictions(entry.name, entry.is_flagged[subset_rows]) for entry in tabular_predictions]

        full_scores = _score_predictions(self.test_flows, tabular_predictions)
        subset_scores = _score_predictions(subset, subset_predictions)
        self._write_predictions(subset, subset_predictions)
        self._write_results(subset, full_scores, subset_scores)
        paragraphs = [
            f"Table 1: tabular models on all {self.test_flows.height:,} test flows",
            format_score_table(full_scores),
            f"Table 2: {self.subset_size:,} balanced test flows, of which {subset[IS_NEW].sum():,} do not occur in "
            f"training; thresholds from {development_flows.height} training flows",
            format_score_table(subset_scores),
            "Intervals are 95%: Wilson's for proportions, and a bootstrap for F1.",
        ]
        return "\n\n".join(paragraphs)

    def _sample_development_flows(self) -> pl.DataFrame:
        sample = self.ensemble.model.bundle.read_table(SAMPLE_FILE)
        size = max(_MIN_DEVELOPMENT_SIZE, round(_DEVELOPMENT_FRACTION * self.subset_size))
        return sample[_sample_balanced_rows(sample, sample[COUNT].to_numpy(), size, self.seed)]

    def _predict_by_vote(self, subset: pl.DataFrame) -> list[_Predictions]:
        """Return the unweighted vote of the precedents that a prompt shows, and the router's weighted vote."""
        cases = self.ensemble.case_builder.build_cases(subset)
        unweighted_votes = np.array([np.mean([entry.attack_share for entry in case.precedents]) for case in cases])
        weighted_votes = np.array([case.vote for case in cases])
        return [
            _Predictions("vote of the shown precedents", unweighted_votes > MAJORITY_SHARE, unweighted_votes),
            _Predictions("precedent vote", weighted_votes > MAJORITY_SHARE, weighted_votes),
        ]

    def _run_strategy(
        self, llm: Llm, name: str, subset: pl.DataFrame, development_flows: pl.DataFrame
    ) -> list[_Predictions]:
        """Return the generated verdicts, the verdicts at a fitted threshold, or both, as the strategy specifies."""
        strategy = STRATEGIES[name]
        case_builder = self.ensemble.case_builder
        if not strategy.with_flags:
            rules = self.config.text_rules.model_copy(update={"flags": {}})
            case_builder = CaseBuilder.from_bundle(self.ensemble.model.bundle, rules)
        options = LlmOptions(strategy.mode, strategy.probability_source, templates=self.config.llm_options.templates)
        classifier = LlmClassifier(llm, options, case_builder)
        cases = case_builder.build_cases(subset)
        if strategy.fits_threshold:
            cases += case_builder.build_cases(development_flows, held_out=True)
        example_messages = classifier.prompt_builder.build_messages(classifier.prompt_builder.build_question(cases[0]))
        (self.output_directory / f"prompt-{name}.json").write_text(json.dumps(example_messages, indent=1))

        predictions = self._classify_with_checkpoint(name, classifier, cases)
        probabilities = np.array([prediction.probability for prediction in predictions])
        subset_probabilities, development_probabilities = np.split(probabilities, [subset.height])
        mean_seconds = float(np.mean([prediction.seconds for prediction in predictions if prediction.seconds] or 0))
        title = f"{llm.name}, {name}"
        rows = []
        if strategy.probability_source == "written":
            is_flagged = np.array([entry.generated_verdict == "attack" for entry in predictions[: subset.height]])
            rows.append(_Predictions(title, is_flagged, subset_probabilities, mean_seconds))
        if strategy.fits_threshold:
            is_attack = development_flows[ATTACK].to_numpy()
            threshold = find_best_threshold(development_probabilities, is_attack, compute_binary_f1)
            is_flagged = subset_probabilities > threshold
            rows.append(
                _Predictions(f"{title}, threshold {threshold:.6g}", is_flagged, subset_probabilities, mean_seconds)
            )
        return rows

    def _classify_with_checkpoint(self, name: str, classifier: LlmClassifier, cases: list[Case]) -> list[LlmPrediction]:
        """Return a prediction for each case. A failed call counts as benign.

        A large model takes hours, so each prediction is appended to a file from which a later run resumes.
        """
        questions = [classifier.prompt_builder.build_question(case) for case in cases]
        path = self.output_directory / f"answers-{name}-{classifier.fingerprint}.jsonl"
        predictions = _read_checkpoint(path)
        missing_indices = {question: index for index, question in enumerate(questions) if question not in predictions}
        if missing_indices:
            log.info("%s: asking %d questions, with %d answered before", name, len(missing_indices), len(predictions))
            classifier.run_startup_check()
        missing_cases = {index: cases[index] for index in missing_indices.values()}
        with path.open("a", buffering=1) as file:
            for index, prediction in classifier.classify_cases(missing_cases, name):
                predictions[questions[index]] = prediction
                entry = [questions[index], prediction.probability, prediction.seconds, prediction.generated_verdict]
                print(json.dumps(entry), file=file)
        if failure_count := sum(question not in predictions for question in questions):
            message = "%s: %d of %d flows have no answer and count as benign; run the command again to retry them"
            log.warning(message, name, failure_count, len(questions))
        return [predictions.get(question, LlmPrediction(probability=0)) for question in questions]

    def _write_predictions(self, subset: pl.DataFrame, predictions: list[_Predictions]) -> None:
        id_names = [name for name in (RECORD, "@flow_id", ATTACK, IS_NEW) if name in subset.columns]
        columns = [subset[name].alias(name.removeprefix("@")) for name in id_names]
        columns += [pl.Series(entry.name, entry.is_flagged) for entry in predictions]
        columns += [
            pl.Series(f"{entry.name}: p", entry.probabilities)
            for entry in predictions
            if entry.probabilities is not None
        ]
        pl.DataFrame(columns).write_ndjson(self.output_directory / "predictions.jsonl")

    def _write_results(
        self, subset: pl.DataFrame, full_scores: list[BinaryScores], subset_scores: list[BinaryScores]
    ) -> None:
        (self.output_directory / "grammar.gbnf").write_text(build_gbnf_grammar(REPLY_SCHEMA))
        results = {
            "format_version": FORMAT_VERSION,
            "model": self.ensemble.model.id,
            "seed": self.seed,
            "table_1": list(map(asdict, full_scores)),
            "table_2": list(map(asdict, subset_scores)),
            "records": subset[RECORD].to_list(),
        }
        (self.output_directory / "results.json").write_text(json.dumps(results, indent=1))


def _train_model(settings: FlowsToWordsSettings) -> Path:
    """Train a bundle without a hyperparameter search, and return its directory."""
    model_directory = settings.output_directory / "model"
    read_options = settings.read_options
    train(
        settings.training_paths,
        out=model_directory,
        trials=0,
        seed=settings.seed,
        label=read_options.label,
        benign=read_options.benign,
        mapping=read_options.mapping,
        timezone=read_options.timezone,
    )
    return model_directory


def _read_checkpoint(path: Path) -> dict[str, LlmPrediction]:
    """Return the predictions in `path` by question. A line is `[question, probability, seconds, verdict]`."""
    predictions = {}
    for line in path.read_text().splitlines() if path.exists() else []:
        try:
            question, *fields = json.loads(line)
            predictions[question] = LlmPrediction(*fields)
        except (ValueError, TypeError):
            continue  # truncated by an interruption, so the question is asked again
    return predictions


def _sample_balanced_rows(flows: pl.DataFrame, weights: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Return up to `size` sorted row indices, half of them attacks, by weighted sampling without replacement.

    For the same `seed`, a smaller sample is a subset of a larger one.
    """
    order = np.argsort(np.random.default_rng(seed).exponential(size=flows.height) / weights)
    is_attack = flows[ATTACK].to_numpy()[order]
    class_size = min(size // 2, is_attack.sum(), (~is_attack).sum())
    return np.sort(np.concatenate([order[is_attack][:class_size], order[~is_attack][:class_size]]))


def _score_predictions(flows: pl.DataFrame, predictions: list[_Predictions]) -> list[BinaryScores]:
    is_attack = flows[ATTACK].to_numpy()
    is_new = flows[IS_NEW].to_numpy()
    return [
        BinaryScores.from_predictions(entry.name, is_attack, entry.is_flagged, is_new, entry.seconds_per_flow)
        for entry in predictions
    ]
