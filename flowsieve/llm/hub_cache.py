"""One file in Hugging Face's cache, which other programs share.

The layout is the hub client's: `blobs/ETAG` has the content, `snapshots/COMMIT/FILE` links to it, and `refs/main` has
the latest commit. `flowsieve/` adds what that client lacks: a partial download that a later process can resume, and a
record of the file that was verified.
"""

import fcntl
import hashlib
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import msgspec
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name

from flowsieve.common import write_atomically

log = logging.getLogger(__name__)


class CachedFile(NamedTuple):
    """A verified file. `etag` is the hub's name for its content, which normally equals `checksum`, its SHA-256."""

    path: Path
    etag: str
    checksum: str


class _VerificationRecord(msgspec.Struct):
    """The file of `commit` had `checksum` when its size and modification time were these."""

    commit: str
    etag: str
    checksum: str
    size: int
    mtime_ns: int


def is_checksum(etag: str) -> bool:
    """Return whether `etag` is a SHA-256, as it is for every large file on the hub."""
    return re.fullmatch(r"[0-9a-f]{64}", etag) is not None


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class CacheEntry:
    """The cached versions of `filename` in `repository`. An invalid name raises ValueError."""

    def __init__(self, repository: str, filename: str) -> None:
        self._latest_path = huggingface_hub.try_to_load_from_cache(repository, filename)
        self._filename = filename
        self.directory = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"))
        self._state_directory = self.directory / "flowsieve" / filename
        self._record_path = self._state_directory / "verified.json"

    def find_file(self) -> CachedFile | None:
        """Return the version that was verified last, or else one that another program downloaded.

        A file is hashed only if it has no record or has been modified. One that fails the check is deleted.
        """
        record = self._read_record()
        if record and (path := self._get_snapshot_path(record.commit)).is_file():
            status = path.stat()
            if (status.st_size, status.st_mtime_ns) == (record.size, record.mtime_ns):
                return CachedFile(path, record.etag, record.checksum)
            commit, etag, expected_checksum = record.commit, record.etag, record.checksum
        elif isinstance(self._latest_path, str) and (path := Path(self._latest_path)).is_file():
            commit = path.relative_to(self.directory / "snapshots").parts[0]
            etag = expected_checksum = path.readlink().name if path.is_symlink() else ""
        else:
            return None
        checksum = compute_checksum(path)
        if is_checksum(expected_checksum) and checksum != expected_checksum:
            log.warning("The cached file %s is corrupt: its SHA-256 is not %s", path, expected_checksum)
            with suppress(OSError):  # a read-only cache
                path.resolve().unlink()
            return None
        cached_file = CachedFile(path, etag or checksum, checksum)
        with suppress(OSError):
            self._write_record(commit, cached_file)
        return cached_file

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other downloads of this file, in any process. The system releases the lock if its holder dies."""
        self._state_directory.mkdir(parents=True, exist_ok=True)
        with (self._state_directory / "lock").open("ab") as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Waiting for another process that is downloading %s", self._filename)
                fcntl.flock(lock_file, fcntl.LOCK_EX)
            yield

    def get_blob_path(self, etag: str) -> Path:
        """Return the path of the complete content with `etag`."""
        return self.directory / "blobs" / etag

    def prepare_partial_path(self, etag: str) -> Path:
        """Return the path of the partial download with `etag`, and delete that of any other version."""
        partial_path = self._state_directory / f"{etag}.partial"
        for path in set(self._state_directory.glob("*.partial")) - {partial_path}:
            path.unlink()
        partial_path.touch()
        return partial_path

    def publish_file(self, source_path: Path, commit: str, etag: str, checksum: str) -> CachedFile:
        """Move the verified file at `source_path` into the cache, as the latest version."""
        blob_path, snapshot_path = self.get_blob_path(etag), self._get_snapshot_path(commit)
        reference_path = self.directory / "refs/main"
        for path in (blob_path, snapshot_path, reference_path):
            path.parent.mkdir(parents=True, exist_ok=True)
        source_path.replace(blob_path)
        snapshot_path.unlink(missing_ok=True)
        try:
            snapshot_path.symlink_to(os.path.relpath(blob_path, snapshot_path.parent))
        except OSError:  # a file system without symbolic links
            blob_path.replace(snapshot_path)
        write_atomically(reference_path, commit.encode())
        cached_file = CachedFile(snapshot_path, etag, checksum)
        self._write_record(commit, cached_file)
        return cached_file

    def _get_snapshot_path(self, commit: str) -> Path:
        return self.directory / "snapshots" / commit / self._filename

    def _read_record(self) -> _VerificationRecord | None:
        try:
            return msgspec.json.decode(self._record_path.read_bytes(), type=_VerificationRecord)
        except (OSError, msgspec.DecodeError):
            return None

    def _write_record(self, commit: str, file: CachedFile) -> None:
        status = file.path.stat()
        record = _VerificationRecord(commit, file.etag, file.checksum, status.st_size, status.st_mtime_ns)
        self._state_directory.mkdir(parents=True, exist_ok=True)
        write_atomically(self._record_path, msgspec.json.encode(record))
