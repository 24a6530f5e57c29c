"""Reproduction of the ISSA paper's Tables 3 and 4 (sections 4.3 and 4.4), under two protocols.

The paper pools its training and test files and splits them at random, and its class counts (section 4.2) suggest that
it balances first. Duplicates of test rows are then trained on, and the test set is partly synthetic. The leak-free
protocol uses the test file only for scoring.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from flowsieve.common import InputError
from flowsieve.experiments.holdout import WEIGHTED_SCORE_NAMES, HoldoutSplit, compute_weighted_scores
from flowsieve.flows.sources import InputPaths
from flowsieve.trainer import (
    EncodedExamples,
    TrainingRows,
    TrainingSettings,
    count_cpus,
    expand_duplicates,
    find_duplicate_groups,
)
from flowsieve.trainer.issa import (
    CLASSIFIER_TITLES,
    apply_smote_tomek,
    create_classifier,
    encode_rows,
    get_default_epoch_count,
    select_features,
)
from flowsieve.trainer.report import Table, format_percent, format_table

log = logging.getLogger(__name__)

_TASKS = ("binary", "multiclass")
_POOLED_TEST_DIVISOR = 5
"""One in this many pooled rows is a test row."""
_UNSW_NB15_ROW_COUNT = 175_341 + 82_332
_UNSW_NB15_MARKER_FEATURE = "ct_state_ttl"


@dataclass(frozen=True)
class _PaperTable:
    """One of the paper's result tables.

    Attributes:
        uses_issa: Whether the rows go through the swarm's selection and SMOTE-Tomek.
        published_f1: By task, in percent, in the order of CLASSIFIER_TITLES, on both official UNSW-NB15 files.
    """

    title: str
    uses_issa: bool
    published_f1: Mapping[str, Sequence[float]]


_PAPER_TABLES = (
    _PaperTable(
        title="Table 3: all features, no balancing",
        uses_issa=False,
        published_f1={"binary": (96.46, 96.28, 95.62, 94.14), "multiclass": (81.44, 81.49, 81.53, 79.02)},
    ),
    _PaperTable(
        title="Table 4: the swarm and SMOTE-Tomek",
        uses_issa=True,
        published_f1={"binary": (98.03, 98.09, 97.22, 94.35), "multiclass": (85.31, 85.19, 84.07, 81.90)},
    ),
)


@dataclass(frozen=True)
class _EncodedSplit:
    train_matrix: np.ndarray
    train_labels: np.ndarray
    test_matrix: np.ndarray
    test_labels: np.ndarray

    def score_classifier(self, name: str, seed: int) -> list[float]:
        """Fit the classifier `name` with the library's defaults, and return its WEIGHTED_SCORE_NAMES."""
        classifier = create_classifier(name, len(self.train_labels), seed, limit_size=False)
        classifier.fit(self.train_matrix, self.train_labels)
        return compute_weighted_scores(self.test_labels, classifier.predict(self.test_matrix))


def reproduce_issa(
    paths: InputPaths, settings: TrainingSettings, tasks: Sequence[str], classifier_names: Sequence[str]
) -> str:
    """Run the comparison, and return its tables as text. The paper's F1 is included if the data is the paper's.

    Args:
        paths: The labelled training flows.
        settings: Supplies the test file, the number of epochs, the seed and the read options.
        tasks: "binary" or "multiclass". If it is empty, every task that the data permits runs.
        classifier_names: Keys of CLASSIFIER_TITLES. If it is empty, all four run.
    """
    _validate_choices("--task", tasks, _TASKS)
    _validate_choices("--classifier", classifier_names, CLASSIFIER_TITLES)
    classifier_names = [name for name in CLASSIFIER_TITLES if name in classifier_names or not classifier_names]
    holdout = HoldoutSplit.from_files(paths, settings)
    if not tasks:
        tasks = _TASKS if len(holdout.classes) > 2 else ["binary"]
    tasks = [task for task in _TASKS if task in tasks]
    train_count = len(holdout.train)
    test_count = len(holdout.test_labels)
    paragraphs = [
        f"Pooled, as in the paper: all {train_count + test_count:,} flows are used for selection and "
        "balancing, and then split 80/20 at random.\n"
        f"Leak-free: {train_count:,} flows are used for everything, and {test_count:,} others only scored."
    ]
    for paper_table in _PAPER_TABLES:
        table = _reproduce_table(paper_table, holdout, settings, tasks, classifier_names)
        paragraphs.append(f"{paper_table.title}\n{format_table(table)}")
    return "\n\n".join(paragraphs)


