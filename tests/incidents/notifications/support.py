"""Loopback receivers of notifications, and factories for the sink and its input."""

import asyncio
import threading
import time
from contextlib import contextmanager
from email import message_from_bytes, policy

from aiosmtpd.smtp import SMTP
from msgspec.structs import replace

from flowsieve.common import Monitor
from flowsieve.incidents.sinks import (
    IncidentUpdate,
    MessageComposer,
    NotificationRules,
    NotificationSink,
    create_destinations,
)
from flowsieve.incidents.sinks.base import SinkState
from flowsieve.incidents.sinks.notifications.settings import DeliverySettings
from tests.alerts.samples import make_finding
from tests.http_server import build_response, serve_http
from tests.incidents.support import aggregate_to_reports

SECRET = "s3cr3tT0ken"
CONSOLE_URL = "https://console.example.org"
HOSTILE_TEXT = (
    "@everyone <!channel> <@123> <at>Ann</at> [x](https://evil.example/a) <a href=//evil.example>y</a> "
    "**b** _i_ `c` ~s~ ||p|| www.evil.example\r\nBcc: spy@evil.example =?utf-8?q?=40here?="
)

(_BASE_REPORT,) = aggregate_to_reports([make_finding("beacon")])


def make_report(number=1, severity="high", **fields):
    """Return the beacon incident `inc-NUMBER` of the host `10.1.x.y`, where `x.y` is `number`."""
    defaults = {"id": f"inc-{number}", "src_ip": f"10.1.{number // 256}.{number % 256}", "severity": severity}
    return replace(_BASE_REPORT, **defaults | fields)


class JsonReceiver:
    """Receives Apprise's `json://` requests. `get_status` maps a payload to the status of its response."""

    def __init__(self):
        self.url = None
        self.get_status = lambda payload: 200
        self.attempt_count = 0
        self.messages = []

    def handle_request(self, request):
        self.attempt_count += 1
        status = self.get_status(request.body)
        if status == 200:
            self.messages.append(request.body)
        return build_response(status)

    def set_status(self, status):
        self.get_status = lambda payload: status

    def list_titles(self):
        return [message["title"] for message in self.messages]


@contextmanager
def run_json_receiver():
    receiver = JsonReceiver()
    with serve_http(receiver.handle_request) as server:
        receiver.url = f"json://user:{SECRET}@127.0.0.1:{server.server_port}/{SECRET}"
        yield receiver


class Mailbox:
    """An aiosmtpd handler that refuses each address in `refusal_counts` that many times."""

    def __init__(self):
        self.port = None
        self.refusal_counts = {}
        self.recipients = []
        self.messages = []

    async def handle_RCPT(self, server, session, envelope, address, options):
        if self.refusal_counts.get(address):
            self.refusal_counts[address] -= 1
            return "450 Try again"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.recipients += envelope.rcpt_tos
        self.messages.append(message_from_bytes(envelope.content, policy=policy.default))
        return "250 OK"

    def build_url(self, *recipients):
        return f"mailto://127.0.0.1:{self.port}?from=ids@example.org&to={','.join(recipients)}"


@contextmanager
def run_smtp_server():
    mailbox = Mailbox()
    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(
        loop.create_server(lambda: SMTP(mailbox, hostname="localhost", loop=loop), "127.0.0.1", 0)
    )
    mailbox.port = server.sockets[0].getsockname()[1]
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield mailbox
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()


def create_sink(*receivers, rules=None, store_client=None, monitor=None, **settings):
    """Return a sink with short retry delays and, unless `settings` say otherwise, timeouts that never expire."""
    defaults = {"retry_delay": 0.01, "store_retry_interval": 0.01, "idle_timeout": 60, "flush_timeout": 60}
    return NotificationSink(
        create_destinations(receiver.url for receiver in receivers),
        rules or NotificationRules(),
        MessageComposer(CONSOLE_URL),
        monitor or Monitor("incidents"),
        store_client,
        DeliverySettings(**defaults | settings),
    )


def write_reports(sink, *reports, previous_level=None, shard_index=0):
    sink.write_updates([IncidentUpdate(report, previous_level, "", shard_index) for report in reports], time.time())


def deliver_queue(sink):
    """Block until `sink` has sent everything, including a digest, and leave it running."""
    sink.flush(time.time(), force=True)
    sink.flush(time.time(), force=False)


def save_state(sink, shard_index=0):
    state = SinkState([], [])
    sink.save_states({shard_index: state})
    return state
