"""Test scores, time and memory of `flowsieve train`. Other options, such as --llm SPEC, go to that command."""

import argparse

from reference import print_table
from train_runs import SPLITS, format_f1_scores, get_split_paths, measure_training

from flowsieve.evaluation import METRIC_NAMES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--sets", nargs="+", choices=SPLITS, default=SPLITS)
    arguments, options = parser.parse_known_args()
    rows = []
    for name in arguments.sets:
        measurement = measure_training(*get_split_paths(name), *options)
        scores = measurement.scores
        metric_cells = {
            METRIC_NAMES[key]: f"{100 * scores[key]:.2f} ({100 * low:.1f} to {100 * high:.1f})"
            for key, (low, high) in scores["intervals"].items()
        }
        argmax_cell = format_f1_scores(scores["argmax"])
        rows.append({"Data": name, **metric_cells, "F1s at argmax": argmax_cell, **measurement.format_costs()})
    print_table(rows)


if __name__ == "__main__":
    main()
