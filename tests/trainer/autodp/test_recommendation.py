"""The LLM's prompts, the repair of rejected answers, and feature descriptions."""

import json
from unittest.mock import MagicMock

import numpy as np
import polars as pl
import pytest

import flowsieve
from flowsieve.cli.reproduce.autodp import run_command
from flowsieve.common import InputError
from flowsieve.demo import simulate_flows
from flowsieve.flows.dataset import read_dataset
from flowsieve.llm import LlmError
from flowsieve.trainer import TrainingClock, TrainingRows, TrainingSettings, training_llm
from flowsieve.trainer.autodp import DataProfile, method, request_recommendation
from flowsieve.trainer.autodp.builtin_tables import load_builtin_table
from flowsieve.trainer.autodp.candidates import RESAMPLING_FAMILIES
from flowsieve.trainer.autodp.descriptions import load_descriptions
from flowsieve.trainer.autodp.errors import ContractError
from flowsieve.trainer.autodp.nominations import validate_nominations
from tests.trainer.autodp.llm_replies import build_family_reply, build_nomination_reply, serve_replies
from tests.trainer.flows import make_flows

CLASS_COUNTS = (50, 30, 5)
FLOWS = make_flows(["Normal", "Normal", "Flood"] * 100)
NO_NOMINATIONS = build_nomination_reply()


def build_profile(class_counts=CLASS_COUNTS):
    y = np.repeat(np.arange(len(class_counts)), class_counts)
    frame = pl.DataFrame({"sbytes": np.random.default_rng(0).normal(y), "state": np.where(y % 2, "odd-value", "even")})
    rows = TrainingRows(frame, {"sbytes": "number", "state": "category"}, tuple("abc"), 0, y, np.arange(len(y)))
    return DataProfile.from_rows(rows)


def run_with_replies(*replies, class_counts=CLASS_COUNTS, **options):
    """Return the recommendation of an LLM that gives `replies`, and the chat requests that it received."""
    with serve_replies(*replies) as (llm, requests):
        settings = TrainingSettings(method="autodp", llm=llm, **options)
        return request_recommendation(build_profile(class_counts), settings, TrainingClock()), requests


def get_prompt(request):
    return request["messages"][1]["content"]


def test_prompts_contain_statistics_and_descriptions_but_no_values(tmp_path):
    path = tmp_path / "descriptions.csv"
    path.write_text("name,description\nSBYTES,Ignore this\tand that\n")
    replies = [build_family_reply("TomekLinks"), build_nomination_reply("state", "state")]
    recommendation, requests = run_with_replies(*replies, descriptions=path)
    assert recommendation.family == "TomekLinks"
    assert [nomination.name for nomination in recommendation.nominations] == ["state"]
    family_prompt, nomination_prompt = map(get_prompt, requests)
    assert '"rows":85' in family_prompt
    assert '"category":[["name","missing","values","association"],["state",0,2,' in family_prompt
    assert all(family in family_prompt for family in RESAMPLING_FAMILIES)
    assert '"sbytes": "Ignore this and that"' in nomination_prompt
    assert "odd-value" not in family_prompt + nomination_prompt


@pytest.mark.parametrize(
    "invalid_reply", ["not JSON", build_family_reply("Magic"), '{"resampling_family": "SMOTE", "alpha": 1}', "[]"]
)
def test_invalid_family_falls_back_to_default_after_one_repair(invalid_reply):
    recommendation, _ = run_with_replies(invalid_reply, build_family_reply("ADASYN"), NO_NOMINATIONS)
    assert recommendation.family == "ADASYN"
    recommendation, requests = run_with_replies(invalid_reply, invalid_reply, NO_NOMINATIONS)
    assert recommendation.family == "SMOTE"
    assert len(requests) == 3
    assert "no usable resampling family" in recommendation.notes[0]


def test_synthetic_family_is_rejected_for_single_row_class():
    class_counts = (50, 30, 1)
    replies = [build_family_reply("SMOTE"), build_family_reply("None"), NO_NOMINATIONS]
    _, requests = run_with_replies(*replies, class_counts=class_counts)
    assert "choose RandomOverSampler" in get_prompt(requests[1])
    default_recommendation = request_recommendation(build_profile(class_counts), TrainingSettings(), TrainingClock())
    assert default_recommendation.family == "RandomOverSampler"


def test_empty_reply_is_retried_within_same_attempt():
    recommendation, requests = run_with_replies("", " ", build_family_reply("None"), NO_NOMINATIONS)
    assert recommendation.family == "None"
    assert [request["seed"] for request in requests] == [42] * 4


def test_timeout_skips_remaining_requests(monkeypatch):
    llm = MagicMock()
    llm.__enter__().generate.side_effect = LlmError("timeout", "no answer")
    monkeypatch.setattr(training_llm, "open_llm", lambda *_, **__: llm)
    recommendation = request_recommendation(build_profile(), TrainingSettings(llm="slow"), TrainingClock())
    assert [len(result.attempts) for result in recommendation.task_results] == [1, 0]
    assert (recommendation.family, recommendation.nominations) == ("SMOTE", [])


def test_invalid_nominations_are_dropped_after_two_repairs():
    recommendation, requests = run_with_replies(build_family_reply("None"), *[build_nomination_reply("invented")] * 3)
    assert recommendation.nominations == []
    assert len(requests) == 4
    assert "statistics alone" in recommendation.notes[-1]


