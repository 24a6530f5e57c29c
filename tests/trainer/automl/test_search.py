"""The hyperparameter search: reproducibility, resumption, sharing, deadlines and interruption."""

import json
import signal
import subprocess
from types import SimpleNamespace

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

import flowsieve
from flowsieve.common import InputError
from flowsieve.trainer import TrainingClock
from flowsieve.trainer.automl import SearchProblem, TrialScore, open_study, run_search
from flowsieve.trainer.automl.candidate import select_candidate
from flowsieve.trainer.automl.search import find_clear_gains, select_best_trial
from tests.support import FLOWSIEVE_COMMAND, wait_until_equal
from tests.trainer.flows import simulate_three_classes

UUID_LENGTH = 36
"""A journal's worker id is the UUID of a process's storage, followed by a thread id."""


@pytest.fixture(scope="module")
def flows_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("search") / "flows.csv"
    simulate_three_classes(900, seed=3).write_csv(path)
    return path


def score_parabola(x):
    return TrialScore(-((x - 0.3) ** 2), cost=1)


def search_unit_interval(storage, trial_count, score_value=score_parabola, seed=0):
    """Maximize `score_value(x)` for `x` from 0 to 1, starting at 0.9, and return the finished trials."""
    problem = SearchProblem(
        suggest_parameters=lambda trial: {"x": trial.suggest_float("x", 0, 1)},
        score_trial=lambda _trial, parameters: score_value(parameters["x"]),
        initial_parameters={"x": 0.9},
    )
    with open_study(storage, "test") as study:
        return run_search(study, problem, trial_count, seed, TrainingClock())


def get_sampled_values(trials):
    return [trial.params["x"] for trial in trials]


def make_candidate(objective, binary_log_loss, split_count):
    validation = SimpleNamespace(objective=objective)
    return SimpleNamespace(validation=validation, binary_log_loss=binary_log_loss, split_count=split_count)


def count_scoring_processes(journal_path):
    """Return the number of processes that have written a trial's score to the journal at `journal_path`."""
    complete_lines = journal_path.read_text().split("\n")[:-1] if journal_path.exists() else []
    return len({entry["worker_id"][:UUID_LENGTH] for entry in map(json.loads, complete_lines) if entry.get("values")})


@pytest.mark.parametrize("storage_template", ["{}/journal", "sqlite:///{}/search.db"])
def test_search_resumes_with_same_trials_as_uninterrupted_run(tmp_path, storage_template):
    storage = storage_template.format(tmp_path)
    first_trials = search_unit_interval(storage, 4)
    resumed_trials = search_unit_interval(storage, 10)
    resumed_values = get_sampled_values(resumed_trials)
    assert resumed_values == get_sampled_values(search_unit_interval(None, 10))
    assert resumed_values != get_sampled_values(search_unit_interval(None, 10, seed=1))
    assert [trial.datetime_start for trial in resumed_trials[:4]] == [trial.datetime_start for trial in first_trials]
    assert resumed_values[0] == 0.9


@pytest.mark.parametrize(
    ("values", "expected_gain_indices", "expected_trial_count"),
    [
        ([0.9, 0.904, 0.8, 0.9], [], 4),
        ([1, 1, 1, 1], [], 4),
        ([0.9, 0.8, 0.91, 0.8, 0.912, 0.8], [2], 6),
        ([0.9, 0.91, 0.8, 0.92, 0.8, 0.93, 0.8, 0.94, 0.8, 0.95], [1, 3, 5, 7, 9], 10),
    ],
)
def test_search_stops_early_after_three_trials_without_clear_gain(values, expected_gain_indices, expected_trial_count):
    def score_trial(trial, _parameters):
        return TrialScore(values[trial.number], cost=1)

    with open_study(None, "test") as study:
        trials = run_search(study, SearchProblem(lambda _: {}, score_trial, stops_early=True), 10, 0, TrainingClock())
    assert len(trials) == expected_trial_count
    assert find_clear_gains(trials) == expected_gain_indices


def test_select_best_trial_breaks_ties_by_cost():
    def score_with_ties(x):
        return TrialScore(0.9 + x / 10_000 if x >= 0.2 else 0, cost=round(1000 * x))

    trials = search_unit_interval(None, 6, score_with_ties)
    values = get_sampled_values(trials)
    assert select_best_trial(trials).params["x"] == min(x for x in values if x >= 0.2) < max(values)


@pytest.mark.parametrize(
    ("objective", "binary_log_loss", "split_count", "replaces_default"),
    [
        (0.91, 0.1, 200, True),
        (0.9, 0.1, 50, True),
        (0.9001, 0.1, 200, False),
        (0.89, 0.1, 50, False),
        (0.91, 0.2, 50, False),
    ],
    ids=["better", "tied and cheaper", "tied and costlier", "worse", "higher log loss"],
)
def test_select_candidate_compares_objective_cost_and_loss(objective, binary_log_loss, split_count, replaces_default):
    default_model = make_candidate(0.9, 0.1, 100)
    tuned_model = make_candidate(objective, binary_log_loss, split_count)
    assert select_candidate([default_model, tuned_model]) is (tuned_model if replaces_default else default_model)


def test_storage_rejects_other_file_without_modifying_it(tmp_path):
    (tmp_path / "notes").write_text("my notes")
    with pytest.raises(InputError, match="not a search journal"):
        search_unit_interval(str(tmp_path / "notes"), 1)
    assert (tmp_path / "notes").read_text() == "my notes"


def test_storage_error_omits_password():
    with pytest.raises(InputError) as error_info:
        search_unit_interval("nodriver://user:secret@/db", 1)
    assert "secret" not in str(error_info.value)


def test_search_is_reproducible_for_same_seed_and_trial_count(flows_path, tmp_path):
    model_ids = [flowsieve.train(flows_path, tmp_path / "model", trials=3, seed=seed).model.id for seed in (7, 7, 8)]
    assert model_ids[0] == model_ids[1] != model_ids[2]


def test_search_is_shared_by_processes_and_sigint_writes_models(flows_path, tmp_path):
    journal_path = tmp_path / "journal"
    output_directories = [tmp_path / "first", tmp_path / "second"]
    command = [*FLOWSIEVE_COMMAND, "train", flows_path, "--trials", "5000", "--storage", journal_path, "--out"]
    processes = [subprocess.Popen([*command, path], stdout=subprocess.PIPE, text=True) for path in output_directories]

    def count_scoring_while_running():
        assert [process.poll() for process in processes] == [None, None]
        return count_scoring_processes(journal_path)

    try:
        wait_until_equal(count_scoring_while_running, 2, timeout=300)
        for process in processes:
            process.send_signal(signal.SIGINT)
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert all("search was interrupted" in output for output in outputs)
    assert all(flowsieve.load(path).operating_point.detection_rate > 0.5 for path in output_directories)
    assert len(optuna.get_all_study_names(JournalStorage(JournalFileBackend(str(journal_path))))) == 1


def test_time_budget_shortens_default_model(flows_path, tmp_path):
    result = flowsieve.train(flows_path, out=tmp_path / "model", time_budget=0.01, false_alarms=0.05)
    assert "Boosting was stopped after 5 rounds" in result.summary
    assert result.validation.metrics.detection_rate > 0.5
