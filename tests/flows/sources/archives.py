"""Building tar and zip archives in memory."""

import io
import tarfile
import zipfile


def make_tar(files, links=(), tar_format=tarfile.PAX_FORMAT):
    """`files` maps names to bytes, or is a list of such pairs. `links` has a name, a type and a target for each."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tar_format) as archive:
        for name, content in files.items() if isinstance(files, dict) else files:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
        for name, entry_type, target in links:
            header = tarfile.TarInfo(name)
            header.type, header.linkname = entry_type, target
            archive.addfile(header)
    return buffer.getvalue()


def make_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()
