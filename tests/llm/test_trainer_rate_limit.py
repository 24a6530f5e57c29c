import json
from dataclasses import asdict

import flowsieve
from flowsieve.trainer.automl.policy import build_default_policy
from tests.http_server import build_response, respond_in_order, serve_http


def train_with_server(server, simulated, output_directory):
    flowsieve.train(simulated / "test.csv", out=output_directory, llm=f"{server.url}/v1#model", trials=1)
    return json.loads((output_directory / "policy.json").read_text())


def test_trainer_waits_for_retry_after_and_uses_the_reply(simulated, tmp_path):
    reply = json.dumps(asdict(build_default_policy(19)))
    completion = build_response(body={"choices": [{"message": {"content": reply}}]})
    throttled = build_response(429, headers={"Retry-After": 1})
    with serve_http(respond_in_order(build_response(404), throttled, completion)) as server:
        assert train_with_server(server, simulated, tmp_path / "model")["reply"] == reply
    assert server.requests[2].arrival_time - server.requests[1].arrival_time >= 1


def test_trainer_uses_the_default_policy_under_a_long_rate_limit(simulated, tmp_path):
    with serve_http(lambda _: build_response(429, headers={"Retry-After": 3000})) as server:
        assert "rate limited" in json.dumps(train_with_server(server, simulated, tmp_path / "model"))
    assert len(server.requests) == 1
