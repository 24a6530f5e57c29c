"""Stubs of the documented behavior of hosted and GPU servers, which the tests cannot run."""

import math
import re
import time

import pytest

from flowsieve.common import FlowsieveError
from flowsieve.llm import LlmError, open_llm
from tests.http_server import build_response, respond_in_order, serve_http, trickle_body, trickle_headers

QUESTION = [{"role": "user", "content": "Is this an attack?"}]
VERDICTS = ["attack", "benign"]
ANSWER = '{"prediction":"attack"}'
REASONING = 'A draft: {"prediction":"benign"}\n'
REASONING_TOKEN_COUNT = 700


def build_logprobs(text):
    """Return log-probabilities in which each written verdict has the probability 0.75."""
    return [
        {
            "token": token,
            "logprob": math.log(0.75),
            "top_logprobs": [{"token": other, "logprob": math.log(0.25)} for other in VERDICTS if other != token],
        }
        for token in re.split("(attack|benign)", text)
    ]


def build_completion(content=ANSWER, finish_reason="stop", usage=None, generated_text=ANSWER, **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    choice["logprobs"] = {"content": build_logprobs(generated_text)}
    return build_response(body={"choices": [choice], "usage": usage})


def build_rejection(message, status=400):
    return build_response(status, {"error": {"message": message}})


def serve_chat(handle_request, base_path="/v1"):
    def route_request(request):
        if request.path == f"{base_path}/chat/completions":
            return handle_request(request.body)
        is_model_list = request.path == f"{base_path}/models"
        return build_response(body={"data": [{"id": "model"}]}) if is_model_list else build_response(403)

    return serve_http(route_request)


def create_openai_handler(efforts):
    """Return a reasoning model that accepts `efforts`, and sampling parameters only with the effort "none"."""

    def handle_request(body):
        if "chat_template_kwargs" in body:
            return build_rejection("Unknown parameter: 'chat_template_kwargs'.")
        if "max_tokens" in body:
            return build_rejection("'max_tokens' is unsupported for this model; use 'max_completion_tokens'.")
        effort = body.get("reasoning_effort", "medium")
        if effort not in efforts:
            return build_rejection(f"'reasoning_effort' does not support '{effort}'.")
        if effort == "none":
            return build_completion()
        if "temperature" in body:
            return build_rejection("'temperature' supports only its default.")
        if "logprobs" in body:
            return build_rejection("This model gives no logprobs.", 403)
        usage = {"completion_tokens_details": {"reasoning_tokens": REASONING_TOKEN_COUNT}}
        has_enough_tokens = body["max_completion_tokens"] > REASONING_TOKEN_COUNT
        return build_completion(usage=usage) if has_enough_tokens else build_completion("", "length", usage)

    return handle_request


def test_openai_keeps_temperature_and_logprobs_with_reasoning_off():
    with serve_chat(create_openai_handler(["none", "low", "medium"])) as server, open_llm(server.url) as llm:
        assert llm.score_choices(QUESTION, VERDICTS) == pytest.approx([0.75, 0.25])
        server.requests.clear()
        assert llm.generate(QUESTION, max_tokens=50).text == ANSWER
        (request,) = server.requests
        assert (request.body["temperature"], request.body["max_completion_tokens"]) == (0, 50)
        assert llm.fingerprint == "chat API model without reasoning"


def test_openai_uses_lowest_effort_if_reasoning_is_mandatory():
    with serve_chat(create_openai_handler(["low", "medium"])) as server, open_llm(server.url) as llm:
        assert llm.generate(QUESTION, max_tokens=50).text == ANSWER
        assert server.requests[-1].body["reasoning_effort"] == "low"
        with pytest.raises(LlmError, match="no log-probabilities"):
            llm.score_choices(QUESTION, VERDICTS)


@pytest.mark.parametrize("base_path", ["/v1beta/openai", "/v1/account/gateway", "/openai"])
def test_openai_accepts_any_base_path_and_omits_unknown_fields(base_path):
    def handle_request(body):
        if unknown_names := body.keys() & {"seed", "chat_template_kwargs"}:
            return build_rejection(" ".join(f'Unknown name "{name}".' for name in unknown_names))
        if body.get("reasoning_effort") == "none":
            return build_completion()
        usage = {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 9 + body["max_tokens"]}
        return build_completion('{"pre', "length", usage)

    with serve_chat(handle_request, base_path) as server, open_llm(f"{server.url}{base_path}/") as llm:
        assert llm.generate(QUESTION).text == ANSWER


@pytest.mark.parametrize("reasoning_field", ["reasoning", "reasoning_content", None])
def test_score_choices_reads_the_verdict_after_reasoning(reasoning_field):
    def handle_request(body):
        if body["max_tokens"] > 2000:
            return build_rejection("'max_tokens' or 'max_completion_tokens' exceeds the context length")
        has_enough_tokens = body["max_tokens"] > REASONING_TOKEN_COUNT
        text = f"<think>{REASONING}" + (f"</think>\n{ANSWER}" if has_enough_tokens else "")
        message = {"content": text}
        if reasoning_field:
            message = {"content": ANSWER if has_enough_tokens else None, reasoning_field: REASONING}
        return build_completion(finish_reason="stop" if has_enough_tokens else "length", generated_text=text, **message)

    with serve_chat(handle_request) as server, open_llm(server.url) as llm:
        assert llm.score_choices(QUESTION, VERDICTS) == pytest.approx([0.75, 0.25])
        assert llm.generate(QUESTION, {"type": "object", "properties": {}}).value == {"prediction": "attack"}


def test_score_choices_ignores_a_draft_in_unfinished_reasoning():
    response = build_completion(None, "length", generated_text=REASONING, reasoning=REASONING)
    with serve_chat(lambda _: response) as server, open_llm(server.url) as llm, pytest.raises(LlmError) as caught:
        llm.score_choices(QUESTION, VERDICTS)
    assert caught.value.cause == "cut_off"


def test_fingerprint_is_unchanged_by_an_unexplained_rejection():
    def handle_request(body):
        return build_rejection("Bad request", 422) if "chat_template_kwargs" in body else build_completion()

    with serve_chat(handle_request) as server, open_llm(server.url) as llm:
        assert llm.generate(QUESTION).text == ANSWER
        assert llm.fingerprint == "chat API model"


def test_openai_keeps_reasoning_off_after_a_rejected_prompt():
    handle_request = respond_in_order(build_completion(), build_rejection("Bad request"), build_completion())
    with serve_chat(handle_request) as server, open_llm(server.url) as llm:
        llm.generate(QUESTION)
        with pytest.raises(LlmError, match="refused"):
            llm.generate(QUESTION)
        llm.generate(QUESTION)
    assert server.requests[-1].body["chat_template_kwargs"]["enable_thinking"] is False


def test_ollama_adds_tokens_if_the_model_ignores_think_false():
    def handle_request(request):
        if request.method == "GET":
            return build_response(body={"models": [{"name": "model", "digest": "abc"}]})
        has_enough_tokens = request.body["options"]["num_predict"] > REASONING_TOKEN_COUNT
        reply = {"message": {"thinking": REASONING, "content": ANSWER if has_enough_tokens else ""}}
        reply |= {
            "done_reason": "stop" if has_enough_tokens else "length",
            "logprobs": build_logprobs(REASONING + ANSWER),
        }
        return build_response(body=reply)

    with serve_http(handle_request) as server, open_llm(server.url) as llm:
        assert llm.score_choices(QUESTION, VERDICTS) == pytest.approx([0.75, 0.25])


@pytest.mark.parametrize("handle_request", [trickle_headers, trickle_body])
def test_open_llm_times_out_on_a_trickled_response(handle_request):
    with serve_http(handle_request) as server, pytest.raises(FlowsieveError, match=r"Cannot use .* within 0\.2 s"):
        open_llm(server.url, timeout=0.2)


def test_client_shares_one_deadline_across_requests():
    def handle_request_slowly(_request):
        time.sleep(0.2)
        return build_response(404)

    with serve_http(handle_request_slowly) as server, pytest.raises(FlowsieveError, match=r"within 0\.5 s"):
        open_llm(f"{server.url}#model", timeout=0.5)


def test_client_retries_after_the_retry_after_delay():
    handle_request = respond_in_order(build_response(429, headers={"Retry-After": 1}), build_completion())
    with serve_chat(handle_request) as server, open_llm(server.url) as llm:
        assert llm.generate(QUESTION).text == ANSWER
    assert server.requests[-1].arrival_time - server.requests[-2].arrival_time >= 1


def test_client_sends_nothing_during_a_long_retry_after():
    with serve_chat(lambda _: build_response(429, headers={"Retry-After": 900})) as server, open_llm(server.url) as llm:
        server.requests.clear()
        for _ in range(5):
            with pytest.raises(LlmError) as caught:
                llm.generate(QUESTION)
            assert caught.value.cause == "rate_limited" and 800 < caught.value.retry_after <= 900
    assert len(server.requests) == 1


def test_client_backs_off_after_server_errors():
    with serve_chat(lambda _: build_response(500)) as server, open_llm(server.url) as llm:
        for _ in range(3):
            with pytest.raises(LlmError, match="crash"):
                llm.generate(QUESTION)
    assert server.requests[-1].arrival_time - server.requests[-3].arrival_time >= 0.25 + 0.5


def test_client_redacts_secrets_in_an_echoed_request(monkeypatch):
    monkeypatch.setenv("FLOWSIEVE_LLM_API_KEY", "hunter2-key")
    with (
        serve_http(lambda request: build_response(404, [request.path, request.headers["Authorization"]])) as server,
        open_llm(f"{server.url}/hunter2-path/v1?key=hunter2-query#model") as llm,
        pytest.raises(LlmError, match="HTTP 404") as caught,
    ):
        llm.generate(QUESTION)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("spec", ["htp://user:hunter2@127.0.0.1", "http://user:hunter2", "user:hunter2@127.0.0.1"])
def test_open_llm_does_not_echo_a_mistyped_url(spec):
    with pytest.raises(FlowsieveError) as caught:
        open_llm(spec)
    assert "hunter2" not in str(caught.value)
