"""The router's final verdicts against the tree's, on the borderline flows of a test file.

usage: python benchmarks/router_borderline.py MODEL TEST [LLM]   (after `flowsieve calibrate MODEL [--llm LLM]`)

The thresholds are those that calibration stored, so the numbers of false alarms are not equalized here.
"""

import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from reference import print_table

from flowsieve.evaluation import compute_bootstrap_interval, resample_blocks
from flowsieve.flows import ATTACK
from flowsieve.llm import CONTEXT_TOKENS, open_llm
from flowsieve.model import SCORE
from flowsieve.router import EnsembleConfig, VerdictEnsemble, read_labelled_flows


def build_table_row(name, is_attack, tree_verdicts, router_verdicts):
    def compute_gain(draw_counts):
        if (router_verdicts == tree_verdicts).all():
            return 0.0
        tree_errors = draw_counts @ (tree_verdicts != is_attack)
        return 1 - draw_counts @ (router_verdicts != is_attack) / max(tree_errors, 1e-9)

    def format_errors(is_flagged):
        false_alarm_count = (is_flagged & ~is_attack).sum()
        miss_count = (~is_flagged & is_attack).sum()
        return f"{false_alarm_count + miss_count} ({false_alarm_count} + {miss_count})"

    flow_count = len(is_attack)
    gain = compute_gain(np.ones(flow_count))
    lower_bound, upper_bound = compute_bootstrap_interval(compute_gain, resample_blocks(flow_count))
    return {
        "Flows": f"{flow_count} {name}",
        "Tree's errors (false alarms + missed)": format_errors(tree_verdicts),
        "Router's errors": format_errors(router_verdicts),
        "Errors saved (95% interval)": f"{gain:.1%} ({lower_bound:.1%} to {upper_bound:.1%})",
    }


def main(model_directory, test_path, llm_spec=None):
    with open_llm(llm_spec, context_tokens=CONTEXT_TOKENS) if llm_spec else nullcontext() as llm:
        ensemble = VerdictEnsemble.load(Path(model_directory), EnsembleConfig(llm))
        flows = read_labelled_flows(ensemble, Path(test_path), borderline_only=True)
        cases = ensemble.case_builder.build_cases(flows)
        llm_probabilities = {}
        if ensemble.can_change_verdict("llm"):
            predictions = ensemble.classifier.classify_cases(dict(enumerate(cases)), "Classifying")
            llm_probabilities = {row: prediction.probability for row, prediction in predictions}
    scores = flows[SCORE].to_numpy()
    tree_verdicts = ensemble.model.operating_point.is_attack(scores)
    router_verdicts = tree_verdicts.copy()
    for row, case in enumerate(cases):
        if decision := ensemble.decide_verdict(scores[row], case, llm_probabilities.get(row)):
            router_verdicts[row] = decision.is_attack
    is_attack = flows[ATTACK].to_numpy()
    is_new = ~ensemble.case_builder.precedent_index.contains_flows(flows)
    print(ensemble.status_message, end="\n\n")
    print_table(
        [
            build_table_row("borderline", is_attack, tree_verdicts, router_verdicts),
            build_table_row("not in training", is_attack[is_new], tree_verdicts[is_new], router_verdicts[is_new]),
        ]
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
