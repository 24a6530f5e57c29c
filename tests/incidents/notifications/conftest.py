from contextlib import ExitStack

import pytest
from apprise import URLBase

from flowsieve.incidents.storage import StoreClient
from tests.incidents.notifications.support import run_json_receiver, run_smtp_server


@pytest.fixture(autouse=True)
def disable_throttling(monkeypatch):
    """Apprise otherwise sleeps for a second between two requests."""
    monkeypatch.setattr(URLBase, "throttle", lambda *_arguments, **_options: None)


@pytest.fixture
def chat():
    with run_json_receiver() as receiver:
        yield receiver


@pytest.fixture
def second_chat():
    with run_json_receiver() as receiver:
        yield receiver


@pytest.fixture
def mailbox():
    with run_smtp_server() as server:
        yield server


@pytest.fixture
def connect_client(store_location):
    """Returns a new client, as another process would have. It never polls, so only the sink refreshes it."""
    with ExitStack() as stack:

        def connect():
            client = stack.enter_context(StoreClient(store_location, poll_interval=3600))
            client.connect()
            return client

        yield connect
