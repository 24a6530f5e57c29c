import numpy as np
import polars as pl
import pytest

from flowsieve.common import InputError
from flowsieve.demo import simulate_flows
from flowsieve.features import select_portable_features
from flowsieve.flows import ATTACK, DEFAULT_READ_OPTIONS, LABEL, ReadOptions
from flowsieve.flows.dataset import read_dataset, summarize_files
from flowsieve.flows.sources import Source
from tests.flows.samples import write_file


def read_classes(tmp_path, options=DEFAULT_READ_OPTIONS, **columns):
    """Return the labels and the benign class of a file with `columns` and one feature."""
    row_count = len(next(iter(columns.values())))
    path = write_file(tmp_path, pl.DataFrame({"size": range(row_count), **columns}).write_csv())
    dataset = read_dataset([path], options)
    assert list(dataset.features) == ["size"]
    assert (dataset.frame[ATTACK] == (dataset.frame[LABEL] != dataset.benign)).all()
    return dataset.frame[LABEL].to_list(), dataset.benign


def test_read_dataset_prefers_most_informative_label(tmp_path):
    types = ["dos", "xss", "normal"]
    assert read_classes(tmp_path, label=[1, 1, 0], type=types) == (types, "normal")
    assert read_classes(tmp_path, is_attack=[1, 0], Label=["Scan", "BENIGN"]) == (["Scan", "BENIGN"], "BENIGN")
    assert read_classes(tmp_path, attack_cat=["Quiet", "DoS"], label=[0, 1]) == (["Quiet", "DoS"], "Quiet")
    assert read_classes(tmp_path, label=[1.0, 1.0, 0.0]) == (["Attack", "Attack", "Benign"], "Benign")


def test_read_dataset_resolves_blank_class_by_binary_label(tmp_path):
    labels, _ = read_classes(tmp_path, attack_cat=["", "", "DoS", ""], label=[0, 1, 1, None])
    assert labels == ["Benign", "Attack", "DoS"]


def test_read_dataset_merges_class_spellings(tmp_path):
    spellings = [f"Web Attack {dash} XSS" for dash in ("\u2013", "\ufffd", "\u00ef\u00bf\u00bd")]
    spellings.append(" web attack xss")
    labels, _ = read_classes(tmp_path, label=[*spellings, "Normal", "Normal", "benign"])
    assert labels == ["Web Attack - XSS"] * 4 + ["Normal"] * 3


def test_read_dataset_uses_label_and_benign_options(tmp_path):
    assert read_classes(tmp_path, ReadOptions("Kind", "fine"), kind=["Fine", "worm"]) == (["Fine", "worm"], "Fine")
    assert read_classes(tmp_path, ReadOptions(benign="2"), label=[0, 1, 2]) == (["0", "1", "2"], "2")
    labels, _ = read_classes(tmp_path, ReadOptions("label"), attack_cat=["DoS", "Normal"], label=[1, 0])
    assert labels == ["Attack", "Benign"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"kind": ["a", "b"]}, "no label column. Name one with --label"),
        ({"label": ["fine", "worm"]}, "known to be benign.*--benign"),
        ({"label": [0, 1, 2]}, "are numbers.*--benign"),
        ({"label": [0, 2, 3]}, "are numbers.*--benign"),
        ({"label": [-1, 1]}, "--benign"),
        ({"label": [None, None]}, "is empty"),
        ({"label": [f"c{n}" for n in range(1001)]}, "limit is 1,000"),
    ],
)
def test_read_dataset_rejects_ambiguous_labels(tmp_path, columns, message):
    with pytest.raises(InputError, match=message):
        read_classes(tmp_path, **columns)


