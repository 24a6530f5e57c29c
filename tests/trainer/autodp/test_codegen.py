"""Generated code: accepted programs, each kind of rejection, and the repair loop."""

import json
from contextlib import nullcontext

import pytest

import flowsieve
from flowsieve.trainer.autodp import method
from flowsieve.trainer.autodp.codegen import generation
from flowsieve.trainer.autodp.codegen.reduction_contract import validate_reduction_code
from flowsieve.trainer.autodp.codegen.static_validation import extract_program
from flowsieve.trainer.autodp.codegen.transform_contract import validate_transform_code
from flowsieve.trainer.autodp.errors import ContractError
from tests.trainer.autodp.llm_replies import (
    REDUCTION_PROGRAM,
    build_family_reply,
    build_nomination_reply,
    build_transform_program,
    format_code_block,
    serve_replies,
)
from tests.trainer.flows import make_flows

TRANSFORM_PROGRAM = build_transform_program("SMOTE")
FEATURE_NAMES = ["sbytes", "state"]
# Statements near the start and the end of `transform`, at which the tests insert defects.
START = "    parts = []\n"
END = '    train.attrs["audit"] ='


def replace_once(code, old, new):
    assert old in code
    return code.replace(old, new, 1)


@pytest.fixture
def train_with_codegen(sandbox, tmp_path, monkeypatch):
    """A function that trains into tmp_path/model with an LLM's spec, and uses the LLM's proposal whatever its score."""
    monkeypatch.setattr(generation, "open_sandbox", lambda: nullcontext(sandbox))
    monkeypatch.setattr(method, "compare_llm_model", lambda *_: (True, ""))
    flows = make_flows(["Normal", "Flood"] * 150).rename({"size": "sbytes", "gap": "state"})
    return lambda llm: flowsieve.train(flows, out=tmp_path / "model", method="autodp", llm=llm, codegen=True)


@pytest.mark.parametrize("family", ["None", "ADASYN", "RandomUnderSampler", "TomekLinks", "SMOTEENN"])
def test_transform_validation_accepts_correct_program(sandbox, family):
    validate_transform_code(build_transform_program(family), family, sandbox)


def test_reduction_validation_returns_nominations_of_correct_program(sandbox):
    nominations = validate_reduction_code(REDUCTION_PROGRAM, FEATURE_NAMES, TRANSFORM_PROGRAM, sandbox)
    assert [nomination.name for nomination in nominations] == FEATURE_NAMES


