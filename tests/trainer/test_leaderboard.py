"""`train --method all`."""

import flowsieve
from tests.trainer.flows import simulate_three_classes


def train_all_methods(directory, **settings):
    simulate_three_classes(1000, seed=1).write_csv(directory / "flows.csv")
    return flowsieve.train(directory / "flows.csv", out=directory / "model", method="all", **settings)


def test_leaderboard_ranks_methods_with_costs_and_selects_best(tmp_path):
    result = train_all_methods(tmp_path, trials=0, epochs=3)
    table_rows = [line.replace("%", "").split() for line in result.summary.splitlines() if " MB " in line]
    methods, weighted_f1s, macro_f1s, _, false_alarm_rates, _, microseconds, *_ = zip(*table_rows, strict=True)
    assert sorted(methods) == ["autodp", "automl", "issa"]
    objectives = [
        0.9 * float(weighted_f1) + 0.1 * float(macro_f1)
        for weighted_f1, macro_f1 in zip(weighted_f1s, macro_f1s, strict=True)
    ]
    assert objectives == sorted(objectives, reverse=True)
    assert max(map(float, false_alarm_rates)) <= 1
    assert min(map(float, microseconds)) > 0
    manifest = flowsieve.load(tmp_path / "model").manifest
    assert manifest.method == methods[0]
    assert f"{100 * manifest.training['validation']['weighted_f1']:.2f}" == weighted_f1s[0]
    assert "Leaderboard" in (tmp_path / "model/report.html").read_text()


def test_leaderboard_names_methods_skipped_after_deadline(tmp_path):
    summary = train_all_methods(tmp_path, time_budget=0.01).summary
    skip_notes = [line for line in summary.splitlines() if "was not run" in line]
    assert skip_notes == [f"{method} was not run, for lack of time." for method in ("issa", "automl")]
