"""Asking Hugging Face for a file's version, size and location.

The hub's client implements the protocol and finds the token. Its requests go through HttpClient, because it has no
total deadline of its own, reads bodies of any size and logs signed URLs.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import httpx
import httpx2
import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers

from flowsieve.common.http import (
    MAX_RESPONSE_BYTES,
    Deadline,
    HttpClient,
    HttpError,
    StatusError,
    call_with_retries,
    get_origin,
)
from flowsieve.llm.download import RETRY_PERIOD, DownloadRequest

_PATH_COMPONENT = re.compile(r"\w[\w.=+-]{0,199}", re.ASCII)


class RemoteFile(NamedTuple):
    """The latest version of a file on the hub. `commit` and `etag` are safe to use as file names."""

    commit: str
    etag: str
    request: DownloadRequest


def fetch_remote_file(client: HttpClient, repository: str, filename: str, max_attempts: int) -> RemoteFile:
    """Return the version of `filename` on the main branch of `repository`."""
    url = huggingface_hub.hf_hub_url(repository, filename)
    with _install_transport(_HubTransport(client, max_attempts)):
        metadata = huggingface_hub.get_hf_file_metadata(url)
        location = httpx.URL(metadata.location)
        # The hub normally redirects to a signed URL on another host, which must not receive the token.
        headers = build_hf_headers(token=None if get_origin(location) == get_origin(httpx.URL(url)) else False)
    commit, etag = metadata.commit_hash or "", metadata.etag or ""
    if not (_PATH_COMPONENT.fullmatch(commit) and _PATH_COMPONENT.fullmatch(etag) and (metadata.size or 0) > 0):
        raise HttpError("the response has no valid commit, ETag and size; check HF_ENDPOINT and any proxy")
    request = DownloadRequest(location, headers, metadata.size or 0, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    return RemoteFile(commit, etag, request)


@contextmanager
def _install_transport(transport: httpx2.BaseTransport) -> Iterator[None]:
    """Route the hub client's requests through `transport` and mute its log, for the duration of the block."""
    event_hooks = huggingface_hub.get_session().event_hooks  # they enforce HF_HUB_OFFLINE
    create_client = partial(httpx2.Client, event_hooks=event_hooks, follow_redirects=True, timeout=None)
    with ExitStack() as cleanup:
        for logger in map(logging.getLogger, ("huggingface_hub", "httpx2")):
            cleanup.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        cleanup.callback(huggingface_hub.set_client_factory, create_client)
        huggingface_hub.set_client_factory(partial(create_client, transport=transport))
        yield


class _HubTransport(httpx2.BaseTransport):
    """Sends the hub client's requests through `client`, with up to `max_attempts` attempts each."""

    def __init__(self, client: HttpClient, max_attempts: int) -> None:
        self._client = client
        self._max_attempts = max_attempts

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        return call_with_retries(
            partial(self._send_request, request), Deadline(RETRY_PERIOD), max_attempts=self._max_attempts
        )

    def _send_request(self, request: httpx2.Request) -> httpx2.Response:
        url = httpx.URL(str(request.url))
        deadline = Deadline(constants.HF_HUB_ETAG_TIMEOUT)
        options = {"headers": {**request.headers, "accept-encoding": "identity"}, "content": request.read()}
        with self._client.stream(request.method, url, deadline, follow_redirects=False, **options) as response:
            headers = [(name, value) for name, value in response.headers.raw if name.lower() != b"content-encoding"]
            try:
                response.raise_for_status()
            except StatusError as error:
                if error.is_temporary:
                    raise
            body = response.iter_body(MAX_RESPONSE_BYTES)
            return httpx2.Response(response.status, headers=headers, content=iter([b"".join(body)]))
