"""The `triage` command, and `feedback` on an incident store."""

import getpass
import subprocess
import sys

import pytest

from flowsieve.common import InputError
from flowsieve.records import get_current_timestamp
from flowsieve.store import (
    StoreUnavailableError,
    get_incident,
    is_incident_store,
    list_history,
    list_silences,
    read_marks,
)
from tests.alerts.samples import make_alert, make_burst, make_finding, parse_json_lines, write_json_lines
from tests.cli.support import invoke_command
from tests.store.support import HOUR, store_records

UNKNOWN_ID = "inc-0123456789abcdef"


@pytest.fixture
def incident_ids(store):
    """The ids of an incident from 40 alerts and of one from a finding."""
    (scan,) = store_records(store, make_burst(40))
    (beacon,) = store_records(store, [make_finding(1, src_ip="10.0.0.7")])
    return scan.id, beacon.id


@pytest.fixture
def run_on_store(store_location):
    return lambda *arguments: invoke_command(*arguments, "--store", store_location)


def get_states(store, incident_ids):
    return [get_incident(store, incident_id).state for incident_id in incident_ids]


def test_each_action_sets_its_state_on_all_ids(store, run_on_store, incident_ids):
    actions = ["acknowledge", "resolve", "reopen", "false-positive", "undo"]
    expected_states = ["acknowledged", "resolved", "new", "false_positive", "new"]
    for action, state in zip(actions, expected_states, strict=True):
        output = run_on_store("triage", action, *incident_ids, "-m", f"because {action}").stdout
        assert get_states(store, incident_ids) == [state, state]
        assert output.count(f"  {state.replace('_', ' ')}  ") == 2
    run_on_store("triage", "comment", *incident_ids, "--comment", "two\nlines \x1b[2J", "--author", "night shift")
    events = parse_json_lines(run_on_store("triage", "history", incident_ids[1], "--json").stdout)
    assert [event["state"] for event in events] == [*expected_states, "new"]
    assert [event["author"] for event in events] == [getpass.getuser()] * 5 + ["night shift"]
    lines = run_on_store("triage", "history", incident_ids[0]).stdout.splitlines()
    assert lines[0] == f"{incident_ids[0]}: 6 events"
    assert lines[2].endswith("because acknowledge") and lines[-1].endswith(r"two\nlines \x1b[2J")


def test_silence_is_listed_until_it_is_undone(store, run_on_store, incident_ids):
    start_time = get_current_timestamp()
    run_on_store("triage", "silence", incident_ids[0], "--for", "2h")
    assert start_time + 2 * HOUR <= list_silences(store)[0].until <= get_current_timestamp() + 2 * HOUR
    output = run_on_store("triage", "silence", incident_ids[1], "--until", "2999-01-31", "-m", "updater").stdout
    assert "silenced until 2999-01-31 00:00:00 UTC" in output
    run_on_store("triage", "undo", incident_ids[0])
    _, line = run_on_store("triage", "silences").stdout.splitlines()
    assert line.split()[:5] == [incident_ids[1], "10.0.0.7", "Beacon", "default", "2999-01-31"]
    (silence,) = parse_json_lines(run_on_store("triage", "silences", "--json").stdout)
    assert silence["comment"] == "updater"


@pytest.mark.parametrize(
    "arguments", [["triage", "resolve"], ["triage", "comment", "-m", "text"], ["feedback", "false"]], ids=str
)
def test_unknown_id_changes_nothing(store, store_location, run_on_store, incident_ids, arguments):
    with pytest.raises(InputError, match=UNKNOWN_ID):
        run_on_store(*arguments, incident_ids[0], UNKNOWN_ID)
    assert list_history(store, incident_ids[0]) == read_marks(store_location) == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["resolve"], "needs the id"),
        (["silences", "x"], "takes no id"),
        (["comment", "x"], "--comment TEXT"),
        (["history", "x", "-m", "text"], "takes no --comment"),
        (["silence", "x"], "exactly one of"),
        (["silence", "x", "--for", "1d", "--until", "2999-01-01"], "exactly one of"),
        (["silence", "x", "--until", "02/03/2999"], "ambiguous"),
        (["resolve", "x", "--for", "1d"], "does not take them"),
        (["resolve", "x"], "--store FILE"),
        (["resolve", "x", "--store", "absent.db"], "no store at absent.db"),
    ],
)
def test_invalid_arguments_name_the_cause(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=cause):
        invoke_command("triage", *arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("undo_action", ["forget", "true"])
def test_false_feedback_is_a_false_positive_until_undone(
    store, store_location, run_on_store, incident_ids, undo_action
):
    run_on_store("feedback", "false", *incident_ids, "--comment", "NTP", "--flows", 25)
    assert get_states(store, incident_ids) == ["false_positive"] * 2
    assert list_history(store, incident_ids[1])[0].comment == "NTP"
    marks = parse_json_lines(run_on_store("feedback", "list").stdout)
    assert [(mark["incident"], mark["attack"]) for mark in marks] == [(incident_ids[0], False)] * 25
    run_on_store("feedback", undo_action, *incident_ids)
    assert get_states(store, incident_ids) == ["new"] * 2
    assert [mark.attack for mark in read_marks(store_location)] == ([True] * 40 if undo_action == "true" else [])


def test_feedback_on_alerts_leaves_the_incident_alone(store, store_location, run_on_store, incident_ids, tmp_path):
    stored_id = make_burst(1)[0]["id"]
    alerts_path = write_json_lines(tmp_path / "alerts", [make_alert("unstored")])
    run_on_store("feedback", "false", stored_id, "unstored", "--alerts", alerts_path)
    assert [mark.alert for mark in read_marks(store_location)] == [stored_id, "unstored"]
    assert get_states(store, incident_ids) == ["new", "new"]
    with pytest.raises(InputError, match=f"no mark on '{incident_ids[1]}'"):
        run_on_store("feedback", "forget", stored_id, incident_ids[1])
    with pytest.raises(InputError, match="no model to correct"):
        run_on_store("feedback", "true", incident_ids[1])
    assert "Removed 1 mark" in run_on_store("feedback", "forget", stored_id, stored_id).stderr
    assert [mark.alert for mark in read_marks(store_location)] == ["unstored"]


def test_feedback_file_needs_no_extra_and_is_never_migrated(tmp_path):
    write_json_lines(tmp_path / "alerts", [make_alert("one"), make_alert("two")])
    script = """if True:
        import sys
        sys.modules.update(sqlalchemy=None, alembic=None, psycopg=None)
        from flowsieve.cli import create_app
        from flowsieve.router import FeedbackSource
        for line in "feedback false one two --alerts alerts", "feedback forget two", "lookup 10.0.0.1 --alerts alerts":
            create_app()(line.split(), standalone_mode=False)
        assert len(FeedbackSource("feedback.db").read_marks()) == 1
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    for arguments in ["lookup"], ["triage", "silences"]:
        with pytest.raises(InputError, match="not an incident store"):
            invoke_command(*arguments, "--store", tmp_path / "feedback.db")
    assert not is_incident_store(tmp_path / "feedback.db")


@pytest.mark.parametrize("arguments", [["lookup"], ["triage", "silences"], ["feedback", "list"]], ids=str)
def test_error_has_no_password(arguments, tmp_path):
    url = f"postgresql://analyst:hunter2@/incidents?host={tmp_path}"  # a socket directory without a server
    with pytest.raises(StoreUnavailableError) as caught:
        invoke_command(*arguments, "--store", url)
    assert "analyst" in str(caught.value) and "hunter2" not in str(caught.value)
