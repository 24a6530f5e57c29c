"""Authentication, the Host check, forgery protection, limits and headers."""

import socket

import pytest
from fastapi.testclient import TestClient

from flowsieve.console.access.attempts import MAX_FAILURES, WINDOW_SECONDS
from flowsieve.console.access.limits import MAX_BODY_BYTES, MAX_URL_BYTES
from flowsieve.console.access.sessions import SESSION_SECONDS
from flowsieve.store import get_incident, list_history, open_store, write_records
from tests.console.support import (
    BASE_URL,
    PASSWORD,
    TOKEN,
    create_client,
    create_incident,
    read_forgery_token,
    sign_in,
)
from tests.support import FakeClock

TRIAGE_PATH = "/api/incidents/inc-1/triage"
SESSION_COOKIE = "flowsieve_session_8080"


@pytest.fixture
def store(tmp_path):
    """Access does not depend on the database, so these tests use SQLite only."""
    with open_store(tmp_path / "incidents.db", create=True) as opened_store:
        write_records(opened_store, [create_incident("inc-1")])
        yield opened_store


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def client(store, clock):
    return create_client(store, clock, password=PASSWORD, token=TOKEN)


def get_with_token(client, token):
    return client.get("/api/changes", headers={"Authorization": f"Bearer {token}"})


def test_every_api_route_requires_authentication(client):
    paths = client.get("/api/openapi.json", headers={"Authorization": f"Bearer {TOKEN}"}).json()["paths"]
    operations = [(method, path) for path, methods in paths.items() for method in methods]
    assert len(operations) > 10
    for method, path in [*operations, ("get", "/api/openapi.json")]:
        response = client.request(method, path, json={})
        assert (response.status_code, response.headers["www-authenticate"][:6]) == (401, "Bearer"), path


def test_page_redirects_to_sign_in_and_back(client):
    response = client.get("/incidents?q=a%26b")
    assert (response.status_code, response.headers["location"]) == (303, "/sign-in?next=%2Fincidents%3Fq%3Da%2526b")
    assert sign_in(client, next="/incidents?q=a%26b").headers["location"] == "/incidents?q=a%26b"
    assert client.get("/api/changes").status_code == 200


def test_health_needs_no_authentication(client):
    assert client.get("/health").text == "ok\n"
    assert client.head("/health").status_code == 200


@pytest.mark.parametrize("path", ["/static/%2e%2e/__init__.py", "/static/%2e%2e/api/changes", "/health/%2e%2e/hosts"])
def test_public_path_does_not_lead_to_a_private_one(client, path):
    assert client.get(path).status_code in (303, 404)


def test_bearer_token_must_equal_a_secret(client):
    assert [get_with_token(client, secret).status_code for secret in (TOKEN, PASSWORD)] == [200, 200]
    for wrong_token in ("", TOKEN[:-1], TOKEN + "0", TOKEN.upper()):
        assert get_with_token(client, wrong_token).status_code == 401
    assert client.get(f"/api/changes?token={TOKEN}").status_code == 401


def test_password_may_have_any_character(store):
    password = "pässwörd 日本語 &=+%"
    client = create_client(store, password=password)
    assert client.get("/api/changes", headers={"Authorization": f"bearer {password}".encode()}).status_code == 200
    assert sign_in(client, password).status_code == 303


def test_wrong_password_starts_no_session(client):
    response = sign_in(client, "not the password")
    assert (response.status_code, "The password is wrong" in response.text) == (401, True)
    assert "not the password" not in response.text
    assert client.get("/api/changes").status_code == 401


def test_session_cookie_attributes(client):
    cookie = sign_in(client).headers["set-cookie"]
    assert cookie.split("; ")[1:] == ["Path=/", "HttpOnly", "SameSite=Lax", f"Max-Age={SESSION_SECONDS}"]


def test_session_cookie_is_secure_behind_a_tls_proxy(client):
    assert sign_in(client, headers={"X-Forwarded-Proto": "https"}).headers["set-cookie"].endswith("; Secure")


def test_session_expires_on_the_server(client, clock):
    sign_in(client)
    clock.advance_time(SESSION_SECONDS - 1)
    assert client.get("/api/changes").status_code == 200
    clock.advance_time(1)
    assert client.get("/api/changes").status_code == 401


def test_sign_out_revokes_a_copy_of_the_cookie(client):
    token = read_forgery_token(client.get("/sign-in"))
    sign_in(client)
    copied_cookie = {"Cookie": f"{SESSION_COOKIE}={client.cookies[SESSION_COOKIE]}"}
    assert client.get("/api/changes", headers=copied_cookie).status_code == 200
    assert client.post("/sign-out", data={"csrf_token": token}).status_code == 303
    assert SESSION_COOKIE not in client.cookies
    assert client.get("/api/changes", headers=copied_cookie).status_code == 401


def test_forged_session_cookie_is_refused(store, client, clock):
    other_client = create_client(store, clock, password="another password")
    sign_in(other_client, "another password")
    foreign_value = other_client.cookies[SESSION_COOKIE]
    for value in (foreign_value.encode(), foreign_value.rpartition(".")[0].encode(), b"", b"...", b"\xff.\xfe"):
        response = client.get("/api/changes", headers={"Cookie": SESSION_COOKIE.encode() + b"=" + value})
        assert response.status_code == 401


