"""`auto` and `hf:` downloads, against a loopback hub. tests/demo runs one through make, with a real model."""

import errno
import io
import logging
import os
import random
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from flowsieve.common import FlowsieveError, InputError, errors
from flowsieve.common.http import call_with_retries
from flowsieve.llm import download, hub_cache, hub_metadata, open_llm
from flowsieve.llm.hub import download_model
from flowsieve.llm.hub_model import RECOMMENDED_MODEL, parse_hub_spec
from tests.http_server import build_response, trickle_headers
from tests.llm.mock_hub import serve_hub
from tests.support import wait_until

CONTENT = b"GGUF" + random.Random(0).randbytes(999_996)
NEW_CONTENT = b"GGUF" + bytes(100)
NAMED_MODEL = parse_hub_spec(RECOMMENDED_MODEL.spec)


@pytest.fixture
def hub(tmp_path, monkeypatch, caplog):
    """A hub that the hub's client uses, with a cache in `tmp_path`. Retries do not sleep."""
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("HF_TOKEN", "hf_hunter2")
    for module in (download, hub_metadata):
        monkeypatch.setattr(module, "call_with_retries", partial(call_with_retries, sleep=lambda _: None))
    with serve_hub(CONTENT) as mock_hub:
        settings = {
            "ENDPOINT": mock_hub.server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": mock_hub.server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_ETAG_TIMEOUT": 60,
            "HF_HUB_DOWNLOAD_TIMEOUT": 60,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        yield mock_hub
    assert not [record for record in caplog.get_records("call") if "hunter2" in record.getMessage()]


def truncate_response(body, size):
    """Return a response that announces all of CONTENT, and ends after `size` bytes of `body`."""
    return build_response(body=body[:size], headers={"Content-Length": len(CONTENT)})


def get_cached_size(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def test_download_is_announced_verified_and_shared_with_the_hub_client(hub, tmp_path, caplog, capsys):
    cached_file = download_model(RECOMMENDED_MODEL)
    assert (cached_file.path.read_bytes(), cached_file.checksum) == (CONTENT, hub.checksum)
    announcement, *progress_lines, verification = caplog.messages
    directory = tmp_path / "models--Qwen--Qwen3-1.7B-GGUF"
    assert announcement == f"Downloading {RECOMMENDED_MODEL.spec} (1 MB, license Apache-2.0) to {directory}"
    assert 2 <= len(progress_lines) <= 5 and progress_lines[-1] == "Downloaded 100% of 1 MB"
    assert hub.checksum in verification
    assert capsys.readouterr() == ("", "")
    assert hub.server.requests[-1].headers["Authorization"] == "Bearer hf_hunter2"
    assert "Authorization" not in hub.file_server.requests[0].headers
    assert huggingface_hub.try_to_load_from_cache(*RECOMMENDED_MODEL[:2]) == str(cached_file.path)
    assert not huggingface_hub.scan_cache_dir(tmp_path).warnings


def test_terminal_gets_a_progress_bar(hub, monkeypatch, caplog, capsys):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    download_model(RECOMMENDED_MODEL)
    assert "━" in terminal.getvalue() and "1.0/1.0 MB" in terminal.getvalue()
    assert "Downloaded" not in caplog.text and not capsys.readouterr().out


def test_recommended_model_needs_no_request_or_hash_and_never_changes(hub, monkeypatch):
    cached_file = download_model(RECOMMENDED_MODEL)
    hub.set_content(NEW_CONTENT, commit="1" * 40)
    hub.server.requests.clear()
    (cached_file.path.parents[2] / "refs/main").write_text("1" * 40)  # another program downloaded a newer commit
    monkeypatch.delattr(hub_cache, "compute_checksum")
    assert download_model(RECOMMENDED_MODEL) == cached_file
    assert not hub.server.requests


def test_named_model_follows_the_hub_and_falls_back_to_the_cache(hub, monkeypatch, caplog):
    assert download_model(NAMED_MODEL) == download_model(NAMED_MODEL)
    assert len(hub.file_server.requests) == 1 and "(1 MB)" in caplog.text
    hub.set_content(NEW_CONTENT, commit="1" * 40)
    assert download_model(NAMED_MODEL).path.read_bytes() == NEW_CONTENT
    assert "calibration of the cached file will not apply" in caplog.text
    hub.handle_metadata_request = trickle_headers
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    assert download_model(NAMED_MODEL).path.read_bytes() == NEW_CONTENT
    assert "using the cached file" in caplog.text


def test_offline_mode_sends_no_request(hub, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(FlowsieveError, match="offline mode"):
            download_model(RECOMMENDED_MODEL)
    assert not hub.server.requests
    cached_file = download_model(RECOMMENDED_MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert download_model(RECOMMENDED_MODEL) == download_model(NAMED_MODEL) == cached_file


def test_transfer_is_retried_and_resumed_even_if_the_server_ignores_ranges(hub):
    hub.file_responses = [build_response(429), truncate_response(CONTENT, 1000), truncate_response(CONTENT, 5000)]
    assert download_model(RECOMMENDED_MODEL).path.read_bytes() == CONTENT
    assert hub.list_requested_ranges() == [None, None, "bytes=1000-", "bytes=5000-"]


@pytest.mark.parametrize(("first_body", "later_ranges"), [(CONTENT, []), (bytes(1000), [None])], ids=["ok", "corrupt"])
def test_later_call_resumes_a_truncated_download(hub, first_body, later_ranges):
    hub.file_responses = [truncate_response(first_body, 1000)] * (1 + download.MAX_ATTEMPTS)
    with pytest.raises(FlowsieveError, match="Cannot download"):
        download_model(RECOMMENDED_MODEL)
    assert huggingface_hub.try_to_load_from_cache(*RECOMMENDED_MODEL[:2]) is None
    hub.file_server.requests.clear()
    assert download_model(RECOMMENDED_MODEL).path.read_bytes() == CONTENT
    assert hub.list_requested_ranges() == ["bytes=1000-", *later_ranges]


@pytest.mark.parametrize(
    ("metadata", "file_response", "expected_reason"),
    [
        ({}, build_response(body=CONTENT[:-1] + b"?"), "its SHA-256 is"),
        ({}, build_response(body=CONTENT + b"?"), "exceeds the limit"),
        ({}, build_response(429, headers={"Retry-After": 3000}), "HTTP 429, Retry-After 3000 s"),
        ({}, [b"not HTTP\r\n\r\n"], "RemoteProtocolError"),
        ({"X-Linked-Size": 10**17}, None, "it needs 100,000 TB, and .* is free"),
        ({"X-Linked-Etag": "opaque"}, None, "states no SHA-256"),
        ({"X-Linked-Etag": "../outside"}, None, "no valid commit"),
        ({"X-Repo-Commit": ""}, None, "no valid commit"),
    ],
)
def test_failure_is_one_line_and_caches_nothing(hub, tmp_path, metadata, file_response, expected_reason):
    hub.metadata |= metadata
    hub.file_responses = [file_response] * download.MAX_ATTEMPTS
    with pytest.raises(
        FlowsieveError, match=f"^Cannot download {RECOMMENDED_MODEL.spec}: .*{expected_reason}.*$"
    ) as info:
        download_model(RECOMMENDED_MODEL)
    assert "hunter2" not in str(info.value) and not get_cached_size(tmp_path)


def test_disk_that_fills_up_is_freed(hub, tmp_path, monkeypatch):
    def fail_sync(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(download, "os", SimpleNamespace(fsync=fail_sync))
    with pytest.raises(FlowsieveError, match="No space left on device; HF_HOME"):
        download_model(RECOMMENDED_MODEL)
    assert not get_cached_size(tmp_path)


def test_invalid_names_are_explained(hub):
    with pytest.raises(FlowsieveError, match="HTTP 401; check the name"):
        download_model(parse_hub_spec("hf:owner/repository/model.gguf"))
    with pytest.raises(InputError, match="does not name a file"):
        download_model(parse_hub_spec("hf:owner/repository/../model.gguf"))


def test_named_model_is_accepted_from_a_mirror_without_checksums(hub, caplog):
    hub.metadata["X-Linked-Etag"] = "opaque"
    assert download_model(NAMED_MODEL).checksum == hub.checksum
    assert "only its size is checked" in caplog.text


@pytest.mark.parametrize("has_record", [True, False], ids=["own", "from_another_program"])
@pytest.mark.parametrize("is_corrupt", [True, False])
def test_modified_or_foreign_file_is_verified(hub, has_record, is_corrupt):
    cached_file = download_model(RECOMMENDED_MODEL)
    if not has_record:
        shutil.rmtree(cached_file.path.parents[2] / "flowsieve")
    cached_file.path.write_bytes(CONTENT[::-1] if is_corrupt else CONTENT)
    os.utime(cached_file.path, (1, 1))
    assert download_model(RECOMMENDED_MODEL) == cached_file
    assert cached_file.path.read_bytes() == CONTENT
    assert len(hub.file_server.requests) == 1 + is_corrupt


def test_concurrent_callers_share_one_download(hub, caplog):
    """flock excludes other open files, whether they are in this process or not."""
    may_respond = threading.Event()

    def delay_response():
        may_respond.wait()
        yield from build_response(body=CONTENT)

    hub.file_responses = [delay_response()]
    with ThreadPoolExecutor() as executor:
        try:
            first_future = executor.submit(download_model, RECOMMENDED_MODEL)
            wait_until(lambda: hub.file_server.requests)
            second_future = executor.submit(download_model, RECOMMENDED_MODEL)
            wait_until(lambda: "Waiting for another process" in caplog.text)
        finally:
            may_respond.set()
    assert first_future.result() == second_future.result()
    assert len(hub.file_server.requests) == 1


def test_missing_extra_is_reported_before_any_request(hub, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    with pytest.raises(InputError, match='"llm" extra'):
        open_llm("auto")
    assert not hub.server.requests
