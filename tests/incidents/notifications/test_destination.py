"""What each service receives. Every HTTP request is redirected to a loopback mock, which checks the payload's shape."""

import itertools
import json
import logging
import re
import threading
from xml.etree import ElementTree

import pytest
from requests.adapters import HTTPAdapter

from flowsieve.common import InputError
from flowsieve.incidents.sinks import DeliveryError, Destination, MessageComposer, create_destinations
from tests.http_server import build_response, serve_http, trickle_headers
from tests.incidents.notifications.support import CONSOLE_URL, HOSTILE_TEXT, SECRET, make_report
from tests.store.support import add_llm_summary

COMPOSER = MessageComposer(CONSOLE_URL)
LINK = f"{CONSOLE_URL}/incidents/inc-1"
MESSAGE = COMPOSER.compose_incident_message(make_report())
LONG_EVIDENCE = [{"summary": f"{HOSTILE_TEXT} {'語 ' * 400}"}] * 3
HOSTILE_MESSAGE = COMPOSER.compose_incident_message(
    make_report(src_ip=None, dst_ip=None, sensor=HOSTILE_TEXT, note=HOSTILE_TEXT * 3, evidence=LONG_EVIDENCE)
)


def check_slack_payload(request):
    assert request.path == f"/services/T1/B2/{SECRET}"
    (attachment,) = request.body["attachments"]
    if "blocks" not in attachment:
        assert not re.search("[<>]|&(?!amp;)", attachment["title"] + attachment["text"])
        return f"{attachment['title']}\n{attachment['text']}"
    header, section, *_ = (block.get("text") for block in attachment["blocks"])
    assert len(header["text"]) <= 150
    assert len(section["text"]) <= 3000
    return f"{header['text']}\n{section['text']}"


def check_teams_payload(request):
    assert f"sig={SECRET}" in request.path
    assert request.body["type"] == "message"
    (attachment,) = request.body["attachments"]
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    card = attachment["content"]
    assert (card["type"], card["version"]) == ("AdaptiveCard", "1.4")
    assert "entities" not in card["msteams"]
    title, body = card["body"]
    assert title["type"] == body["type"] == "TextBlock"
    assert not re.search(r"[^\n]\n[^\n]", body["text"])  # Teams breaks a line only at a blank one
    assert body["text"].endswith(f"]({LINK})")
    return f"{title['text']}\n{body['text']}"


def check_discord_payload(request):
    assert request.path == f"/api/webhooks/123/{SECRET}"
    assert request.body["allowed_mentions"] == {"parse": [], "users": [], "roles": []}
    assert 0 < len(request.body["content"]) <= 2000
    return request.body["content"]


def check_telegram_payload(request):
    assert request.path == f"/bot123:{SECRET}/sendMessage"
    assert (request.body["chat_id"], request.body["parse_mode"]) == (456, "HTML")
    assert request.body["disable_web_page_preview"] is True
    assert len(request.body["text"]) <= 4096
    root = ElementTree.fromstring(f"<b>{request.body['text']}</b>")
    assert {element.tag for element in root.iter()} <= {"b", "code", "a"}
    (link,) = root.iter("a")
    return "".join(root.itertext()) + link.get("href")


def check_mattermost_payload(request):
    assert request.path == f"/hooks/{SECRET}"
    assert 0 < len(request.body["text"]) <= 4000
    return request.body["text"]


def check_ntfy_payload(request):
    assert request.body["topic"] == SECRET
    assert len(request.body["message"].encode()) < 4096
    return f"{request.body['title']}\n{request.body['message']}"


SERVICES = {
    "slack": (f"https://hooks.slack.com/services/T1/B2/{SECRET}", check_slack_payload, build_response(200, b"ok")),
    "slack-blocks": (f"slack://T1/B2/{SECRET}?blocks=yes", check_slack_payload, build_response(200, b"ok")),
    "teams": (f"workflows://teams.invalid/abc123/{SECRET}", check_teams_payload, build_response(202)),
    "discord": (f"discord://123/{SECRET}", check_discord_payload, build_response(204)),
    "telegram": (f"tgram://123:{SECRET}/456", check_telegram_payload, build_response(200, {"ok": True})),
    "mattermost": (f"mmost://chat.invalid/{SECRET}", check_mattermost_payload, build_response(200, b"ok")),
    "ntfy": (f"ntfy://push.invalid/{SECRET}?mode=private", check_ntfy_payload, build_response(200, {})),
}


@pytest.fixture
def service_mock(monkeypatch):
    """A server that receives every request of `requests`, whatever its URL, and responds with `response`."""
    send_request = HTTPAdapter.send

    def redirect_request(adapter, request, **options):
        request.url = server.url + request.path_url
        return send_request(adapter, request, **options | {"proxies": {}})

    with serve_http(lambda _request: server.response) as server:
        monkeypatch.setattr(HTTPAdapter, "send", redirect_request)
        yield server


def assert_inert(text):
    assert "evil[.]example" in text
    assert not re.search(r"evil\.example|@|<!|<at>|\*\*|_i_|`|~|\|\||\]\((?!https://console)", text)


