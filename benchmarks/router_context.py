"""What the vote, the source's context and an LLM each gain on the borderline flows of later traffic.

usage: python benchmarks/router_context.py [NAME ...] [--features all|flow] [--llm SPEC] [--llm-flows N]

A capture is cut into thirds, in log order. A model is trained on the first, each decider is fitted on the second, and
the tables report on the third: on its borderline flows with a complete context, at the trees' number of false alarms.
`unsw-nb15` has no addresses. It is calibrated on training's out-of-fold flows, and reported on the test cut.
`ctu13-06-background` counts CTU-13's unverified background traffic as benign.
Models and the LLM's answers are cached, so a run can be interrupted.
"""

import argparse
import gzip
import json
from contextlib import nullcontext
from itertools import takewhile

import numpy as np
import polars as pl
from reference import CACHE_DIRECTORY, DATA_SETS, get_data_path, print_table
from sklearn.metrics import roc_auc_score

import flowsieve
from flowsieve.common import write_atomically
from flowsieve.evaluation import fit_logistic_regression
from flowsieve.features import CONTEXT, decode_contexts
from flowsieve.flows import ATTACK
from flowsieve.llm import CONTEXT_TOKENS, open_llm
from flowsieve.model import COUNT, is_bundle
from flowsieve.router import EnsembleConfig, LlmClassifier, LlmPrediction, VerdictEnsemble
from flowsieve.router.calibration import CONTEXT_COLUMNS
from flowsieve.router.calibration_flows import LabelledCases, read_calibration_flows, read_labelled_flows
from flowsieve.router.calibrator import classify_flows
from flowsieve.router.comparison import compare_deciders, evaluate_scores, fit_combination

CAPTURES = {
    "ctu13-06": "captures/ctu13-06-menti/capture20110816.binetflow.gz",
    "ctu13-06-background": "captures/ctu13-06-menti/capture20110816.binetflow.gz",
    "iot23-34": "iot23/conn.log.labeled",
    "ctu-trickbot": "captures/ctu-trickbot-day/conn.log.labeled.gz",
    "ctu-normal-40": "captures/ctu-normal-40-day/conn.log.labeled.gz",
    "ctu-normal-42": "captures/ctu-normal-42-day/conn.log.labeled.gz",
    "ctu-normal-45": "captures/ctu-normal-45-day/conn.log.labeled.gz",
    "unsw-raw": "unsw-nb15/raw-20000.csv",
}
WORK_DIRECTORY = CACHE_DIRECTORY / "router-context"


class RecordingClassifier(LlmClassifier):
    """Appends each answer to a file, and never repeats a question that the file has."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._path = WORK_DIRECTORY / f"answers-{self.fingerprint}.jsonl"
        self._path.touch()
        self._probabilities = dict(map(json.loads, self._path.read_text().splitlines()))

    def classify_case(self, case):
        question = self.prompt_builder.build_question(case)
        if question not in self._probabilities:
            self._probabilities[question] = super().classify_case(case).probability
            with self._path.open("a") as file:
                print(json.dumps([question, self._probabilities[question]]), file=file)
        return LlmPrediction(self._probabilities[question])


def split_capture(name):
    """Write the thirds of the capture `name`, each with its header, and return their paths."""
    source_path = get_data_path(CAPTURES[name])
    content = source_path.read_bytes()
    lines = (gzip.decompress(content) if source_path.suffix == ".gz" else content).splitlines(keepends=True)
    header = list(takewhile(lambda line: line.startswith(b"#"), lines)) or lines[:1]
    records = [line for line in lines[len(header) :] if not line.startswith(b"#")]
    if name == "ctu13-06-background":
        records = [record.replace(b"Background", b"Normal") for record in records]
    paths = [WORK_DIRECTORY / f"{name}-{part}.log" for part in range(3)]
    for part, path in enumerate(paths):
        content = b"".join(header + records[part * len(records) // 3 : (part + 1) * len(records) // 3])
        write_atomically(path, content)
    return paths


def read_test_flows(ensemble, path, with_context):
    """Return the borderline flows of `path` as the router would see them, and a description of their sources."""
    flows = read_labelled_flows(ensemble, path, borderline_only=True).with_columns(pl.lit(1).alias(COUNT))
    if not with_context:
        return LabelledCases.from_flows(ensemble, flows, held_out=False), f"{flows.height:,} borderline flows."
    complete_flows = flows.filter(pl.col(CONTEXT).struct.field("complete"))
    attack_sources, benign_sources = (set(complete_flows.filter(pl.col(ATTACK) == v)["@src_ip"]) for v in (True, False))
    description = (
        f"{complete_flows.height:,} of {flows.height:,} borderline flows have a complete context. "
        f"Sources: {len(attack_sources):,} of attacks, {len(benign_sources):,} of benign flows, "
        f"{len(attack_sources & benign_sources):,} of both."
    )
    cases = ensemble.build_cases(complete_flows, decode_contexts(complete_flows[CONTEXT]))
    return LabelledCases(complete_flows, cases, ensemble.model.operating_point), description


def compute_opinion_scores(decider, calibration, test):
    """Return the test scores of the opinion that `decider` adds. The context's is a regression on its numbers alone."""
    if decider != "tree+vote+context":
        return test.opinions[decider][:, -1]
    inputs = calibration.opinions[decider][:, CONTEXT_COLUMNS]
    weights = fit_logistic_regression(inputs, calibration.is_attack, calibration.duplicate_counts, is_signed=True)
    return test.opinions[decider][:, CONTEXT_COLUMNS] @ weights[:-1]


