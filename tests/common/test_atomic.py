import os

import pytest

from flowsieve.common import open_atomically, write_atomically


def test_open_atomically_keeps_old_content_until_exit(tmp_path):
    path = tmp_path / "state.json"
    write_atomically(path, b"old")
    with open_atomically(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert list(tmp_path.iterdir()) == [path]


def test_open_atomically_discards_a_failed_write(tmp_path):
    path = tmp_path / "state.json"
    write_atomically(path, b"old")
    with pytest.raises(RuntimeError), open_atomically(path) as file:
        file.write(b"new")
        raise RuntimeError
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_open_atomically_removes_its_file_when_the_flush_fails(tmp_path):
    read_only_descriptor = os.open(os.devnull, os.O_RDONLY)
    with pytest.raises(OSError), open_atomically(tmp_path / "state.json") as file:
        file.write(b"buffered")
        os.dup2(read_only_descriptor, file.fileno())
    os.close(read_only_descriptor)
    assert list(tmp_path.iterdir()) == []


def test_open_atomically_allows_concurrent_writers(tmp_path):
    path = tmp_path / "state.json"
    with open_atomically(path) as outer_file:
        outer_file.write(b"last")
        write_atomically(path, b"first")
    assert path.read_bytes() == b"last"


def test_write_atomically_keeps_symlink_and_permissions(tmp_path):
    target = tmp_path / "target"
    target.write_bytes(b"old")
    target.chmod(0o640)
    link = tmp_path / "link"
    link.symlink_to(target)
    write_atomically(link, b"new")
    assert link.is_symlink()
    assert target.read_bytes() == b"new"
    assert target.stat().st_mode & 0o777 == 0o640
