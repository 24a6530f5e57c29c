"""Compares flowsieve with every peer in one run, and draws the chart for the docs.

usage: python benchmarks/speed.py HOST:PORT
"""

import sys
from pathlib import Path

import kernel
import matplotlib.pyplot as plt
import pipeline
import steady_load

CHART_PATH = Path(__file__).parents[1] / "docs/speed.svg"
FLOWSIEVE_COLOR = "#1f6feb"
PEER_COLOR = "#adb5bd"


def draw_bars(axes, title, rate_by_name):
    """Draw a horizontal bar per program, fastest on top, labelled with its rate to three significant digits."""
    names = sorted(rate_by_name, key=rate_by_name.get)
    rates = [rate_by_name[name] for name in names]
    bars = axes.barh(names, rates, color=[FLOWSIEVE_COLOR if name == "flowsieve" else PEER_COLOR for name in names])
    axes.bar_label(bars, [f"{float(f'{rate:.3g}'):,.0f}" for rate in rates], padding=3)
    axes.set(title=title, xticks=[], xlim=(0, 1.25 * max(rates)))
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main(bootstrap):
    microseconds_by_engine = kernel.main("reference")["reference"]
    # Before the pipeline, while the broker has no backlogs to flush and delete.
    steady_load.main(steady_load.parse_options([bootstrap]))
    rate_by_case = pipeline.main(bootstrap)

    largest_batch_rates = {engine: 1e6 / microseconds[-1] for engine, microseconds in microseconds_by_engine.items()}
    comparable_rates = {name: rate_by_case[name] for name in ("Faust", "kafka-python", "tuned", "flowsieve")}
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "flowsieve"}
    figure, (scoring_axes, pipeline_axes) = plt.subplots(1, 2, figsize=(10, 2.4), layout="constrained")
    draw_bars(scoring_axes, "Scoring: flows per CPU-second", largest_batch_rates)
    draw_bars(pipeline_axes, "Kafka to Kafka: flows per CPU-second", comparable_rates)
    figure.savefig(CHART_PATH, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
