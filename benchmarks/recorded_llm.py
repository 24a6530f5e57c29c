"""An LLM whose replies are stored on disk, so that a repeated benchmark does not generate them again."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import psutil

from flowsieve.llm import ChatMessage, JsonSchema, Llm, LlmError, Reply, open_llm

_TIMEOUT_SECONDS = 86_400


class RecordedLlm:
    """Implements `Llm.generate`, with one JSON file in `directory` for each distinct request.

    Attributes:
        cpu_seconds: The time that the model's process spent on the requests so far, when they were recorded.
    """

    def __init__(self, path: Path, directory: Path) -> None:
        self.name = path.name
        self.cpu_seconds = 0.0
        self._path = path
        self._directory = directory
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._exit_stack.close()

    def generate(self, messages: Sequence[ChatMessage], schema: JsonSchema | None = None, **options: Any) -> Reply:
        request = {"model": self.name, "messages": messages, "schema": schema, **options}
        if not request.get("temperature"):
            request.pop("seed", None)  # greedy decoding ignores it
        path = self._directory / f"{hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:16]}.json"
        if not path.exists():
            record = {"request": request, **self._request_reply(messages, schema, options)}
            self._directory.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(record, indent=1))
        record = json.loads(path.read_text())
        self.cpu_seconds += record["cpu_seconds"]
        if "error" in record:
            raise LlmError(*record["error"])
        return Reply(**record["reply"])

    @cached_property
    def _llm(self) -> Llm:
        return self._exit_stack.enter_context(open_llm(self._path, timeout=_TIMEOUT_SECONDS, thread_count=1))

    def _request_reply(
        self, messages: Sequence[ChatMessage], schema: JsonSchema | None, options: dict[str, Any]
    ) -> dict[str, Any]:
        llm = self._llm
        start_cpu_seconds = _get_child_cpu_seconds()
        try:
            outcome: dict[str, Any] = {"reply": vars(llm.generate(messages, schema, **options))}
        except LlmError as error:
            outcome = {"error": [error.cause, error.detail, error.text]}
        return {**outcome, "cpu_seconds": _get_child_cpu_seconds() - start_cpu_seconds}


def _get_child_cpu_seconds() -> float:
    return sum(child.cpu_times().user + child.cpu_times().system for child in psutil.Process().children())
