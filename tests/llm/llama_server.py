"""Running a real llama-server."""

import socket
import subprocess
from contextlib import contextmanager

import httpx

from tests.support import wait_until

CONTEXT_TOKENS = 512
_STARTUP_TIMEOUT = 300


@contextmanager
def run_llama_server(program, gguf, *options, slot_count=1):
    """Serve the model `gguf` on a free loopback port, and yield `(url, process)` once it is healthy or has exited.

    The `slot_count` slots share one context, as in the server's default configuration.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [program, "-m", gguf, "--host", "127.0.0.1", "--port", port, "-c", CONTEXT_TOKENS, "-t", 1]
    command += ["--parallel", slot_count, "--kv-unified", *options]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: process.poll() is not None or _is_healthy(url), _STARTUP_TIMEOUT)
            yield url, process
        finally:
            process.kill()


def _is_healthy(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
