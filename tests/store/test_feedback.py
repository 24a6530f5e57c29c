"""The feedback store, and training on its marks."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import polars as pl
import pytest

import flowsieve
from flowsieve.common import InputError
from flowsieve.flows import ATTACK, LABEL, Dataset
from flowsieve.model import SAMPLE_FILE
from flowsieve.store import create_mark, delete_marks, read_marks, save_marks, select_marked_flows, set_triage_state
from flowsieve.trainer import TrainingSettings
from flowsieve.trainer.exclusion.rules import load_exclusion_rules
from flowsieve.trainer.feedback import add_feedback
from tests.alerts.samples import aggregate_records, make_alert, make_burst, parse_json_lines, write_json_lines
from tests.store.support import store_records
from tests.support import capture_cli

FEATURES = {"rate": "number", "state": "category"}


@pytest.fixture
def store_path(tmp_path):
    return tmp_path / "feedback.db"


def mark_alerts(store_path, alerts, is_attack=False, category=None):
    save_marks(store_path, [create_mark(alert, None, is_attack, category, None) for alert in alerts])


def make_dataset():
    columns = {"rate": [1.0, 3.0], "state": "open", "size": 9.0, LABEL: ["Normal", "DoS"], ATTACK: [False, True]}
    return Dataset(pl.concat([pl.DataFrame(columns)] * 500), FEATURES | {"size": "number"}, "Normal", "csv")


def test_command_creates_and_lists_marks(store_path, tmp_path):
    write_json_lines(tmp_path / "alerts", [*make_burst(3), make_alert("one", src_ip="::2")])
    incident_id = aggregate_records(make_burst(3))[0]["id"]
    capture_cli("feedback", "true", incident_id, "one", "--alerts", "alerts", "--category", "Worm", cwd=tmp_path)
    assert [mark.incident for mark in read_marks(store_path)] == [incident_id] * 3 + [None]
    assert delete_marks(store_path, [incident_id]) == 3
    (mark,) = parse_json_lines(capture_cli("feedback", "list", cwd=tmp_path).stdout)
    assert (mark["alert"], mark["attack"], mark["category"]) == ("one", True, "Worm")
    assert mark["flow"] == make_alert(1)["flow"]


def test_select_marked_flows_returns_latest_complete_marks(store_path):
    mark_alerts(store_path, make_burst(2), is_attack=True)
    mark_alerts(store_path, [make_burst(2)[1], make_alert("x", flow={"other": 1})])
    rows = select_marked_flows(read_marks(store_path), FEATURES, "Normal").rows()
    assert rows == [(3.0, "open", "Scan", True), (3.0, "open", "Normal", False)]


def test_store_supports_concurrent_writers(store_path):
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(lambda alert: mark_alerts(store_path, [alert]), make_burst(16)))
    assert len(read_marks(store_path)) == 16


def test_store_rejects_other_file_without_changing_it(store_path):
    store_path.write_text("some notes\n" * 20)
    with pytest.raises(InputError, match="Cannot use"):
        mark_alerts(store_path, make_burst(1))
    assert store_path.read_text() == "some notes\n" * 20


def test_store_rejects_newer_format_version(store_path):
    mark_alerts(store_path, make_burst(1))
    with closing(sqlite3.connect(store_path)) as connection:
        connection.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match="newer"):
        read_marks(store_path)


def test_add_feedback_keeps_only_features_of_marks(store_path):
    mark_alerts(store_path, make_burst(30))
    mark_alerts(store_path, [make_alert("true")], is_attack=True, category="dos")
    dataset = add_feedback(make_dataset(), store_path).dataset
    assert dataset.features == FEATURES
    assert dataset.frame.null_count().sum_horizontal().item() == 0
    assert dataset.frame[LABEL][1000:1031].to_list() == ["Normal"] * 30 + ["DoS"]
    assert 1100 <= dataset.frame.height <= 1131
    assert "without them: size" in dataset.notes[1]


def test_add_feedback_excludes_false_alarm_similar_to_attacks(store_path):
    similar_alert = make_alert("alike", flow={"rate": 3.1, "state": "open"})
    mark_alerts(store_path, [similar_alert, make_alert("unlike", flow={"rate": 30, "state": None})])
    dataset = add_feedback(make_dataset(), store_path).dataset
    assert set(dataset.frame["rate"][1000:]) == {30}
    assert "left out, such as alike" in dataset.notes[-1]


def test_add_feedback_keeps_true_attacks_out_of_baseline(store_path):
    mark_alerts(store_path, [make_alert(1, flow={"rate": 7})])
    mark_alerts(store_path, [make_alert(2, flow={"rate": 8})], is_attack=True)
    unlabelled_dataset = replace(make_dataset(), frame=make_dataset().frame.drop(LABEL, ATTACK))
    result = add_feedback(unlabelled_dataset, store_path)
    assert set(result.dataset.frame["rate"]) == {1, 3, 7}
    assert result.baseline_marks.attacks["rate"].to_list() == [8]


def test_add_feedback_rejects_marks_with_other_features(store_path):
    mark_alerts(store_path, [make_alert(1, flow={"flow.duration": 1})])
    with pytest.raises(InputError, match="--features flow"):
        add_feedback(make_dataset(), store_path)


def test_retraining_suppresses_traffic_similar_to_false_alarms(bundle, simulated, store_path, tmp_path):
    """The marked traffic is a backup job that differs from one attack class only in its duration."""
    original_model = flowsieve.load(bundle)
    flows = pl.read_csv(simulated / "test.csv")
    original_scores = original_model.score(flows)
    backups = flows.filter(original_scores["category"] == "DoS").with_columns(dur=5000.0 + pl.int_range(pl.len()) % 7)
    backups = backups.filter(original_model.score(backups)["verdict"] == "attack")
    backups.head(40).write_csv(tmp_path / "marked.csv")
    mark_alerts(store_path, parse_json_lines(capture_cli("score", bundle, tmp_path / "marked.csv").stdout))
    new_model = flowsieve.train(simulated / "train.csv", out=tmp_path / "model", trials=0, feedback=store_path).model
    assert backups.height > 80
    assert (new_model.score(backups[40:])["verdict"] == "attack").mean() < 0.2
    assert (new_model.score(flows)["verdict"] == original_scores["verdict"]).mean() > 0.95
    assert new_model.bundle.read_table(SAMPLE_FILE)["dur"].max() < 5000  # the rows that set the threshold
    assert "40 false alarms and 0 attacks" in (tmp_path / "model" / "report.html").read_text()


def test_training_reads_marks_and_incidents_of_a_store(store, store_location):
    dismissed, confirmed = (store_records(store, make_burst(40, source))[0] for source in ("192.0.2.1", "192.0.2.2"))
    set_triage_state(store, [dismissed.id], "false_positive", None, "analyst")
    set_triage_state(store, [confirmed.id], "resolved", None, "analyst")
    settings = TrainingSettings.from_options(feedback=store_location, exclude_incidents=[store_location, dismissed])
    assert store_location not in repr(settings)
    assert load_exclusion_rules(settings).categories_by_source.keys() == {"192.0.2.2"}
    assert [mark.incident for mark in add_feedback(make_dataset(), settings.feedback).marks] == [dismissed.id] * 40


def test_training_error_does_not_repeat_the_url(postgres_url):
    with pytest.raises(InputError, match=r"^The feedback store postgresql://\.\.\. holds no marks$"):
        add_feedback(make_dataset(), postgres_url)