@pytest.mark.parametrize(
    ("old", "new", "diagnostic"),
    [
        ("def needs_log(values):", "def needs_log(values)", r"not valid Python.*in `def needs_log\(values\)`"),
        ("import numpy as np", "import os", "import os is not allowed"),
        ("import numpy as np", "from pathlib import Path", "importing pathlib.Path"),
        ("import SMOTE", "import ADASYN", "importing imblearn.over_sampling.ADASYN"),
        (START, "    open\n", "the name open"),
        (START, "    __builtins__\n", "the name __builtins__"),
        (START, "    train.to_csv\n", r"attribute \.to_csv is not allowed, in `train.to_csv`"),
        (START, "    train.__class__\n", r"attribute \.__class__"),
        (START, "    '__class__'\n", "special attribute"),
        (START, "    global POLICY\n", "Global syntax"),
        ("def encode_categories", "len([])\ndef encode_categories", "top level"),
        ("drop, candidate):", "drop):", r"must define, once, transform\("),
        ('"max_one_hot": 16', '"max_one_hot": 32', "POLICY must be exactly"),
        ('"max_one_hot": 16', '"max_one_hot": 4 * 4', "plain literal"),
        (START, "#" * 40_000, "over 40,000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_static_validation_rejects_code_without_running_it(old, new, diagnostic):
    with pytest.raises(ContractError, match=diagnostic):
        validate_transform_code(replace_once(TRANSFORM_PROGRAM, old, new), "SMOTE", sandbox=None)


@pytest.mark.parametrize(
    ("old", "new", "diagnostic"),
    [
        (START, "    1 / 0\n", "ZeroDivisionError: division by zero, in `1 / 0`"),
        (START, START + "    train['unused'] = 2.0\n", "changed its arguments"),
        ("return train, labels, held_out", "return train", "must return"),
        (".astype(float) for", " for", "no text or booleans"),
        ('[*categories, POLICY["unknown"]]', "categories", "columns of held_out must be"),
        ("values.fillna(pair[0].median())", "values.fillna(values.median())", "wrong or missing values"),
        ("values.min() >= 0 and ", "", r"wrong or missing values: \['signed'\]|non-finite|NaN"),
        (
            "encoder.fit_transform(pair[0].to_frame(), labels)",
            "encoder.fit(pair[0].to_frame(), labels).transform(pair[0].to_frame())",
            "service_a",
        ),
        ('audit["logged"].append(name)', "pass", r'\["logged"\] must be'),
        (END, "    train['gap'] += 1e-9 * held_out['size'].sum()\n" + END, "depends on held_out"),
        ('candidate["family"] != "None"', "False", "samplers that ran"),
        ('k_neighbors=candidate["neighbours"]', "k_neighbors=2", "SMOTE must have k_neighbors=5"),
        ('sampling_strategy=candidate["targets"]', 'sampling_strategy="auto"', "must have sampling_strategy"),
        (END, "    train, labels = train[labels != 'e'], labels[labels != 'e']\n" + END, "class e must end with"),
        (END, "    train, labels = pd.concat([train, train]), pd.concat([labels, labels])\n" + END, "max_rows is 400"),
        (END, "    labels = labels[::-1]\n" + END, "no longer match their labels"),
    ],
    ids=lambda text: text[-20:],
)
def test_transform_validation_reports_contract_violation(sandbox, old, new, diagnostic):
    with pytest.raises(ContractError, match=diagnostic):
        validate_transform_code(replace_once(TRANSFORM_PROGRAM, old, new), "SMOTE", sandbox)


@pytest.mark.parametrize(
    ("old", "new", "diagnostic"),
    [
        ('"sbytes"', '"bytes"', "not exact names"),
        ('"min_score": 0.55', '"min_score": 0.5', "THRESHOLDS must be exactly"),
        ("def compute_", "def needs_log(): pass\ndef compute_", r"already uses the names \['needs_log'\]"),
        ("labels, 50, 8", "labels, 5, 8", "two forests"),
        ("discrete_features=mask", "discrete_features=False", "the contract's mask"),
        (" and not is_redundant", "", "columns of train must be"),
        ('group_importances.max() >= THRESHOLDS["min_importance"]', "True", "columns of train must be"),
        ('"seed_count": len(seed)', '"seed_count": 0', "seed_count"),
        ('raise ValueError("the audits differ")', "pass", "if its audit differs"),
    ],
    ids=lambda text: text[-20:],
)
def test_reduction_validation_reports_contract_violation(sandbox, old, new, diagnostic):
    with pytest.raises(ContractError, match=diagnostic):
        validate_reduction_code(replace_once(REDUCTION_PROGRAM, old, new), FEATURE_NAMES, TRANSFORM_PROGRAM, sandbox)


def test_extract_program_ignores_prose_and_examples_but_rejects_two_blocks():
    assert extract_program(f"Here it is:\n{format_code_block('x = 1')}\nEnjoy.") == "x = 1\n"
    assert extract_program(format_code_block("def f(): pass\n") + format_code_block("f()\n")) == "def f(): pass\n"
    with pytest.raises(ContractError, match="one Python code block"):
        extract_program(format_code_block("x = 1\n") * 2)


def test_codegen_repairs_code_and_saves_it_outside_bundle(train_with_codegen, tmp_path):
    forbidden_program = replace_once(TRANSFORM_PROGRAM, "import numpy", "import os, numpy")
    failing_program = replace_once(TRANSFORM_PROGRAM, START, "    1 / 0\n")
    invalid_reduction = replace_once(REDUCTION_PROGRAM, "sbytes", "bytes")
    programs = [forbidden_program, failing_program, TRANSFORM_PROGRAM, invalid_reduction, REDUCTION_PROGRAM]
    with serve_replies(build_family_reply("SMOTE"), *map(format_code_block, programs)) as (llm, requests):
        result = train_with_codegen(llm)

    sampling_options = [(request["temperature"], request["seed"]) for request in requests[1:]]
    assert sampling_options == [(0, 42), (0.1, 43), (0.1, 44), (0, 42), (0.1, 43)]
    assert all(len(request["messages"]) == 2 for request in requests)
    assert "import os is not allowed" in requests[2]["messages"][1]["content"]
    assert "ZeroDivisionError" in requests[3]["messages"][1]["content"]
    assert "def needs_log" not in json.dumps(requests[4])

    run_directory = tmp_path / "model-codegen" / "run-1"
    assert (run_directory / "pipeline.py").read_text() == f"{TRANSFORM_PROGRAM}\n\n{REDUCTION_PROGRAM}"
    assert failing_program in (run_directory / "stage-2-attempt-2.txt").read_text()
    assert (run_directory / "stage-3-attempt-1.txt").read_text().startswith("Rejected: these nominations")
    assert json.loads(result.model.bundle.files["autodp.json"])["feature_selection"]["groups"] == FEATURE_NAMES
    assert not any(b"def needs_log" in path.read_bytes() for path in (tmp_path / "model").iterdir())


def test_codegen_falls_back_to_builtin_operators_after_last_attempt(train_with_codegen, tmp_path):
    replies = [build_family_reply("None"), *["I cannot do that."] * 6, build_nomination_reply("state")]
    with serve_replies(*replies) as (llm, requests):
        result = train_with_codegen(llm)
    assert len(requests) == 8
    assert result.summary.count("training finished on our own operators") == 2
    assert "state" in result.model.plan.column_selection.required
    run_directory = tmp_path / "model-codegen" / "run-1"
    assert len(list(run_directory.glob("*attempt*"))) == 6
    assert not (run_directory / "pipeline.py").exists()
