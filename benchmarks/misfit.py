"""Whether `score` reports that a model does not fit, on its own network and on others.

usage: python benchmarks/misfit.py
"""

import tempfile
from pathlib import Path

import polars as pl
from incidents_ranking import parse_json_lines, run_flowsieve, train_portable_model, write_benign_files
from reference import get_data_path, print_table


def measure_fit(model_title: str, model_path: Path, traffic_title: str, traffic_path: Path) -> dict[str, object]:
    """Score `traffic_path`, aggregate its alerts, and return a table row."""
    score_output = run_flowsieve("score", model_path, traffic_path)
    incidents = parse_json_lines(run_flowsieve("incidents", "-", input=score_output))
    last_alert = parse_json_lines(score_output.splitlines()[-1])[0]
    result = "fits"
    if last_alert.get("model_misfit"):
        result = f"misfit: {last_alert['hosts_over_budget']} of {last_alert['hosts_assessed']} hosts"
    severe_sources = {incident["src_ip"] for incident in incidents if incident["severity"] in ("high", "critical")}
    return {
        "Model": model_title,
        "Traffic": traffic_title,
        "Result at the last alert": result,
        "Hosts at high or above": len(severe_sources),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        ton_model = "ToN_IoT", train_portable_model(directory / "ton-model")
        _, unsw_path = write_benign_files(directory)
        unsw_flows = pl.read_csv(unsw_path, infer_schema=False)
        unsw_flows.slice(unsw_flows.height // 2).write_csv(unsw_path)
        for seed in (0, 1):
            (directory / f"simulated-{seed}.csv").write_text(run_flowsieve("simulate", "--seed", seed))
        run_flowsieve("train", directory / "simulated-0.csv", "--trials", 0, "--out", directory / "simulated-model")
        cases = [
            (*ton_model, "RITA's dnscat2 day", get_data_path("captures/rita-dnscat2-day/conn.log.gz")),
            (*ton_model, "the second half of UNSW-NB15's benign raw rows", unsw_path),
            (*ton_model, "ToN_IoT's test flows", get_data_path("ton-iot/test.parquet")),
            ("simulated", directory / "simulated-model", "simulated, with another seed", directory / "simulated-1.csv"),
        ]
        print_table([measure_fit(*case) for case in cases])


if __name__ == "__main__":
    main()
