import pytest

from tests.http_server import build_response, serve_http


class WebhookReceiver:
    """Responds with each of `statuses` in turn, and then with `default_status`."""

    def __init__(self):
        self.url = None
        self.statuses = []
        self.default_status = 200
        self.request_headers = []
        self.accepted_reports = []

    def handle_request(self, request):
        status = self.statuses.pop(0) if self.statuses else self.default_status
        self.request_headers.append(request.headers)
        if status == 200:
            self.accepted_reports.append(request.body)
        return build_response(status)


@pytest.fixture
def receiver():
    """A webhook receiver on loopback. Its URL has a path that must never be logged."""
    webhook_receiver = WebhookReceiver()
    with serve_http(webhook_receiver.handle_request) as server:
        webhook_receiver.url = f"{server.url}/secret-path"
        yield webhook_receiver
