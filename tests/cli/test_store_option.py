"""The setting `store`, which `feedback` shares with the commands that write incidents."""

import pytest

from flowsieve.common import InputError, errors
from flowsieve.store import is_incident_store, read_marks
from tests.alerts.samples import make_burst, parse_json_lines, write_json_lines
from tests.cli.support import invoke_command


def test_feedback_file_in_settings_does_not_require_console_extra(tmp_path, monkeypatch):
    alerts = make_burst(40)
    alerts_path, feedback_path = tmp_path / "alerts.jsonl", tmp_path / "feedback.db"
    write_json_lines(alerts_path, alerts)
    environment = {"FLOWSIEVE_STORE": str(feedback_path)}
    (incident,) = parse_json_lines(invoke_command("incidents", alerts_path).stdout)
    invoke_command("feedback", "false", incident["id"], "--alerts", alerts_path, env=environment)

    with monkeypatch.context() as patch:
        patch.setattr(errors, "find_spec", lambda _: None)
        result = invoke_command("incidents", alerts_path, env=environment)
        assert parse_json_lines(result.stdout) == [incident]
        assert "incidents are not stored" in result.stderr
        with pytest.raises(InputError, match='"console" extra'):
            invoke_command("incidents", alerts_path, "--store", feedback_path)
        with pytest.raises(InputError, match='"console" extra'):
            invoke_command("incidents", alerts_path, env={"FLOWSIEVE_STORE": str(tmp_path / "absent.db")})

    invoke_command("incidents", alerts_path, env=environment)
    assert is_incident_store(feedback_path)
    assert len(list(read_marks(feedback_path))) == len(alerts)


@pytest.mark.parametrize("location", ["host=db password=secret", "user:secret@db/flowsieve", "postgres:/u:secret@db"])
@pytest.mark.parametrize("arguments", [("incidents", "--store"), ("route", "model", "--feedback")])
def test_settings_mask_password_in_invalid_location(arguments, location):
    result = invoke_command("settings", "--", *arguments, location, "--bootstrap", "127.0.0.1:9092")
    assert "secret" not in result.stdout
