"""`reproduce automl`."""

from flowsieve.experiments import automl, reproduce_automl
from flowsieve.trainer import TrainingSettings
from tests.trainer.flows import simulate_three_classes


def limit_tree_count(forest_class):
    return lambda **parameters: forest_class(**parameters | {"n_estimators": 5})


def test_reproduce_automl_prints_rows_of_both_tables(tmp_path, monkeypatch):
    small_forests = {name: limit_tree_count(forest_class) for name, forest_class in automl._FOREST_CLASSES.items()}
    monkeypatch.setattr(automl, "_FOREST_CLASSES", small_forests)
    simulate_three_classes(300, seed=3).write_csv(tmp_path / "flows.csv")
    output = reproduce_automl([tmp_path / "flows.csv"], TrainingSettings(trials=1))
    baselines = ["Plain LightGBM", "Plain random forest", "Plain extra trees", "Random search, 3", "TPE, 1", "TPE, 3"]
    ablations = [f"A{number}" for number in range(6)]
    for name in baselines + ablations:
        (line,) = (line for line in output.splitlines() if line.startswith(name))
        weighted_f1 = float(line.split()[-4].rstrip("%"))
        assert 50 < weighted_f1 <= 100
    assert "No LLM was given" in output
