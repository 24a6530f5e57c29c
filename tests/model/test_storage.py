"""Publishing a bundle in place, and who may read its files."""

import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

import flowsieve
from flowsieve.model import (
    CHECKS_FILE,
    CHECKSUMS_FILE,
    DISTRIBUTION_FILE,
    ONNX_FILE,
    SAMPLE_FILE,
    Bundle,
    Distribution,
    check_destination,
)
from flowsieve.model.storage import MANIFEST_FILE, PRIVATE_FILES, read_files, write_files

OTHER_USER = 10001
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user or mount")

# Publishes the files of argv[1] to argv[2], and exits without cleanup before file operation number argv[3].
CRASHING_PUBLISHER = """
import itertools, os, pathlib, sys
from flowsieve.model.storage import write_files
files = {path.name: path.read_bytes() for path in sorted(pathlib.Path(sys.argv[1]).iterdir())}
operations = itertools.count()
def exit_at_operation(event, arguments):
    if event in ("os.mkdir", "os.chmod", "os.rename", "os.remove") and next(operations) == int(sys.argv[3]):
        os._exit(9)
sys.addaudithook(exit_at_operation)
write_files(pathlib.Path(sys.argv[2]), files)
"""

# Opens the bundle in the working directory as the detector and the router do, first as root to import everything.
OTHER_USER_READER = f"""
import os, pathlib
from flowsieve import InputError
from flowsieve.detector import ModelLoader
from flowsieve.router import EnsembleConfig, VerdictEnsemble
directory = pathlib.Path(".")
ModelLoader().load_bundle(directory)
VerdictEnsemble.load(directory, EnsembleConfig())
os.setgroups([])
os.setgid({OTHER_USER})
os.setuid({OTHER_USER})
print("detector", ModelLoader().load_bundle(directory).model.id)
try:
    VerdictEnsemble.load(directory, EnsembleConfig())
except InputError as error:
    print(error)
os.chdir("shared")
print("router", VerdictEnsemble.load(directory, EnsembleConfig()).model.id)
"""


@pytest.fixture
def directory(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "model")


def make_files(generation):
    manifest = b'{"format_version": 2, "generation": %d}' % generation
    return {MANIFEST_FILE: manifest} | dict.fromkeys(
        [ONNX_FILE, CHECKS_FILE, f"extra-{generation}.json"], b"%d" % generation
    )


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_publish_preserves_open_files_links_subdirectories_and_modes(directory, tmp_path):
    (directory / "logs").mkdir(mode=0o700)
    (directory / "link").symlink_to("nowhere")
    os.mkfifo(directory / "pipe")
    directory.chmod(0o2750)
    with (directory / "logs" / "detector.log").open("w", buffering=1) as log:
        (tmp_path / "hard-link").hardlink_to(log.name)
        paths = [directory, *(directory / name for name in ("logs", "logs/detector.log", "link", "pipe"))]
        expected = [(path.lstat().st_ino, path.lstat().st_mode) for path in paths]
        log.write("before\n")
        Bundle.read(directory).publish(directory)
        log.write("after\n")
    assert (directory / "logs" / "detector.log").read_text() == "before\nafter\n"
    assert (tmp_path / "hard-link").samefile(log.name)
    assert [(path.lstat().st_ino, path.lstat().st_mode) for path in paths] == expected


def test_publish_accepts_working_directory_and_symlink(directory, tmp_path, monkeypatch):
    bundle = Bundle.read(directory)
    (tmp_path / "live").symlink_to(directory)
    monkeypatch.chdir(directory)
    for destination in (".", tmp_path / "live"):
        bundle.publish(destination)
        assert flowsieve.load(".").id == bundle.id
    assert (tmp_path / "live").is_symlink()


def test_write_files_leaves_hard_linked_backup_unchanged(tmp_path):
    write_files(tmp_path / "model", make_files(1))
    shutil.copytree(tmp_path / "model", tmp_path / "backup", copy_function=os.link)
    write_files(tmp_path / "model", make_files(2))
    assert read_files(tmp_path / "backup") == make_files(1)


