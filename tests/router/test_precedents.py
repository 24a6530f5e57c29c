import numpy as np
import polars as pl
import pytest

from flowsieve.flows import ATTACK, LABEL
from flowsieve.model import COUNT, SCORE, InputColumn
from flowsieve.router.precedents import ATTACK_SHARE, FOLD, IS_FEEDBACK, PrecedentIndex

INPUTS = [InputColumn(name="size", kind="number"), InputColumn(name="proto", kind="category")]
SCHEMA = {"size": pl.Float64, "proto": pl.String, LABEL: pl.String, COUNT: pl.Int64, FOLD: pl.Int8}


def build_sample(*rows):
    frame = pl.DataFrame(rows, SCHEMA, orient="row")
    return frame.with_columns((pl.col(LABEL) != "Normal").alias(ATTACK), pl.lit(0.5).alias(SCORE))


SAMPLE = build_sample(
    (10, "tcp", "Normal", 1, 0),
    (10, "TCP", "DoS", 3, 0),
    (11, "tcp", "Normal", 1, 0),
    (20, "tcp", "Normal", 1, 1),
    (900, "udp", "Scan", 1, 1),
    (None, "udp", "Scan", 1, 2),
)


def find_nearest_rows(index, flow, held_out=False):
    """Return the rows of `index.table` that are nearest to a single flow, and their vote."""
    neighbors = index.find_neighbors(flow, held_out)
    return index.table[neighbors.indices[0][np.isfinite(neighbors.distances[0])]], neighbors.votes[0]


def test_index_merges_duplicates_and_weights_the_vote_by_distance():
    rows, vote = find_nearest_rows(PrecedentIndex.fit(SAMPLE, INPUTS), SAMPLE[0])
    assert rows["size"].to_list() == [10, 11, 20, 900]
    assert rows[0, [LABEL, ATTACK_SHARE, COUNT]].row(0) == ("DoS", 0.75, 4) and vote == pytest.approx(0.75, abs=0.01)


def test_held_out_search_excludes_duplicates_and_the_same_fold():
    index = PrecedentIndex.fit(SAMPLE, INPUTS)
    rows, _ = find_nearest_rows(index, SAMPLE[0].drop(FOLD), held_out=True)
    assert rows["size"].to_list() == [11, 20, 900, None]
    rows, _ = find_nearest_rows(index, SAMPLE[0], held_out=True)
    assert rows["size"].to_list() == [20, 900, None]
    _, vote = find_nearest_rows(PrecedentIndex.fit(SAMPLE[:3], INPUTS), SAMPLE[0], held_out=True)
    assert vote == 0.5


def test_index_replaces_a_training_label_with_feedback():
    feedback = pl.DataFrame({"size": [10.0, 5000.0], "proto": ["tcp", "gre"], ATTACK: [False, True]})
    index = PrecedentIndex.fit(SAMPLE, INPUTS, feedback)
    rows, vote = find_nearest_rows(index, SAMPLE[0])
    assert rows[IS_FEEDBACK].to_list() == [True, False, False, False] and vote < 0.01
    rows, _ = find_nearest_rows(index, feedback[1])
    assert rows[0, LABEL] == "attack"


def test_search_agrees_with_sorting_all_distances():
    sizes = np.random.default_rng(0).lognormal(5, 2, 2600)
    sample = build_sample(*((size, "tcp", "DoS" if size > 150 else "Normal", 1, 0) for size in sizes))
    index = PrecedentIndex.fit(sample[100:], INPUTS)
    distances = np.abs(np.log1p(index.table["size"].to_numpy()) - np.log1p(sizes[:100, None]))
    actual_distances = np.take_along_axis(distances, index.find_neighbors(sample[:100]).indices, 1)
    assert actual_distances == pytest.approx(np.sort(distances)[:, :4], abs=1e-5)


def test_index_has_no_addresses_and_predicts_unseen_flows(ensemble, unseen_flows):
    index = ensemble.case_builder.precedent_index
    assert "@src_ip" in unseen_flows.columns
    assert not any("ip" in name.split("_") or "srcip" in name for name in index.table.columns)
    assert ((index.find_neighbors(unseen_flows).votes > 0.5) == unseen_flows[ATTACK].to_numpy()).mean() > 0.85