def _validate_choices(option: str, values: Sequence[str], choices: Collection[str]) -> None:
    if unknown_values := set(values) - set(choices):
        raise InputError(f"{option} {min(unknown_values)!r} is not one of {', '.join(choices)}")


def _reproduce_table(
    paper_table: _PaperTable,
    holdout: HoldoutSplit,
    settings: TrainingSettings,
    tasks: Sequence[str],
    classifier_names: Sequence[str],
) -> Table:
    """Return a row for each task and classifier, with the scores under both protocols."""
    include_published = _is_paper_dataset(holdout)
    header = ["", "Pooled: features", *WEIGHTED_SCORE_NAMES, "Leak-free: features", *WEIGHTED_SCORE_NAMES]
    if include_published:
        header.append("Paper's F1")
    rows = []
    for task in tasks:
        log.info("%s: %s", paper_table.title, task)
        task_holdout = _to_binary_task(holdout) if task == "binary" else holdout
        splits = (
            _build_pooled_split(task_holdout, paper_table.uses_issa, settings),
            _build_leak_free_split(task_holdout, paper_table.uses_issa, settings),
        )
        with ThreadPoolExecutor(count_cpus()) as executor:
            futures_by_classifier = {
                name: [executor.submit(split.score_classifier, name, settings.seed) for split in splits]
                for name in classifier_names
            }
        for name, futures in futures_by_classifier.items():
            row = [f"{task}, {CLASSIFIER_TITLES[name].lower()}"]
            for split, future in zip(splits, futures, strict=True):
                row += [str(split.train_matrix.shape[1]), *(format_percent(score, 2) for score in future.result())]
            if include_published:
                row.append(f"{paper_table.published_f1[task][list(CLASSIFIER_TITLES).index(name)]:.2f}%")
            rows.append(row)
    return Table(header, rows)


def _is_paper_dataset(holdout: HoldoutSplit) -> bool:
    row_count = len(holdout.train) + len(holdout.test_labels)
    return row_count == _UNSW_NB15_ROW_COUNT and _UNSW_NB15_MARKER_FEATURE in holdout.train.features


def _build_pooled_split(holdout: HoldoutSplit, uses_issa: bool, settings: TrainingSettings) -> _EncodedSplit:
    """Preprocess the training and test rows together, and then split them at random."""
    matrix, y = expand_duplicates(_preprocess_rows(_concatenate_rows(holdout), uses_issa, settings))
    order = np.random.default_rng(settings.seed).permutation(len(y))
    test_indexes, train_indexes = np.split(order, [max(1, len(y) // _POOLED_TEST_DIVISOR)])
    return _EncodedSplit(matrix[train_indexes], y[train_indexes], matrix[test_indexes], y[test_indexes])


def _build_leak_free_split(holdout: HoldoutSplit, uses_issa: bool, settings: TrainingSettings) -> _EncodedSplit:
    """Preprocess the training rows, and only encode the test rows."""
    examples = _preprocess_rows(holdout.train, uses_issa, settings)
    matrix, y = expand_duplicates(examples)
    return _EncodedSplit(matrix, y, examples.plan.encode(holdout.test).matrix, holdout.test_labels)


def _preprocess_rows(rows: TrainingRows, uses_issa: bool, settings: TrainingSettings) -> EncodedExamples:
    if not uses_issa:
        return encode_rows(rows, list(rows.features))
    selection = select_features(rows, settings.epochs or get_default_epoch_count(rows), settings.seed)
    return apply_smote_tomek(encode_rows(rows, selection.feature_names), settings.seed)


def _concatenate_rows(holdout: HoldoutSplit) -> TrainingRows:
    features = holdout.train.features
    frame = pl.concat([part.select(list(features)) for part in (holdout.train.frame, holdout.test)])
    y = np.concatenate([holdout.train.y, holdout.test_labels])
    group_ids = find_duplicate_groups(frame, features)
    return TrainingRows(frame, features, tuple(holdout.classes), holdout.train.benign_index, y, group_ids)


def _to_binary_task(holdout: HoldoutSplit) -> HoldoutSplit:
    classes = ("Benign", "Attack")
    train = replace(holdout.train, classes=classes, benign_index=0, y=holdout.train.is_attack.astype(np.int32))
    test_labels = (holdout.test_labels != holdout.train.benign_index).astype(np.int32)
    return HoldoutSplit(train, holdout.test, test_labels, classes)
