"""Detecting which API an LLM server has: llama-server's, Ollama's, or OpenAI's chat API."""

import re
from contextlib import ExitStack
from pathlib import PurePath
from typing import Any

from flowsieve.common import FlowsieveError, InputError
from flowsieve.common.http import parse_url
from flowsieve.llm.base import Llm, LlmError
from flowsieve.llm.chat_servers import OllamaServer, OpenAiServer
from flowsieve.llm.client import ACCESS_DENIED_STATUSES, RequestError, ServerClient
from flowsieve.llm.llama_server import LlamaServer

_VERSION_SEGMENT = re.compile(r"/v\d[^/]*(/|$)")
_MAX_LISTED_MODELS = 10


def connect_to_server(spec: str, timeout: float, context_tokens: int, slot_count: int | None = None) -> Llm:
    """Probe a server and return the backend for its API.

    Args:
        spec: The server's URL. A fragment, as in `#NAME`, selects one of its models.
        timeout: Maximum seconds per call, and for all probes together.
        context_tokens: The size of the context window, for a server that accepts one.
        slot_count: The maximum number of concurrent calls. By default it is reported by the server, or adaptive.
    """
    url = parse_url(spec)
    if url is None:
        raise InputError("The LLM's URL has an invalid host or port")
    with ExitStack() as on_failure:
        client = ServerClient(url, timeout, slot_count)
        on_failure.callback(client.close)
        try:
            with client.limit_call():
                llm = _detect_server(client, url.fragment, context_tokens)
        except LlmError as error:
            if not (error.cause == "rate_limited" and url.fragment and _VERSION_SEGMENT.search(url.path)):
                raise FlowsieveError(f"Cannot use the LLM server: {error.detail}") from error
            # The URL identifies the API and the model, and later calls wait for the backoff.
            llm = OpenAiServer(client, url.fragment, api_root="")
        except (LookupError, TypeError, AttributeError) as error:
            raise FlowsieveError(f"{client.address} lists its models in an unknown format") from error
        on_failure.pop_all()
        return llm


def _detect_server(client: ServerClient, model_name: str, context_tokens: int) -> Llm:
    """Probe each API's endpoints. A gateway may deny access to the paths that it does not serve."""
    base_path = client.url.path.rstrip("/")
    api_roots = ["", "/v1"] if _VERSION_SEGMENT.search(base_path) else ["/v1", ""]
    if base_path.endswith("/v1"):
        probe_paths = ["/models"]
    else:
        probe_paths = ["/props", "/api/tags", *(f"{api_root}/models" for api_root in api_roots)]
    access_error = None
    for path in probe_paths:
        try:
            response = client.get_object(path)
        except RequestError as error:
            if error.status not in ACCESS_DENIED_STATUSES:
                raise
            access_error = error
            continue
        if path == "/props" and "chat_template" in response:
            return _open_llama_server(client, response)
        if path == "/api/tags" and "models" in response:
            entries = {model["name"].removesuffix(":latest"): model for model in response["models"]}
            model_name = _select_model(client, model_name.removesuffix(":latest"), list(entries))
            return OllamaServer(client, model_name, entries[model_name], context_tokens)
        if path.endswith("/models") and "data" in response:
            model_name = model_name or _select_model(client, "", [model["id"] for model in response["data"]])
            return OpenAiServer(client, model_name, path.removesuffix("/models"))
    if access_error:
        raise access_error
    return OpenAiServer(client, model_name or _select_model(client, "", []), api_roots[0])


def _open_llama_server(client: ServerClient, properties: dict[str, Any]) -> Llm:
    """Return the backend for a server whose /props are `properties`."""
    if slot_count := _get_positive_integer(properties, "total_slots"):
        client.slot_pool.policy.set_reported_slot_count(slot_count)
    filename = PurePath(properties["model_path"]).name
    context_tokens = _get_positive_integer(properties.get("default_generation_settings"), "n_ctx")
    return LlamaServer(client, filename, client.get_object("/v1/models")["data"][0]["meta"], context_tokens)


def _get_positive_integer(json_object: Any, key: str) -> int | None:
    value = json_object.get(key) if isinstance(json_object, dict) else None
    return value if isinstance(value, int) and value > 0 else None


def _select_model(client: ServerClient, requested_name: str, available_names: list[str]) -> str:
    """Return `requested_name` if it is available, or the server's only model if no name was requested."""
    if requested_name in available_names:
        return requested_name
    if not requested_name and len(available_names) == 1:
        return available_names[0]
    listing = ", ".join(available_names[:_MAX_LISTED_MODELS]) or "none listed; check that this is an LLM server"
    raise InputError(f"Name one of the models at {client.address} by adding #MODEL to the URL ({listing})")
