"""The backend for GGUF files: llama-cpp-python in a child process, so that a native hang or crash fails one call."""

import hashlib
import json
import select
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any, cast

from flowsieve.common import InputError
from flowsieve.llm.base import ChatMessage, Completion, JsonSchema, Llm, LlmError
from flowsieve.llm.concurrency import ConcurrencyPolicy
from flowsieve.llm.grammar import build_gbnf_grammar
from flowsieve.llm.reasoning import FINGERPRINT_SUFFIX, PromptFormat
from flowsieve.llm.slots import SlotPool

_LOAD_TIMEOUT = 600


class LocalLlm(Llm):
    """Runs worker.py, and restarts it on the first call after a crash or a timeout.

    Args:
        path: The GGUF file.
        timeout: Maximum seconds per call, excluding the time to load the model.
        context_tokens: The size of the context window.
        thread_count: The number of inference threads.
        checksum: The file's SHA-256, if it is already known.
    """

    def __init__(
        self, path: Path, timeout: float, context_tokens: int, thread_count: int, checksum: str | None = None
    ) -> None:
        self.name = path.name
        self.timeout = timeout
        self._path = path
        self._checksum = checksum
        self._engine_arguments = {
            "path": str(path.resolve()),
            "context_tokens": context_tokens,
            "thread_count": thread_count,
        }
        self._slot_pool = SlotPool(ConcurrencyPolicy(slot_count=1))
        self._call_lock = threading.Lock()  # keeps `close` from closing the pipes during a call
        self._is_closed = False
        try:
            self._start_worker()
        except LlmError as error:
            raise InputError(f"Cannot load the model {path}: {error.detail}") from error

    @cached_property
    def fingerprint(self) -> str:
        with self._path.open("rb") as file:
            checksum = self._checksum or hashlib.file_digest(file, "sha256").hexdigest()
        return checksum + (FINGERPRINT_SUFFIX if self._prompt_format.differs_from_default else "")

    def _generate_completion(
        self, messages: list[ChatMessage], schema: JsonSchema | None, max_tokens: int, temperature: float, seed: int
    ) -> Completion:
        grammar = None if schema is None else build_gbnf_grammar(schema)
        return Completion(*self._call_worker("generate_completion", messages, grammar, max_tokens, temperature, seed))

    def _compute_logits(
        self, messages: list[ChatMessage], choices: Sequence[str], reply_prefix: str
    ) -> Sequence[float]:
        return self._call_worker("compute_logits", messages, list(choices), reply_prefix)

    def close(self) -> None:
        self._is_closed = True
        self._slot_pool.close()
        self.process.kill()  # ends a call that another thread is waiting on
        with self._call_lock:
            self._stop_worker()

    def _call_worker(self, method: str, *arguments: Any) -> Any:
        """Call `method` of the worker's `InferenceEngine` and return its result."""
        with self._slot_pool.hold_slot(), self._call_lock:
            if self._is_closed:
                raise LlmError("crash", "the model has been closed")
            if self.process.returncode is not None:
                self._start_worker()
            response = self._send_request({"method": method, "arguments": arguments}, self.timeout)
        if "cause" in response:
            raise LlmError(response["cause"], response["detail"])
        return response["result"]

    def _start_worker(self) -> None:
        self._stderr_file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by _stop_worker)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "flowsieve.llm.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr_file,
            process_group=0,  # Ctrl-C reaches only the parent, which decides when the worker stops
        )
        prompt_format, self.context_tokens = self._send_request(self._engine_arguments, _LOAD_TIMEOUT)["result"]
        self._prompt_format = PromptFormat(*prompt_format)

    def _send_request(self, request: dict[str, Any], timeout: float) -> dict[str, Any]:
        """Return the worker's response to `request`. Stop the worker if none arrives within `timeout` seconds."""
        request_pipe = cast(IO[bytes], self.process.stdin)
        response_pipe = cast(IO[bytes], self.process.stdout)
        response_line = b""
        try:
            with suppress(BrokenPipeError):
                request_pipe.write(json.dumps(request).encode() + b"\n")
                request_pipe.flush()
            if not select.select([response_pipe], [], [], timeout)[0]:
                raise LlmError("timeout", f"no answer within {timeout:g} s")
            if not (response_line := response_pipe.readline()):
                raise LlmError("crash", self._describe_exit())
            return json.loads(response_line)
        finally:
            if not response_line:  # also on Ctrl-C: a late response must never answer the next request
                self._stop_worker()

    def _describe_exit(self) -> str:
        """Wait for the worker to exit, and return its status with the last line of its standard error."""
        self._stderr_file.seek(0)
        last_line = self._stderr_file.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"the model's process ended with status {self.process.wait()}. {last_line}".strip()

    def _stop_worker(self) -> None:
        with suppress(BrokenPipeError), self.process:
            self.process.kill()
        self.process.wait()
        self._stderr_file.close()
