"""Validation of the AutoML policy, and its sources: an LLM, a file and the default."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import flowsieve
from flowsieve.common import InputError
from flowsieve.trainer.automl import method, planning
from flowsieve.trainer.automl.policy import (
    BALANCING_METHODS,
    MAX_FEATURE_COUNT,
    SEARCH_BOUNDS,
    build_default_policy,
    get_control_bounds,
    validate_policy,
)
from tests.http_server import build_response, serve_http
from tests.support import call_cli
from tests.trainer.flows import make_flows

FEATURE_COUNT = 19
"""The number of features in the simulated flows."""

JSON_SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.floats(0, 1)
    | st.sampled_from([*BALANCING_METHODS, "x"])
)
JSON_VALUES = st.recursive(
    JSON_SCALARS,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.sampled_from([*SEARCH_BOUNDS]), children),
    max_leaves=6,
)


def to_json_object(policy):
    return json.loads(json.dumps(asdict(policy)))


def make_proposal(**changes):
    return to_json_object(build_default_policy(FEATURE_COUNT)) | changes


def plan_policy(path, **settings):
    """Return the policy record that `--plan-only` prints for the flows at `path`."""
    return json.loads(flowsieve.train(path, plan_only=True, **settings))


@pytest.fixture
def fake_llm():
    """A chat server at `spec` that answers with `reply`, and appends each request's body to `requests`."""
    llm = SimpleNamespace(reply=None, requests=[])

    def handle_request(request):
        if request.method != "POST":
            return build_response(404)
        llm.requests.append(request.body)
        return build_response(body={"choices": [{"message": {"content": llm.reply}}]})

    with serve_http(handle_request) as server:
        llm.spec = f"{server.url}/v1#fake"
        yield llm


@given(st.dictionaries(st.sampled_from([*make_proposal(), "other"]), JSON_VALUES), st.integers(1, 300))
def test_validate_policy_enforces_bounds_and_is_idempotent(proposal, feature_count):
    policy, _ = validate_policy(proposal, feature_count)
    assert policy.balancing in BALANCING_METHODS
    for name, bounds in get_control_bounds(feature_count).items():
        assert bounds.low <= getattr(policy, name) <= bounds.high
    assert policy.min_features <= policy.max_features <= feature_count
    for name, (low, high) in policy.ranges.items():
        assert SEARCH_BOUNDS[name].low <= low <= high <= SEARCH_BOUNDS[name].high
    assert validate_policy(to_json_object(policy), feature_count) == (policy, [])


def test_validate_policy_clips_ranges_and_resets_empty_ranges():
    ranges = make_proposal()["ranges"] | {"num_leaves": [40, 9000], "n_estimators": [900, 1000], "reg_lambda": [5, 1]}
    policy, corrections = validate_policy(make_proposal(ranges=ranges), FEATURE_COUNT)
    default_ranges = build_default_policy(FEATURE_COUNT).ranges
    assert policy.ranges == default_ranges | {"num_leaves": (40, SEARCH_BOUNDS["num_leaves"].high)}
    corrected_names = [correction.split()[0] for correction in corrections]
    assert corrected_names == ["ranges.n_estimators", "ranges.num_leaves", "ranges.reg_lambda"]


def test_validate_policy_normalizes_balancing_name():
    expected = validate_policy(make_proposal(balancing="smote"), FEATURE_COUNT)
    assert validate_policy(make_proposal(balancing=" SMOTE"), FEATURE_COUNT) == expected


def test_policy_bounds_match_documentation():
    page = (Path(__file__).parents[3] / "docs/training.md").read_text()
    for name, bounds in {**SEARCH_BOUNDS, **get_control_bounds(MAX_FEATURE_COUNT)}.items():
        low, high = re.search(rf"^\| `{name}` \| (\S+) to (\S+)", page, re.MULTILINE).groups()
        assert float(low) == bounds.low
        assert bounds.high == MAX_FEATURE_COUNT or float(high) == bounds.high


@pytest.fixture(scope="module")
def flows_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("policy") / "flows.csv"
    make_flows(["Normal", "Flood"] * 150, attack_mean=3).write_csv(path)
    return path


@pytest.fixture(scope="module")
def onnx_without_llm(flows_path):
    return flowsieve.train(flows_path, out=flows_path.with_name("model"), trials=1).model.bundle.files["model.onnx"]


