"""A bundle's files on disk: verified reads, and in-place publication that touches no other file.

The directory itself is never replaced, because other processes may have it, or files in it, open. Publication first
writes a complete copy of the bundle to a staging subdirectory, then renames each file into the directory, the
checksums last, and then removes the staging subdirectory. While the top-level files do not match the checksums, readers
use the staged copy. A verified bundle is therefore readable at every step, also after a crash.
"""

import fcntl
import hashlib
import json
import logging
import os
import shutil
import stat
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from flowsieve.common import InputError

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
"""Format 2 added DISTRIBUTION_FILE and `accepts_sampled`. Format 3 added ratio features and the blended link."""

MANIFEST_FILE = "manifest.json"
CHECKSUMS_FILE = "SHA256SUMS"
ONNX_FILE = "model.onnx"
CHECKS_FILE = "checks.json"
"""Synthetic `inputs` (null for NaN) and the `probabilities` that they must give."""
DISTRIBUTION_FILE = "distribution.json"
"""Histograms of the training flows, which drift is measured against."""
SAMPLE_FILE = "sample.parquet"
"""Distinct training flows: the candidate features, LABEL, ATTACK, SCORE, COUNT and FOLD."""
BORDERLINE_FILE = "borderline.parquet"
"""Training flows whose out-of-fold score lies in the band, with the columns of SAMPLE_FILE.

It also has `features.OCCURRENCES`, if training could compute the sources' contexts.
"""
REPORT_FILE = "report.html"

PRIVATE_FILES = (SAMPLE_FILE, BORDERLINE_FILE)
"""Files with training rows. They are never world-readable, and scoring does not need them."""

_REQUIRED_FILES = (MANIFEST_FILE, ONNX_FILE, CHECKS_FILE)
_RESERVED_FILES = (*_REQUIRED_FILES, *PRIVATE_FILES, DISTRIBUTION_FILE, REPORT_FILE, CHECKSUMS_FILE)
_STAGING_PREFIX = ".flowsieve-staging-"
_LOCK_FILE = ".flowsieve-lock"
_MAX_READ_ATTEMPTS = 100
_PRIVATE_MODE = 0o640
_PUBLIC_MODE = 0o666

Signature = dict[str, tuple[int, int, int]]
"""The inode, size and status change time of each file."""


def read_files(directory: Path) -> dict[str, bytes | None]:
    """Return the verified contents of the bundle in `directory` by file name, even during a publication.

    The value is None for a file of PRIVATE_FILES that this user has no permission to read.

    Raises:
        OSError, ValueError: The bundle is damaged or incomplete.
        InputError: The bundle's format is newer than FORMAT_VERSION.
    """
    for _ in range(_MAX_READ_ATTEMPTS):
        signature = get_signature(directory)
        try:
            return _read_verified_files(directory)
        except (OSError, ValueError):
            for staging_directory in _find_staging_directories(directory):
                with suppress(OSError, ValueError):
                    return _read_verified_files(staging_directory)
            if get_signature(directory) == signature:
                raise
    raise ValueError(f"the files changed during each of {_MAX_READ_ATTEMPTS} attempts to read them")


def get_signature(directory: Path) -> Signature:
    """Return a value that changes with any file of the bundle, and with no other file in `directory`."""
    signature = {}
    for name in {*_RESERVED_FILES, *_list_file_names(directory)}:
        with suppress(OSError, ValueError):
            status = (directory / name).stat()
            signature[name] = status.st_ino, status.st_size, status.st_ctime_ns
    return signature


