"""The Dockerfile's targets, built on a stand-in for the base image and run as Compose runs them."""

import fcntl
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tomllib
from contextlib import suppress
from functools import partial

import httpx
import pytest
import yaml

from tests.deploy.containers import ROOT, ImageStorage
from tests.support import produce_messages, read_records, require_env_path, wait_until_equal

TARGETS = ("detector", "console", "trainer")
SITE_PACKAGES = "/opt/flowsieve/venv/lib/python3.11/site-packages"
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.fixture(scope="module")
def images():
    config_path = require_env_path("FLOWSIEVE_TEST_IMAGE_STORAGE", "the storage.conf that .ci/deploy-tools writes")
    storage = ImageStorage(config_path)
    with config_path.open() as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)  # another checkout's tests would move the tags
        try:
            for target in ("package", *TARGETS):  # the tag keeps the first stage's layers from being pruned
                storage.build_target(target)
        finally:
            storage.remove_unused()
        yield storage


def normalize_name(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("-", "_")


def list_libraries(images, target):
    paths = images.run_script(target, f"cd {SITE_PACKAGES}; ls -d *.dist-info").split()
    return {normalize_name(path.partition("-")[0]) for path in paths}


def build_mount_options(path, target=None):
    return "--volume", f"{path}:{target or path}:ro"


def test_each_target_has_the_libraries_of_its_extras_only(images):
    detector, console, trainer = (list_libraries(images, target) for target in TARGETS)
    console_libraries, training_libraries = (set(map(normalize_name, EXTRAS[name])) for name in ("console", "train"))
    assert {"flowsieve", "numba"} <= detector
    assert not detector & (console_libraries | training_libraries | {"starlette", "psycopg_binary"})
    assert console_libraries <= console
    assert not console & (training_libraries - console_libraries)
    assert console_libraries | training_libraries <= trainer
    assert "pip" not in trainer


def test_detector_is_under_600_mb_without_build_tools(images):
    output = images.run_script("detector", "du -sb /opt/flowsieve; ! command -v cc && ! command -v strip")
    assert int(output.split()[0]) < 600e6


def test_targets_share_their_library_layers_and_storage_is_pruned(images):
    detector, console, trainer = (images.list_layers(f"flowsieve-{target}") for target in TARGETS)
    assert detector[:-1] == console[:-2] == trainer[:-3]
    assert len(images.list_image_names()) == len(("base", "package", *TARGETS))


def test_every_kernel_is_compiled(images):
    paths = (ROOT / "flowsieve").rglob("*.py")
    source = "".join(path.read_text() for path in paths if path.parent.name != "capture")  # needs the pcap extra
    kernels = set(re.findall(r"@jit_compile\ndef (\w+)", source))
    compiled = set(
        re.findall(r"\.(\w+)-\d+\.py\d+\.nbi", images.run_script("detector", "ls -R /opt/flowsieve/kernels"))
    )
    assert kernels and not kernels - compiled


def test_kernel_cache_is_pruned_when_an_indirect_import_changes(tmp_path):
    sources = {"__init__": "", "leaf": "", "middle": "import flowsieve.leaf", "independent": "# @jit_compile"}
    (tmp_path / "flowsieve").mkdir()
    for name, source in (sources | {"dependent": "import flowsieve.middle # @jit_compile"}).items():
        (tmp_path / f"flowsieve/{name}.py").write_text(source)
    command = sys.executable, ROOT / "deploy/prune_kernels.py", tmp_path
    prune_kernels = partial(subprocess.run, command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
    prune_kernels()
    kernel_directory = tmp_path / "flowsieve_0123"
    kernel_directory.mkdir()
    for name in ("dependent", "independent"):
        (kernel_directory / f"{name}.kernel-1.py311.nbi").touch()
    (tmp_path / "flowsieve/leaf.py").write_text("LIMIT = 2")
    prune_kernels()
    assert [path.name for path in kernel_directory.iterdir()] == ["independent.kernel-1.py311.nbi"]


def test_container_has_no_privileges_and_a_read_only_root(images):
    output = images.run_script("detector", "id -u; grep CapBnd /proc/self/status; ! touch /models/file 2>&1")
    assert re.fullmatch(r"10001\nCapBnd:\s0+\n.*Read-only file system\n", output)


def test_detector_scores_from_kafka_without_compiling(images, bundle, simulated, broker, kafka):
    flows_path = simulated / "test.csv"
    options = *build_mount_options(bundle), *build_mount_options(flows_path), "--env", "NUMBA_DEBUG_CACHE=1"

    def run_detector_image(*arguments):
        output = images.run_container("detector", *arguments, options=options).stdout
        assert "[cache] data loaded" in output and "[cache] data saved" not in output, output[:3000]
        return [line for line in output.splitlines() if not line.startswith("[cache]")]

    alerts = run_detector_image("score", bundle, flows_path)
    run_detector_image("replay", flows_path, *kafka)
    run_detector_image("detect", bundle, *kafka, "--until-idle", "0.5", "--metrics", "127.0.0.1:0")
    assert len(alerts) > 100
    assert {alert["id"] for alert in read_records(broker, "alerts")} == {json.loads(line)["id"] for line in alerts}


def test_password_script_can_write_to_new_volumes(images):
    """A new volume takes its owner from the image's directory."""
    service = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["passwords"]
    options = [
        *build_mount_options(ROOT / "deploy/compose", "/compose"),
        f"--entrypoint={json.dumps(service['entrypoint'])}",
    ]
    options += [f"--volume={directory}" for directory in service["command"]]
    assert (
        "cat /secrets/console/password" in images.run_container("detector", *service["command"], options=options).stdout
    )


def test_detector_names_the_missing_extra(images):
    process = images.run_container("detector", "train", "/models", "--out", "/tmp/model", expected_exit_code=2)
    assert '"train" extra' in process.stderr
    process = images.run_container("detector", "console", "--store", "/tmp/store.db", expected_exit_code=2)
    assert '"console" extra' in process.stderr


def test_console_serves_what_incidents_stored(images, bundle, simulated, broker, kafka, postgres_url):
    options = *build_mount_options(bundle), *build_mount_options(simulated / "test.csv")
    alerts = images.run_container("console", "score", bundle, simulated / "test.csv", options=options).stdout
    produce_messages(broker, "alerts", alerts.encode().splitlines())
    password = "a password for this test"
    options = "--env", f"FLOWSIEVE_STORE={postgres_url}", "--env", f"FLOWSIEVE_CONSOLE_PASSWORD={password}"
    images.run_container(
        "console", "incidents", *kafka, "--until-idle", "0.5", "--metrics", "127.0.0.1:0", options=options
    )
    expected_ids = {incident["id"] for incident in read_records(broker, "incidents") if "merged_into" not in incident}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    client = httpx.Client(base_url=f"http://{address}", headers={"Authorization": f"Bearer {password}"}, timeout=60)

    def fetch_health_status():
        with suppress(httpx.TransportError):
            return client.get("/health").status_code

    with images.start_container("console", "console", "--listen", address, options=options), client:
        wait_until_equal(fetch_health_status, 200)
        incidents = client.get("/api/incidents", params={"limit": 1000}).json()["incidents"]
        assert {incident["id"] for incident in incidents} == expected_ids != set()
        assert incidents[0]["src_ip"] in client.get(f"/incidents/{incidents[0]['id']}").text


def test_demo_runs_in_the_trainer(images, simulated):
    options = build_mount_options(simulated / "test.csv")
    report = images.run_container("trainer", "demo", "--data", simulated / "test.csv", options=options).stdout
    assert "Replayed 1,000 flows" in report
    assert re.search(r" ([1-9]\d+) attacks, and \1 alerts read back", report), report


def test_package_from_a_git_url_has_the_files_of_the_image(images, tmp_path):
    """The image's package is from a wheel of the working tree, so uncommitted additions and deletions fail this."""
    uv = require_env_path("FLOWSIEVE_TEST_UV", "the uv program")
    install = [uv, "pip", "install", "--python", sys.executable, "--no-deps", "--no-cache", "--target", tmp_path]
    subprocess.run([*install, f"flowsieve @ git+{ROOT.as_uri()}"], check=True, capture_output=True)
    git_paths = {str(path.relative_to(tmp_path)) for path in (tmp_path / "flowsieve").rglob("*") if path.is_file()}
    image_paths = images.run_script("trainer", f"cd {SITE_PACKAGES}; find flowsieve -type f ! -name '*.pyc'")
    assert git_paths == set(image_paths.splitlines())


def test_install_script_passes_its_arguments_to_both_steps(tmp_path):
    """The images run the steps themselves, so here each is replaced by a script that prints what it is given."""
    (tmp_path / "deploy").mkdir()
    for name in ("deploy/install", "deploy/list_requirements.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path / name)
    for name, script in {"install-libraries": 'echo "$1" "$3"; cat "$2"', "install-package": 'echo "$@"'}.items():
        (tmp_path / "deploy" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "deploy" / name).chmod(0o755)

    def run_install(*arguments):
        return subprocess.run(["deploy/install", *arguments], cwd=tmp_path, capture_output=True, text=True)

    first_line, *requirements, last_line = run_install("edge", "console").stdout.splitlines()
    assert (first_line, last_line) == (f"{tmp_path}/edge {tmp_path}/constraints.txt", f"{tmp_path}/edge")
    assert set(EXTRAS["console"]) < set(requirements)
    assert "no extra named 'consol'" in run_install("edge", "consol").stderr
    assert "holds other files" in run_install("deploy").stderr
