"""Thinking-style chat templates, with the real small model."""

import math
import subprocess
import sys
from pathlib import Path

import httpx
import jinja2
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from flowsieve.llm import open_llm
from flowsieve.llm.reasoning import detect_prompt_format, split_reasoning
from tests.llm.llama_server import CONTEXT_TOKENS, run_llama_server

TEMPLATE = Path(__file__).with_name("thinking_template.jinja").read_text()
QUESTION = [{"role": "user", "content": "Is 15 a prime number?"}]
CHOICES = ["Yes", "No"]
REPLY_PREFIX = 'The answer is "'


def compute_expected_result(url, behavior):
    """Return the token count and the choices' log-odds for the prompt that ends after an empty block."""
    variables = {"behavior": f"{behavior} switch", "enable_thinking": False, "add_generation_prompt": True}
    prompt = jinja2.Template(TEMPLATE).render(messages=QUESTION, **variables)
    assert prompt.endswith("assistant\n<think>\n\n</think>\n\n")
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        tokens = client.post("/tokenize", json={"content": prompt}).json()["tokens"]
        reply = client.post(
            "/completion", json={"prompt": prompt + REPLY_PREFIX, "n_predict": 1, "n_probs": 2000}
        ).json()
    logprobs = {entry["token"]: entry["logprob"] for entry in reply["completion_probabilities"][0]["top_logprobs"]}
    return len(tokens), logprobs["Yes"] - logprobs["No"]


@pytest.mark.parametrize("behavior", ["switch", "open", "imitate"])
def test_backends_start_the_answer_after_the_reasoning_block(behavior, llama_server_program, gguf, tmp_path):
    template_path, model_path = tmp_path / "template.jinja", tmp_path / "thinking.gguf"
    template_path.write_text(f'{{%- set behavior = "{behavior}" -%}}{TEMPLATE}')
    command = [sys.executable, "-m", "gguf.scripts.gguf_new_metadata", gguf, model_path, "--force"]
    subprocess.run([*command, "--chat-template", template_path.read_text()], check=True, capture_output=True)

    with run_llama_server(llama_server_program, gguf, "--chat-template-file", template_path) as (url, _):
        expected_token_count, expected_log_odds = compute_expected_result(url, behavior)
        for spec in model_path, url:
            with open_llm(spec, context_tokens=CONTEXT_TOKENS, thread_count=1) as llm:
                assert llm.generate(QUESTION, {"enum": [1]}).prompt_tokens == expected_token_count
                yes_probability, no_probability = llm.score_choices(QUESTION, CHOICES, REPLY_PREFIX)
                assert math.log(yes_probability / no_probability) == pytest.approx(expected_log_odds, abs=0.3)
                assert llm.fingerprint.endswith("without reasoning")

        if behavior != "open":  # a chat API leaves that block to the model, and this model never closes one
            with open_llm(f"{url}/v1") as llm:
                prompt = [{"role": "user", "content": 'Repeat this exactly: {"prediction":"attack"}'}]
                assert llm.score_choices(prompt, ["attack", "benign"])[0] > 0.8
                assert llm.fingerprint.endswith("without reasoning")
    model_path.unlink()


@pytest.mark.parametrize(
    ("prompt", "continuation", "expected_suffix"),
    [
        ("assistant\n", "No, it is", ""),
        ("assistant<think>", "Well", "\n\n</think>\n\n"),
        ("[/INST]", " [THINK]Well", "[THINK][/THINK]"),
        (
            "<|start|>assistant",
            "<|channel|>analysis<|message|>Well",
            "<|channel|>analysis<|message|><|end|><|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)
def test_detect_prompt_format_closes_each_kind_of_tag(prompt, continuation, expected_suffix):
    assert detect_prompt_format(lambda _: prompt, lambda _: continuation) == (expected_suffix, bool(expected_suffix))


@seed(1)
@settings(deadline=None)
@given(st.text(st.characters(exclude_characters="<[")), st.text(), st.sampled_from(["<think>\n", ""]))
def test_split_reasoning_separates_any_answer(reasoning, answer, start_tag):
    assert split_reasoning(f"{start_tag}{reasoning}\n</think>\n{answer}") == (reasoning.strip(), answer.lstrip())
    assert split_reasoning(reasoning) == ("", reasoning)


def test_split_reasoning_ignores_a_quoted_end_tag():
    assert split_reasoning('{"tag": "</think>"}') == ("", '{"tag": "</think>"}')
