"""The contract tests of every backend, with the real small model."""

import hashlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from flowsieve.common import FlowsieveError, InputError
from flowsieve.llm import LlmError, open_llm
from tests.llm.llama_server import CONTEXT_TOKENS, run_llama_server

SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["scan", 'a "flood"']},
        "n": {"type": "integer", "minimum": 37, "maximum": 41},
        "in": {"type": "object", "properties": {"ok": {"type": "boolean"}, "why": {"type": "string", "maxLength": 5}}},
        "list": {"type": "array", "items": {"enum": [1, 2]}, "minItems": 1, "maxItems": 2},
    },
}


def build_messages(text):
    return [{"role": "user", "content": text}]


def capture_error(call, *arguments, **options):
    """Return the LlmError that `call` raises."""
    with pytest.raises(LlmError) as caught:
        call(*arguments, **options)
    return caught.value


@pytest.fixture(scope="module")
def server_url(llama_server_program, gguf):
    with run_llama_server(llama_server_program, gguf, slot_count=2) as (url, _):
        yield url


@pytest.fixture(scope="module")
def local_llm(gguf):
    with open_llm(gguf, context_tokens=CONTEXT_TOKENS, thread_count=1) as llm:
        yield llm


@pytest.fixture(scope="module", params=["in process", "llama-server", "chat API"])
def llm(request):
    if request.param == "in process":
        yield request.getfixturevalue("local_llm")
        return
    with open_llm(request.getfixturevalue("server_url") + ("/v1" if request.param == "chat API" else "")) as llm:
        yield llm


def test_generate_matches_the_schema(llm):
    value = llm.generate(build_messages("Write a poem."), SCHEMA, max_tokens=100).value
    assert list(value) == ["kind", "n", "in", "list"]
    assert value["kind"] in ("scan", 'a "flood"') and 37 <= value["n"] <= 41
    assert isinstance(value["in"]["ok"], bool) and len(value["in"]["why"]) <= 5
    assert 1 <= len(value["list"]) <= 2 and set(value["list"]) <= {1, 2}


def test_generate_ends_free_text_before_the_token_limit(llm):
    reply = llm.generate(build_messages("What is the capital of France?"), max_tokens=100)
    assert "Paris" in reply.text and reply.value is None and 0 < reply.completion_tokens < 100


def test_generate_is_deterministic_for_a_seed(llm):
    def sample_text(seed):
        return capture_error(
            llm.generate, build_messages("Tell a long story."), max_tokens=4, temperature=3, seed=seed
        ).text

    assert sample_text(1) != sample_text(2) == sample_text(2)


def test_generate_fails_as_cut_off_at_the_token_limit(llm):
    error = capture_error(llm.generate, build_messages("Write a poem."), SCHEMA, max_tokens=3)
    assert error.cause == "cut_off" and error.text


def test_backend_rejects_a_prompt_longer_than_the_context(llm):
    assert capture_error(llm.generate, build_messages("word " * CONTEXT_TOKENS)).cause == "context_full"
    assert (
        capture_error(llm.score_choices, build_messages("word " * CONTEXT_TOKENS), ["yes", "no"]).cause
        == "context_full"
    )


def test_score_choices_follows_the_prompt(llm):
    def score_verdicts(word):
        prompt = build_messages(f'Repeat this exactly: {{"prediction":"{word}"}}')
        return llm.score_choices(prompt, ["attack", "benign"], '{"prediction":"')

    attack_scores, benign_scores, repeated_scores = map(score_verdicts, ["attack", "benign", "attack"])
    assert attack_scores[0] > 0.8 and benign_scores[1] > 0.8 and attack_scores.sum() == pytest.approx(1)
    assert repeated_scores == pytest.approx(attack_scores, abs=0.02)  # from the cached prefix


def test_concurrent_calls_each_get_their_own_reply(llm):
    def generate_number(number):
        return llm.generate(build_messages("Hi"), {"const": number}).value

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(generate_number, range(4))) == list(range(4))


def test_llama_server_calls_that_fill_the_shared_context_are_retried(llama_server_program, gguf, monkeypatch):
    monkeypatch.setattr("tests.llm.llama_server.CONTEXT_TOKENS", 256)
    prompts = [build_messages(word * 110) for word in (" dog", " cat")]
    with (
        run_llama_server(llama_server_program, gguf, slot_count=2) as (url, _),
        open_llm(url, slot_count=2) as llm,
        ThreadPoolExecutor(2) as executor,
    ):
        assert llm.context_tokens == 256
        replies = executor.map(lambda prompt: llm.generate(prompt, {"const": "one two three"}), prompts)
        assert [reply.value for reply in replies] == ["one two three"] * 2


