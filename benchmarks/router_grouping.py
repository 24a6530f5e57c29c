"""How many calls grouping saves, and how often a group's answer differs from the flow's own.

usage: python benchmarks/router_grouping.py MODEL LLM ANSWERS.jsonl

The flows are the borderline flows of MODEL's training data, scored out of fold. The LLM is asked about each flow that
shares a group. Its answers are appended to the file, from which a stopped run continues.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from reference import print_table

from flowsieve.llm import CONTEXT_TOKENS, open_llm
from flowsieve.model import BORDERLINE_FILE
from flowsieve.router import EnsembleConfig, VerdictEnsemble
from flowsieve.router.grouping import build_group_key


def request_probabilities(classifier, cases_by_question, answers_path):
    """Return the attack probability by question."""
    answers_path.touch()
    answers = map(json.loads, answers_path.read_text().splitlines())
    probabilities = {answer["question"]: answer["probability"] for answer in answers}
    with answers_path.open("a") as answers_file:
        for question in sorted(cases_by_question.keys() - probabilities.keys()):
            probabilities[question] = classifier.classify_case(cases_by_question[question]).probability
            answer = {"question": question, "probability": probabilities[question]}
            print(json.dumps(answer), file=answers_file, flush=True)
    return probabilities


def main(model_directory, llm_spec, answers_path):
    with open_llm(llm_spec, context_tokens=CONTEXT_TOKENS, thread_count=1, timeout=600) as llm:
        ensemble = VerdictEnsemble.load(Path(model_directory), EnsembleConfig(llm))
        classifier = ensemble.classifier
        cases = ensemble.case_builder.build_cases(ensemble.model.bundle.read_table(BORDERLINE_FILE), held_out=True)
        cases_by_question = {classifier.prompt_builder.build_question(case): case for case in cases}
        groups = defaultdict(list)
        for question, case in cases_by_question.items():
            groups[build_group_key(classifier, ensemble.case_builder.renderer.rules, case)].append(question)
        grouped_questions = [question for group in groups.values() if len(group) > 1 for question in group]
        grouped_cases = {question: cases_by_question[question] for question in grouped_questions}
        probabilities = request_probabilities(classifier, grouped_cases, Path(answers_path))
    shared, own = np.array(
        [(probabilities[first], probabilities[question]) for first, *others in groups.values() for question in others]
    ).T
    results = {
        "Flows; distinct prompts; groups": f"{len(cases):,}; {len(cases_by_question):,}; {len(groups):,}",
        "Calls saved": f"{1 - len(groups) / len(cases_by_question):.1%}",
        "Shared answers; with another verdict than the flow's own": (
            f"{len(own)}; {((shared > classifier.threshold) != (own > classifier.threshold)).sum()}"
        ),
        "Mean difference of the probability": f"{np.abs(shared - own).mean():.4f}",
    }
    print_table([{"Measure": name, "Result": result} for name, result in results.items()])


if __name__ == "__main__":
    main(*sys.argv[1:])