def print_results(calibration, test):
    """Fit each decider on the opinions `calibration`, and print its errors on the opinions `test`."""
    for name, flows in (("calibration", calibration), ("test", test)):
        period_text = "" if flows.periods is None else f" in {len(set(flows.periods))} windows"
        print(f"{name}: {flows.is_attack.sum():,} attacks and {(~flows.is_attack).sum():,} benign{period_text}")
    if any(len(set(flows.is_attack)) < 2 for flows in (calibration, test)):
        print("One class is absent, so there is nothing to compare.\n")
        return
    deciders = list(test.opinions)
    scores = {"tree": test.opinions["tree"][:, 0]}
    scores |= {
        name: test.opinions[name] @ np.array(fit_combination(calibration, name).weights) for name in deciders[1:]
    }
    calibration_results = {result.party: result for result in compare_deciders(calibration).results}

    def format_gain(result, baseline):
        if baseline not in result.gain:
            return ""
        gain, (lower_bound, upper_bound) = result.gain[baseline]
        return f"{gain:+.0%} ({lower_bound:+.0%} to {upper_bound:+.0%})" if test.is_sufficient else f"{gain:+.0%}"

    def format_calibration(decider):
        if not (result := calibration_results.get(decider)):
            return "too few flows"
        return "beats " + (", ".join(filter(result.outperforms, result.gain)) or "none") if result.gain else ""

    print_table(
        [
            {
                "Decider": result.party,
                "False alarms + missed": f"{result.false_alarms} + {result.missed}",
                **{f"Saved on {baseline}": format_gain(result, baseline) for baseline in deciders[:-1]},
                "AUC of the added opinion": (
                    f"{roc_auc_score(test.is_attack, compute_opinion_scores(result.party, calibration, test)):.2f}"
                ),
                "In calibration": format_calibration(result.party),
            }
            for result in evaluate_scores(test, scores)
        ]
    )
    print()


def measure_data_set(name, features, llm, max_llm_flows):
    with_context = name not in DATA_SETS
    if with_context:
        training_path, calibration_path, test_path = split_capture(name)
    else:
        (training_path, test_path), calibration_path = map(get_data_path, DATA_SETS[name]), None
    model_directory = WORK_DIRECTORY / f"{name}-{features}"
    if not is_bundle(model_directory):
        flowsieve.train(training_path, out=model_directory, trials=0, features=features)
    ensemble = VerdictEnsemble.load_uncalibrated(model_directory, EnsembleConfig(llm))
    calibration_flows = read_calibration_flows(ensemble, calibration_path)
    if with_context and not calibration_flows.has_contexts:
        print("The second part has no borderline flow that is absent from training.\n")
        return
    if with_context:
        calibration_flows = calibration_flows.expand_occurrences()
    test_flows, description = read_test_flows(ensemble, test_path, with_context)
    print(description)
    print_results(calibration_flows.collect_opinions(), test_flows.collect_opinions())
    if llm:
        classifier = RecordingClassifier(llm, ensemble.classifier.options, ensemble.case_builder)
        opinions = []
        for flows in (calibration_flows, test_flows):
            answers = classify_flows(classifier, flows.sample_rows(max_llm_flows), with_context)
            opinions.append(answers.flows.collect_opinions(answers.probabilities, answers.context_probabilities))
        print(f"The flows that {llm.name} answered:")
        print_results(*opinions)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(CAPTURES), help=", ".join([*CAPTURES, *DATA_SETS]))
    parser.add_argument("--features", choices=["all", "flow"], default="all")
    parser.add_argument("--llm")
    parser.add_argument("--llm-flows", type=int, default=500, help="the most flows of each part that the LLM sees")
    parser.add_argument("--llm-threads", type=int)
    options = parser.parse_args()
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    llm_settings = {"context_tokens": CONTEXT_TOKENS, "thread_count": options.llm_threads, "timeout": 1200}
    with open_llm(options.llm, **llm_settings) if options.llm else nullcontext() as llm:
        for name in options.names:
            print(f"## {name}")
            try:
                measure_data_set(name, options.features, llm, options.llm_flows)
            except flowsieve.InputError as error:
                print(error, end="\n\n")


if __name__ == "__main__":
    main()