@pytest.mark.parametrize("is_accepted", [False, True])
def test_llm_policy_applies_if_accepted(fake_llm, flows_path, onnx_without_llm, tmp_path, monkeypatch, is_accepted):
    monkeypatch.setattr(method, "compare_llm_model", lambda *_: (is_accepted, "The verdict."))
    fake_llm.reply = json.dumps(make_proposal(balancing="none", ranges={"learning_rate": [0.07, 0.07]}))
    result = flowsieve.train(flows_path, out=tmp_path / "model", trials=1, llm=fake_llm.spec)
    assert (result.model.bundle.files["model.onnx"] != onnx_without_llm) == is_accepted
    assert json.loads(result.model.bundle.files["policy.json"])["is_applied"] == is_accepted
    assert "The verdict." in result.summary
    assert ("Under the deterministic policy" in result.summary) != is_accepted


def test_policy_record_stores_prompt_reply_and_corrections(fake_llm, flows_path, tmp_path):
    proposal = to_json_object(build_default_policy(2)) | {"balancing": "smote", "max_growth": 500}
    fake_llm.reply = json.dumps(proposal | {"note": "<script>alert(1)</script>"})
    flowsieve.train(flows_path, out=tmp_path / "model", llm=fake_llm.spec, trials=1)
    record = json.loads((tmp_path / "model/policy.json").read_text())
    request = fake_llm.requests[-1]
    assert record["prompt"] == request["messages"][-1]["content"]
    assert request["temperature"] == 0
    assert "max_correlation" in json.dumps(request["response_format"])
    assert record["reply"] == fake_llm.reply
    assert (record["policy"]["balancing"], record["policy"]["max_growth"]) == ("smote", 20)
    assert len(record["corrections"]) == 2
    report = (tmp_path / "model/report.html").read_text()
    assert "on the full folds its objective is" in report
    assert "&lt;script&gt;" in report
    assert "<script" not in report


def test_policy_prompt_has_no_values_column_names_or_classes(fake_llm, simulated):
    fake_llm.reply = json.dumps(make_proposal())
    plan_policy(simulated / "train.csv", llm=fake_llm.spec)
    request_text = json.dumps(fake_llm.requests)
    assert "6000" in request_text
    assert "mi_width (default 19, allowed 10 to 19)" in request_text
    assert not [word for word in ("tcp", "sbytes", "sttl", "Exploits", "train.csv") if word in request_text]


@pytest.mark.parametrize("reply", ["I cannot help with that", "[1, 2]", "{}"])
def test_policy_falls_back_to_default_on_invalid_reply(fake_llm, simulated, reply):
    fake_llm.reply = reply
    record = plan_policy(simulated / "test.csv", llm=fake_llm.spec)
    assert "deterministic policy ran" in record["origin"]
    assert record["reply"] == reply
    assert record["policy"] == plan_policy(simulated / "test.csv")["policy"]


def test_policy_from_real_gguf_model_is_within_bounds(gguf, simulated, monkeypatch):
    pytest.importorskip("llama_cpp")
    monkeypatch.setattr(planning, "_build_prompt", lambda _: "Answer in JSON.")  # the grammar alone makes it valid
    record = plan_policy(simulated / "test.csv", llm=str(gguf))
    reply = json.loads(record["reply"])
    assert "proposed the policy" in record["origin"]
    assert reply["balancing"] == record["policy"]["balancing"]
    assert reply["trials"] == record["policy"]["trials"]


def test_policy_file_accepts_edited_plan_only_output(flows_path, tmp_path, capsys):
    output_directory = tmp_path / "model"
    call_cli("train", flows_path, "--plan-only", "--out", output_directory)
    edited = json.loads(capsys.readouterr().out)
    assert not output_directory.exists()
    edited["policy"]["balancing"] = "adasyn"
    (tmp_path / "edited.json").write_text(json.dumps(edited), encoding="utf-8-sig")
    flowsieve.train(flows_path, out=output_directory, policy=tmp_path / "edited.json", trials=1)
    record = json.loads((output_directory / "policy.json").read_text())
    assert (record["policy"], record["corrections"]) == (edited["policy"], [])


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [("{", "not JSON"), ("[" * 100_000, "not JSON"), ("[]", "no policy"), ('{"format_version": 2}', "upgrade")],
    ids=["truncated", "deeply nested", "array", "newer version"],
)
def test_policy_file_rejects_invalid_content(simulated, tmp_path, content, expected_message):
    (tmp_path / "invalid.json").write_text(content)
    with pytest.raises(InputError, match=expected_message):
        plan_policy(simulated / "test.csv", policy=tmp_path / "invalid.json")