def test_write_files_keeps_user_file_with_conflicting_name(tmp_path):
    write_files(tmp_path, make_files(1))
    (tmp_path / "policy.json").write_text("edited by the user")
    for _ in range(2):
        write_files(tmp_path, make_files(1) | {"policy.json": b"from training"})
    assert (tmp_path / "policy.json").read_text() == "edited by the user"
    assert read_files(tmp_path) == make_files(1) | {"flowsieve-policy.json": b"from training"}


@requires_root
def test_publish_accepts_mount_point(bundle, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("this container may not create a mount namespace")
    program = f"from flowsieve.model.bundle import Bundle; [Bundle.read('{bundle}').publish('.') for _ in range(2)]"
    script = 'mount -t tmpfs none "$0" && cd "$0" && mkdir lost+found && "$1" -c "$2" && sha256sum --quiet -c "$3"'
    subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, tmp_path, sys.executable, program, CHECKSUMS_FILE], check=True
    )


@pytest.mark.parametrize("is_first_publication", [False, True])
def test_write_files_survives_crash_at_any_step_and_cleans_up(tmp_path, is_first_publication):
    source = tmp_path / "source"
    source.mkdir()
    for name, data in make_files(2).items():
        (source / name).write_bytes(data)
    for operation_index in count():
        directory = tmp_path / str(operation_index)
        if not is_first_publication:
            write_files(directory, make_files(1))
        command = [sys.executable, "-c", CRASHING_PUBLISHER, source, directory, str(operation_index)]
        exit_code = subprocess.run(command).returncode
        if not is_first_publication or (directory / MANIFEST_FILE).exists():
            assert read_files(directory) in (make_files(1), make_files(2))
        write_files(check_destination(directory), make_files(3))
        assert {path.name for path in directory.iterdir()} == {*make_files(3), CHECKSUMS_FILE}
        if exit_code != 9:
            break
    assert exit_code == 0 and operation_index > 10


def test_read_files_is_consistent_during_concurrent_writes(tmp_path):
    def publish_repeatedly(generation):
        return [write_files(tmp_path, make_files(generation)) for _ in range(30)]

    write_files(tmp_path, make_files(1))
    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(publish_repeatedly, generation) for generation in (1, 2)]
        while not all(writer.done() for writer in writers):
            assert read_files(tmp_path) in (make_files(1), make_files(2))
        assert all(writer.result() for writer in writers)


def test_publish_removes_world_access_from_training_rows(bundle, directory):
    for name in PRIVATE_FILES:
        assert not get_mode(bundle / name) & stat.S_IRWXO
        (directory / name).chmod(0o644)
    (directory / ONNX_FILE).chmod(0o604)
    Bundle.read(directory).publish(directory)
    assert [get_mode(directory / name) for name in (*PRIVATE_FILES, ONNX_FILE)] == [0o640, 0o640, 0o604]


@requires_root
def test_other_user_can_detect_and_needs_group_only_to_route(directory):
    bundle = Bundle.read(directory)
    bundle.publish(directory / "shared")
    os.chown(directory / "shared" / SAMPLE_FILE, -1, OTHER_USER)
    bundle.publish(directory / "shared")  # retraining keeps the group
    result = subprocess.run([sys.executable, "-c", OTHER_USER_READER], cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    detector_line, error_line, router_line = result.stdout.splitlines()
    assert (detector_line, router_line) == (f"detector {bundle.id}", f"router {bundle.id}")
    assert f"No permission to read {SAMPLE_FILE}" in error_line


def test_stored_distribution_equals_fit_of_sample(bundle):
    complete_bundle = Bundle.read(bundle)
    bundle_without_file = Bundle(
        complete_bundle.manifest,
        {name: data for name, data in complete_bundle.files.items() if name != DISTRIBUTION_FILE},
    )
    assert DISTRIBUTION_FILE in complete_bundle.files
    assert Distribution.from_bundle(complete_bundle) == Distribution.from_bundle(bundle_without_file)
