"""The swarm's equations, its fitness against scikit-learn, SMOTE-Tomek, and the four classifiers."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import flowsieve
from flowsieve.cli.reproduce.issa import run_command
from flowsieve.flows.dataset import read_dataset
from flowsieve.trainer import TrainingRows
from flowsieve.trainer.issa import apply_smote_tomek, create_classifier, encode_rows
from flowsieve.trainer.issa.fitness import KnnFitness
from flowsieve.trainer.issa.selection import refine_by_gain
from flowsieve.trainer.issa.swarm import compute_step_size, run_swarm, to_feature_masks
from tests.trainer.flows import simulate_three_classes


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dataset")
    simulate_three_classes(600, seed=1).write_csv(directory / "train.csv")
    simulate_three_classes(300, seed=2).write_csv(directory / "test.csv")
    return directory


def test_step_size_decays_from_two():
    assert [compute_step_size(epoch, 100) for epoch in (0, 25, 50)] == pytest.approx([2, 2 / math.e, 2 / math.e**4])


def test_feature_mask_uses_threshold_and_is_never_empty():
    assert to_feature_masks(np.array([[0.5, 0.49, 0.9], [0.1, 0.3, 0.2]])).tolist() == [[1, 0, 1], [0, 1, 0]]


def test_swarm_finds_optimal_mask_with_non_increasing_fitness():
    optimal_mask = np.arange(10) % 3 == 0
    result = run_swarm(lambda masks: (masks != optimal_mask).mean(axis=1), feature_count=10, epoch_count=100, seed=0)
    assert (result.best_mask == optimal_mask).all()
    assert len(result.fitness_curve) == 101
    assert result.fitness_curve[0] > 0
    assert result.fitness_curve == sorted(result.fitness_curve, reverse=True)


def test_swarm_stops_when_callback_returns_false():
    result = run_swarm(lambda masks: masks.mean(axis=1), 10, 100, seed=0, should_continue=lambda epoch: epoch < 4)
    assert len(result.fitness_curve) == 4


def test_fitness_matches_sklearn_and_caches_masks():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=500)
    matrix = rng.normal(y, 1.5, (8, 500)).T
    fold_ids = np.arange(500) % 5
    mask = np.arange(8) < 2
    accuracy = cross_val_score(KNeighborsClassifier(5), matrix[:, mask], y, cv=PredefinedSplit(fold_ids)).mean()
    expected = 0.99 * (1 - accuracy) + 0.01 * 2 / 8
    with ThreadPoolExecutor(1) as executor:
        fitness = KnnFitness(matrix, y, fold_ids, executor)
        assert fitness(np.array([mask, mask])) == pytest.approx([expected, expected])
    assert fitness.evaluated_mask_count == 1


def test_high_gain_features_include_signal_and_exclude_noise():
    frame = pl.DataFrame(np.random.default_rng(0).random((2000, 4)), ["first", "second", "noise", "more_noise"])
    y = ((frame["first"] > 0.4) & (frame["second"] > 0.4)).to_numpy().astype(np.int32)
    rows = TrainingRows(frame, dict.fromkeys(frame.columns, "number"), ("a", "b"), 0, y, np.arange(2000))
    assert refine_by_gain(rows, ["first", "noise"], sample_size=2000, seed=0) == ["first", "noise", "second"]


def test_high_gain_features_replace_noise_in_a_full_set():
    frame = pl.DataFrame(np.random.default_rng(0).random((1000, 12)), ["attack", "kind", *"abcdefghij"])
    y = np.select([frame["attack"].to_numpy() < 0.5, frame["kind"].to_numpy() < 0.5], [0, 1], 2).astype(np.int32)
    rows = TrainingRows(frame, dict.fromkeys(frame.columns, "number"), ("a", "b", "c"), 0, y, np.arange(1000))
    names = refine_by_gain(rows, list("abcdefghij"), sample_size=1000, seed=0)
    assert len(names) == 10
    assert set(names[-2:]) == {"attack", "kind"}


def test_smote_tomek_partially_balances_without_new_categories(simulated):
    rows = TrainingRows.from_dataset(read_dataset([simulated / "train.csv"]))
    original = encode_rows(rows, ["proto", "sbytes", "dur"])
    balanced = apply_smote_tomek(original, seed=0)
    max_count = original.class_counts.max()
    rarest_class = original.class_counts.argmin()
    assert original.class_counts[rarest_class] < 0.1 * max_count
    assert 0.1 * max_count < balanced.class_counts[rarest_class] <= math.ceil(0.15 * max_count)
    assert 0.9 * max_count < balanced.class_counts.max() < max_count
    assert set(balanced.matrix[:, 0]) <= set(original.matrix[:, 0])


def test_smote_tomek_equalizes_two_classes(data):
    rows = TrainingRows.from_dataset(read_dataset([data / "iotid20/sample.csv"]))
    benign_count, attack_count = apply_smote_tomek(encode_rows(rows, list(rows.features)[:5]), seed=0).class_counts
    assert benign_count == attack_count > 10 * rows.class_counts.min()


@pytest.mark.parametrize(
    ("classifier", "task"),
    [("extra-trees", "multiclass"), ("tree", "multiclass"), ("boosting", "binary"), ("best", "multiclass")],
)
def test_train_with_each_classifier_detects_attacks(dataset_directory, tmp_path, classifier, task):
    result = flowsieve.train(
        dataset_directory / "train.csv",
        out=tmp_path / "model",
        method="issa",
        test=dataset_directory / "test.csv",
        classifier=classifier,
        task=task,
        epochs=3,
        false_alarms=0.1,  # a single tree of 600 rows has few distinct scores
    )
    assert (len(result.model.classes) == 2) == (task == "binary")
    assert result.test.metrics.detection_rate > 0.7
    assert ("best of the 4 classifiers" in result.summary) == (classifier == "best")
    assert "Fitness (lower is better)" in (tmp_path / "model" / "report.html").read_text()


def test_forest_respects_leaf_limit_on_random_labels():
    rng = np.random.default_rng(0)
    forest = create_classifier("forest", row_count=3000, seed=0).set_params(n_estimators=2)
    forest.fit(rng.random((3000, 2)), rng.integers(2, size=3000))
    assert [tree.get_n_leaves() for tree in forest.estimators_] == [256, 256]


def test_reproduce_prints_both_protocols_for_each_table_and_task(dataset_directory, capsys):
    run_command([str(dataset_directory / "train.csv")], dataset_directory / "test.csv", classifier=["tree"], epochs=2)
    output = capsys.readouterr().out
    rows = [line.split()[3:] for line in output.splitlines() if "decision tree" in line]
    feature_count_columns = (0, 5)
    f1_columns = (4, 9)
    assert "all 900 flows" in output
    assert "Paper's" not in output
    assert [len(row) for row in rows] == [10] * 4
    assert all(int(row[column]) < int(rows[0][column]) for row in rows[2:] for column in feature_count_columns)
    assert all(70 < float(row[column].rstrip("%")) <= 100 for row in rows for column in f1_columns)
