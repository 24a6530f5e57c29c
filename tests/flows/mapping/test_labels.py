"""Which records are attacks, and which columns are labels."""

import json

import numpy as np
import polars as pl
import pytest

from flowsieve.demo import export_traffic
from flowsieve.flows import ATTACK, DEFAULT_READ_OPTIONS, JSON, LABEL, ColumnSelection, ReadOptions
from flowsieve.flows.dataset import read_dataset, summarize_files
from flowsieve.flows.sources import MessageReader, read_frame, read_messages
from tests.flows.samples import ZEEK_RECORD, to_json_lines, write_file

NO_COLUMNS = ColumnSelection({})
UNLABELLED = (None, None)
CLASSES = np.array(["Benign", "Scan", "DoS", "Benign"] * 25)
IS_ATTACK = CLASSES != "Benign"


def classify_record(options=DEFAULT_READ_OPTIONS, **cells):
    frame = read_frame(pl.DataFrame([cells]), NO_COLUMNS, options).frame
    return frame.select(LABEL, ATTACK).row(0) if LABEL in frame.columns else UNLABELLED


def get_exclusion(tmp_path, name, values):
    """Return why training leaves out a column beside CLASSES, or None if it is a feature."""
    frame = pl.DataFrame({"size": np.arange(len(CLASSES)) % 7, name: values, "label": CLASSES})
    dataset = read_dataset([write_file(tmp_path, frame.write_csv())])
    return next((reason for column, reason in dataset.excluded_columns.items() if column != "label"), None)


@pytest.mark.parametrize("options", [DEFAULT_READ_OPTIONS, ReadOptions(label="detailedlabel")])
@pytest.mark.parametrize(
    ("detailed_label", "label", "expected"),
    [
        ("Updates", "Benign", ("Benign", False)),
        ("DDoS", "normal", ("normal", False)),
        ("Updates", "0", ("Updates", False)),
        ("Updates", "benign-web", False),
        *((placeholder, "Benign", ("Benign", False)) for placeholder in ("-", "---", "(empty)", "none", "Unknown")),
        *(
            (placeholder, "Malicious", ("Malicious", True))
            for placeholder in ("-", "---", "(empty)", "None", "Unknown")
        ),
        ("Background", "0", ("Benign", False)),
        ("-", "Background", UNLABELLED),
        ("Updates", "Unknown", UNLABELLED),
        ("DNS", "Malicious", ("DNS", True)),
        ("From_benign", "Malicious", ("Malicious", True)),
        ("Normal-HTTP", "Botnet", ("Botnet", True)),
        ("none", "1", ("Attack", True)),
    ],
)
def test_binary_label_decides_and_detailed_label_names(options, detailed_label, label, expected):
    result = classify_record(options, detailedlabel=detailed_label, label=label)
    assert (result[1] if isinstance(expected, bool) else result) == expected


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["From-Normal-V42", "flow=To-Normal-V1-UDP", "benign-dns", "DNS_BENIGN", "NormalWeb", "Normal."], False),
        (["none", "---", "non-malicious", "No Attack", "not_an_attack"], False),
        (["Abnormal", "Non-Normal", "not benign", "Normal-DoS", "normal_portscan", "AbNormalLogin"], True),
        (["Slow-normal-read", "Normalizer", "To_benign-From_malicious", "Background-Scan", "Suspicious"], True),
        (["Unknown", "Background", "flow=Background-UDP-Established", "-"], None),
    ],
)
def test_single_label(labels, expected):
    assert {label: classify_record(label=label)[1] for label in labels} == dict.fromkeys(labels, expected)


def test_class_number_zero_is_not_a_verdict():
    assert classify_record(attack_cat="0", label="DoS") == ("DoS", True)
    assert classify_record(attack="0", label="Malicious") == ("Malicious", True)
    assert classify_record(attack="0", label="Video") == ("Video", False)


def test_ambiguous_column_does_not_overrule_an_attack():
    assert classify_record(attack_cat="DoS", type="normal", label="1") == ("DoS", True)


@pytest.mark.parametrize(
    ("benign", "cells", "expected"),
    [
        ("Background", {"label": "Background"}, False),
        ("-", {"attack_cat": "-"}, False),
        ("0", {"label": "Benign"}, False),
        ("Updates", {"detailedlabel": "Backup", "label": "Benign"}, False),
        ("Updates", {"detailedlabel": "Backup", "label": "Malicious"}, True),
    ],
)
def test_benign_option_adds_to_the_benign_labels(benign, cells, expected):
    assert classify_record(ReadOptions(benign=benign), **cells)[1] is expected