def write_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Replace the bundle in `directory` with `files` and their checksums. Concurrent writers are serialized."""
    directory.mkdir(exist_ok=True)
    with _lock_directory(directory):
        abandoned_directories = _find_staging_directories(directory)
        previous_names = {name for path in (directory, *abandoned_directories) for name in _list_file_names(path)}
        files = {_choose_name(directory, name, previous_names): data for name, data in files.items()}
        files[CHECKSUMS_FILE] = "".join(f"{compute_digest(data)}  {name}\n" for name, data in files.items()).encode()
        staging_directory = _stage_files(directory, files)
        _sync_directory(directory)
        for name in [name for name in files if name != CHECKSUMS_FILE]:
            (staging_directory / f"{name}.new").replace(directory / name)
        for name in previous_names - files.keys():
            (directory / name).unlink(missing_ok=True)
        (staging_directory / f"{CHECKSUMS_FILE}.new").replace(directory / CHECKSUMS_FILE)
        _sync_directory(directory)
        for path in (*abandoned_directories, staging_directory):
            shutil.rmtree(path, ignore_errors=True)


def check_destination(directory: str | os.PathLike[str]) -> Path:
    """Return the resolved `directory`, or raise InputError if a bundle cannot be published there.

    Call it before training too, to fail early.
    """
    directory = Path(directory).resolve()
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in directory.iterdir()} if directory.exists() else set()
        if names - {"lost+found", _LOCK_FILE} and not _is_bundle_directory(directory):
            raise InputError(f"{directory} holds other files and no bundle; choose a new or empty directory")
    except OSError as error:
        raise InputError(f"Cannot put a bundle at {directory}: {error.strerror}") from error
    if not os.access(directory if directory.exists() else directory.parent, os.W_OK):
        raise InputError(f"Cannot put a bundle at {directory}: no write permission")
    return directory


def compute_digest(data: bytes) -> str:
    """Return the SHA-256 of `data` in hexadecimal."""
    return hashlib.sha256(data).hexdigest()


def _is_bundle_directory(directory: Path) -> bool:
    is_published = (directory / CHECKSUMS_FILE).is_file() and (directory / ONNX_FILE).is_file()
    return is_published or bool(_find_staging_directories(directory))


def _find_staging_directories(directory: Path) -> list[Path]:
    return sorted(directory.glob(f"{_STAGING_PREFIX}*"))


def _read_verified_files(directory: Path) -> dict[str, bytes | None]:
    _check_version(directory)
    files: dict[str, bytes | None] = {}
    for name, checksum in _read_checksums(directory).items():
        try:
            files[name] = data = (directory / name).read_bytes()
        except PermissionError:
            if name not in PRIVATE_FILES:
                raise
            files[name] = None
        else:
            if compute_digest(data) != checksum:
                raise ValueError(f"{name} does not match its checksum")
    if missing_names := set(_REQUIRED_FILES) - files.keys():
        raise ValueError(f"{CHECKSUMS_FILE} does not list {', '.join(sorted(missing_names))}")
    return files


def _check_version(directory: Path) -> None:
    try:
        version = int(json.loads((directory / MANIFEST_FILE).read_bytes())["format_version"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"{MANIFEST_FILE} is not a manifest") from error
    if version > FORMAT_VERSION:
        raise InputError(
            f"The bundle {directory} has format {version}, newer than this flowsieve reads; upgrade flowsieve"
        )


def _read_checksums(directory: Path) -> dict[str, str]:
    """Return the checksum of each file name in CHECKSUMS_FILE, which has the format of `sha256sum`."""
    lines = (line.partition("  ") for line in (directory / CHECKSUMS_FILE).read_text(errors="replace").splitlines())
    return {name: checksum for checksum, _, name in lines if name.strip(".") and not {"/", "\0"} & set(name)}


def _list_file_names(directory: Path) -> set[str]:
    """Return the names in CHECKSUMS_FILE, or none if it is unreadable."""
    try:
        return set(_read_checksums(directory))
    except OSError:
        return set()


def _choose_name(directory: Path, name: str, previous_names: set[str]) -> str:
    """Return `name`, with a prefix if it would overwrite a file of the user's, such as an edited policy.json."""
    if name in _RESERVED_FILES or name in previous_names or not os.path.lexists(directory / name):
        return name
    prefixed_name = _choose_name(directory, f"flowsieve-{name}", previous_names)
    log.warning("%s is not part of the bundle and is kept; writing the bundle's as %s", directory / name, prefixed_name)
    return prefixed_name


def _stage_files(directory: Path, files: Mapping[str, bytes]) -> Path:
    """Write each file twice to a new staging directory: as NAME for readers, and as NAME.new to be renamed.

    A hard link would avoid the second copy, but SMB and FUSE volumes often have none.
    """
    staging_directory = directory / f"{_STAGING_PREFIX}{uuid.uuid4().hex}"
    staging_directory.mkdir()
    try:
        _copy_permissions(directory, staging_directory, is_private=False)
        for name, data in files.items():
            is_private = name in PRIVATE_FILES
            template = directory / name
            if not is_private and not template.exists():
                template = directory / MANIFEST_FILE
            for path in (staging_directory / f"{name}.new", staging_directory / name):
                _write_file(path, data, template, is_private)
        _sync_directory(staging_directory)
    except BaseException:
        shutil.rmtree(staging_directory, ignore_errors=True)
        raise
    return staging_directory


def _write_file(path: Path, data: bytes, template: Path, is_private: bool) -> None:
    mode = _PRIVATE_MODE if is_private else _PUBLIC_MODE
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        _copy_permissions(template, path, is_private)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _copy_permissions(template: Path, path: Path, is_private: bool) -> None:
    """Give `path` the group, owner and mode of `template`, if that exists, as far as this user may."""
    try:
        status = template.stat()
    except FileNotFoundError:
        return
    with suppress(OSError):
        os.chown(path, -1, status.st_gid)
        os.chown(path, status.st_uid, -1)
    mode = stat.S_IMODE(status.st_mode) & ~(stat.S_IRWXO if is_private else 0)
    with suppress(PermissionError):  # SMB volumes have fixed modes
        path.chmod(mode)


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on a temporary file in `directory`. A lock on the directory would not span NFS clients."""
    path = directory / _LOCK_FILE
    while True:
        with path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except FileNotFoundError:  # the previous holder removed the file that this process had opened
                continue
            try:
                yield
                return
            finally:
                path.unlink(missing_ok=True)