@pytest.mark.parametrize("service", SERVICES)
def test_service_receives_valid_payload_with_inert_text(service, service_mock, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    url, check_payload, service_mock.response = SERVICES[service]
    destination = Destination(url, 1)
    assert destination.send_message(MESSAGE)
    assert destination.send_message(HOSTILE_MESSAGE)
    text, hostile_text = map(check_payload, service_mock.requests)
    assert all(part in text for part in ("High: Beacon from 10.1.0.1", "60 connections", "T1071.001", LINK))
    assert LINK in hostile_text
    assert_inert(hostile_text)
    assert not re.search(r"\.png|github", json.dumps([request.body for request in service_mock.requests]))
    assert not list(tmp_path.iterdir())


def test_email_is_plain_text_with_one_line_subject(mailbox):
    destination = Destination(mailbox.build_url("soc@example.org"), 1)
    assert destination.send_message(MESSAGE)
    assert destination.send_message(HOSTILE_MESSAGE)
    email, hostile_email = mailbox.messages
    assert email["Subject"] == "High: Beacon from 10.1.0.1"
    assert email.get_content_type() == "text/plain"
    assert email.get_content().splitlines() == [*MESSAGE.lines, LINK]
    assert mailbox.recipients == ["soc@example.org"] * 2
    assert hostile_email.keys() == email.keys()
    assert_inert(hostile_email["Subject"] + hostile_email.get_content())


def test_html_email_has_only_the_console_link(mailbox):
    assert Destination(mailbox.build_url("soc@example.org") + "&format=html", 1).send_message(HOSTILE_MESSAGE)
    content = mailbox.messages[0].get_body(["html"]).get_content()
    assert set(re.findall("<[^>]*>", content)) == {"<br>", f'<a href="{LINK}">', "</a>"}


@pytest.mark.parametrize(
    ("refusal_count", "expected"), [(1, ["a@example.org", "b@example.org"]), (9, ["a@example.org"])]
)
def test_failing_recipient_does_not_repeat_message_to_another(mailbox, refusal_count, expected):
    mailbox.refusal_counts["b@example.org"] = refusal_count
    is_complete = Destination(mailbox.build_url("a@example.org", "b@example.org"), 1).send_message(MESSAGE)
    assert mailbox.recipients == expected
    assert is_complete == (len(expected) == 2)


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (build_response(404, SECRET.encode()), "HTTP 404"),
        (build_response(302, headers={"Location": "/login"}), "HTTP 302"),
        ([b"HTTP/1.1 500 Error\r\nmalformed header\r\n\r\n"], "HTTP 500"),
        ([], "the connection, TLS or the login failed"),
    ],
)
def test_failure_gives_reason_and_logs_nothing(service_mock, response, reason, caplog):
    caplog.set_level(logging.DEBUG)
    service_mock.response = response
    with pytest.raises(DeliveryError, match=f"^{reason}$"):
        Destination(f"slack://T1/B2/{SECRET}", 1).send_message(MESSAGE)
    assert len(service_mock.requests) == 1
    assert caplog.text == ""


def test_endless_response_times_out_with_bounded_threads(request):
    test_ended = threading.Event()

    def respond_slowly(_request):
        return itertools.takewhile(lambda _chunk: not test_ended.is_set(), trickle_headers())

    request.addfinalizer(test_ended.set)
    with serve_http(respond_slowly) as server:
        destination = Destination(f"json://127.0.0.1:{server.server_port}", 1, timeout=0.01)
        for expected in ["no complete response within 0.01 s"] * 4 + ["4 earlier requests have not ended"]:
            with pytest.raises(DeliveryError, match=expected):
                destination.send_message(MESSAGE)


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        (SECRET, "does not start with a scheme"),
        (f"{SECRET}://a/b", "does not start with a scheme"),
        (f"https://chat.invalid/{SECRET}", "is not a webhook URL that Apprise recognizes"),
        (f"slack://{SECRET}", "is not a valid URL for Slack"),
        (f"mailto://ann:{SECRET}@127.0.0.1?from=ids@example.org&to=soc", "has no valid recipient"),
        (f"tgram://123:{SECRET}/!", "has no valid recipient"),
        (f"json://[{SECRET}", "is not a valid URL for JSON"),
    ],
)
def test_invalid_url_is_refused_without_quoting_it(url, reason, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(InputError, match=f"--notify URL 2 {reason}") as error:
        create_destinations(["json://127.0.0.1:1", url])
    assert SECRET.lower() not in f"{error.value}{caplog.text}".lower()


def test_urls_are_split_and_deduplicated(mailbox):
    email_url = mailbox.build_url("a@example.org", "b@example.org")
    destinations = create_destinations([f"{email_url},json://127.0.0.1:1,", "json://127.0.0.1:1"])
    assert [destination.name for destination in destinations] == ["1-email", "2-json"]


@pytest.mark.parametrize("service", SERVICES)
def test_follow_up_is_inert_and_keeps_its_notice_and_link(service_mock, service):
    url, check_payload, service_mock.response = SERVICES[service]
    long_text = f"{HOSTILE_TEXT} {'10.20.30.40 ' * 400}"
    report = add_llm_summary(
        make_report(), what_happened=long_text, benign_explanation=long_text, next_steps=(long_text,)
    )
    assert Destination(url, 1).send_message(COMPOSER.compose_follow_up([report]))
    (request,) = service_mock.requests
    text = check_payload(request)
    assert LINK in text and "It can be wrong" in text
    assert_inert(text)
    assert set(re.findall(r"10\.2[\d.]*", text)) == {"10.20.30.40"}


def test_follow_up_does_not_ping_as_the_url_asks(service_mock):
    service_mock.response = build_response(204)
    destination = Destination(f"discord://123/{SECRET}?ping=@everyone", 1)
    for message in COMPOSER.compose_follow_up([add_llm_summary(make_report())]), MESSAGE:
        destination.send_message(message)
    assert [request.body["allowed_mentions"]["parse"] for request in service_mock.requests] == [[], ["everyone"]]
