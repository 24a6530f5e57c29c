"""`data fetch`, against a local HTTP server in place of the public mirrors."""

import gzip
import hashlib
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from flowsieve.common import FlowsieveError, InputError
from flowsieve.trainer import fetch_datasets
from flowsieve.trainer.downloads import PUBLIC_DATASETS
from tests.http_server import build_response, repeat_chunk, respond_in_order, serve_http, trickle_body, trickle_headers
from tests.support import run_cli


@pytest.fixture
def serve_directory():
    """A function that serves a directory over HTTP until the test ends, and returns its URL."""
    servers = []

    def start_server(directory):
        servers.append(HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01], daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start_server
    for server in servers:
        server.shutdown()
        server.server_close()


def test_fetch_verifies_official_files_and_shows_terms(serve_directory, data, tmp_path):
    process = run_cli("data", "fetch", "nsl-kdd", "--out", tmp_path, "--mirror", serve_directory(data / "nsl-kdd"))
    assert process.stdout.split() == [str(tmp_path / "nsl-kdd" / name) for name in ("KDDTrain+.txt", "KDDTest+.txt")]
    assert (tmp_path / "nsl-kdd/KDDTest+.txt").read_bytes() == (data / "nsl-kdd/KDDTest+.txt").read_bytes()
    assert "Tavallaee" in process.stderr
    assert "cited" in process.stderr


def test_fetch_discards_failed_downloads_and_names_homepage(serve_directory, tmp_path):
    (tmp_path / "UNSW_NB15_testing-set.csv").write_text("<html>Please sign in</html>")
    process = run_cli(
        "data",
        "fetch",
        "unsw-nb15",
        "--out",
        tmp_path / "out",
        "--mirror",
        serve_directory(tmp_path),
        expected_exit_code=1,
    )
    assert all(text in process.stderr for text in ("HTTP 404", "wrong checksum", "research.unsw.edu.au"))
    assert not list((tmp_path / "out/unsw-nb15").iterdir())


def test_fetch_tries_next_mirror_and_never_replaces_existing_file(serve_directory, tmp_path, monkeypatch):
    (tmp_path / "flows.csv").write_bytes(b"flows")
    url = serve_directory(tmp_path)
    checksums = {"flows.csv": hashlib.sha256(b"flows").hexdigest()}
    monkeypatch.setitem(
        PUBLIC_DATASETS,
        "custom",
        replace(PUBLIC_DATASETS["nsl-kdd"], mirrors=[f"{url}/missing", url], checksums=checksums),
    )
    (path,) = fetch_datasets(["custom"], tmp_path, None)
    assert path.read_bytes() == b"flows"
    assert list(fetch_datasets(["custom"], tmp_path, f"{url}/missing")) == [path]
    path.write_bytes(b"edited")
    with pytest.raises(FlowsieveError, match="was not replaced"):
        list(fetch_datasets(["custom"], tmp_path, None))
    assert path.read_bytes() == b"edited"


def test_fetch_rejects_unknown_name_and_lists_valid_names(tmp_path):
    with pytest.raises(InputError, match="nsl-kdd, unsw-nb15"):
        list(fetch_datasets(["kdd99"], tmp_path, None))


@pytest.fixture
def small_dataset_names(monkeypatch):
    checksums = {"flows.csv": hashlib.sha256(b"flows").hexdigest()}
    monkeypatch.setitem(PUBLIC_DATASETS, "small", replace(PUBLIC_DATASETS["nsl-kdd"], checksums=checksums))
    return ["small"]


@pytest.mark.parametrize("respond", [trickle_headers, trickle_body])
def test_fetch_times_out_on_slow_mirror_and_leaves_no_file(small_dataset_names, tmp_path, respond):
    with serve_http(respond) as server, pytest.raises(FlowsieveError, match="fewer than 32,768 bytes"):
        list(fetch_datasets(small_dataset_names, tmp_path, server.url, timeout=0.2))
    assert not list((tmp_path / "small").iterdir())


def test_fetch_retries_throttled_or_truncated_download(small_dataset_names, tmp_path):
    responses = (
        build_response(429, headers={"Retry-After": 1}),
        build_response(body=b"fl", headers={"Content-Length": 5}),
        build_response(body=gzip.compress(b"flows"), headers={"Content-Encoding": "gzip"}),
    )
    with serve_http(respond_in_order(*responses)) as server:
        (path,) = fetch_datasets(small_dataset_names, tmp_path, server.url)
    assert path.read_bytes() == b"flows"
    assert server.requests[1].arrival_time - server.requests[0].arrival_time >= 1


def test_fetch_stops_unbounded_download_at_size_limit(small_dataset_names, tmp_path):
    with (
        serve_http(lambda _: repeat_chunk(b"HTTP/1.1 200 OK\r\n\r\n", bytes(1 << 20), 0)) as server,
        pytest.raises(FlowsieveError, match="exceeds the limit"),
    ):
        list(fetch_datasets(small_dataset_names, tmp_path, server.url))
