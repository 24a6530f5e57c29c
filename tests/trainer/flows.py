"""Labelled flows on which training is fast."""

import numpy as np
import polars as pl

from flowsieve.demo import simulate_flows


def make_flows(labels, attack_mean=5):
    """Return a flow for each of `labels`. `size` has mean `attack_mean` in attacks and 0 otherwise; `gap` is noise."""
    rng = np.random.default_rng(0)
    is_attack = np.array(labels) != "Normal"
    return pl.DataFrame({"size": rng.normal(attack_mean * is_attack), "gap": rng.random(len(labels)), "label": labels})


def simulate_three_classes(flow_count, seed):
    """Return simulated flows with all attacks but one kind merged, because boosting fits a tree for each class."""
    is_kept = pl.col("attack_cat").is_in(["Normal", "DoS"])
    labels = pl.when(is_kept).then("attack_cat").otherwise(pl.lit("Exploits"))
    return simulate_flows(flow_count, seed=seed).with_columns(attack_cat=labels)
