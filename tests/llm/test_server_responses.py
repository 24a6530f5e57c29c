"""Server responses that the real server in the contract tests never gives."""

import json
import math

import pytest

from flowsieve.common import InputError
from flowsieve.llm import LlmError, open_llm
from flowsieve.llm.base import ControlTokenCheck
from tests.http_server import build_response, serve_http

MESSAGES = [{"role": "user", "content": "Hello"}]
CHAT_PATH = "/v1/chat/completions"


@pytest.fixture
def responses():
    """The `(status, JSON value)` with which `server` answers each path."""
    return {}


@pytest.fixture
def server(responses):
    def handle_request(request):
        status, body = responses.get(request.path, (404, ""))
        return build_response(status, json.dumps(body).encode())

    with serve_http(handle_request) as server:
        yield server


@pytest.mark.parametrize(
    ("status", "body", "expected_cause"),
    [
        (200, {"choices": []}, "invalid"),
        (200, {"choices": [{"message": {"content": None}}]}, "invalid"),
        (200, {"choices": [{"message": {"content": "Sure, here it is"}}]}, "invalid"),
        (200, {"choices": [{"message": {"content": "{"}, "finish_reason": "length"}]}, "cut_off"),
        (400, {"error": "This model's maximum context length is 8 tokens"}, "context_full"),
        (401, {"error": "Incorrect key: hunter2"}, "refused"),
        (500, "", "crash"),
    ],
)
def test_generate_maps_each_bad_response_to_a_cause(server, responses, monkeypatch, status, body, expected_cause):
    monkeypatch.setenv("FLOWSIEVE_LLM_API_KEY", "hunter2")
    responses[CHAT_PATH] = status, body
    with open_llm(f"{server.url}#any") as llm, pytest.raises(LlmError) as caught:
        llm.generate(MESSAGES, {"type": "boolean"})
    assert caught.value.cause == expected_cause and "hunter2" not in str(caught.value)
    assert server.requests[-1].headers["Authorization"] == "Bearer hunter2"


def test_generate_names_a_loop_as_the_cause_of_an_unfinished_reply(server, responses):
    responses[CHAT_PATH] = 200, {"choices": [{"message": {"content": "x = x\n" * 100}, "finish_reason": "length"}]}
    with open_llm(f"{server.url}#any") as llm, pytest.raises(LlmError, match="kept repeating") as caught:
        llm.generate(MESSAGES)
    assert caught.value.cause == "cut_off"


def test_score_choices_matches_a_token_that_starts_with_the_quote(server, responses):
    probabilities = {'"att': 0.6, '"ben': 0.2, "x": 0.1}
    alternatives = [{"token": token, "logprob": math.log(value)} for token, value in probabilities.items()]
    logprobs = [{"token": '{"prediction":', "logprob": 0}, {**alternatives[0], "top_logprobs": alternatives}]
    responses[CHAT_PATH] = 200, {"choices": [{"message": {"content": ""}, "logprobs": {"content": logprobs}}]}
    with open_llm(f"{server.url}#any") as llm:
        assert llm.score_choices(MESSAGES, ["attack", "benign"]) == pytest.approx([0.75, 0.25])
        responses[CHAT_PATH] = 200, {"choices": [{"message": {"content": ""}}]}
        with pytest.raises(LlmError, match="no log-probabilities"):
            llm.score_choices(MESSAGES, ["attack", "benign"])


def test_ollama_sets_the_context_and_rejects_a_prompt_that_fills_it(server, responses):
    responses["/api/tags"] = 200, {"models": [{"name": name, "digest": name} for name in ("a:latest", "b:7b")]}
    responses["/api/chat"] = 200, {"message": {"content": "Hi"}, "done_reason": "stop", "prompt_eval_count": 64}
    with pytest.raises(InputError, match="a, b:7b"):
        open_llm(server.url)
    with open_llm(f"{server.url}#b:7b", context_tokens=65) as llm:
        assert llm.generate(MESSAGES).text == "Hi" and server.requests[-1].body["options"]["num_ctx"] == 65
    with open_llm(f"{server.url}#a", context_tokens=64) as llm, pytest.raises(LlmError, match="context full"):
        llm.generate(MESSAGES)


@pytest.mark.parametrize("token", ["<|eot_id|>", "</s>", "<start_of_turn>", "[INST]", "<\uff5cUser\uff5c>", "<<|x|>"])
def test_generate_escapes_control_tokens_of_other_models(server, responses, token):
    responses[CHAT_PATH] = 200, {"choices": [{"message": {"content": ""}}]}
    with open_llm(f"{server.url}#any") as llm:
        llm.generate([{"role": "user", "content": f"x[0] < y {token}"}])
    sent_content = server.requests[-1].body["messages"][0]["content"]
    assert token not in sent_content and sent_content.startswith("x[0] < y ")


def test_control_token_check_detects_an_unknown_format_among_known_tokens():
    tokenized_texts = []

    def tokenize_text(text, parse_control_tokens):
        tokenized_texts.append(text)
        return list((text.replace("end", "\0") if parse_control_tokens else text).encode())

    check = ControlTokenCheck(tokenize_text)
    for text in "den", "need":
        check.reject_control_tokens([{"role": "user", "content": text}])
    assert tokenized_texts == ["den", "den", "need"]
    for _ in range(2):
        with pytest.raises(LlmError, match="control tokens"):
            check.reject_control_tokens([{"role": "user", "content": "ended"}])


@pytest.mark.parametrize(
    ("entry", "expected_is_remote"),
    [({"name": "a"}, False), ({"name": "a:9b-cloud"}, True), ({"name": "a", "remote_host": "https://x.invalid"}, True)],
)
def test_ollama_model_on_loopback_is_remote_only_if_forwarded(server, responses, entry, expected_is_remote):
    responses["/api/tags"] = 200, {"models": [entry | {"digest": "abc"}]}
    with open_llm(server.url) as llm:
        assert llm.is_remote == expected_is_remote
