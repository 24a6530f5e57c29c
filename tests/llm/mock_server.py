"""A simulated LLM server with parallel slots, for tests and benchmarks. It speaks any one of the three APIs."""

import json
import math
import threading
import time
import zlib
from collections import deque
from contextlib import contextmanager

from tests.http_server import build_response, serve_http

APIS = ("llama-server", "openai", "ollama")
_VERDICT_PREFIX = '{"prediction":"'
_VERDICTS = ("attack", "benign")
_INFERENCE_PATHS = {"llama-server": "/completion", "openai": "/v1/chat/completions", "ollama": "/api/chat"}


@contextmanager
def serve_mock_llm(api, slot_count=1, latency=0.0, **options):
    """Yield a running MockLlmServer. Its `url` is a value for --llm."""
    mock = MockLlmServer(api, slot_count, latency, **options)
    with serve_http(mock.handle_request) as server:
        mock.url = server.url + ("/v1" if api == "openai" else "")
        mock.requests = server.requests
        try:
            yield mock
        finally:
            mock.unblocked.set()


def hash_to_probability(prompt):
    """Return a probability that depends only on `prompt`."""
    return (zlib.crc32(prompt.encode()) % 999 + 1) / 1001


def build_first_value(schema):
    """Return the JSON value that takes the first alternative everywhere in `schema`."""
    if "const" in schema:
        return schema["const"]
    if "enum" in schema:
        return schema["enum"][0]
    if "anyOf" in schema:
        return build_first_value(schema["anyOf"][0])
    match schema["type"]:
        case "object":
            return {name: build_first_value(subschema) for name, subschema in schema["properties"].items()}
        case "array" if "prefixItems" in schema:
            return [build_first_value(subschema) for subschema in schema["prefixItems"]]
        case "array":
            return [build_first_value(schema["items"]) for _ in range(schema.get("minItems", 0))]
        case "string":
            return "x" * schema.get("minLength", 0)
    return {"null": None, "boolean": True}.get(schema["type"], schema.get("minimum"))


class MockLlmServer:
    """Runs `slot_count` inference requests at once, each for `latency` seconds, and queues the others in order.

    Args:
        api: One of APIS.
        reports_slots: Whether llama-server's /props has `total_slots`.
        busy_status: If set, a request that finds no free slot gets this HTTP status instead of being queued.

    Attributes:
        get_probability: Maps a prompt to the probability of "attack".
        generate_text: Maps `(prompt, schema)` to a reply. `schema` is None on llama-server's API, which gets a grammar.
        error_response: If set, the response to every inference request.
        unblocked: While this event is clear, inference requests keep their slots.
        prompts: The prompt of each inference request that got a slot.
        in_flight_count: The inference requests that are running or queued.
        peak_in_flight_count: The maximum of `in_flight_count`.
        rejection_count: The requests that got `busy_status`.
    """

    def __init__(self, api, slot_count, latency, reports_slots=True, busy_status=None):
        self.api = api
        self.slot_count = slot_count
        self.latency = latency
        self.reports_slots = reports_slots
        self.busy_status = busy_status
        self.get_probability = hash_to_probability
        self.generate_text = self._generate_default_text
        self.error_response = None
        self.unblocked = threading.Event()
        self.unblocked.set()
        self.prompts = []
        self.peak_in_flight_count = 0
        self.rejection_count = 0
        self._condition = threading.Condition()
        self._in_flight_requests = deque()

    @property
    def in_flight_count(self):
        return len(self._in_flight_requests)

    def handle_request(self, request):
        if request.path != _INFERENCE_PATHS[self.api]:
            body = self._build_metadata(request.path, request.body)
            return build_response(404) if body is None else build_response(body=body)
        with self._condition:
            if self.busy_status and self.in_flight_count >= self.slot_count:
                self.rejection_count += 1
                return build_response(self.busy_status)
            self._in_flight_requests.append(request)
            self.peak_in_flight_count = max(self.peak_in_flight_count, self.in_flight_count)
            self._condition.wait_for(lambda: self._in_flight_requests.index(request) < self.slot_count)
        try:
            prompt = request.body.get("prompt") or _join_messages(request.body["messages"])
            self.prompts.append(prompt)
            self.unblocked.wait()
            time.sleep(self.latency)
            return self.error_response or build_response(body=self._build_reply(prompt, request.body))
        finally:
            with self._condition:
                self._in_flight_requests.remove(request)
                self._condition.notify_all()

    def _build_metadata(self, path, body):
        match self.api, path:
            case "ollama", "/api/tags":
                return {"models": [{"name": "mock", "digest": "mock"}]}
            case "openai" | "llama-server", "/v1/models":
                return {"data": [{"id": "mock", "meta": {"n_params": 1, "size": 1}}]}
            case "llama-server", "/props":
                slots = {"total_slots": self.slot_count} if self.reports_slots else {}
                return {"chat_template": "", "model_path": "mock.gguf", **slots}
            case "llama-server", "/apply-template":
                return {"prompt": _join_messages(body["messages"])}
            case "llama-server", "/tokenize":
                return {"tokens": list(body["content"].encode())}
            case "llama-server", "/detokenize":
                return {"content": bytes(body["tokens"]).decode()}
        return None

    def _build_reply(self, prompt, body):
        probability = self.get_probability(prompt.removesuffix(_VERDICT_PREFIX))
        probabilities = dict(zip(_VERDICTS, (probability, 1 - probability), strict=True))
        if self.api == "llama-server":
            text = "" if "n_probs" in body else self.generate_text(prompt, None)
            top_probs = [{"id": ord(verdict[0]), "prob": value} for verdict, value in probabilities.items()]
            reply = {"content": text, "tokens": [], "stop_type": "eos", "truncated": False}
            reply |= {"tokens_evaluated": len(prompt), "tokens_predicted": 1}
            return reply | {"completion_probabilities": [{"top_probs": top_probs}]}
        schema = body.get("format") or body.get("response_format", {}).get("json_schema", {}).get("schema")
        alternatives = [{"token": verdict, "logprob": math.log(value)} for verdict, value in probabilities.items()]
        logprobs = [{"token": _VERDICT_PREFIX, "logprob": 0}, {**alternatives[0], "top_logprobs": alternatives}]
        message = {"content": self.generate_text(prompt, schema)}
        if self.api == "ollama":
            return {"message": message, "done_reason": "stop", "logprobs": logprobs}
        return {"choices": [{"message": message, "finish_reason": "stop", "logprobs": {"content": logprobs}}]}

    def _generate_default_text(self, prompt, schema):
        if schema and "prediction" not in schema.get("properties", {}):
            return json.dumps(build_first_value(schema))
        probability = self.get_probability(prompt)
        return json.dumps({"prediction": _VERDICTS[probability <= 0.5], "p_attack": round(probability, 2)})


def _join_messages(messages):
    return "\n".join(message["content"] for message in messages)