def test_read_dataset_excludes_addresses_and_times_by_content():
    rng = np.random.default_rng(0)
    row_count = 1500
    digits = rng.integers(0, 9, row_count)
    is_attack = rng.random(row_count) < 0.3
    table = {
        "a": rng.permutation(row_count),
        "b": [f"10.0.0.{n}" for n in digits],
        "c": 1.7e9 + rng.random(row_count) * 1e5,
        "d": [f"2026-01-0{n + 1} 10:00:00" for n in digits],
        "e": [f"host{n}.example.org" for n in digits],
        "f": [f"k{n:x}" for n in rng.integers(0, 2**40, row_count)],
        "g": is_attack.astype(int),
        "Source Port": digits,
        "Destination Port": digits,
        "size": rng.integers(40, 2**32, row_count),
        "service": np.array(["http", "dns", "-"])[digits % 3],
        "class": np.where(is_attack, "scan", "normal"),
    }
    assert read_dataset(pl.DataFrame(table)).features == {
        "destination_port": "number",
        "size": "number",
        "service": "category",
    }


def test_read_dataset_excludes_times_that_are_zero_without_a_reply(tmp_path):
    header = "dst2src_first_seen_ms,dst2src_last_seen_ms,timestamp_us,dst2src_duration_ms,label"
    path = write_file(tmp_path, f"{header}\n0,0,0,0,attack\n1767607200000,1767607200500,7,500,normal\n")
    assert list(read_dataset([path]).features) == ["dst2src_duration_ms"]


def test_read_dataset_keeps_columns_shared_by_all_files(tmp_path):
    simulate_flows(200).drop("sttl").write_csv(tmp_path / "a.csv")
    simulate_flows(200, seed=1).drop("dttl").write_parquet(tmp_path / "b.parquet")
    dataset = read_dataset([tmp_path])
    assert dataset.frame.height == 400
    assert {"sttl", "dttl"} <= dataset.excluded_columns.keys() - dataset.features.keys()


def test_read_dataset_infers_kind_from_later_blocks(tmp_path):
    path = write_file(tmp_path, "size,depth,method\n" + "1,-,-\n" * 99 + "2,7,GET\n")
    dataset = read_dataset([Source(path, block_bytes=200)], labelled=False)
    assert dataset.frame.rows() == [(1, None, "-")] * 99 + [(2, 7, "GET")]
    assert summarize_files([Source(path, block_bytes=200)])["features"] == dataset.features


def test_destination_port_is_portable_only_on_request():
    flows = simulate_flows(100)
    assert "flow.dst_port" not in read_dataset(flows, selection=select_portable_features()).features
    assert "flow.dst_port" in read_dataset(flows, selection=select_portable_features(destination_port=True)).features


@pytest.mark.parametrize(
    ("name", "format_name", "row_count", "class_count", "feature_count"),
    [
        ("unsw-nb15/UNSW_NB15_testing-set.csv", "unsw-nb15", 82_332, 10, 42),
        ("unsw-nb15/raw-3000.csv", "unsw-nb15", 3000, 6, 42),
        ("unsw-nb15/raw-20000.csv", "unsw-nb15", 20_000, 9, 42),
        ("nsl-kdd/KDDTrain+.txt", "nsl-kdd", 125_973, 5, 41),
        ("nsl-kdd/KDDTest+.txt", "nsl-kdd", 22_544, 5, 41),
        ("cicids2017/train.csv", "cicflowmeter", 7479, 10, 77),
        ("iotid20/sample.csv", "cicflowmeter", 6252, 2, 26),
        ("ton-iot/test.parquet", "ton-iot", 52_643, 10, 34),
        ("iot23/conn.log.labeled", "zeek", 23_145, 4, 13),
        ("sensors/zeek-conn.log", "zeek", 360, 0, 13),
        ("sensors/zeek-conn.json", "zeek", 50, 0, 13),
        ("sensors/suricata-eve.json", "suricata", 3512, 0, 21),
        ("sensors/argus-ra.csv", "argus", 42, 0, 25),
        ("sensors/argus.binetflow", "argus", 6751, 0, 11),
        ("sensors/nfdump.csv", "nfdump", 500, 0, 38),
        ("sensors/nfdump.json", "nfdump", 200, 0, 21),
    ],
)
def test_public_files_load_unmodified(data, name, format_name, row_count, class_count, feature_count):
    summary = summarize_files([data / name], portable_selection=select_portable_features())
    assert summary["format"] == format_name
    assert (summary["rows"], summary["rejected"], len(summary["classes"])) == (row_count, 0, class_count)
    assert len(read_dataset([data / name], labelled=class_count > 0).features) == feature_count
