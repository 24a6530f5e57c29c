"""The cost of a verdict from two logits against generating the paper's JSON, with one model and one few-shot prompt.

usage: python benchmarks/router_verdicts.py MODEL GGUF [THREADS]   (MODEL is a bundle trained on unsw-nb15/train.csv)

Every method keeps the prompt's fixed prefix cached, and no two flows have the same text.
"""

import sys
import time
from collections import defaultdict
from pathlib import Path

import llama_cpp
import psutil
from reference import get_data_path, print_table

from flowsieve.llm import CONTEXT_TOKENS, build_gbnf_grammar, open_llm
from flowsieve.router import (
    REPLY_SCHEMA,
    EnsembleConfig,
    LlmClassifier,
    LlmOptions,
    VerdictEnsemble,
    read_labelled_flows,
)

FLOW_COUNT = 30


def get_cpu_seconds():
    """Return the user and system time of this process and its children."""
    cpu_times = [process.cpu_times() for process in [psutil.Process(), *psutil.Process().children()]]
    return sum(times.user + times.system for times in cpu_times)


def sample_distinct_cases(ensemble, count):
    flows = read_labelled_flows(ensemble, get_data_path("unsw-nb15/test.csv"))
    cases = ensemble.case_builder.build_cases(flows.sample(10 * FLOW_COUNT, seed=0, shuffle=True))
    return list({case.description.text: case for case in cases}.values())[:count]


def main(model_directory, gguf_path, threads="1"):
    thread_count = int(threads)
    ensemble = VerdictEnsemble.load_uncalibrated(Path(model_directory), EnsembleConfig())
    warmup_case, *cases = sample_distinct_cases(ensemble, FLOW_COUNT + 1)
    reference_llm = llama_cpp.Llama(
        gguf_path, n_ctx=CONTEXT_TOKENS, n_threads=thread_count, n_threads_batch=thread_count, verbose=False
    )
    grammar = llama_cpp.LlamaGrammar.from_string(build_gbnf_grammar(REPLY_SCHEMA))
    options = {"context_tokens": CONTEXT_TOKENS, "thread_count": thread_count}
    wall_seconds = defaultdict(float)
    cpu_seconds = defaultdict(float)
    with open_llm(gguf_path, **options) as logits_llm, open_llm(gguf_path, **options) as json_llm:
        logits_classifier = LlmClassifier(logits_llm, LlmOptions("few-shot", "logits"), ensemble.case_builder)
        json_classifier = LlmClassifier(json_llm, LlmOptions("few-shot", "written"), ensemble.case_builder)

        def classify_as_in_paper(case):
            prompt_builder = json_classifier.prompt_builder
            messages = prompt_builder.build_messages(prompt_builder.build_question(case))
            reference_llm.create_chat_completion(messages, grammar=grammar, temperature=0, max_tokens=48)

        methods = {
            "verdict logits": logits_classifier.classify_case,
            "JSON, by flowsieve": json_classifier.classify_case,
            "JSON, by llama-cpp-python's chat completion": classify_as_in_paper,
        }
        for classify_case in methods.values():
            classify_case(warmup_case)
        for case in cases:
            for name, classify_case in methods.items():  # interleaved, so that background load affects all equally
                start_cpu_seconds = get_cpu_seconds()
                start_time = time.perf_counter()
                classify_case(case)
                wall_seconds[name] += time.perf_counter() - start_time
                cpu_seconds[name] += get_cpu_seconds() - start_cpu_seconds
    print_table(
        [
            {
                "Method": name,
                "Verdicts per second": f"{len(cases) / wall_seconds[name]:.2f}",
                "CPU-seconds per verdict": f"{cpu_seconds[name] / len(cases):.3f}",
                "CPU against logits": f"{cpu_seconds[name] / cpu_seconds['verdict logits']:.1f}x",
            }
            for name in methods
        ]
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
