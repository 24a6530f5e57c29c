"""A loopback server with Hugging Face's resolve protocol."""

import hashlib
import os
from contextlib import contextmanager

from tests.http_server import build_response, serve_http

RECOMMENDED_PATH = "/Qwen/Qwen3-1.7B-GGUF/resolve/main/Qwen3-1.7B-Q8_0.gguf"


class MockHub:
    """Serves one file under the recommended model's name, by a redirect to a signed URL of another origin.

    Attributes:
        metadata: The headers of the redirect.
        file_responses: Responses to give, in order, before the file is served correctly.
    """

    def __init__(self, content):
        self.set_content(content, commit="0" * 40)
        self.file_responses = []

    def set_content(self, content, commit):
        self.content = content
        self.checksum = hashlib.sha256(content).hexdigest()
        self.metadata = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{self.checksum}"', "X-Linked-Size": len(content)}

    def handle_metadata_request(self, request):
        if request.path != RECOMMENDED_PATH:
            return build_response(401)
        xet_headers = {"X-Xet-Hash": "0" * 64, "X-Xet-Refresh-Route": "/xet"}
        location = f"{self.file_server.url}/file?signature=hunter2"
        return build_response(302, headers=self.metadata | xet_headers | {"Location": location})

    def handle_file_request(self, request):
        if self.file_responses:
            return self.file_responses.pop(0)
        offset = int(request.headers.get("Range", "0").removeprefix("bytes=").rstrip("-"))
        return build_response(206 if offset else 200, self.content[offset:])

    def list_requested_ranges(self):
        return [request.headers.get("Range") for request in self.file_server.requests]

    def build_environment(self, cache_directory):
        """Return the environment of a process that uses only this hub, and `cache_directory`."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        return environment | {"HF_ENDPOINT": self.server.url, "HF_HOME": str(cache_directory)}


@contextmanager
def serve_hub(content):
    """Yield a running MockHub with `server`, for HF_ENDPOINT, and `file_server`."""
    hub = MockHub(content)
    with (
        serve_http(lambda request: hub.handle_metadata_request(request)) as hub.server,
        serve_http(hub.handle_file_request) as hub.file_server,
    ):
        yield hub
