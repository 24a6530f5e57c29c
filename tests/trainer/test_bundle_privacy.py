"""No file of a bundle contains an identifier from the training data."""

import numpy as np
import polars as pl
import pytest

import flowsieve
from flowsieve.demo import simulate_flows
from flowsieve.store import create_mark, save_marks

IDENTIFIERS = ["mallory", "ws-0142", "10.1.2.6", "10_1_2_6", "167838214", "00:1b:44:11:3a:b7"]
METHOD_SETTINGS = {
    "automl": {"trials": 0},
    "autodp": {"method": "autodp"},
    "issa": {"method": "issa", "epochs": 1, "classifier": "tree"},
    "baseline": {"baseline": True},
}


def make_flows():
    """Return simulated flows whose identifiers predict the label, so that any method would select them."""
    is_attack = pl.col("label") == 1
    row_index = pl.int_range(pl.len())

    def choose_by_label(attack_value, benign_value):
        return pl.when(is_attack).then(pl.lit(attack_value)).otherwise(pl.lit(benign_value))

    flows = simulate_flows(500, seed=1).select("proto", "service", "dur", "sbytes", "dbytes", "spkts", "label")
    return flows.with_columns(
        c1=choose_by_label("CORP\\mallory", "CORP\\bob"),
        c2=choose_by_label("mallory", "bob"),
        c3=choose_by_label("WS-0142", "WS-0007"),
        c4=choose_by_label("10.1.2.6 (db)", "10.1.2.7 (web)"),
        c5=choose_by_label(167838214, 167838215),
        c6=choose_by_label("nic 00:1b:44:11:3a:b7", "none"),
        service=pl.when(row_index % 50 == 0).then(pl.lit("mallory@example.org")).otherwise("service"),
        spkts=pl.when(row_index == 7).then(pl.lit("mallory")).otherwise(pl.col("spkts").cast(pl.String)),
        attack_cat=choose_by_label("Scan from 10.1.2.6", "Normal"),
        **{"seen_10.1.2.6": pl.Series(np.arange(500) % 3)},
    )


@pytest.mark.parametrize("method", METHOD_SETTINGS)
def test_bundle_files_contain_no_identifiers(method, tmp_path):
    data_path = tmp_path / "from-10.1.2.6.csv"
    store_path = tmp_path / "feedback.db"
    directory = tmp_path / "model"
    make_flows().write_csv(data_path)
    flow = {"proto": "tcp", "service": "CORP\\mallory", "dur": 9, "sbytes": 9, "dbytes": 9, "spkts": 9}
    flow |= dict.fromkeys(["c1", "c2"], "mallory")
    alert = {"id": "ws-0142:1", "verdict": "attack", "category": "Scan", "score": 1, "flow": flow}
    save_marks(store_path, [create_mark(alert, None, False, None, "mallory's backup")])
    feedback_settings = {"feedback": store_path} if method == "baseline" else {}

    flowsieve.train(data_path, out=directory, test=data_path, **METHOD_SETTINGS[method], **feedback_settings)
    assert "service" in pl.read_parquet(directory / "sample.parquet").columns
    for path in directory.iterdir():
        text = pl.read_parquet(path).write_csv() if path.suffix == ".parquet" else path.read_text(errors="replace")
        assert not [identifier for identifier in IDENTIFIERS if identifier in text.lower()], path.name