def test_name_from_sign_in_is_the_author(store, client):
    sign_in(client, name="night shift")
    client.post(TRIAGE_PATH, json={"state": "resolved"})
    assert list_history(store, "inc-1")[-1].author == "night shift"


@pytest.mark.parametrize(
    "target", ["https://example.org/", "//example.org", "/\\example.org", "/\t/example.org", "javascript:x", "/a\r\nb"]
)
def test_sign_in_does_not_redirect_to_another_site(client, target):
    assert sign_in(client, next=target).headers["location"] == "/"
    assert client.get("/sign-in", params={"next": target}).headers["location"] == "/"


def test_failed_sign_ins_are_limited(client, clock):
    assert {sign_in(client, "wrong").status_code for _ in range(MAX_FAILURES)} == {401}
    clock.advance_time(10)
    response = sign_in(client)
    assert (response.status_code, response.headers["retry-after"]) == (429, str(WINDOW_SECONDS - 10))
    clock.advance_time(WINDOW_SECONDS)
    assert sign_in(client).status_code == 303


def test_failed_tokens_limit_only_tokens_from_that_client(client):
    for _ in range(MAX_FAILURES):
        get_with_token(client, "wrong")
    assert get_with_token(client, TOKEN).status_code == 429
    assert get_with_token(TestClient(client.app, BASE_URL, client=("127.9.9.9", 1)), TOKEN).status_code == 429
    assert get_with_token(TestClient(client.app, BASE_URL, client=("192.0.2.9", 1)), TOKEN).status_code == 200
    assert sign_in(client).status_code == 303


@pytest.mark.parametrize(
    ("settings", "allowed_hosts", "refused_hosts"),
    [
        (
            {},
            ["localhost", "LOCALHOST.:9000", "127.0.0.1:8080", "[::1]:8080"],
            ["example.org", "localhost.example.org", "127.0.0.1.example.org", "192.0.2.1", "localhost@a", "a/b", ""],
        ),
        (
            {"host": "0.0.0.0", "token": TOKEN, "allowed_hosts": ("Console.example.org:443",)},
            ["192.0.2.1:80", "[2001:db8::1]", "console.example.org", socket.gethostname(), "localhost"],
            ["example.org", "www.console.example.org", "[", "[:::]"],
        ),
    ],
)
def test_host_header(store, settings, allowed_hosts, refused_hosts):
    client = create_client(store, **settings)
    statuses = {
        host: client.get("/health", headers={"Host": host}).status_code for host in allowed_hosts + refused_hosts
    }
    assert statuses == dict.fromkeys(allowed_hosts, 200) | dict.fromkeys(refused_hosts, 400)


def test_host_refusal_says_how_to_allow_the_name(store):
    response = create_client(store).get("/api/incidents", headers={"Host": "console.example.org:8080"})
    assert response.json()["error"].endswith("--allow-host console.example.org")


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({}, 200),
        ({"Origin": BASE_URL}, 200),
        ({"Origin": "https://proxy.example.org", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "http://example.org"}, 403),
        ({"Origin": "http://127.0.0.1:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
    ],
)
def test_api_forgery_without_a_password(store, headers, expected_status):
    response = create_client(store).post(TRIAGE_PATH, json={"state": "resolved"}, headers=headers)
    assert response.status_code == expected_status
    assert get_incident(store, "inc-1").state == ("resolved" if expected_status == 200 else "new")


def test_form_needs_the_token_of_its_cookie(client):
    other_token = read_forgery_token(TestClient(client.app, BASE_URL).get("/sign-in"))
    own_token = read_forgery_token(client.get("/sign-in"))
    for token in ("", "ü", other_token):
        assert client.post("/sign-in", data={"csrf_token": token, "password": PASSWORD}).status_code == 403
    assert sign_in(client, headers={"Origin": "http://example.org"}).status_code == 403
    assert client.post("/sign-in", data={"csrf_token": own_token, "password": PASSWORD}).status_code == 303


def test_oversized_request_is_refused(store):
    client = create_client(store)
    body = b" " * (MAX_BODY_BYTES + 1)
    for content in (body, iter([body])):  # the second is chunked
        response = client.post(TRIAGE_PATH, content=content, headers={"Content-Type": "application/json"})
        assert (response.status_code, f"{MAX_BODY_BYTES:,}" in response.json()["error"]) == (413, True)
    assert client.get("/api/incidents", params={"q": "a" * MAX_URL_BYTES}).status_code == 414


@pytest.mark.parametrize("path", ["/sign-in", "/health", "/hosts", "/api/changes"])
def test_security_headers(client, path):
    headers = client.get(path).headers
    assert headers["content-security-policy"].startswith("default-src 'none'")
    assert "unsafe" not in headers["content-security-policy"]
    assert (headers["x-content-type-options"], headers["cache-control"]) == ("nosniff", "no-store")


@pytest.mark.parametrize("path", ["/docs", "/redoc", "/api/docs"])
def test_documentation_pages_are_off(store, path):
    assert create_client(store).get(path).status_code == 404


def test_unexpected_error_reveals_nothing(store, monkeypatch):
    monkeypatch.setattr(store, "begin_read", lambda: 1 / 0)
    response = TestClient(create_client(store).app, BASE_URL, raise_server_exceptions=False).get("/api/changes")
    assert (response.status_code, "content-security-policy" in response.headers) == (500, True)
    assert "division" not in response.json()["error"]
