"""Downloading public data sets.

Their authors publish them behind web pages, so the sources are public mirrors, and every file is verified by checksum.
"""

import hashlib
import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import quote

import httpx

from flowsieve.common import FlowsieveError, InputError
from flowsieve.common.http import (
    DOWNLOAD_TIMEOUT,
    Deadline,
    HttpClient,
    HttpError,
    append_path,
    call_with_retries,
    create_download_deadline,
    parse_url,
)

log = logging.getLogger(__name__)

_MAX_FILE_BYTES = 64 << 20
"""About twice the largest file in PUBLIC_DATASETS."""


@dataclass(frozen=True)
class PublicDataset:
    """The attribution, license terms and download sources of a data set."""

    credit: str
    terms: str
    homepage: str
    mirrors: Sequence[str]
    checksums: Mapping[str, str]
    """The SHA-256 of each file, by file name."""


PUBLIC_DATASETS = {
    "nsl-kdd": PublicDataset(
        credit="NSL-KDD, by M. Tavallaee, E. Bagheri, W. Lu and A. Ghorbani (2009)",
        terms="It may be used and redistributed freely, provided that its authors are cited.",
        homepage="https://www.unb.ca/cic/datasets/nsl.html",
        mirrors=(
            "https://raw.githubusercontent.com/defcom17/NSL_KDD/master",
            "https://raw.githubusercontent.com/jmnwong/NSL-KDD-Dataset/master",
        ),
        checksums={
            "KDDTrain+.txt": "1b86d2f957b33082081bba410fe129b475efebcc13c9014c3f447c8271aadf95",
            "KDDTest+.txt": "fa46b0935342616aa83b7c2578db355b6a7aaabbc492248172c7a1e8b7ab8f84",
        },
    ),
    "unsw-nb15": PublicDataset(
        credit="UNSW-NB15, by N. Moustafa and J. Slay (2015)",
        terms="It is free for academic research; commercial use needs its authors' agreement. Cite them.",
        homepage="https://research.unsw.edu.au/projects/unsw-nb15-dataset",
        mirrors=("https://raw.githubusercontent.com/Nir-J/ML-Projects/master/UNSW-Network_Packet_Classification",),
        checksums={
            "UNSW_NB15_training-set.csv": "bec7dd5ec88dc2a0ccc7a07879d338395ed7421750f675fd0339e07dfe0648fa",
            "UNSW_NB15_testing-set.csv": "734fe6642edf758f7c94d7d9149426b49d202fe8e7bf0bef47392489c3c0a559",
        },
    ),
}


def fetch_datasets(
    names: Sequence[str], output_directory: Path, mirror: str | None, timeout: float = DOWNLOAD_TIMEOUT
) -> Iterator[Path]:
    """Download data sets, and yield each file's path once it is stored.

    A failure does not stop the other downloads; all failures are raised at the end as one FlowsieveError.

    Args:
        names: Keys of PUBLIC_DATASETS, in any letter case. If empty, all data sets are downloaded.
        output_directory: Each data set is stored in a subdirectory with its name.
        mirror: A base URL that replaces the built-in mirrors.
        timeout: Maximum seconds for each 32 KiB of a download. Retries start only within twice this time.
    """
    if unknown_names := [name for name in names if name.lower() not in PUBLIC_DATASETS]:
        raise InputError(f"There is no data set {unknown_names[0]!r}; choose from {', '.join(PUBLIC_DATASETS)}")
    if mirror and parse_url(mirror) is None:
        raise InputError("--mirror takes a valid URL that starts with http:// or https://")
    failures = []
    with HttpClient() as client:
        for name in dict.fromkeys(map(str.lower, names or list(PUBLIC_DATASETS))):
            dataset = PUBLIC_DATASETS[name]
            mirrors = [mirror] if mirror else dataset.mirrors
            log.info("%s\n%s The terms are at %s", dataset.credit, dataset.terms, dataset.homepage)
            for file_name, checksum in dataset.checksums.items():
                path = output_directory / name / file_name
                if failure := _fetch_file(client, path, checksum, mirrors, timeout):
                    failures.append(
                        f"{file_name}: {failure}. Download the file from {dataset.homepage} "
                        f"and save it as {path} (SHA-256 {checksum})"
                    )
                else:
                    yield path
    if failures:
        raise FlowsieveError("\n".join(failures))


def _fetch_file(client: HttpClient, path: Path, checksum: str, mirrors: Sequence[str], timeout: float) -> str | None:
    """Store the file at `path` from the first mirror whose copy matches `checksum`.

    Returns None on success, otherwise a description of the failures.
    """
    if path.exists():  # a file with a different checksum may have been edited by the user
        return (
            None
            if _compute_checksum(path) == checksum
            else "a file with a different checksum exists and was not replaced"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    failures = []
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        for mirror in map(httpx.URL, mirrors):
            log.info("Fetching %s from %s", path.name, mirror.host)  # the rest of a URL may hold a secret
            download = partial(
                _download_file, client, append_path(mirror, f"/{quote(path.name)}"), temporary_path, timeout
            )
            try:
                call_with_retries(download, Deadline(2 * timeout))
            except HttpError as error:
                failures.append(f"{mirror.host} failed ({error})")
                continue
            if _compute_checksum(temporary_path) == checksum:
                temporary_path.replace(path)
                return None
            failures.append(f"{mirror.host} sent a file with the wrong checksum")
    return "; ".join(failures)


def _download_file(client: HttpClient, url: httpx.URL, path: Path, timeout: float) -> None:
    with client.stream("GET", url, create_download_deadline(timeout), follow_redirects=True) as response:
        response.raise_for_status()
        with path.open("wb") as file:
            file.writelines(response.iter_body(_MAX_FILE_BYTES))


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