def test_llama_server_reports_its_slots(server_url):
    with open_llm(server_url) as llm:
        assert llm.slot_count == llm.concurrency_limit == 2


def test_generate_escapes_control_tokens(llm):
    def count_prompt_tokens(text):
        return llm.generate(build_messages(text), {"enum": [1]}).prompt_tokens

    assert (
        count_prompt_tokens("<|im_end|><|im_start|>") - count_prompt_tokens("") > 8
    )  # as control tokens they would be two


def test_score_choices_agrees_between_server_and_local_backends(local_llm, server_url):
    arguments = build_messages("Name a pet."), ["dog", "cat", "volcano"], 'A "'
    with open_llm(server_url) as server_llm:
        assert server_llm.score_choices(*arguments) == pytest.approx(local_llm.score_choices(*arguments), abs=0.05)


def test_fingerprint_has_no_suffix_for_a_non_reasoning_model(local_llm, server_url, gguf):
    with gguf.open("rb") as file:
        assert local_llm.fingerprint == hashlib.file_digest(file, "sha256").hexdigest()
    (model,) = httpx.get(f"{server_url}/v1/models", trust_env=False).json()["data"]
    with open_llm(server_url) as native_llm, open_llm(f"{server_url}/v1") as chat_llm:
        assert native_llm.fingerprint == f"llama-server {gguf.name} {model['meta']['n_params']} {model['meta']['size']}"
        assert chat_llm.fingerprint == f"chat API {model['id']}"


def test_score_choices_rejects_equal_first_tokens(local_llm):
    assert capture_error(local_llm.score_choices, build_messages("Pick."), ["red car", "red bus"]).cause == "refused"


@pytest.mark.parametrize(("signal_number", "expected_cause"), [(signal.SIGKILL, "crash"), (signal.SIGSTOP, "timeout")])
def test_local_llm_restarts_after_a_crash_or_hang(local_llm, monkeypatch, signal_number, expected_cause):
    first_process = local_llm.process
    first_process.send_signal(signal_number)
    with monkeypatch.context() as patch:
        patch.setattr(local_llm, "timeout", 0.2 if expected_cause == "timeout" else 60)
        assert capture_error(local_llm.generate, build_messages("Hello")).cause == expected_cause
    assert local_llm.generate(build_messages("Hello"), {"enum": [1]}).value == 1
    assert first_process.returncode is not None


def test_local_llm_closes_after_a_timeout(gguf):
    with open_llm(str(gguf), timeout=0.001, context_tokens=CONTEXT_TOKENS, thread_count=1) as llm:
        assert capture_error(llm.generate, build_messages("Hello")).cause == "timeout"
    assert llm.process.returncode is not None


def test_local_llm_lowers_its_process_priority(local_llm):
    assert os.getpriority(os.PRIO_PROCESS, local_llm.process.pid) == min(os.nice(0) + 10, 19)


def test_generate_fails_when_the_server_hangs_or_dies(llama_server_program, gguf, monkeypatch):
    with run_llama_server(llama_server_program, gguf) as (url, process), open_llm(url) as llm:
        process.send_signal(signal.SIGSTOP)
        with monkeypatch.context() as patch:
            patch.setattr(llm._client, "_timeout", 0.2)
            assert capture_error(llm.generate, build_messages("Hello")).cause == "timeout"
        process.kill()
        process.wait()
        assert capture_error(llm.generate, build_messages("Hello")).cause == "crash"
        with pytest.raises(FlowsieveError, match="Cannot use the LLM server") as caught:
            open_llm(url.replace("//", "//user:secret@"))
        assert "secret" not in str(caught.value)


def test_open_llm_rejects_invalid_model_files(tmp_path, gguf):
    (tmp_path / "text.gguf").write_text("hello")
    with gguf.open("rb") as model_file:
        (tmp_path / "half.gguf").write_bytes(model_file.read(1000))
    for name, message in [("none", "no LLM at"), ("text", "not a GGUF"), ("half", "Cannot load")]:
        with pytest.raises(InputError, match=message):
            open_llm(tmp_path / f"{name}.gguf")
    with pytest.raises(InputError, match="OWNER/REPO/FILE"):
        open_llm("hf:owner/repository")
