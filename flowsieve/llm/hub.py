"""Getting a model from Hugging Face into the cache, verified against the SHA-256 that the hub states."""

import errno
import logging
import shutil
from pathlib import Path

import httpx
import httpx2
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError

from flowsieve.common import FlowsieveError, InputError, format_bytes
from flowsieve.common.http import BodyError, HttpClient, HttpError, parse_url
from flowsieve.llm.download import MAX_ATTEMPTS, download_file
from flowsieve.llm.hub_cache import CachedFile, CacheEntry, compute_checksum, is_checksum
from flowsieve.llm.hub_metadata import RemoteFile, fetch_remote_file
from flowsieve.llm.hub_model import HubModel

log = logging.getLogger(__name__)

_DOWNLOAD_ERRORS = (HttpError, httpx.InvalidURL, httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError)


def download_model(model: HubModel) -> CachedFile:
    """Return the cached file of `model`, after downloading it if there is none or `model` follows the hub's version."""
    if parse_url(constants.ENDPOINT) is None:
        raise InputError("HF_ENDPOINT must be an http:// or https:// URL")
    try:
        entry = CacheEntry(model.repository, model.filename)
    except ValueError as error:
        raise InputError(f"{model.spec} does not name a file on Hugging Face: {_describe_error(error)}") from None
    cached_file = entry.find_file()
    if cached_file and model.is_recommended:
        return cached_file
    try:
        with HttpClient() as client:
            remote = fetch_remote_file(client, model.repository, model.filename, 1 if cached_file else MAX_ATTEMPTS)
            if cached_file and cached_file.etag == remote.etag:
                return cached_file
            if cached_file:
                log.warning("%s has changed on the hub; a calibration of the cached file will not apply", model.spec)
            with entry.acquire_lock():
                return _add_to_cache(client, model, remote, entry)
    except _DOWNLOAD_ERRORS as error:
        if not cached_file:
            raise FlowsieveError(f"Cannot download {model.spec}: {_describe_error(error)}") from None
        log.warning("Cannot update %s (%s); using the cached file", model.spec, _describe_error(error))
        return cached_file


def _add_to_cache(client: HttpClient, model: HubModel, remote: RemoteFile, entry: CacheEntry) -> CachedFile:
    if (cached_file := entry.find_file()) and cached_file.etag == remote.etag:  # from the lock's previous holder
        return cached_file
    blob_path = entry.get_blob_path(remote.etag)
    if blob_path.is_file() and compute_checksum(blob_path) == remote.etag:  # from another commit or program
        return entry.publish_file(blob_path, remote.commit, remote.etag, remote.etag)
    if not is_checksum(remote.etag):
        if model.is_recommended:
            raise HttpError("the server states no SHA-256 for the file; check HF_ENDPOINT and any proxy")
        log.warning("The server states no SHA-256 for %s, so only its size is checked", model.spec)

    details = format_bytes(remote.request.size) + (f", license {model.license}" if model.license else "")
    # A warning also reaches a Python caller that has not configured logging.
    log.warning("Downloading %s (%s) to %s", model.spec, details, entry.directory)
    partial_path = entry.prepare_partial_path(remote.etag)
    checksum = _download_and_verify(client, remote, partial_path)
    return entry.publish_file(partial_path, remote.commit, remote.etag, checksum)


def _download_and_verify(client: HttpClient, remote: RemoteFile, partial_path: Path) -> str:
    """Complete the file at `partial_path` and return its SHA-256. Only an interrupted transfer leaves it non-empty."""
    initial_size = partial_path.stat().st_size
    missing_size, free_size = remote.request.size - initial_size, shutil.disk_usage(partial_path).free
    if missing_size > free_size:
        raise OSError(errno.ENOSPC, f"it needs {format_bytes(missing_size)}, and {format_bytes(free_size)} is free")
    try:
        download_file(client, remote.request, partial_path)
    except (OSError, BodyError):  # a full disk, or more data than the file has
        partial_path.unlink()
        raise
    checksum = compute_checksum(partial_path)
    if checksum == remote.etag:
        log.info("Verified the SHA-256 %s", checksum)
    elif is_checksum(remote.etag):
        partial_path.write_bytes(b"")
        if not initial_size:
            raise HttpError(f"its SHA-256 is {checksum}, but the hub states {remote.etag}; the data was discarded")
        log.warning("The resumed download is corrupt; starting again")
        return _download_and_verify(client, remote, partial_path)
    return checksum


def _describe_error(error: BaseException) -> str:
    """Return one line without a URL, which the hub client's own messages contain."""
    if isinstance(error, HfHubHTTPError):
        return f"HTTP {error.response.status_code}; check the name, and set HF_TOKEN for a private or gated repository"
    if isinstance(error, OSError) and error.errno:
        location = f" ({error.filename})" if error.filename else ""
        return f"{error.strerror}{location}; HF_HOME selects another directory for the cache"
    words = ("URL" if "://" in word else word for word in str(error).split())
    return " ".join(words) or type(error).__name__
