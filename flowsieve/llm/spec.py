"""Opening the backend that the value of --llm specifies."""

import os
import re
from pathlib import Path

from flowsieve.common import InputError, require_extra
from flowsieve.llm.base import Llm
from flowsieve.llm.discovery import connect_to_server
from flowsieve.llm.hub_model import HubModel, parse_hub_spec
from flowsieve.llm.local import LocalLlm

_GGUF_MAGIC = b"GGUF"
_URL_SYNTAX = re.compile(r"://|:.*@|\?")


def open_llm(
    spec: str | os.PathLike[str],
    *,
    timeout: float = 300,
    context_tokens: int = 8192,
    thread_count: int | None = None,
    slot_count: int | None = None,
) -> Llm:
    """Return the backend for `spec`. Use it as a context manager.

    Args:
        spec: `auto` for the recommended model, the path of a GGUF file, `hf:OWNER/REPO/FILE`, or a server's URL.
        timeout: Maximum seconds per call, including retries.
        context_tokens: The size of the context window. It does not apply to a server that sets its own.
        thread_count: The number of inference threads for a GGUF file; half of the cores by default.
        slot_count: The maximum number of concurrent calls to a server. By default it is reported, or adaptive.
    """
    hub_model = parse_hub_spec(spec) if isinstance(spec, str) else None
    spec = os.fspath(spec)
    if spec.lower().startswith(("http://", "https://")):
        return connect_to_server(spec, timeout, context_tokens, slot_count)
    path, checksum = _download_model(hub_model) if hub_model else (Path(spec).expanduser(), None)
    if not path.is_file():
        location = "that URL" if _URL_SYNTAX.search(spec) else spec  # a mistyped URL may contain a secret
        raise InputError(
            f"There is no LLM at {location}; give auto, a GGUF file, hf:OWNER/REPO/FILE or a server's http:// URL"
        )
    with path.open("rb") as file:
        if file.read(len(_GGUF_MAGIC)) != _GGUF_MAGIC:
            raise InputError(f"{path} is not a GGUF model file")
    require_extra("llm", "Running a GGUF model")
    return LocalLlm(path, timeout, context_tokens, thread_count or max(1, (os.cpu_count() or 1) // 2), checksum)


def prefetch_llm(spec: str) -> None:
    """Download the model of `spec`, if it names one on Hugging Face, so that `open_llm` does not wait for that."""
    if model := parse_hub_spec(spec):
        _download_model(model)


def _download_model(model: HubModel) -> tuple[Path, str]:
    """Return the cached file's path and SHA-256."""
    require_extra("llm", "Downloading and running a model")
    from flowsieve.llm.hub import download_model

    cached_file = download_model(model)
    return cached_file.path, cached_file.checksum
