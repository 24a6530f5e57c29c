"""Replies that satisfy AutoDP's contracts, and a loopback chat server that returns scripted replies."""

import json
from contextlib import contextmanager
from pathlib import Path

from flowsieve.trainer.autodp.codegen.static_validation import get_sampler_imports
from tests.http_server import build_response, serve_http

REDUCTION_PROGRAM = Path(__file__).with_name("reduce.txt").read_text()

_TRANSFORM_TEMPLATE = Path(__file__).with_name("transform.txt").read_text()
_RESAMPLE = 'train, labels = {}(sampling_strategy=candidate["{}"], random_state=42{}).fit_resample(train, labels)'
_CLEAN = 'train, labels = clean_rows(train, labels, {}(sampling_strategy="all"{}), candidate["floors"])'
_SMOTE = _RESAMPLE.format("SMOTE", "targets", ', k_neighbors=candidate["neighbours"]')
_TOMEK_LINKS = f'for _ in range(candidate["passes"]): {_CLEAN.format("TomekLinks", "")}'
_ENN = _CLEAN.format("EditedNearestNeighbours", ', kind_sel=candidate["rule"]')
_RESAMPLING_STATEMENTS = {
    "None": ["pass"],
    "RandomOverSampler": [_RESAMPLE.format("RandomOverSampler", "targets", "")],
    "SMOTE": [_SMOTE],
    "ADASYN": [
        _RESAMPLE.format("ADASYN", "targets", ', n_neighbors=candidate["neighbours"]'),
        'train, labels = train[: candidate["max_rows"]], labels[: candidate["max_rows"]]',
    ],
    "RandomUnderSampler": [_RESAMPLE.format("RandomUnderSampler", "floors", "")],
    "TomekLinks": [_TOMEK_LINKS],
    "EditedNearestNeighbours": [_ENN],
    "SMOTETomek": [_SMOTE, _TOMEK_LINKS],
    "SMOTEENN": [_SMOTE, _ENN],
}


def build_transform_program(family):
    """Return a correct stage 2 program for the resampling `family`."""
    imports = "\n".join("from {} import {}".format(*name.rsplit(".", 1)) for name in get_sampler_imports(family))
    statements = "\n        ".join(_RESAMPLING_STATEMENTS[family])
    return _TRANSFORM_TEMPLATE.replace("SAMPLER_IMPORTS", imports).replace("SAMPLING", statements)


def build_family_reply(family):
    return json.dumps({"resampling_family": family})


def build_nomination_reply(*feature_names):
    nominations = [{"name": name, "role": "volume", "tier": 0, "protected": True} for name in feature_names]
    return json.dumps({"nominations": nominations})


def format_code_block(code):
    return f"```python\n{code}```"


@contextmanager
def serve_replies(*replies):
    """Yield the `--llm` value of a server that returns `replies` in order, and the list of its chat request bodies."""
    chat_requests = []

    def handle_request(request):
        if request.method != "POST":
            return build_response(404)
        reply = replies[len(chat_requests)]
        chat_requests.append(request.body)
        return build_response(body={"choices": [{"message": {"content": reply}}]})

    with serve_http(handle_request) as server:
        yield f"{server.url}/v1#scripted", chat_requests
