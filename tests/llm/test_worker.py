"""The worker's prompt cache and forced tokens, with the real small model in this process."""

import json

import pytest

from flowsieve.llm import build_gbnf_grammar
from flowsieve.llm.prefix_store import PrefixStore
from flowsieve.router.classifier import REPLY_SCHEMA

SENTENCES = ['The host "a" sent many short flows to one port.', "Nothing unusual was seen in the café's traffic."]


@pytest.fixture(scope="module")
def engine(gguf):
    from flowsieve.llm.worker import InferenceEngine

    return InferenceEngine(str(gguf), context_tokens=256, thread_count=1)


def build_messages(text):
    return [{"role": "user", "content": text}]


def test_engine_restores_a_prefix_after_other_prompts(engine):
    def score_text(text):
        initial_count = engine.prompt_cache.evaluated_token_count
        logits = engine.compute_logits(build_messages(text), ["Yes", "No"], 'A "')
        return logits, engine.prompt_cache.evaluated_token_count - initial_count

    texts = ["Is a dog an animal that people keep at home?", "Name the largest city of France."]
    initial_results = [score_text(text) for text in texts]
    for text, (initial_logits, initial_token_count) in zip(texts, initial_results, strict=True):
        logits, token_count = score_text(text)
        assert token_count == 1 and initial_token_count > 10
        assert logits == pytest.approx(initial_logits, abs=0.5)
    assert initial_results[0][0] != pytest.approx(initial_results[1][0], abs=1)


def test_engine_evaluates_forced_text_in_batches(engine):
    schema = {"type": "object", "properties": {"first": {"enum": SENTENCES}, "second": {"enum": SENTENCES}}}
    initial_count = engine.prompt_cache.batch_count
    completion = engine.generate_completion(build_messages("Pick."), build_gbnf_grammar(schema), 100, 0, 0)
    assert completion.is_finished and set(json.loads(completion.text).values()) <= set(SENTENCES)
    assert engine.prompt_cache.batch_count - initial_count < completion.completion_tokens / 2


@pytest.mark.parametrize(("max_tokens", "expected_is_finished"), [(3, False), (100, True)])
def test_engine_applies_the_token_limit_to_forced_text(engine, max_tokens, expected_is_finished):
    grammar = build_gbnf_grammar({"const": SENTENCES[1]})
    completion = engine.generate_completion(build_messages("Pick."), grammar, max_tokens, 0, 0)
    assert completion.is_finished == expected_is_finished == (completion.text == json.dumps(SENTENCES[1]))
    assert 0 < completion.completion_tokens <= max_tokens


def test_engine_writes_a_verdict_as_if_every_token_were_sampled(engine, monkeypatch):
    arguments = build_messages('Answer in JSON, with "prediction".'), build_gbnf_grammar(REPLY_SCHEMA), 100, 0, 0
    completion = engine.generate_completion(*arguments)
    monkeypatch.setattr("flowsieve.llm.grammar_sampler.GrammarSampler.find_forced_tokens", lambda _: [])
    assert engine.generate_completion(*arguments) == completion


def test_prefix_store_keeps_a_rare_prefix_among_frequent_ones():
    store = PrefixStore(capacity=12)
    store.add_state([0, 9, 9, 9], "summary")
    for index in range(50):
        store.add_state([0, 1, 1, index], f"verdict {index}")
    assert store.find_best_state([0, 9, 5]) == ((0, 9, 9, 9), "summary")
    assert store.find_best_state([0, 1, 1, 49])[1] == "verdict 49"
    assert sum(store.find_best_state([0, 1, 1, index])[1] == f"verdict {index}" for index in range(50)) == 2


def test_engine_moves_a_rejected_system_message_into_the_question(engine, monkeypatch):
    from llama_cpp.llama_chat_format import Jinja2ChatFormatter

    template = "{{ raise_exception('no system role') if messages[0].role == 'system' else messages[0].content }}"
    monkeypatch.setattr(engine, "_template", Jinja2ChatFormatter(template, eos_token="", bos_token=""))
    messages = [{"role": "system", "content": "Be brief."}, *build_messages("Is it raining?")]
    expected_logits = engine.compute_logits(build_messages("Be brief.\n\nIs it raining?"), ["Yes", "No"], 'A "')
    assert engine.compute_logits(messages, ["Yes", "No"], 'A "') == pytest.approx(expected_logits, abs=0.5)


def test_engine_stops_free_text_that_loops(engine, monkeypatch):
    logits = engine.prompt_cache.evaluate_tokens(engine._encode_prompt("The capital of the United"))
    monkeypatch.setattr(engine.prompt_cache, "evaluate_tokens", lambda _: logits)  # every token is then the same
    completion = engine.generate_completion([{"role": "user", "content": "Hi"}], None, 200, temperature=0, seed=0)
    assert not completion.is_finished and len(set(completion.text.split())) == 1
    assert completion.completion_tokens < 120
