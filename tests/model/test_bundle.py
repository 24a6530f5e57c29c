import errno
import json
import shutil
import subprocess

import numpy as np
import pytest

import flowsieve
from flowsieve.model import CHECKS_FILE, CHECKSUMS_FILE, ONNX_FILE, SAMPLE_FILE, Bundle
from flowsieve.model.inference import decode_check_vectors, encode_check_vectors
from flowsieve.model.storage import MANIFEST_FILE


@pytest.fixture
def directory(bundle, tmp_path):
    """A copy of the shared bundle, which a test may change."""
    return shutil.copytree(bundle, tmp_path / "model")


@pytest.mark.parametrize("name", [MANIFEST_FILE, ONNX_FILE, CHECKS_FILE, SAMPLE_FILE, CHECKSUMS_FILE])
@pytest.mark.parametrize("damage", ["truncated", "altered", "emptied", "deleted"])
def test_load_rejects_damaged_bundle(directory, name, damage):
    data = (directory / name).read_bytes()
    (directory / name).unlink()
    if damage != "deleted":
        altered_data = data[:40] + bytes([data[40] ^ 1]) + data[41:]
        (directory / name).write_bytes({"truncated": data[:100], "altered": altered_data, "emptied": b""}[damage])
    with pytest.raises(flowsieve.InputError, match=r"is damaged|not a model bundle"):
        flowsieve.load(directory)


@pytest.mark.parametrize("engine", ["kernel", "onnxruntime"])
def test_load_rejects_mismatched_check_vectors(directory, engine):
    original = Bundle.read(directory)
    inputs, probabilities = decode_check_vectors(original.files[CHECKS_FILE])
    probabilities[100] = np.roll(probabilities[100], 1)
    Bundle(original.manifest, {**original.files, CHECKS_FILE: encode_check_vectors(inputs, probabilities)}).publish(
        directory
    )
    with pytest.raises(flowsieve.InputError, match=r"check vectors .* 1 of 256 rows"):
        flowsieve.load(directory, engine=engine)


def test_load_of_newer_format_asks_for_upgrade(directory):
    (directory / MANIFEST_FILE).write_text(json.dumps({"format_version": 99}))
    with pytest.raises(flowsieve.InputError, match="upgrade flowsieve"):
        flowsieve.load(directory)


def test_publish_keeps_user_files_and_removes_stale_bundle_files(directory):
    (directory / "notes.txt").write_text("mine")
    original = Bundle.read(directory)
    Bundle(original.manifest, {name: original.files[name] for name in (ONNX_FILE, CHECKS_FILE)}).publish(directory)
    assert {path.name for path in directory.iterdir()} == {
        MANIFEST_FILE,
        ONNX_FILE,
        CHECKS_FILE,
        CHECKSUMS_FILE,
        "notes.txt",
    }
    assert list(directory.parent.iterdir()) == [directory]
    if shutil.which("sha256sum"):
        subprocess.run(["sha256sum", "--quiet", "-c", CHECKSUMS_FILE], cwd=directory, check=True)


def test_publish_rejects_directory_of_other_files(bundle, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(flowsieve.InputError, match="holds other files"):
        Bundle.read(bundle).publish(tmp_path)
    assert (tmp_path / "thesis.txt").read_text() == "mine"


def test_publish_to_full_disk_keeps_previous_bundle(directory, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    original = Bundle.read(directory)
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(flowsieve.FlowsieveError, match="No space left"):
        Bundle(original.manifest, {**original.files, ONNX_FILE: b"new"}).publish(directory)
    assert flowsieve.load(directory).id == original.id
    assert list(directory.parent.iterdir()) == [directory]
