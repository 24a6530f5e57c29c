"""Listing a zip archive, and opening its files in bounded memory."""

import copy
import io
import stat
import zipfile
from collections.abc import Iterator
from functools import partial
from typing import Any

from flowsieve.common import InputError
from flowsieve.flows.sources.archives.entries import Entry
from flowsieve.flows.sources.archives.storage import Extent
from flowsieve.flows.sources.compression import ChainedReader

ZIP_MAGIC = b"PK\x03\x04"
MAX_DIRECTORY_BYTES = 16 << 20

_DOCUMENT_MEMBERS = frozenset({"[Content_Types].xml", "mimetype"})
_MAX_LINK_BYTES = 4096
_UNIX_MODE_SHIFT = 16


class _LimitedReader(io.BufferedReader):
    """ZipFile reads the central directory in one call, and builds an object for each entry."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size and size > MAX_DIRECTORY_BYTES:
            raise InputError(f"the zip archive's list of files is larger than {MAX_DIRECTORY_BYTES:,} bytes")
        return super().read(size)


def read_zip_entries(extent: Extent) -> Iterator[Entry]:
    """Yield the entries of the archive in `extent`; raise InputError if it is a document, or cannot be listed."""
    try:
        archive = zipfile.ZipFile(_LimitedReader(extent.open_reader().detach()))
    except (ValueError, NotImplementedError, OverflowError) as error:
        raise InputError(f"the zip archive cannot be unpacked ({error})") from error
    if not _DOCUMENT_MEMBERS.isdisjoint(archive.namelist()):
        raise InputError("the file is a spreadsheet or a document; save it as CSV")
    if sum(header.compress_size for header in archive.infolist()) > extent.size_bytes:
        raise InputError("the zip archive's files overlap")
    for header in archive.infolist():
        name = header.filename.replace("\\", "/")  # as older versions of PowerShell write it
        if name.endswith("/"):
            yield Entry(name)
        elif stat.S_ISLNK(header.external_attr >> _UNIX_MODE_SHIFT):
            with _open_file(archive, header) as file:
                yield Entry(name, link_target=file.read(_MAX_LINK_BYTES).decode(errors="replace"))
        else:
            size_bytes = header.compress_size if header.compress_type == zipfile.ZIP_BZIP2 else header.file_size
            yield Entry(name, partial(_open_file, archive, header), size_bytes)


def _open_file(archive: zipfile.ZipFile, header: zipfile.ZipInfo) -> Any:
    """For bzip2 and LZMA, zipfile does not limit the size of the output of one read."""
    if header.compress_type == zipfile.ZIP_LZMA:
        raise InputError("the zip member is compressed with LZMA, which is not supported; unpack the archive")
    if header.compress_type == zipfile.ZIP_BZIP2:
        # Return the raw bzip2 stream, which the caller decompresses like that of any file.
        header = copy.copy(header)
        header.compress_type = zipfile.ZIP_STORED
        header.file_size = header.compress_size
        del header.CRC  # it covers the decompressed bytes, and bzip2 has its own checksum
    try:
        file: Any = archive.open(header)
    except (RuntimeError, ValueError, OverflowError) as error:
        raise InputError(f"the zip archive cannot be unpacked ({error})") from error
    return io.BufferedReader(ChainedReader(b"", file))  # without a CRC, `file` has no `tell`
