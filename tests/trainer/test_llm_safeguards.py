"""A slow or poor LLM: calls end with the clock, and a proposal must validate as well as the model without it."""

import re
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from flowsieve.llm import LlmError
from flowsieve.trainer import TrainingClock
from flowsieve.trainer.training_llm import open_training_llm
from flowsieve.trainer.validation import compare_llm_model
from tests.http_server import build_response, serve_http, trickle_body

MESSAGES = [{"role": "user", "content": "Hello"}]


class ManualClock(TrainingClock):
    """A clock whose deadline passes when the test sets `deadline_event`."""

    deadline_event: threading.Event

    @property
    def remaining_seconds(self):
        return 0 if self.deadline_event.is_set() else 1000


@pytest.mark.parametrize(("event_name", "message"), [("interrupt_event", "Ctrl-C"), ("deadline_event", "time-budget")])
def test_call_in_progress_ends_when_clock_expires(monkeypatch, event_name, message):
    monkeypatch.setattr(ManualClock, "deadline_event", threading.Event(), raising=False)
    clock = ManualClock()

    def expire_clock_and_hang(request):
        if request.method != "POST":
            return build_response(404)
        getattr(clock, event_name).set()
        return trickle_body()

    with serve_http(expire_clock_and_hang) as server, open_training_llm(f"{server.url}/v1#m", clock, 1, 1000) as llm:
        assert llm.is_available
        with pytest.raises(LlmError, match=message):
            llm.generate_reply(MESSAGES, None, max_tokens=10, seed=0)
        assert not llm.is_available


@pytest.mark.parametrize(
    ("objective", "true_class_probability", "expected_note"),
    [
        (0.91, 0.9, "was used: on the full folds its objective is 91.00%, against 90.00%"),
        (0.9, 0.9, "was used"),
        (0.8999, 0.99, "was not used"),
        (0.91, 0.8, "was not used.* but its log loss"),
    ],
)
def test_compare_llm_model_requires_objective_and_log_loss(objective, true_class_probability, expected_note):
    def make_validation(objective, probability):
        return SimpleNamespace(objective=objective, probabilities=np.array([[probability, 1 - probability]]))

    rows = SimpleNamespace(benign_index=0, is_attack=np.array([False]))
    llm_validation = make_validation(objective, true_class_probability)
    is_accepted, note = compare_llm_model(llm_validation, make_validation(0.9, 0.9), rows)
    assert re.search(expected_note, note)
    assert is_accepted == ("not" not in expected_note)
