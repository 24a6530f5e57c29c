"""The router with an LLM server: rate limits, and a calibration that version 0.1.0 stored."""

import json
import math
from collections import Counter
from pathlib import Path

import pytest

from flowsieve.kafka.consumer import ConsumerLoop
from flowsieve.llm import open_llm
from flowsieve.router import EnsembleConfig, Router, RouterSettings, VerdictEnsemble, format_router_summary
from flowsieve.router.calibration import CALIBRATION_FILE
from tests.http_server import build_response, respond_in_order, serve_http
from tests.support import produce_messages, read_records

RELEASED_CALIBRATION = Path(__file__).parent / "fixtures/calibration-0.1.0.json"


def build_completion(prompt_tokens=10):
    alternatives = [{"token": verdict, "logprob": math.log(0.5)} for verdict in ("attack", "benign")]
    logprobs = [{"token": '{"prediction":"', "logprob": 0}, {**alternatives[0], "top_logprobs": alternatives}]
    choice = {"message": {"content": '{"prediction":"attack","p_attack":0.5}'}, "logprobs": {"content": logprobs}}
    return build_response(body={"choices": [choice], "usage": {"prompt_tokens": prompt_tokens}})


@pytest.mark.parametrize("has_thinking_switch", [False, True])
def test_released_calibration_applies_unless_the_prompt_changed(model_directory, ensemble, has_thinking_switch):
    calibration = json.loads(RELEASED_CALIBRATION.read_text())
    (model_directory / CALIBRATION_FILE).write_text(json.dumps(calibration | {"model": ensemble.model.id}))

    def handle_request(request):
        is_switched = has_thinking_switch and "chat_template_kwargs" in (request.body or {})
        return build_completion(14 if is_switched else 10)

    with serve_http(handle_request) as server, open_llm(f"{server.url}/v1#model") as llm:
        calibrated_ensemble = VerdictEnsemble.load(model_directory, EnsembleConfig(llm))
    assert ("have not been calibrated" in calibrated_ensemble.status_message) == has_thinking_switch
    assert (calibrated_ensemble.classifier.threshold == calibration["llm"]["threshold"]) != has_thinking_switch


def test_backlog_outlasts_a_rate_limit_and_a_restart(bundle, messages, broker):
    flows = [messages[index % len(messages)] | {"id": f"copy-{index}"} for index in range(600)]
    produce_messages(broker, "borderline", [*map(json.dumps, flows), "not JSON"])

    def run_router(*responses):
        with serve_http(respond_in_order(*responses)) as server, open_llm(f"{server.url}/v1#model") as llm:
            router = Router(lambda: VerdictEnsemble.load(bundle, EnsembleConfig(llm)), [], RouterSettings())
            ConsumerLoop(router, broker).run(idle_timeout=0)
        return format_router_summary(router.monitor)

    summary = run_router(*[build_completion()] * 3, build_response(429, headers={"Retry-After": 900}))
    assert summary.startswith("600 judgments (600 still waiting for the LLM)") and "1 dead letter" in summary
    assert all(judgment["pending"] for judgment in read_records(broker, "judgments"))

    summary = run_router(build_completion())
    assert summary.startswith("600 judgments (") and "waiting" not in summary
    judgments = read_records(broker, "judgments")
    records = [(judgment["id"], judgment.get("revision"), "llm_verdict" in judgment) for judgment in judgments]
    assert Counter(records) == Counter((flow["id"], *state) for flow in flows for state in [(None, False), (2, True)])