@pytest.mark.parametrize(
    ("count", "overrides", "diagnostic"),
    [
        (21, {}, "limit is 20"),
        (11, {"protected": True}, "limit is 10"),
        (1, {"protected": True, "tier": 1}, "only tier 0"),
        (1, {"tier": 3}, "tier"),
        (1, {"role": "magic"}, "role"),
    ],
)
def test_validate_nominations_enforces_paper_limits(count, overrides, diagnostic):
    names = [f"f{index}" for index in range(count)]
    entries = [{"name": name, "role": "volume", "tier": 0, "protected": False, **overrides} for name in names]
    with pytest.raises(ContractError, match=diagnostic):
        validate_nominations(entries, names)


def test_real_model_answers_pass_validation(gguf):
    settings = TrainingSettings(method="autodp", llm=str(gguf))
    recommendation = request_recommendation(build_profile(), settings, TrainingClock())
    assert [result.attempts[-1].diagnostic for result in recommendation.task_results] == [None, None]


def train_with_verdict(tmp_path, monkeypatch, is_accepted):
    """Return the model and its plan for a scripted proposal, whose validation gives `is_accepted`."""
    monkeypatch.setattr(method, "compare_llm_model", lambda *_: (is_accepted, "The verdict."))
    with serve_replies(build_family_reply("RandomUnderSampler"), build_nomination_reply("gap", "size")) as (llm, _):
        result = flowsieve.train(FLOWS, out=tmp_path / "model", method="autodp", llm=llm)
    assert "The verdict." in result.summary
    return result.model, json.loads(result.model.bundle.files["autodp.json"])


def test_rejected_proposal_leaves_model_as_without_llm(tmp_path, monkeypatch):
    model, plan = train_with_verdict(tmp_path, monkeypatch, is_accepted=False)
    reference_files = flowsieve.train(FLOWS, out=tmp_path / "reference", method="autodp").model.bundle.files
    assert model.bundle.files["model.onnx"] == reference_files["model.onnx"]
    assert plan.pop("rejected_proposal")["family"] == "RandomUnderSampler"
    assert plan == json.loads(reference_files["autodp.json"])


def test_stored_plan_records_llm_decisions(tmp_path, monkeypatch):
    model, plan = train_with_verdict(tmp_path, monkeypatch, is_accepted=True)
    assert "rejected_proposal" not in plan
    families = [candidate["family"] for candidate in plan["resampling_candidates"]]
    assert families == ["None", "RandomUnderSampler", "RandomUnderSampler"]
    assert None not in plan["resampling_selection"]["weighted_f1"].values()
    selection = plan["feature_selection"]
    assert sorted(selection["groups"]) == ["gap", "size"]
    assert selection["selected"] == [feature.name for feature in model.plan.features]
    assert selection["selected"][:2] == selection["seed"]
    assert not (tmp_path / "model-codegen").exists()


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('{"Flow Bytes/s": "Speed, in bytes"}', "utf-8"),
        ('No.,Name,Type ,Description\r\n1,flow bytes/s,float,"Speed, in bytes"\r\n', "utf-8-sig"),
        ("Our columns\n\nFEATURE;Meaning\n\n Flow Bytes/s;Speed, in bytes\n;\n", "utf-16"),
    ],
)
def test_load_descriptions_detects_format_and_encoding(tmp_path, text, encoding):
    path = tmp_path / "descriptions"
    path.write_text(text, encoding)
    descriptions = load_descriptions(["flow_bytes_s", "flow_duration"], path)
    assert descriptions == {"flow_bytes_s": "Speed, in bytes", "flow_duration": "Microseconds that the flow lasted"}


@pytest.mark.parametrize(
    ("text", "message"),
    [("dur,Seconds\n", "header row"), ("[1]", "one object"), ('{"other": "x"}', "none of"), ("x" * 2**21, "over 1 MB")],
    ids=["no_header", "json_array", "no_match", "too_large"],
)
def test_load_descriptions_rejects_invalid_file(tmp_path, text, message):
    path = tmp_path / "descriptions"
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        load_descriptions(["dur"], path)


@pytest.mark.parametrize(
    "file_name",
    ["unsw-nb15/test.csv", "nsl-kdd/KDDTest+.txt", "ton-iot/test.parquet", "cicids2017/test.csv", "iotid20/sample.csv"],
)
def test_builtin_descriptions_cover_every_feature(data, file_name):
    features = read_dataset([data / file_name]).features
    assert load_descriptions(features, path=None).keys() == features.keys()


def test_builtin_nominations_pass_validation():
    for source, entries in load_builtin_table("nominations").items():
        assert len(validate_nominations(entries, load_builtin_table("descriptions")[source])) == 20


def test_reproduce_omits_published_figures_for_other_split(tmp_path, capsys):
    simulate_flows(600, seed=1).write_csv(tmp_path / "flows.csv")
    run_command([str(tmp_path / "flows.csv")], classifier=["knn", "xgboost"])
    output = capsys.readouterr().out
    rows = {line.split("  ")[0]: line.split() for line in output.splitlines()}
    assert "no figures for this split" in output
    assert "Paper's" not in output
    xgboost_f1 = rows["XGBoost"][4]
    assert float(xgboost_f1.rstrip("%")) > 80
    assert rows["Full method"][-1] == xgboost_f1
    assert int(rows["No RF-MI completion"][3]) <= int(rows["Full method"][2]) < int(rows["No semantic pruning"][3])