@pytest.mark.parametrize(("benign", "malicious"), [("Benign", "Malicious"), (0, 1)])
def test_benign_classes_are_one_class_everywhere(tmp_path, benign, malicious):
    pairs = [(benign, "DNS"), (benign, "DNS"), (benign, "Updates"), (malicious, "DNS")] * 300
    records = [ZEEK_RECORD | {"label": label, "detailedlabel": name} for label, name in pairs]
    (data_directory := tmp_path / "data").mkdir()
    path = write_file(data_directory, to_json_lines(*records))
    expected_counts = {"Benign": 900, "DNS": 300}
    assert summarize_files([path])["classes"] == expected_counts
    assert dict(read_dataset([path]).frame[LABEL].value_counts().rows()) == expected_counts
    export_traffic(data_directory, tmp_path / "traffic", DEFAULT_READ_OPTIONS)
    assert summarize_files(sorted((tmp_path / "traffic").glob("*.jsonl")))["classes"] == {"Normal": 900, "DNS": 300}


def test_second_labels_reach_neither_features_nor_messages(tmp_path):
    label_names = [
        *("attackType", "attackID", "attackDescription", "subcategory", "SubCat", "label_technique", "trueLabel"),
        *("isAttack", "mitre_tactic", "malwareFamily", "classId", "GroundTruth"),
    ]
    feature_names = ["ipv6_flow_label", "flowLabelIPv6", "mpls_top_label", "mplsLabel1", "dns_label_count"]
    record = dict.fromkeys(label_names, 1) | dict.fromkeys(feature_names, 16) | {"label": "Benign"}
    path = write_file(tmp_path, to_json_lines(record))
    assert list(read_dataset([path]).features) == [name.lower() for name in feature_names]
    (batch,) = read_messages([path])
    assert list(json.loads(batch.frame[JSON].item())) == feature_names
    (line,) = MessageReader(NO_COLUMNS).strip_labels([json.dumps(record).encode()])
    assert list(json.loads(line)) == feature_names


@pytest.mark.parametrize(
    ("values", "is_label"),
    [(["DoS"], True), ([0, 1], True), ([0], False), ([0, 1, 70000], False), (["0xa1", "-"], False)],
)
def test_flow_label_is_a_class_or_a_header_field_by_its_values(tmp_path, values, is_label):
    path = write_file(tmp_path, to_json_lines(*({"size": 1, "flow_label": value} for value in values)))
    (batch,) = read_messages([path])
    assert (LABEL in batch.frame.columns, "flow_label" in batch.frame[JSON][0]) == (is_label, not is_label)


def recode_classes(benign, scan, dos):
    return [{"Benign": benign, "Scan": scan, "DoS": dos}[name] for name in CLASSES]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("code", recode_classes(0, 1, 2)),
        ("code", recode_classes(2, 3, 1)),
        ("code", recode_classes(1, -1, -1)),
        ("campaign", [index % 8 if is_attack else None for index, is_attack in enumerate(IS_ATTACK)]),
        ("kind", recode_classes("a", "b", "c")),
        ("kind", recode_classes("---", "probe", "flood")),
        ("kind", ["Scan", *recode_classes("web", "scan", "dos")[1:]]),
    ],
)
def test_column_that_restates_the_label_is_excluded(tmp_path, name, values):
    assert get_exclusion(tmp_path, name, values) == "a copy of the label"


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("hops", recode_classes(64, 255, 128)),
        ("packets", recode_classes(3, 1, 2)),
        ("proto", recode_classes("tcp", "icmp", "udp")),
        ("conn_state", recode_classes("SF", "REJ", "S0")),
        ("ratio", recode_classes(0.0, 0.25, 0.5)),
        ("code", [1, *recode_classes(0, 1, 2)[1:]]),
    ],
)
def test_strong_feature_is_kept(tmp_path, name, values):
    assert get_exclusion(tmp_path, name, values) is None


def test_sensor_column_is_kept_though_it_separates_the_classes(tmp_path):
    records = [ZEEK_RECORD | {"local_orig": name == "Benign", "label": name} for name in CLASSES.tolist()]
    assert "local_orig" in read_dataset([write_file(tmp_path, to_json_lines(*records))]).features


def test_source_port_is_excluded_under_any_spelling(tmp_path):
    source_ports = [
        *("Src Pt", "spt", "sp", "src_port_zeek", "sourceTransportPort", "postNAPTSourceTransportPort", "port_src"),
        *("L4_SRC_PORT", "tcp.srcport", "src_xlt_port", "orig_p", "cli_port", "c_port", "Source Port Number"),
    ]
    other_names = ["dst_pt", "dsport", "transport", "same_src_port_rate", "ct_dst_sport_ltm", "is_sm_ips_ports"]
    path = write_file(tmp_path, to_json_lines(dict.fromkeys([*source_ports, *other_names], 7)))
    assert list(read_dataset([path], labelled=False).features) == other_names
