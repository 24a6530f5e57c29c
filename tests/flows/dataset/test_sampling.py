"""Sampling flows while they are read."""

import numpy as np
import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

from flowsieve.flows import LABEL
from flowsieve.flows.dataset import FlowSampler, read_dataset
from flowsieve.flows.sources import Source


def create_sampler(row_limit):
    return FlowSampler(lambda _column_count, _class_count: row_limit, seed=1)


def sample_frame(frame, row_limit, frame_rows):
    sampler = create_sampler(row_limit)
    for rows in frame.iter_slices(frame_rows):
        sampler.add_rows(rows)
    return pl.concat(sampler.pop_frames())


def make_rows(class_sizes):
    labels = np.repeat([f"class {index}" for index in range(len(class_sizes))], class_sizes)
    return pl.DataFrame({LABEL: labels}).with_row_index()


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 1500), min_size=1, max_size=5), st.integers(100, 2000))
def test_sample_is_ordered_retains_rare_classes_and_is_independent_of_batching(class_sizes, frame_rows):
    frame = make_rows(class_sizes)
    sample = sample_frame(frame, 500, frame_rows)
    assert sample.equals(sample_frame(frame, 500, frame.height))
    assert sample["index"].is_sorted()
    assert min(500, frame.height) <= sample.height <= 500 + 5 * len(class_sizes)
    sample_sizes = sample[LABEL].value_counts().sort(LABEL)["count"]
    assert all(count >= min(size, 5) for count, size in zip(sample_sizes, class_sizes, strict=True))


def test_sample_is_uniform_over_the_stream():
    sample = sample_frame(make_rows([100_000]), 5000, 5000)
    assert np.allclose(np.bincount(sample["index"] // 20_000), 1000, rtol=0.1)


def test_sample_is_uniform_if_the_labels_were_drawn_with_the_same_seed():
    frame = pl.DataFrame({LABEL: np.random.default_rng(1).choice(["benign", "attack"], 20_000, p=[0.5, 0.5])})
    assert 0.45 < (sample_frame(frame, 2000, 5000)[LABEL] == "attack").mean() < 0.55


def test_buffer_stays_bounded_with_a_label_for_each_row():
    frame = pl.DataFrame({LABEL: np.arange(20_000).astype(str)})
    sampler = create_sampler(1000)
    for rows in frame.iter_slices(500):
        sampler.add_rows(rows)
        assert sum(buffered_rows.height for buffered_rows in sampler._frames) <= 2000


def test_sampled_dataset_has_exact_counts_and_excludes_shuffled_row_numbers(tmp_path):
    rng = np.random.default_rng(0)
    labels = ["normal"] * 4000 + [None] * 50 + ["dos"] * 1947 + ["worm"] * 3
    columns = {"n": rng.permutation(6000), "sent": rng.integers(500, size=6000), "label": labels}
    pl.DataFrame(columns).write_csv(tmp_path / "flows.csv")
    dataset = read_dataset([Source(tmp_path / "flows.csv", block_bytes=10_000)], sampler=create_sampler(1000))
    assert list(dataset.features) == ["sent"]
    assert dataset.excluded_columns["n"] == "a row number"
    assert dataset.frame[LABEL].tail(3).to_list() == ["worm"] * 3
    assert dataset.read_flow_count == 6000
    assert "50 rows without a label left out" in dataset.notes
    assert f"sample of {dataset.frame.height:,} of the 5,950 flows" in dataset.notes[-1]
