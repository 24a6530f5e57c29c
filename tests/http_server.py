"""A loopback HTTP server whose responses a test chooses, including slow and malformed ones."""

import itertools
import json
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    method: str
    path: str
    headers: Message
    body: object
    arrival_time: float


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # beyond the default of 5, concurrent connections wait a second for a SYN retransmission


def build_response(status=200, body=b"", headers=None):
    """Return a response's chunks. A `body` that is not bytes is sent as JSON."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Content-Length": len(body), "Connection": "close", **(headers or {})}
    header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return [f"HTTP/1.1 {status} Status\r\n{header_lines}\r\n".encode() + body]


def repeat_chunk(prefix, chunk, interval):
    """Yield `prefix`, and then `chunk` every `interval` seconds without end."""
    yield prefix
    for repeated_chunk in itertools.repeat(chunk):
        time.sleep(interval)
        yield repeated_chunk


def trickle_headers(_request=None):
    """Return a response whose headers arrive one byte at a time and never end."""
    return repeat_chunk(b"HTTP/1.1 200 OK\r\nX-Padding: ", b"x", 0.02)


def trickle_body(_request=None):
    """Return a response whose body arrives one byte at a time."""
    return repeat_chunk(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000\r\n\r\n", b" ", 0.02)


@contextmanager
def serve_http(respond):
    """Yield a server with `url` and `requests`. `respond` maps a Request to the byte chunks of its response."""

    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = Request(self.command, self.path, self.headers, json.loads(content or "null"), time.monotonic())
            server.requests.append(request)
            with suppress(ConnectionError):
                for chunk in respond(request):
                    self.wfile.write(chunk)

        do_GET = do_HEAD = do_POST = handle_request

    with _Server(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def respond_in_order(*responses):
    """Return a `respond` function that gives each of `responses` once, and then repeats the last."""
    response_iterator = itertools.chain(responses, itertools.repeat(responses[-1]))
    return lambda _request: next(response_iterator)
